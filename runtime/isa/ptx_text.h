// Builds an instruction's name at compile time, so that one `asm` statement serves all its types.
#pragma once

#include <tilepipe/layout/base.h>
#include <tilepipe/layout/element_types.h>
#include <tilepipe/runtime/isa/operands.h>

namespace tilepipe::isa::detail {

constexpr const char* ptx_name(DType type) {
  switch (type) {
    case DType::kF32: return "f32";
    case DType::kTf32: return "tf32";
    case DType::kF16: return "f16";
    case DType::kBf16: return "bf16";
    case DType::kE4m3: return "e4m3";
    case DType::kE5m2: return "e5m2";
    case DType::kE3m2: return "e3m2";
    case DType::kE2m3: return "e2m3";
    case DType::kE2m1: return "e2m1";
    case DType::kUe4m3: return "ue4m3";
    case DType::kUe8m0: return "ue8m0";
    case DType::kI8: return "s8";
    case DType::kU8: return "u8";
    case DType::kI32: return "s32";
    default: return "unsupported";
  }
}

constexpr const char* ptx_name(MmaKind kind) {
  const char* const names[] = {"f16", "f8f6f4", "mxf8f6f4", "mxf4", "mxf4nvf4"};
  return names[static_cast<int>(kind)];
}

struct Text {
  char chars[128] = {};
  int length = 0;

  constexpr Text operator+(const char* more) const {
    Text result = *this;
    while (*more != '\0') result.chars[result.length++] = *more++;
    return result;
  }
  constexpr Text operator+(int number) const {
    const char digit[] = {static_cast<char>('0' + number % 10), '\0'};
    return (number >= 10 ? *this + number / 10 : *this) + digit;
  }
  constexpr Text operator+(DType type) const { return *this + "." + ptx_name(type); }
};

// The "C" constraint of `asm` takes a constant array of char, and nothing else.
template <Text T, class = tilepipe::detail::IndicesBelow<T.length>> struct Spelled;
template <Text T, int... I> struct Spelled<T, tilepipe::detail::Indices<I...>> {
  static constexpr char kChars[] = {T.chars[I]..., '\0'};
};

}  // namespace tilepipe::isa::detail
