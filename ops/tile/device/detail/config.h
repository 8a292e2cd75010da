// What the host gives the kernels of kernel.h.
#pragma once

#include <tilepipe/pipeline/load/matrix_handle.h>

namespace tilepipe::detail {

// One type for every element type, so that the host's code need not be a template.
struct BatchedParams {
  MatrixHandle in;
  MatrixHandle out;
  MatrixHandle info;
};

}  // namespace tilepipe::detail
