// The host's side of the SM100 and SM120 GEMM kernels, dense and block-scaled. Not part of the
// public interface.
//
//   const BlackwellProduct product = BlackwellProduct::microscaled(checked);
//   BlackwellConfig config = product.access();  // Then choose the tile and the stages.
//   return product.launch(kModule, "Sm120Gemm", config, stream);
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <tilepipe/ops/blackwell/config.h>
#include <tilepipe/ops/microscaled/product.h>
#include <tilepipe/runtime/module/module.h>

namespace tilepipe::detail {

// Matrices that have been checked, with M and N above 0.
struct BlackwellProduct {
  struct Operand {
    DType element = DType::kBf16;
    TensorRef values;
    TensorRef scales = {};
    ScaleLayout scale_layout = ScaleLayout::kRowMajor;
    const void* tensor_scale = nullptr;
  };

  Operand a;
  Operand b;
  int scale_block = 0;
  i64 k = 0;
  TensorRef d;
  std::optional<TensorRef> bias;  // [N] of bf16, f16 or f32.
  int max_sms = 0;                // 0 for all of them.

  // `bias` may be null.
  static BlackwellProduct dense(const TensorRef& a, const TensorRef& b, const TensorRef& d,
                                const TensorRef* bias, int max_sms);
  static BlackwellProduct microscaled(const MicroProduct& product);

  // A config with the types, and with TMA wherever it can reach.
  BlackwellConfig access(bool spread_fp4 = false) const;

  // `kernel` names a template of a `BlackwellConfig` in `tilepipe::detail`, whose `Params` are
  // those of `BlackwellParts`.
  absl::Status launch(const Module& module, const char* kernel, const BlackwellConfig& config,
                      const Stream& stream) const;
};

// Every config that `access` can give.
std::vector<BlackwellConfig> blackwell_accesses();

// That kernel's type, as a `Module` takes it.
std::string blackwell_kernel_type(const char* kernel, const BlackwellConfig& config);

}  // namespace tilepipe::detail
