// The kernels and variables that nvcc's code registers as a program starts, by their host
// addresses. A fat binary is not read until one of its own is used.
#pragma once

#include <tilepipe/runtime/sim/stand_ins/serve.h>

namespace tilepipe::sim::stand_ins {

// The runtime also takes the driver's handles, which come back as they are.
CUfunction function_of(const void* kernel);

struct Variable {
  CUdeviceptr address = 0;
  size_t bytes = 0;
};
Variable variable_of(const void* symbol);

}  // namespace tilepipe::sim::stand_ins
