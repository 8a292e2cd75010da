// Buffers, copies and tensor maps.
#include <algorithm>
#include <array>

#include <tilepipe/runtime/sim/driver/card.h>
#include <tilepipe/runtime/sim/units/encoded_map.h>

namespace tilepipe::sim::driver {
namespace {

using enum Gpu::Direction;

void* pointer_to(CUdeviceptr address) { return bit_cast<void*>(address); }

void* allocate(Card& card, size_t bytes, bool on_host) {
  card.refuse_if_unsafe("an allocation");
  if (bytes == 0) refuse(CUDA_ERROR_INVALID_VALUE, "a buffer has at least one byte");
  const absl::StatusOr<void*> pointer = card.gpu.allocate(bytes, on_host);
  require(pointer.status());
  card.buffers[*pointer] = on_host;
  return *pointer;
}

void require_buffer(const Card& card, void* pointer, bool on_host) {
  const auto found = card.buffers.find(pointer);
  if (found == card.buffers.end() || found->second != on_host)
    refuse(CUDA_ERROR_INVALID_VALUE, "no such buffer of the current context starts at %p", pointer);
}

CUresult release(void* pointer, bool on_host) {
  return in_context([&](Card& card) {
    card.refuse_if_unsafe("freeing memory");
    require_buffer(card, pointer, on_host);
    card.buffers.erase(pointer);
    card.gpu.free(pointer);
  });
}

CUresult copy(CUstream stream, void* to, const void* from, size_t bytes, Gpu::Direction direction) {
  return in_context([&](Card& card) {
    require(card.gpu.copy(card.stream_for_work(stream), to, from, bytes, direction));
  });
}

void set_type(TensorMapSpec& spec, CUtensorMapDataType type) {
  using enum DType;
  static const std::map<CUtensorMapDataType, DType> kTypes{
      {CU_TENSOR_MAP_DATA_TYPE_UINT8, kU8},      {CU_TENSOR_MAP_DATA_TYPE_UINT16, kU16},
      {CU_TENSOR_MAP_DATA_TYPE_UINT32, kU32},    {CU_TENSOR_MAP_DATA_TYPE_INT32, kI32},
      {CU_TENSOR_MAP_DATA_TYPE_UINT64, kU64},    {CU_TENSOR_MAP_DATA_TYPE_INT64, kI64},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT16, kF16},   {CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, kBf16},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, kF32},   {CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ, kF32},
      {CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, kTf32}, {CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ, kTf32},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT64, kF64},   {CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B, kU8}};
  const auto found = kTypes.find(type);
  if (found == kTypes.end())
    refuse(CUDA_ERROR_NOT_SUPPORTED, "the tensor map type %d is not modelled",
           static_cast<int>(type));
  spec.dtype = found->second;
  spec.flush_subnormals =
      type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ || type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ;
  spec.spread_nibbles = type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B;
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
    std::copy_n(dims, rank, spec.dims.begin());
    std::copy_n(strides, rank - 1, spec.stride_bytes.begin());
    std::copy_n(box, rank, spec.box.begin());
    std::copy_n(steps, rank, spec.element_strides.begin());
    require(validate(spec));
    const detail::Architecture& architecture = card.gpu.architecture();
    if (spec.spread_nibbles && !architecture.narrow_moves)
      refuse(CUDA_ERROR_INVALID_VALUE, "%s has no TMA that spreads nibbles", architecture.target);
    TensorMap encoded = encode_map(spec);
    // As NVIDIA's drivers do, whatever the tensor's size.
    if (architecture.marks_large_tensors) encoded.words[1] |= detail::kLargeTensorBit;
    *map = bit_cast<CUtensorMap>(encoded);
  });
}

}  // namespace

void add_memory_functions(detail::Driver& driver) {
  driver.cuMemAlloc = [](CUdeviceptr* address, size_t bytes) {
    return in_context(
        [&](Card& card) { *address = bit_cast<CUdeviceptr>(allocate(card, bytes, false)); });
  };
  driver.cuMemHostAlloc = [](void** pointer, size_t bytes, unsigned /*flags*/) {
    return in_context([&](Card& card) { *pointer = allocate(card, bytes, true); });
  };
  driver.cuMemHostGetDevicePointer = [](CUdeviceptr* address, void* pointer, unsigned /*flags*/) {
    return in_context([&](Card& card) {
      require_buffer(card, pointer, true);
      *address = bit_cast<CUdeviceptr>(pointer);
    });
  };
  driver.cuMemFree = [](CUdeviceptr address) { return release(pointer_to(address), false); };
  driver.cuMemFreeHost = [](void* pointer) { return release(pointer, true); };
  driver.cuMemcpyHtoDAsync = [](CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    return copy(stream, pointer_to(to), from, bytes, kToDevice);
  };
  driver.cuMemcpyDtoHAsync = [](void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return copy(stream, to, pointer_to(from), bytes, kToHost);
  };
  driver.cuMemcpyDtoDAsync = [](CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return copy(stream, pointer_to(to), pointer_to(from), bytes, kWithinDevice);
  };
  driver.cuMemsetD8Async = [](CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    return in_context([&](Card& card) {
      require(card.gpu.fill(card.stream_for_work(stream), pointer_to(to), value, bytes));
    });
  };
  driver.cuTensorMapEncodeTiled = encode_tiled;
}

}  // namespace tilepipe::sim::driver
