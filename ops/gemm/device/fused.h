// The epilogue of the built-in products: the steps of `GemmEpilogue`, in their order.
#pragma once

#include <tilepipe/ops/gemm/epilogue_config.h>
#include <tilepipe/pipeline/gating.h>
#include <tilepipe/pipeline/requantize.h>
#include <tilepipe/pipeline/steps.h>

namespace tilepipe::detail {

struct EpilogueParams {
  static constexpr int kCustomBytes = 64;

  StepInput a_scale;
  StepInput b_scale;
  StepInput c;
  StepInput bias;
  StepInput residual;
  StepInput d_scales;
  alignas(8) u8 custom[kCustomBytes] = {};
  float alpha = 1;
  float beta = 0;
  float gate_limit = 0;
};

template <class Custom> TILEPIPE_DEVICE Custom custom_step(const EpilogueParams& p) {
  static_assert(sizeof(Custom) <= EpilogueParams::kCustomBytes,
                "A custom step holds at most 64 bytes: give it a pointer to the rest.");
  Vector<u8, sizeof(Custom)> bytes;
  TILEPIPE_UNROLL
  for (int i = 0; i < static_cast<int>(sizeof(Custom)); ++i) bytes[i] = p.custom[i];
  return bit_cast<Custom>(bytes);
}

template <Activation Kind, bool Gates> constexpr auto activation_step(float gate_limit) {
  using Function = TypeAt<static_cast<int>(Kind), Unchanged, Relu, Gelu, GeluTanh, Silu, NoStep>;
  if constexpr (Kind == Activation::kClampedSwiglu) {
    return Gated<ClampedSwiglu>{{gate_limit}};
  } else if constexpr (Gates) {
    return Gated<Glu<Function>>{};
  } else {
    return step_if < Kind != Activation::kNone > (Function{});
  }
}

template <EpilogueConfig E, class Custom = NoStep, class Out>
TILEPIPE_DEVICE auto apply_epilogue(const EpilogueParams& p, const Out& out) {
  using Scales = EpilogueConfig::Scales;
  constexpr Per kOfA = E.a_scale == Scales::kOne ? Per::kGroup : Per::kRow;
  constexpr Per kOfB = E.b_scale == Scales::kOne ? Per::kGroup : Per::kColumn;
  return apply_steps(
      out, step_if < E.a_scale != Scales::kNone > (MultiplyBy<float, kOfA>{p.a_scale}),
      step_if < E.b_scale != Scales::kNone > (MultiplyBy<float, kOfB, E.paired>{p.b_scale}),
      step_if<E.alpha>(Scale{p.alpha}),
      step_if<E.c.present>(AddInput<FloatOf<E.c.type>, Per::kElement, E.paired>{p.c, p.beta}),
      step_if<E.bias.present>(AddInput<FloatOf<E.bias.type>, Per::kColumn, E.paired>{p.bias}),
      activation_step < E.activation, E.gate != Gate::kNone > (p.gate_limit),
      step_if<E.residual.present>(
          AddInput<FloatOf<E.residual.type>, Per::kElement, E.paired>{p.residual}),
      custom_step<Custom>(p), step_if<E.requantize>(Requantize{p.d_scales}));
}

}  // namespace tilepipe::detail
