// CUB's radix sort behind one C function.
//
// It includes nothing of the project, so nvcc makes no second form of any function of ours.
#pragma once

#include <cstddef>

struct TilepipeCubSort {
  const void* on_device;  // Any address of the GPU to use.
  void* stream;
  void* keys[2];
  void* payloads[2];
  int count;
  int key_bytes;
  int key_bits;
  void* temporary;  // Null only asks for `temporary_bytes`.
  std::size_t temporary_bytes;
  int sorted;  // Set to the buffer that holds the result.
};

// Null, or the name of an error. It leaves that GPU's primary context current.
extern "C" const char* tilepipe_cub_sort(TilepipeCubSort* sort);
