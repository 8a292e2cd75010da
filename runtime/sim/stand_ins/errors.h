// The names of CUDA's errors.
#pragma once

namespace tilepipe::sim::stand_ins {

// "cudaErrorInvalidValue" or "CUDA_ERROR_INVALID_VALUE"; or "unrecognized error code".
const char* error_name(int error, bool of_runtime);

}  // namespace tilepipe::sim::stand_ins
