// `tilepipe quantize` for a whole model. models.cc also has `dequantize` and `list`.
#pragma once

#include <tilepipe/ops/formats/format.h>

#include "commands.h"

namespace tilepipe::cli {

absl::Status quantize_model(const QuantizeFlags& flags, Format format);

}  // namespace tilepipe::cli
