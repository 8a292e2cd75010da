#include "check.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <tilepipe/ops/gemm/reference.h>

namespace tilepipe::cli {
namespace {

// Beyond this many multiplications, the float64 product covers only some rows.
constexpr double kMaxCheckedWork = 0x1p35;
// No activation is steeper.
constexpr double kSteepest = 1.13;
// Relative to its input: a bias rounds once, and an activation is a series.
constexpr double kBiasError = 0x1p-23;
constexpr double kActivationError = 0x1p-20;

struct Rows {
  i64 expert;
  i64 begin;
  i64 end;
  i64 step;
};

std::vector<Rows> rows_to_check(const Product& product, i64 step) {
  std::vector<Rows> ranges;
  i64 expert = 0;
  i64 begin = 0;
  for (const i64 count : product.counts.value_or(std::vector{product.a.rows()})) {
    if (count > 0) ranges.push_back({expert, begin, begin + count, step});
    ++expert;
    begin += count;
  }
  return ranges;
}

absl::StatusOr<HostTensor> rows_of(const HostTensor& matrix, const Rows& rows) {
  TensorRef view = matrix.view().slice(0, rows.begin, rows.end);
  view.shape[0] = ceil_div(view.shape[0], rows.step);
  view.strides[0] *= rows.step;
  return HostTensor::copy_of(view);
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

// `value` is 1 without a gate.
double activated(Activation activation, double x, double value) {
  const double limit = GemmEpilogue{}.gate_limit;
  switch (activation) {
    case Activation::kNone: return x * value;
    case Activation::kRelu: return (x < 0 ? 0 : x) * value;
    case Activation::kGelu: return x / 2 * std::erfc(-x / std::numbers::sqrt2) * value;
    case Activation::kGeluTanh:
      return x * logistic(std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x)) * value;
    case Activation::kSilu: return x * logistic(x) * value;
    default:
      x = std::min(x, limit);
      return x * logistic(1.702 * x) * (std::clamp(value, -limit, limit) + 1);
  }
}

// The Euclidean norm of the finite numbers added.
class Norm {
 public:
  void add(long double x) { squares_ += std::isfinite(x) ? x * x : 0; }
  double get() const { return static_cast<double>(std::sqrt(squares_)); }

 private:
  long double squares_ = 0;
};

// The type whose way of summing the tensor cores use.
DType summed_as(const Product& product) {
  const Format b = product.b.format();
  const bool fp8 =
      b.kind == Format::Kind::kFp8Block || (size_of(b.element) == 1 && is_float(b.element));
  return fp8 ? DType::kE4m3 : DType::kBf16;
}

// The checked rows of D in float64, and how far a kernel may be from them before it rounds.
class Reference {
 public:
  absl::Status compute(const Product& product, const std::vector<Rows>& ranges,
                       const ProgressFunction& progress) {
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor a, product.a.values());
    for (const Rows& rows : ranges) {
      TILEPIPE_ASSIGN_OR_RETURN(const HostTensor left, rows_of(a, rows));
      TILEPIPE_ASSIGN_OR_RETURN(const HostTensor right, product.b.values_of_matrix(rows.expert));
      // For a result in float64, the bound is that of the sums alone.
      TILEPIPE_ASSIGN_OR_RETURN(const HostTensor wide, HostTensor::zeros(DType::kF64, {0, 0}));
      const auto show = [&](double share) {
        progress(std::lerp(rows.begin, rows.end, share) / static_cast<double>(ranges.back().end));
      };
      TILEPIPE_ASSIGN_OR_RETURN(const GemmCheck sums,
                                check_gemm(left, right, wide, summed_as(product), show));
      add(product, rows.expert, sums);
    }
    return absl::OkStatus();
  }

  const std::vector<double>& values() const { return values_; }

  double bound(DType output) const {
    const auto [rounding, least] = output == DType::kBf16  ? std::pair{0x1p-8, 0x1p-133}
                                   : output == DType::kF16 ? std::pair{0x1p-11, 0x1p-24}
                                                           : std::pair{0x1p-24, 0x1p-149};
    const double underflow = least * std::sqrt(static_cast<double>(values_.size()));
    return rounding + (norm_.get() == 0 ? 0 : (allowance_.get() + underflow) / norm_.get());
  }

