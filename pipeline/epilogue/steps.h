// The steps that an epilogue takes between the accumulator and the store. They compose in any
// order:
//
//   struct Params { Bias<bf16> bias; Residual<bf16> residual; ... };
//   epilogue.write(apply_steps(outputs, Scale{p.alpha}, p.bias, Gelu{}, p.residual));
//
// A step of your own is anything callable as `float(float)` or `float(float, OutputPoint)`. One
// that needs the whole tile has a member `apply(outputs)`, as those of gating.h do.
#pragma once

#include <tilepipe/pipeline/epilogue/activations.h>
#include <tilepipe/pipeline/epilogue/outputs.h>
#include <tilepipe/pipeline/load/step_input.h>
#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe {

// What `apply_steps` takes for `Outputs` of type `Out`.
template <class Step, class Out>
concept EpilogueStep = requires(const Step& step, const Out& out) { step.apply(out); } ||
                       requires(const Step& step, float& x) { step(x, OutputPoint{}); } ||
                       requires(const Step& step, float& x) { step(x); };

namespace detail {

template <int N, class T, class Word> TILEPIPE_DEVICE Vector<float, N> floats_of(Word word) {
  if constexpr (kSame<T, bf16> && N == 2) {
    return {{bit_cast<float>(word << 16), bit_cast<float>(word & 0xffff0000U)}};
  } else {
    Vector<float, N> values;
    TILEPIPE_UNROLL
    for (int i = 0; i < N; ++i) values[i] = isa::cvt<float>(bit_cast<Vector<T, N>>(word)[i]);
    return values;
  }
}

// Zeros unless `inside`. The bits move as whole words, which a predicate then selects at no cost.
template <int N, class T>
TILEPIPE_DEVICE Vector<float, N> load_floats(GlobalPtr<const T> from, bool inside) {
  using Word = Select<N * sizeof(T) == 2, u16, Select<N * sizeof(T) == 4, u32, Vector<u32, 2>>>;
  Word word{};
  if (inside) word = from.template as<Word>().load();
  return floats_of<N, T>(word);
}

// Replaces each value by `combine(value, its input)`, and loads no input twice. `Paired` promises
// that columns 2i and 2i + 1 can be loaded together.
template <class T, Per Which, bool Paired, class Out, class F>
TILEPIPE_DEVICE void combine_with(Out& out, const StepInput& input, F combine) {
  constexpr bool kByRow = Which == Per::kRow || Which == Per::kElement;
  constexpr bool kByCol = Which == Per::kColumn || Which == Per::kElement;
  constexpr bool kDown = Out::kTransposed ? kByCol : kByRow;
  constexpr bool kAlong = Out::kTransposed ? kByRow : kByCol;
  constexpr bool kPairs = Paired && kByCol && !Out::kTransposed;
  const i64 row_stride = kByRow ? input.row_stride : 0;
  const i64 col_stride = !kByCol ? 0 : Paired ? 1 : input.col_stride;
  GlobalPtr<const T> runs[2];
  float held[AccumulatorMap::kValuesPerGroup] = {};
  Out::for_each([&](int chunk, int i) {
    using Map = AccumulatorMap;
    // The first value of this group of columns that has the same input.
    const int slot = Map::value_at(kDown ? Map::half_of(i) : 0, 0, kAlong ? Map::side_of(i) : 0);
    if (slot == (kAlong ? i % Map::kValuesPerGroup : i) && !(kPairs && Map::side_of(i) == 1)) {
      const OutputPoint at = out.point(chunk, i);
      GlobalPtr<const T>& run = runs[Map::half_of(i)];
      if (i == Out::run_of(i)) {
        run = GlobalPtr<const T>{input.address} +
              ((kByRow ? at.batch : at.group) * input.batch_stride + at.row * row_stride +
               at.col * col_stride);
        // Without the pin, the compiler multiplies by the strides again for every load.
        isa::pin(run.address);
      }
      const GlobalPtr<const T> from =
          run + Out::distance_of(i) * (Out::kTransposed ? row_stride : col_stride);
      const auto values = load_floats<(kPairs ? 2 : 1)>(
          from, (!kByRow || at.row_inside) && (!kByCol || at.col_inside));
      held[slot] = values[0];
      if constexpr (kPairs) held[slot + 1] = values[1];
    }
    float& x = out.values.chunks[chunk][i];
    x = combine(x, held[slot]);
  });
}

template <class Out> TILEPIPE_DEVICE auto as_floats(const Out& out) {
  using Floats = typename Out::Tile::template As<float>;
  if constexpr (kSame<Floats, typename Out::Tile>) {
    return out;
  } else {
    Outputs<Floats, Out::kForm> floats{{}, out.place, out.warp};
    Out::for_each([&](int chunk, int i) {
      floats.values.chunks[chunk][i] = out.values.chunks[chunk].get(i);
    });
    return floats;
  }
}

template <class Out, class Step> TILEPIPE_DEVICE auto apply_step(const Out& in, const Step& step) {
  static_assert(EpilogueStep<Step, Out>,
                "A step is callable as float(float) or float(float, OutputPoint).");
  if constexpr (requires { step.apply(in); }) {
    return step.apply(in);
  } else {
    Out out = in;
    Out::for_each([&](int chunk, int i) {
      float& x = out.values.chunks[chunk][i];
      if constexpr (requires { step(x, OutputPoint{}); }) {
        x = step(x, out.point(chunk, i));
      } else {
        x = step(x);
      }
    });
    return out;
  }
}

}  // namespace detail

