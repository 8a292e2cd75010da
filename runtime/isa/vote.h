// Votes and reductions over the lanes of a warp. All 32 lanes must call the same function, and all
// get the same result.
//
//   if (isa::vote_any(new_max > old_max)) rescale();
//   u32 total = isa::redux<Combine::kAdd>(count);
#pragma once

#include <tilepipe/runtime/isa/combine.h>
#include <tilepipe/runtime/isa/ptx_text.h>
#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe::isa {
namespace detail {

#if TILEPIPE_GPU
constexpr Text redux_name(Combine op, bool is_signed) {
  const char* const ops[] = {"add", "min", "max", "and", "or", "xor"};
  return Text{} + "redux.sync." + ops[static_cast<int>(op)] +
         (op > Combine::kMax ? ".b32"
          : is_signed        ? ".s32"
                             : ".u32");
}
#else
constexpr WarpOp redux_op(Combine op, bool is_signed) {
  switch (op) {
    case Combine::kAdd: return WarpOp::kAdd;
    case Combine::kMin: return is_signed ? WarpOp::kSignedMin : WarpOp::kMin;
    case Combine::kMax: return is_signed ? WarpOp::kSignedMax : WarpOp::kMax;
    case Combine::kAnd: return WarpOp::kAnd;
    case Combine::kOr: return WarpOp::kOr;
    default: return WarpOp::kXor;
  }
}
#endif

}  // namespace detail

// Whether `holds` is true in some lane of the warp.
TILEPIPE_DEVICE bool vote_any(bool holds, Site site = Site::here()) {
#if TILEPIPE_GPU
  return __any_sync(~0U, holds) != 0;
#else
  return detail::simulator().across_warp(detail::WarpOp::kAny, holds ? 1 : 0, site) != 0;
#endif
}

// Whether `holds` is true in every lane of the warp.
TILEPIPE_DEVICE bool vote_all(bool holds, Site site = Site::here()) {
#if TILEPIPE_GPU
  return __all_sync(~0U, holds) != 0;
#else
  return detail::simulator().across_warp(detail::WarpOp::kAll, holds ? 1 : 0, site) != 0;
#endif
}

// Bit l is `holds` of lane l.
TILEPIPE_DEVICE u32 vote_ballot(bool holds, Site site = Site::here()) {
#if TILEPIPE_GPU
  return __ballot_sync(~0U, holds);
#else
  return detail::simulator().across_warp(detail::WarpOp::kBallot, holds ? 1 : 0, site);
#endif
}

// The values of all 32 lanes, combined. T is i32 or u32, and a sum wraps.
template <Combine Op, class T> TILEPIPE_DEVICE T redux(T value, Site site = Site::here()) {
  constexpr bool kSigned = tilepipe::detail::kSame<T, i32>;
  static_assert(kSigned || tilepipe::detail::kSame<T, u32>,
                "redux takes i32 or u32: reduce other types with shfl_xor.");
#if TILEPIPE_GPU
  asm volatile("%1 %0, %0, 0xffffffff;"
               : "+r"(value)
               : "C"(detail::Spelled<detail::redux_name(Op, kSigned)>::kChars));
  return value;
#else
  return static_cast<T>(detail::simulator().across_warp(detail::redux_op(Op, kSigned),
                                                        static_cast<u32>(value), site));
#endif
}

}  // namespace tilepipe::isa
