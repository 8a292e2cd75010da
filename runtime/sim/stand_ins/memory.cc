// Allocations, copies and fills.
#include <driver_types.h>
#include <limits>

#include <tilepipe/runtime/sim/stand_ins/registry.h>

namespace tilepipe::sim::stand_ins {
namespace {

constexpr size_t kPitchBytes = 512;

CUresult allocate_rows(CUdeviceptr* address, size_t* pitch, size_t row_bytes, size_t rows) {
  size_t bytes = 0;
  pointee(pitch) = round_up(row_bytes, kPitchBytes);
  if (row_bytes > std::numeric_limits<int>::max() || __builtin_mul_overflow(*pitch, rows, &bytes))
    refuse(CUDA_ERROR_OUT_OF_MEMORY, "%d rows of %d bytes fit no memory", rows, row_bytes);
  pointee(address) = 0;
  return bytes == 0 ? CUDA_SUCCESS : cu().cuMemAlloc(address, bytes);
}

// The runtime gives a null pointer for no bytes.
CUresult allocate_on_host(void** pointer, size_t bytes) {
  pointee(pointer) = nullptr;
  return bytes == 0 ? CUDA_SUCCESS : cu().cuMemHostAlloc(pointer, bytes, 0);
}

CUresult free_on_host(void* pointer) {
  return pointer == nullptr ? CUDA_SUCCESS : cu().cuMemFreeHost(pointer);
}

CUresult free_on_device(CUdeviceptr address) {
  return address == 0 ? CUDA_SUCCESS : cu().cuMemFree(address);
}

// A synchronous call has no stream among its arguments, so `stream` then holds anything.
template <bool Async>
CUresult copy_rows(CUdeviceptr to, size_t to_pitch, CUdeviceptr from, size_t from_pitch,
                   size_t row_bytes, size_t rows, cudaMemcpyKind kind, CUstream stream) {
  if (kind > cudaMemcpyDefault)
    refuse(static_cast<CUresult>(cudaErrorInvalidMemcpyDirection), "there is no kind of copy %d",
           static_cast<int>(kind));
  const auto type = [&](cudaMemcpyKind needs_device) {
    return kind == needs_device || kind == cudaMemcpyDeviceToDevice ? CU_MEMORYTYPE_DEVICE
                                                                    : CU_MEMORYTYPE_UNIFIED;
  };
  const CUDA_MEMCPY2D copy{
      0,         0,   type(cudaMemcpyDeviceToHost), nullptr, from, nullptr, from_pitch,
      0,         0,   type(cudaMemcpyHostToDevice), nullptr, to,   nullptr, to_pitch,
      row_bytes, rows};
  return Async ? cu().cuMemcpy2DAsync(&copy, stream) : cu().cuMemcpy2D(&copy);
}

template <bool Async>
CUresult copy_bytes(CUdeviceptr to, CUdeviceptr from, size_t bytes, cudaMemcpyKind kind,
                    CUstream stream) {
  return copy_rows<Async>(to, bytes, from, bytes, bytes, 1, kind, stream);
}

template <bool Async, cudaMemcpyKind Kind>
CUresult copy_of_kind(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy_bytes<Async>(to, from, bytes, Kind, stream);
}

CUdeviceptr within_variable(const void* symbol, size_t offset, size_t bytes) {
  const Variable variable = variable_of(symbol);
  if (offset > variable.bytes || bytes > variable.bytes - offset)
    refuse(CUDA_ERROR_INVALID_VALUE, "the copy has %d bytes from %d on, and the variable has %d",
           bytes, offset, variable.bytes);
  return variable.address + offset;
}

template <bool Async>
CUresult copy_to_symbol(const void* symbol, CUdeviceptr from, size_t bytes, size_t offset,
                        cudaMemcpyKind kind, CUstream stream) {
  return copy_bytes<Async>(within_variable(symbol, offset, bytes), from, bytes, kind, stream);
}

template <bool Async>
CUresult copy_from_symbol(CUdeviceptr to, const void* symbol, size_t bytes, size_t offset,
                          cudaMemcpyKind kind, CUstream stream) {
  return copy_bytes<Async>(to, within_variable(symbol, offset, bytes), bytes, kind, stream);
}

// Even without Async, the host waits only for a fill of memory that it can read.
template <bool Async, class T>
CUresult fill_rows(CUdeviceptr to, size_t pitch, T value, size_t width, size_t rows,
                   CUstream given) {
  CUstream stream = Async ? given : nullptr;
  if constexpr (sizeof(T) == 1) {
    check(cu().cuMemsetD2D8Async(to, pitch, value, width, rows, stream));
  } else if constexpr (sizeof(T) == 2) {
    check(cu().cuMemsetD2D16Async(to, pitch, value, width, rows, stream));
  } else {
    check(cu().cuMemsetD2D32Async(to, pitch, value, width, rows, stream));
  }
  CUdeviceptr on_host = 0;
  if (!Async &&
      cu().cuPointerGetAttribute(&on_host, CU_POINTER_ATTRIBUTE_HOST_POINTER, to) == CUDA_SUCCESS)
    return cu().cuStreamSynchronize(stream);
  cu().take_reason().IgnoreError();
  return CUDA_SUCCESS;
}

template <bool Async, class T>
CUresult fill(CUdeviceptr to, T value, size_t count, CUstream stream) {
  return fill_rows<Async>(to, 0, value, count, 1, stream);
}

// It leaves alone what CUDA 13 has added to the structure.
void describe_pointer(cudaPointerAttributes* result, void* pointer) {
  cudaPointerAttributes& all = pointee(result);
  check(driver::in_any_context([&](driver::Card& card) {
    using enum driver::Buffer::Kind;
    const bool mapped = card.gpu.check_range(pointer, 1).ok();
    const auto* const buffer = card.buffer_at(pointer);
    const auto kind = buffer != nullptr ? buffer->second.kind : mapped ? kDevice : kHost;
    const bool known = mapped || card.is_registered(pointer);
    all.type = !known            ? cudaMemoryTypeUnregistered
               : kind == kDevice ? cudaMemoryTypeDevice
               : kind == kHost   ? cudaMemoryTypeHost
                                 : cudaMemoryTypeManaged;
    all.device = known ? card.ordinal : cudaInvalidDeviceId;
    all.devicePointer = mapped ? pointer : nullptr;
    all.hostPointer = kind == kDevice ? nullptr : pointer;
  }));
}

// Buffers are freed at once, so a pool is only a name.
void get_pool(void** pool) { pointee(pool) = bit_cast<void*>(u64{1}); }

}  // namespace

TILEPIPE_SERVE(cuMemAllocPitch_v2, allocate_rows)
TILEPIPE_SERVE(cuMemAllocHost_v2, allocate_on_host)
TILEPIPE_SERVE(cuMemFree_v2, free_on_device)
TILEPIPE_SERVE(cuMemcpy, copy_of_kind<false, cudaMemcpyDefault>)
TILEPIPE_SERVE(cuMemcpyAsync, copy_of_kind<true, cudaMemcpyDefault>)
TILEPIPE_SERVE(cuMemcpyHtoD_v2, copy_of_kind<false, cudaMemcpyHostToDevice>)
TILEPIPE_SERVE(cuMemcpyHtoDAsync_v2, copy_of_kind<true, cudaMemcpyHostToDevice>)
TILEPIPE_SERVE(cuMemcpyDtoH_v2, copy_of_kind<false, cudaMemcpyDeviceToHost>)
TILEPIPE_SERVE(cuMemcpyDtoHAsync_v2, copy_of_kind<true, cudaMemcpyDeviceToHost>)
TILEPIPE_SERVE(cuMemcpyDtoD_v2, copy_of_kind<false, cudaMemcpyDeviceToDevice>)
TILEPIPE_SERVE(cuMemcpyDtoDAsync_v2, copy_of_kind<true, cudaMemcpyDeviceToDevice>)
TILEPIPE_SERVE(cuMemcpy2DUnaligned_v2, kSameAs<&Api::cuMemcpy2D>)
TILEPIPE_SERVE(cuMemsetD8_v2, fill<false, u8>)
TILEPIPE_SERVE(cuMemsetD16_v2, fill<false, u16>)
TILEPIPE_SERVE(cuMemsetD32_v2, fill<false, u32>)
TILEPIPE_SERVE(cuMemsetD16Async, fill<true, u16>)
TILEPIPE_SERVE(cuMemsetD32Async, fill<true, u32>)
TILEPIPE_SERVE(cuMemsetD2D8_v2, fill_rows<false, u8>)
TILEPIPE_SERVE(cuMemsetD2D16_v2, fill_rows<false, u16>)
TILEPIPE_SERVE(cuMemsetD2D32_v2, fill_rows<false, u32>)
TILEPIPE_SERVE(cuMemPrefetchAsync, ignore_hint)
TILEPIPE_SERVE(cuMemPrefetchAsync_v2, ignore_hint)
TILEPIPE_SERVE(cuMemAdvise, ignore_hint)
TILEPIPE_SERVE(cuMemAdvise_v2, ignore_hint)

TILEPIPE_SERVE(cudaMalloc, [](CUdeviceptr* address, size_t bytes) {
  pointee(address) = 0;
  return bytes == 0 ? CUDA_SUCCESS : cu().cuMemAlloc(address, bytes);
})
TILEPIPE_SERVE(cudaMallocManaged, [](CUdeviceptr* address, size_t bytes, unsigned flags) {
  pointee(address) = 0;
  return bytes == 0 ? CUDA_SUCCESS : cu().cuMemAllocManaged(address, bytes, flags);
})
TILEPIPE_SERVE(cudaMallocPitch, allocate_rows)
TILEPIPE_SERVE(cudaMallocAsync, kSameAs<&Api::cuMemAllocAsync>)
TILEPIPE_SERVE(cudaMallocHost, allocate_on_host)
TILEPIPE_SERVE(cudaHostAlloc, allocate_on_host)
TILEPIPE_SERVE(cudaFree, free_on_device)
TILEPIPE_SERVE(cudaFreeAsync, kSameAs<&Api::cuMemFreeAsync>)
TILEPIPE_SERVE(cudaFreeHost, free_on_host)
TILEPIPE_SERVE(cudaHostRegister, kSameAs<&Api::cuMemHostRegister>)
TILEPIPE_SERVE(cudaHostUnregister, kSameAs<&Api::cuMemHostUnregister>)
TILEPIPE_SERVE(cudaHostGetDevicePointer, kSameAs<&Api::cuMemHostGetDevicePointer>)
TILEPIPE_SERVE(cudaMemGetInfo, kSameAs<&Api::cuMemGetInfo>)
TILEPIPE_SERVE(cudaPointerGetAttributes, describe_pointer)
TILEPIPE_SERVE(cudaDeviceGetDefaultMemPool, get_pool)
TILEPIPE_SERVE(cudaDeviceGetMemPool, get_pool)
TILEPIPE_SERVE(cudaMemPoolSetAttribute, ignore_hint)
TILEPIPE_SERVE(cudaMemPoolTrimTo, ignore_hint)
TILEPIPE_SERVE(cudaMemPrefetchAsync, ignore_hint)
TILEPIPE_SERVE(cudaMemPrefetchAsync_v2, ignore_hint)
TILEPIPE_SERVE(cudaMemAdvise, ignore_hint)
TILEPIPE_SERVE(cudaMemAdvise_v2, ignore_hint)
TILEPIPE_SERVE(cudaStreamAttachMemAsync, ignore_hint)
TILEPIPE_SERVE(cudaMemcpy, copy_bytes<false>)
TILEPIPE_SERVE(cudaMemcpyAsync, copy_bytes<true>)
TILEPIPE_SERVE(cudaMemcpy2D, copy_rows<false>)
TILEPIPE_SERVE(cudaMemcpy2DAsync, copy_rows<true>)
TILEPIPE_SERVE(cudaMemcpyToSymbol, copy_to_symbol<false>)
TILEPIPE_SERVE(cudaMemcpyToSymbolAsync, copy_to_symbol<true>)
TILEPIPE_SERVE(cudaMemcpyFromSymbol, copy_from_symbol<false>)
TILEPIPE_SERVE(cudaMemcpyFromSymbolAsync, copy_from_symbol<true>)
TILEPIPE_SERVE(cudaMemset, [](CUdeviceptr to, int value, size_t bytes) {
  return fill<false>(to, static_cast<u8>(value), bytes, nullptr);
})
TILEPIPE_SERVE(cudaMemsetAsync, [](CUdeviceptr to, int value, size_t bytes, CUstream stream) {
  return fill<true>(to, static_cast<u8>(value), bytes, stream);
})
TILEPIPE_SERVE(cudaMemset2D,
               [](CUdeviceptr to, size_t pitch, int value, size_t width, size_t rows) {
                 return fill_rows<false>(to, pitch, static_cast<u8>(value), width, rows, nullptr);
               })
TILEPIPE_SERVE(cudaMemset2DAsync, [](CUdeviceptr to, size_t pitch, int value, size_t width,
                                     size_t rows, CUstream stream) {
  return fill_rows<true>(to, pitch, static_cast<u8>(value), width, rows, stream);
})
TILEPIPE_SERVE(cudaGetSymbolAddress, [](CUdeviceptr* address, const void* symbol) {
  pointee(address) = variable_of(symbol).address;
})
TILEPIPE_SERVE(cudaGetSymbolSize, [](size_t* bytes, const void* symbol) {
  pointee(bytes) = variable_of(symbol).bytes;
})

}  // namespace tilepipe::sim::stand_ins
