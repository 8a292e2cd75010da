#include <cub/device/device_radix_sort.cuh>

#include "cub_sort.h"

namespace {

template <class Key> cudaError_t sort_pairs(TilepipeCubSort& sort) {
  cub::DoubleBuffer<Key> keys(static_cast<Key*>(sort.keys[0]), static_cast<Key*>(sort.keys[1]));
  cub::DoubleBuffer<unsigned> payloads(static_cast<unsigned*>(sort.payloads[0]),
                                       static_cast<unsigned*>(sort.payloads[1]));
  const cudaError_t error = cub::DeviceRadixSort::SortPairs(
      sort.temporary, sort.temporary_bytes, keys, payloads, sort.count, 0, sort.key_bits,
      static_cast<cudaStream_t>(sort.stream));
  sort.sorted = keys.selector;
  return error;
}

}  // namespace

const char* tilepipe_cub_sort(TilepipeCubSort* sort) {
  // CUB would return an earlier call's error as its own.
  cudaGetLastError();
  cudaPointerAttributes place{};
  cudaError_t error = cudaPointerGetAttributes(&place, sort->on_device);
  if (error == cudaSuccess) error = cudaSetDevice(place.device);
  if (error == cudaSuccess) {
    error = sort->key_bytes == 4 ? sort_pairs<unsigned>(*sort) : sort_pairs<unsigned long>(*sort);
  }
  return error == cudaSuccess ? nullptr : cudaGetErrorName(error);
}
