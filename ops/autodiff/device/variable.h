// `GlobalVariable`: a matrix and its gradient as a member of `Params`, so that a kernel and its
// adjoint can take the same ones. The host fills it with `bind` from ../variable.h.
//
//   struct Params { GlobalVariable<const float> x; GlobalVariable<float> y; };
#pragma once

#include <tilepipe/ops/tile/device/numbers.h>
#include <tilepipe/pipeline/load/matrix_io.h>

namespace tilepipe {

// `T` is const for an input. The gradient of a type narrower than float is float by default.
template <class T, class Gradient = detail::Wide<detail::Mutable<T>>> struct GlobalVariable {
  GlobalMatrix<T> value;
  // Of a constant it has no elements, so tiles read zeros from it and write nothing.
  GlobalMatrix<Gradient> gradient;
};

}  // namespace tilepipe
