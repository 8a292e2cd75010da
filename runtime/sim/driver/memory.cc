// Buffers and tensor maps.
#include <algorithm>
#include <array>

#include <tilepipe/runtime/sim/driver/card.h>
#include <tilepipe/runtime/sim/units/encoded_map.h>

namespace tilepipe::sim::driver {
namespace {

using Kind = Buffer::Kind;

void* allocate(Card& card, size_t bytes, Kind kind) {
  if (bytes == 0) refuse(CUDA_ERROR_INVALID_VALUE, "a buffer has at least one byte");
  if (card.serves_a_program && bytes > card.memory_bytes() - card.buffer_bytes)
    refuse(CUDA_ERROR_OUT_OF_MEMORY, "the buffer has %d bytes, and %d are free", bytes,
           card.memory_bytes() - card.buffer_bytes);
  const absl::StatusOr<void*> pointer = card.gpu.allocate(bytes, kind == Kind::kHost);
  require(pointer.status());
  card.buffers[*pointer] = {kind, bytes};
  card.buffer_bytes += bytes;
  // The checks cannot see what the host writes there.
  if (kind == Kind::kManaged)
    require(card.gpu.initialise(*pointer, {static_cast<const u8*>(*pointer), bytes}));
  return *pointer;
}

template <class Pointer> CUresult allocate_now(Pointer* result, size_t bytes, Kind kind) {
  return in_context([&](Card& card) {
    card.refuse_if_unsafe("an allocation");
    Pointer& pointer = pointee(result);
    pointer = bit_cast<Pointer>(allocate(card, bytes, kind));
  });
}

void require_buffer(const Card& card, void* pointer, bool on_host) {
  const auto found = card.buffers.find(pointer);
  if (found == card.buffers.end() || (found->second.kind == Kind::kHost) != on_host)
    refuse(CUDA_ERROR_INVALID_VALUE, "no such buffer of the current context starts at %p", pointer);
}

void release(Card& card, void* pointer) {
  card.buffer_bytes -= card.buffers.extract(pointer).mapped().bytes;
  card.gpu.free(pointer);
}

CUresult release_now(void* pointer, bool on_host) {
  return in_context([&](Card& card) {
    card.refuse_if_unsafe("freeing memory");
    require_buffer(card, pointer, on_host);
    // A card waits for its work here, and programs rely on that.
    if (card.serves_a_program) card.gpu.synchronize();
    release(card, pointer);
  });
}

void describe_pointer(Card& card, void* value, CUpointer_attribute which, void* pointer) {
  const auto* const buffer = card.buffer_at(pointer);
  // A module's variable is in no buffer.
  if (buffer == nullptr) require(card.gpu.check_range(pointer, 1));
  const Kind kind = buffer == nullptr ? Kind::kDevice : buffer->second.kind;
  const auto give = [&]<class T>(T answer) { pointee(static_cast<T*>(value)) = answer; };
  switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return give(i64{card.ordinal} + 1);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return give(card.ordinal);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return give(pointer);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return give(kind == Kind::kManaged ? 1U : 0U);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give(kind == Kind::kHost ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      if (kind == Kind::kDevice) refuse(CUDA_ERROR_INVALID_VALUE, "%p is device memory", pointer);
      return give(pointer);
    default:
      refuse(CUDA_ERROR_NOT_SUPPORTED, "the pointer attribute %d is not modelled",
             static_cast<int>(which));
  }
}

void set_type(TensorMapSpec& spec, CUtensorMapDataType type) {
  using enum DType;
  static const std::map<CUtensorMapDataType, DType> kTypes{
      {CU_TENSOR_MAP_DATA_TYPE_UINT8, kU8},       {CU_TENSOR_MAP_DATA_TYPE_UINT16, kU16},
      {CU_TENSOR_MAP_DATA_TYPE_UINT32, kU32},     {CU_TENSOR_MAP_DATA_TYPE_INT32, kI32},
      {CU_TENSOR_MAP_DATA_TYPE_UINT64, kU64},     {CU_TENSOR_MAP_DATA_TYPE_INT64, kI64},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT16, kF16},    {CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, kBf16},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, kF32},    {CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ, kF32},
      {CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, kTf32},  {CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ, kTf32},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT64, kF64},    {CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B, kU8},
      {CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B, kU8}};
  const auto found = kTypes.find(type);
  if (found == kTypes.end())
    refuse(CUDA_ERROR_NOT_SUPPORTED, "the tensor map type %d is not modelled",
           static_cast<int>(type));
  spec.dtype = found->second;
  spec.flush_subnormals =
      type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ || type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ;
  spec.spread_nibbles = type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B;
  spec.packed_nibbles = type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B;
}

CUresult encode_tiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                      const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* steps, CUtensorMapInterleave interleave,
                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                      CUtensorMapFloatOOBfill fill) {
  return in_context([&](Card& card) {
    if (bit_cast<u64>(map) % alignof(TensorMap) != 0 || rank < 1 || rank > TensorMapSpec::kMaxRank)
      refuse(CUDA_ERROR_INVALID_VALUE,
             "a tensor map is aligned to 64 bytes, and has a rank of 1 to 5");
    if (swizzle > CU_TENSOR_MAP_SWIZZLE_128B)
      refuse(CUDA_ERROR_NOT_SUPPORTED, "a swizzle of wider atoms is not modelled");
    TensorMapSpec spec{.address = address,
                       .rank = static_cast<int>(rank),
                       .swizzle_bytes = 16 << swizzle,
                       .interleave_bytes = 16 * static_cast<int>(interleave),
                       .fill_nan = fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE};
    set_type(spec, type);
    std::copy_n(&pointee(dims), rank, spec.dims.begin());
    if (rank > 1) std::copy_n(&pointee(strides), rank - 1, spec.stride_bytes.begin());
    std::copy_n(&pointee(box), rank, spec.box.begin());
    std::copy_n(&pointee(steps), rank, spec.element_strides.begin());
    require(validate(spec));
    const detail::Architecture& architecture = card.gpu.architecture();
    if ((spec.spread_nibbles || spec.packed_nibbles) && !architecture.narrow_moves)
      refuse(CUDA_ERROR_INVALID_VALUE, "%s has no TMA that %s nibbles", architecture.target,
             spec.spread_nibbles ? "spreads" : "packs");
    TensorMap encoded = encode_map(spec);
    // As NVIDIA's drivers do, whatever the tensor's size.
    if (architecture.marks_large_tensors) encoded.words[1] |= detail::kLargeTensorBit;
    pointee(map) = bit_cast<CUtensorMap>(encoded);
  });
}

