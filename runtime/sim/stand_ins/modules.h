// Loading a program's images.
#pragma once

#include <tilepipe/runtime/sim/stand_ins/serve.h>

namespace tilepipe::sim::stand_ins {

CUlibrary load_library(const void* image);
CUresult find_variable(CUdeviceptr* address, size_t* bytes, CUlibrary library, const char* name);

}  // namespace tilepipe::sim::stand_ins
