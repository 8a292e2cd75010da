// Which steps the epilogue of a built-in product takes. A kernel is compiled for each such value.
#pragma once

#include <tilepipe/layout/element_types.h>
#include <tilepipe/pipeline/epilogue/activations.h>

namespace tilepipe {

// Which rows of B are gates: the even ones, or the first half. The others are their values.
enum class Gate : u8 { kNone, kInterleaved, kHalves };

// What is present, and of which type. The values come in the kernel's `Params`.
struct EpilogueConfig {
  // None, one for the whole operand, or one for each of its rows.
  enum class Scales : u8 { kNone, kOne, kEachRow };
  // A tensor that a step reads.
  struct Input {
    bool present = false;
    DType type = DType::kF32;

    friend constexpr bool operator==(Input, Input) = default;
  };

  Scales a_scale = Scales::kNone;
  Scales b_scale = Scales::kNone;
  bool alpha = false;
  Input c = {};
  Input bias = {};
  Activation activation = Activation::kNone;
  Gate gate = Gate::kNone;
  Input residual = {};
  bool custom = false;      // The kernel's `Custom` step.
  bool requantize = false;  // To block-scaled FP8, by `Requantize`.
  bool paired = true;       // Neighbouring columns of every input can be loaded together.
  bool any_bias = false;    // In place of `bias`: its presence and its type are run-time values.
  bool limit_gate = false;  // Not for `kClampedSwiglu`, which has the limit in it.

  // Of the residual, or else of C.
  constexpr DType addend_type() const { return residual.present ? residual.type : c.type; }
  constexpr bool has_steps() const { return *this != EpilogueConfig{}; }

  friend constexpr bool operator==(const EpilogueConfig&, const EpilogueConfig&) = default;
};

}  // namespace tilepipe