// x * factor
struct Scale {
  float factor = 1;

  TILEPIPE_DEVICE float operator()(float x) const { return isa::mul_rn(x, factor); }
};

// x * input.
// `Which` says what selects the input. `Paired` is as for `AddInput`.
template <class T, Per Which, bool Paired = false> struct MultiplyBy {
  using Element = T;
  static constexpr Per kPer = Which;
  StepInput input;

  template <class Out> TILEPIPE_DEVICE Out apply(Out out) const {
    detail::combine_with<T, Which, Paired>(out, input,
                                           [](float x, float by) { return isa::mul_rn(x, by); });
    return out;
  }
};

// x + factor * input.
// `Paired` promises that columns 2i and 2i + 1 of the input can be loaded in one access.
template <class T, Per Which, bool Paired = false> struct AddInput {
  using Element = T;
  static constexpr Per kPer = Which;
  StepInput input;
  float factor = 1;

  template <class Out> TILEPIPE_DEVICE Out apply(Out out) const {
    detail::combine_with<T, Which, Paired>(
        out, input, [&](float x, float term) { return isa::fma_rn(factor, term, x); });
    return out;
  }
};

// Adds a value for each column.
template <class T> using Bias = AddInput<T, Per::kColumn>;
// Adds a matrix of the output's shape.
template <class T> using Residual = AddInput<T, Per::kElement>;
// Multiply by an f32 for each row, or for each column.
using RowScales = MultiplyBy<float, Per::kRow>;
using ColumnScales = MultiplyBy<float, Per::kColumn>;

// Takes no time, and leaves integer sums as they are.
struct NoStep {};

// `step` if `Wanted`, and otherwise `NoStep`.
template <bool Wanted, class Step> constexpr auto step_if([[maybe_unused]] const Step& step) {
  if constexpr (Wanted) {
    return step;
  } else {
    return NoStep{};
  }
}

// With no step, integer sums stay integers.
template <class Out> TILEPIPE_DEVICE Out apply_steps(const Out& out) { return out; }

// Takes `Outputs` through the steps from left to right, in f32, and returns the new `Outputs`.
template <class Out, class First, class... Rest>
TILEPIPE_DEVICE auto apply_steps(const Out& out, [[maybe_unused]] const First& first,
                                 const Rest&... rest) {
  if constexpr (detail::kSame<First, NoStep>) {
    return apply_steps(out, rest...);
  } else {
    return apply_steps(detail::apply_step(detail::as_floats(out), first), rest...);
  }
}

}  // namespace tilepipe
