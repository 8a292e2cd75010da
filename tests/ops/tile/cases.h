// The shapes that the tile operations are tested at, for both the host and the kernel.
#pragma once

#include <tilepipe/ops/autodiff/device/variable.h>

namespace tilepipe::testing {

// How an operand's tile is stored.
enum class Stored : u8 { kRows, kColumns, kSwizzled };

struct ProductCase {
  DType a;
  DType b;
  DType out;
  int m;
  int n;
  int k;
  Stored a_stored = Stored::kRows;
  Stored b_stored = Stored::kRows;
  bool in_registers = false;
};
inline constexpr ProductCase kProducts[] = {
    {DType::kF32, DType::kF32, DType::kF32, 32, 24, 12},
    {DType::kF64, DType::kF64, DType::kF64, 7, 5, 3, Stored::kColumns, Stored::kColumns, true},
    {DType::kF32, DType::kF16, DType::kF64, 6, 1, 8},
    {DType::kBf16, DType::kBf16, DType::kF32, 64, 32, 32, Stored::kSwizzled},
    {DType::kF16, DType::kF16, DType::kF16, 16, 48, 16, Stored::kColumns, Stored::kColumns},
    {DType::kF16, DType::kF16, DType::kF32, 19, 9, 21, Stored::kRows, Stored::kRows, true},
    {DType::kTf32, DType::kTf32, DType::kF32, 16, 17, 16}};

struct SystemCase {
  DType type;
  int n;
  int sides;
  bool lower;
};
inline constexpr SystemCase kSystems[] = {{DType::kF32, 2, 1, true},
                                          {DType::kF32, 32, 3, true},
                                          {DType::kF64, 10, 1, false},
                                          {DType::kF64, 37, 2, true}};

struct FftCase {
  DType type;
  int rows;
  int n;
};
inline constexpr FftCase kFfts[] = {
    {DType::kF32, 1, 4}, {DType::kF64, 2, 128}, {DType::kF32, 1, 256}, {DType::kF64, 1, 1024}};

// So that a thread's points fit its registers.
constexpr bool suits(FftCase fft, int threads) {
  return fft.n % threads == 0 && fft.n / threads <= 32;
}

inline constexpr int kMovedRows = 6;
inline constexpr int kMovedCols = 12;

enum class Family : u8 { kMove, kProduct, kSystem, kFft };

struct CaseParams {
  MatrixHandle matrices[6];
  Family family;
  int index;
  Coord origin;
  double alpha;
  double beta;
};

// What gradients_kernel.h does.
// clang-format off
enum class Step : u8 {
  kCube, kRatio, kSum, kMin, kMax, kRowSum, kRowMax, kFft, kIfft, kFactorLower, kFactorUpper,
  kMatmul, kSolveLower, kSolveUpper, kByLowerFactor, kByUpperFactor,
};
// clang-format on

struct StepParams {
  GlobalVariable<const double> a;
  GlobalVariable<const double> b;
  GlobalVariable<double> out;
  Step step;
};

}  // namespace tilepipe::testing
