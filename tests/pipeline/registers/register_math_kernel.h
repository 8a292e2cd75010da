// Writes what the register-tile arithmetic and the approximate functions make of a 64 x 32 matrix.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

namespace tilepipe::testing {

struct RegisterMath {
  enum Plane : u8 { kLargest, kSum, kProduct, kEx2, kRcp, kRsqrt, kTanh, kPlanes };
  struct Params {
    GlobalMatrix<const float> x;
    GlobalMatrix<float> out;  // A batch for each plane.
  };
  struct Smem {};
  static constexpr BlockShape kShape{};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*none*/) {
    const int top = isa::warp_index() * kWarpRows;
    RegisterTile<float, 32> x;
    map(x, [&](float /*unset*/, Coord at) { return p.x(top + at.row, at.col).load(); });
    const auto write = [&](Plane plane, const auto&... how) {
      RegisterTile<float, 32> y = x;
      map(y, how...);
      map(y, [&](float value, Coord at) {
        return p.out(top + at.row, at.col, plane).store(value), value;
      });
    };
    write(kLargest, row_max(x), [](float /*own*/, float largest) { return largest; });
    write(kSum, row_sum(x), [](float /*own*/, float sum) { return sum; });
    write(kProduct, x, Times{});
    write(kEx2, [](float value, Coord /*at*/) { return isa::ex2_approx(value); });
    write(kRcp, [](float value, Coord /*at*/) { return isa::rcp_approx(value); });
    write(kRsqrt, [](float value, Coord /*at*/) { return isa::rsqrt_approx(isa::abs(value)); });
    write(kTanh, [](float value, Coord /*at*/) { return isa::tanh_approx(value); });
  }
};

}  // namespace tilepipe::testing
