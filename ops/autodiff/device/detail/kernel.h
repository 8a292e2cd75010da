// Sets the elements of a gradient.
#pragma once

#include <tilepipe/ops/tile/device/numbers.h>
#include <tilepipe/pipeline/load/matrix_io.h>

namespace tilepipe::detail {

// The types are run-time values, so that a tape needs one kernel.
struct SetFloats {
  struct Params {
    MatrixHandle to;
    MatrixHandle from;  // Without an address, every element becomes `constant`.
    DType to_type;
    DType from_type;
    double constant;
  };

  template <class F> TILEPIPE_DEVICE static void with_type(DType type, F f) {
    if (type == DType::kF64) return f(double{});
    if (type == DType::kF32) return f(float{});
    type == DType::kF16 ? f(f16{}) : f(bf16{});
  }

  TILEPIPE_DEVICE static void item(const Params& p, i64 i) {
    const auto col = static_cast<int>(i % p.to.cols);
    const auto row = static_cast<int>(i / p.to.cols % p.to.rows);
    const auto batch = static_cast<int>(i / p.to.cols / p.to.rows);
    double value = p.constant;
    if (p.from.address != 0) {
      with_type(p.from_type, [&](auto like) {
        value = cast_to<double>(GlobalMatrix<decltype(like)>{p.from}(row, col, batch).load());
      });
    }
    with_type(p.to_type, [&](auto like) {
      GlobalMatrix<decltype(like)>{p.to}(row, col, batch).store(cast_to<decltype(like)>(value));
    });
  }
};

}  // namespace tilepipe::detail