// A buffer of a graph has one address in all of its launches, so a capture frees nothing.
void add_ordered_functions(Api& driver) {
  driver.cuMemAllocAsync = [](CUdeviceptr* result, size_t bytes, CUstream stream) {
    return in_context([&](Card& card) {
      card.stream_for_work(stream);
      CUdeviceptr& address = pointee(result);
      address = bytes == 0 ? 0 : bit_cast<CUdeviceptr>(allocate(card, bytes, Kind::kDevice));
    });
  };
  driver.cuMemFreeAsync = [](CUdeviceptr address, CUstream stream) {
    return in_context([&](Card& card) {
      if (address == 0) return;
      require_buffer(card, bit_cast<void*>(address), false);
      if (card.stream_for_work(stream).capture == nullptr) release(card, bit_cast<void*>(address));
    });
  };
}

void add_host_memory_functions(Api& driver) {
  driver.cuMemHostAlloc = [](void** pointer, size_t bytes, unsigned /*flags*/) {
    return allocate_now(pointer, bytes, Kind::kHost);
  };
  driver.cuMemFreeHost = [](void* pointer) { return release_now(pointer, true); };
  driver.cuMemHostGetDevicePointer = [](CUdeviceptr* address, void* pointer, unsigned /*flags*/) {
    return in_context([&](Card& card) {
      if (card.is_registered(pointer))
        refuse(CUDA_ERROR_NOT_SUPPORTED,
               "a kernel's use of registered memory is not modelled; use cudaHostAlloc");
      const auto* const buffer = card.buffer_at(pointer);
      require_buffer(card, buffer == nullptr ? pointer : buffer->first, true);
      pointee(address) = bit_cast<CUdeviceptr>(pointer);
    });
  };
  driver.cuMemHostRegister = [](void* pointer, size_t bytes, unsigned /*flags*/) {
    return in_context([&](Card& card) {
      if (pointer == nullptr || bytes == 0) refuse(CUDA_ERROR_INVALID_VALUE, "the range is empty");
      if (!card.registered.emplace(pointer, bytes).second)
        refuse(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "%p is already registered", pointer);
    });
  };
  driver.cuMemHostUnregister = [](void* pointer) {
    return in_context([&](Card& card) {
      if (card.registered.erase(pointer) == 0)
        refuse(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "%p is not registered", pointer);
    });
  };
}

}  // namespace

const std::pair<void* const, Buffer>* Card::buffer_at(const void* pointer) const {
  auto found = buffers.upper_bound(const_cast<void*>(pointer));
  if (found == buffers.begin()) return nullptr;
  --found;
  return bit_cast<u64>(pointer) - bit_cast<u64>(found->first) < found->second.bytes ? &*found
                                                                                    : nullptr;
}

bool Card::is_registered(const void* pointer) const {
  return std::ranges::any_of(registered, [&](const auto& range) {
    return bit_cast<u64>(pointer) - bit_cast<u64>(range.first) < range.second;
  });
}

void add_memory_functions(Api& driver) {
  add_ordered_functions(driver);
  add_host_memory_functions(driver);
  driver.cuMemAlloc = [](CUdeviceptr* address, size_t bytes) {
    return allocate_now(address, bytes, Kind::kDevice);
  };
  driver.cuMemAllocManaged = [](CUdeviceptr* address, size_t bytes, unsigned /*flags*/) {
    return allocate_now(address, bytes, Kind::kManaged);
  };
  driver.cuMemFree = [](CUdeviceptr address) {
    return release_now(bit_cast<void*>(address), false);
  };
  driver.cuMemGetInfo = [](size_t* free_bytes, size_t* total_bytes) {
    return in_context([&](Card& card) {
      const size_t total = card.memory_bytes();
      if (free_bytes != nullptr) *free_bytes = total - std::min(total, card.buffer_bytes);
      if (total_bytes != nullptr) *total_bytes = total;
    });
  };
  driver.cuMemGetAddressRange = [](CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
    return in_context([&](Card& card) {
      const auto* const buffer = card.buffer_at(bit_cast<void*>(address));
      if (buffer == nullptr) refuse(CUDA_ERROR_NOT_FOUND, "%#x is in no buffer", address);
      if (base != nullptr) *base = bit_cast<CUdeviceptr>(buffer->first);
      if (bytes != nullptr) *bytes = buffer->second.bytes;
    });
  };
  driver.cuPointerGetAttribute = [](void* value, CUpointer_attribute which, CUdeviceptr address) {
    return in_any_context(
        [&](Card& card) { describe_pointer(card, value, which, bit_cast<void*>(address)); });
  };
  driver.cuTensorMapEncodeTiled = encode_tiled;
}

}  // namespace tilepipe::sim::driver