 private:
  void add(const Product& product, i64 expert, const GemmCheck& sums) {
    const i64 n = product.b.rows();
    const i64 width = product.output_shape()[1];
    const bool gated = product.gate != Gate::kNone;
    const bool activates = gated || product.activation != Activation::kNone;
    const HostTensor* bias = product.bias ? product.bias->as<HostTensor>() : nullptr;
    Norm of_sums;
    Norm of_inputs;
    const auto input = [&](i64 row, i64 col) {
      double x = sums.expected.get(row * n + col);
      of_sums.add(x);
      if (bias != nullptr) x += bias->get((expert * n + col) % bias->size());
      of_inputs.add(x);
      return x;
    };
    double slope = activates ? kSteepest : 1;
    for (i64 row = 0; row < sums.expected.shape()[0]; ++row) {
      for (i64 col = 0; col < width; ++col) {
        const bool interleaved = product.gate == Gate::kInterleaved;
        const double x = input(row, interleaved ? 2 * col : col);
        const double value = gated ? input(row, interleaved ? 2 * col + 1 : width + col) : 1;
        norm_.add(values_.emplace_back(activated(product.activation, x, value)));
        if (gated && std::isfinite(x) && std::isfinite(value))
          slope = std::max(slope, std::hypot(kSteepest * (std::abs(value) + 1), x));
      }
    }
    const double steps = activates ? kActivationError : bias != nullptr ? kBiasError : 0;
    allowance_.add(slope * (sums.bound * of_sums.get() + steps * of_inputs.get()));
  }

  std::vector<double> values_;
  Norm norm_;
  Norm allowance_;
};

absl::StatusOr<double> error_of(const std::vector<double>& got,
                                const std::vector<double>& expected) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor x,
                            HostTensor::of(DType::kF64, {std::ssize(got)}, got));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor y,
                            HostTensor::of(DType::kF64, {std::ssize(expected)}, expected));
  return relative_error(x, y);
}

}  // namespace

absl::Status check(const Workbench& bench, const Product& given, const Product& multiplied,
                   const HostTensor& d) {
  const double work = static_cast<double>(d.size()) * static_cast<double>(given.a.cols());
  // Odd, so that the rows fall on every position in a tile.
  const i64 step = work <= kMaxCheckedWork ? 1 : static_cast<i64>(work / kMaxCheckedWork + 1) | 1;
  if (step > 1) absl::PrintF("checking one row in %d\n", step);
  const std::vector<Rows> ranges = rows_to_check(given, step);
  std::vector<double> got;
  for (const Rows& rows : ranges) {
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor part, rows_of(d, rows));
    for (i64 i = 0; i < part.size(); ++i) got.push_back(part.get(i));
  }

  Reference exact;
  TILEPIPE_RETURN_IF_ERROR(
      exact.compute(multiplied, ranges, bench.progress.begin("checking the kernel")));
  TILEPIPE_ASSIGN_OR_RETURN(const double error, error_of(got, exact.values()));
  double loss = 0;
  if (!given.a.is_copy_of(multiplied.a) || !given.b.is_copy_of(multiplied.b)) {
    Reference unconverted;
    TILEPIPE_RETURN_IF_ERROR(
        unconverted.compute(given, ranges, bench.progress.begin("checking the conversion")));
    TILEPIPE_ASSIGN_OR_RETURN(loss, error_of(exact.values(), unconverted.values()));
  }

  const double bound = exact.bound(d.dtype());
  absl::PrintF("kernel error: %.2e against float64 (bound %.2e)\n", error, bound);
  absl::PrintF("conversion loss: %.2e\n", loss);
  if (error <= bound) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat(
      "the check failed: the kernel's error is %.2e, and the bound is %.2e%s", error, bound,
      std::isinf(error) ? "; results that overflow need a wider --out-dtype" : ""));
}

}  // namespace tilepipe::cli
