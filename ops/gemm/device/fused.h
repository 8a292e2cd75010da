// The epilogue of the built-in products: the steps of `GemmEpilogue`, in their order.
#pragma once

#include <tilepipe/ops/gemm/device/epilogue_config.h>
#include <tilepipe/pipeline/epilogue/gating.h>
#include <tilepipe/pipeline/epilogue/requantize.h>
#include <tilepipe/pipeline/epilogue/steps.h>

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
  DType bias_type = DType::kF32;
};

template <class Custom> TILEPIPE_DEVICE Custom custom_step(const EpilogueParams& p) {
  static_assert(sizeof(Custom) <= EpilogueParams::kCustomBytes,
                "A custom step holds at most 64 bytes: give it a pointer to the rest.");
  Vector<u8, sizeof(Custom)> bytes;
  TILEPIPE_UNROLL
  for (int i = 0; i < static_cast<int>(sizeof(Custom)); ++i) bytes[i] = p.custom[i];
  return bit_cast<Custom>(bytes);
}

// NaN stays NaN.
template <class Function> struct LimitedGlu {
  float limit;

  TILEPIPE_DEVICE float operator()(float gate, float up) const {
    return Glu<Function>{}(gate > limit ? limit : gate, up > limit    ? limit
                                                        : up < -limit ? -limit
                                                                      : up);
  }
};

template <Activation Kind, Gate Gating, bool Limited>
constexpr auto activation_step(float gate_limit) {
  using Function = ActivationFunction<Kind>;
  if constexpr (Kind == Activation::kClampedSwiglu) {
    return Gated<Function>{{gate_limit}};
  } else if constexpr (Limited) {
    return Gated<LimitedGlu<Function>>{{gate_limit}};
  } else if constexpr (Gating != Gate::kNone) {
    return Gated<Glu<Function>>{};
  } else {
    constexpr bool kActivates = Kind != Activation::kNone;
    return step_if<kActivates>(Function{});
  }
}

// A bias of any type, or with no address none, so that one kernel serves them all.
struct AnyBias {
  StepInput input;
  DType type;

  template <class Out> TILEPIPE_DEVICE Out apply(const Out& out) const {
    if (input.address == 0) return out;
    if (type == DType::kBf16) return Bias<bf16>{input}.apply(out);
    return type == DType::kF16 ? Bias<f16>{input}.apply(out) : Bias<float>{input}.apply(out);
  }
};

// The step that adds a matrix: `preloaded`, or else one that loads it.
template <bool Present, DType Type, bool Paired, class Preloaded>
constexpr auto addend_step(const StepInput& input, float factor, const Preloaded& preloaded) {
  if constexpr (Present && !kSame<Preloaded, NoStep>) {
    Preloaded step = preloaded;
    step.factor = factor;
    return step;
  } else {
    return step_if<Present>(AddInput<FloatOf<Type>, Per::kElement, Paired>{input, factor});
  }
}

// `preloaded` may be a `PreloadedInput` of the epilogue's only matrix.
template <EpilogueConfig E, class Custom = NoStep, class Out, class Preloaded = NoStep>
TILEPIPE_DEVICE auto apply_epilogue(const EpilogueParams& p, const Out& out,
                                    const Preloaded& preloaded = {}) {
  using Scales = EpilogueConfig::Scales;
  constexpr bool kScalesA = E.a_scale != Scales::kNone;
  constexpr bool kScalesB = E.b_scale != Scales::kNone;
  constexpr Per kOfA = E.a_scale == Scales::kOne ? Per::kGroup : Per::kRow;
  constexpr Per kOfB = E.b_scale == Scales::kOne ? Per::kGroup : Per::kColumn;
  return apply_steps(
      out, step_if<kScalesA>(MultiplyBy<float, kOfA>{p.a_scale}),
      step_if<kScalesB>(MultiplyBy<float, kOfB, E.paired>{p.b_scale}),
      step_if<E.alpha>(Scale{p.alpha}),
      addend_step<E.c.present, E.c.type, E.paired>(p.c, p.beta, preloaded),
      step_if<E.bias.present>(AddInput<FloatOf<E.bias.type>, Per::kColumn, E.paired>{p.bias}),
      step_if<E.any_bias>(AnyBias{p.bias, p.bias_type}),
      activation_step<E.activation, E.gate, E.limit_gate>(p.gate_limit),
      addend_step<E.residual.present, E.residual.type, E.paired>(p.residual, 1, preloaded),
      custom_step<Custom>(p), step_if<E.requantize>(Requantize{p.d_scales}));
}

}  // namespace tilepipe::detail
