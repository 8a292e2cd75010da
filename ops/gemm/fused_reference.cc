#include <algorithm>
#include <cmath>
#include <numbers>

#include <tilepipe/ops/formats/affine/reference.h>
#include <tilepipe/ops/gemm/detail/error_bound.h>
#include <tilepipe/ops/gemm/detail/fusion.h>
#include <tilepipe/ops/gemm/fused_reference.h>
#include <tilepipe/runtime/device/detail/float_environment.h>

namespace tilepipe {
namespace {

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

std::vector<Rows> rows_to_check(const HostProduct& product, i64 step) {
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
double activated(Activation activation, double limit, double x, double value) {
  x = std::min(x, limit);
  value = std::clamp(value, -limit, limit);
  switch (activation) {
    case Activation::kNone: return x * value;
    case Activation::kRelu: return (x < 0 ? 0 : x) * value;
    case Activation::kGelu: return x / 2 * std::erfc(-x / std::numbers::sqrt2) * value;
    case Activation::kGeluTanh:
      return x * logistic(std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x)) * value;
    case Activation::kSilu: return x * logistic(x) * value;
    case Activation::kClampedSwiglu: return x * logistic(1.702 * x) * (value + 1);
  }
  return NAN;
}

// The Euclidean norm of the finite numbers added.
class Norm {
 public:
  void add(long double x) { squares_ += std::isfinite(x) ? x * x : 0; }
  double get() const { return static_cast<double>(std::sqrt(squares_)); }

 private:
  long double squares_ = 0;
};

// Whether a kernel turns the weights into the tokens' 16-bit type, which rounds them.
bool unpacks(const HostProduct& product) {
  const auto [a, b] = std::pair(product.a.format(), product.b.format());
  return (b.is_affine() || b.is_block_fp8()) &&
         (a == Format::plain(DType::kBf16) || a == Format::plain(DType::kF16));
}

// The type whose way of summing the tensor cores use.
DType summed_as(const HostProduct& product) {
  const Format b = product.b.format();
  const bool fp8 =
      !b.is_microscaled() && !unpacks(product) && size_of(b.element) == 1 && is_float(b.element);
  return fp8 ? DType::kE4m3 : DType::kBf16;
}

// The checked rows of D in float64, and how far a kernel may be from them before it rounds.
class Reference {
 public:
  absl::Status compute(const HostProduct& product, const std::vector<Rows>& ranges,
                       const ProgressFunction& progress) {
    TILEPIPE_ASSIGN_OR_RETURN(const bool limited,
                              detail::is_gate_limited({.activation = product.activation,
                                                       .gate = product.gate,
                                                       .gate_limit = product.gate_limit,
                                                       .limit_gate = product.limit_gate}));
    if (limited) limit_ = product.gate_limit;
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor a, product.a.dequantized());
    for (const Rows& rows : ranges) {
      TILEPIPE_ASSIGN_OR_RETURN(const HostTensor left, rows_of(a, rows));
      TILEPIPE_ASSIGN_OR_RETURN(const HostOperand weights, product.b.matrix(rows.expert));
      TILEPIPE_ASSIGN_OR_RETURN(const HostTensor right,
                                unpacks(product) ? reference_unpack(weights.view().as_affine(),
                                                                    product.a.format().element)
                                                 : weights.dequantized());
      const auto show = [&](double share) {
        if (progress)
          progress(std::lerp(rows.begin, rows.end, share) / static_cast<double>(ranges.back().end));
      };
      TILEPIPE_ASSIGN_OR_RETURN(const HostTensor sums, reference_gemm(left, right, show));
      add(product, rows.expert, sums,
          detail::summing_allowance(left, right, sums, summed_as(product)));
    }
    return absl::OkStatus();
  }

  const std::vector<double>& values() const { return values_; }
  double allowance() const { return allowance_.get(); }

 private:
  void add(const HostProduct& product, i64 expert, const HostTensor& sums, double of_summing) {
    const i64 n = product.b.rows();
    const i64 width = product.output_shape()[1];
    const bool gated = product.gate != Gate::kNone;
    const bool activates = gated || product.activation != Activation::kNone;
    const HostTensor* bias = product.bias ? product.bias->as<HostTensor>() : nullptr;
    Norm of_inputs;
    const auto input = [&](i64 row, i64 col) {
      double x = sums.get(row * n + col);
      if (bias != nullptr) x += bias->get((expert * n + col) % bias->size());
      of_inputs.add(x);
      return x;
    };
    double slope = activates ? kSteepest : 1;
    for (i64 row = 0; row < sums.shape()[0]; ++row) {
      for (i64 col = 0; col < width; ++col) {
        const bool interleaved = product.gate == Gate::kInterleaved;
        const double x = input(row, interleaved ? 2 * col : col);
        const double value = gated ? input(row, interleaved ? 2 * col + 1 : width + col) : 1;
        values_.push_back(activated(product.activation, limit_, x, value));
        if (gated && std::isfinite(x) && std::isfinite(value))
          slope = std::max(slope, std::hypot(kSteepest * (std::abs(value) + 1), x));
      }
    }
    const double steps = activates ? kActivationError : bias != nullptr ? kBiasError : 0;
    allowance_.add(slope * (of_summing + steps * of_inputs.get()));
  }

  double limit_ = HUGE_VAL;
  std::vector<double> values_;
  Norm allowance_;
};

absl::Status check_operands(const HostProduct& product) {
  const Extents a = product.a.shape();
  const Extents b = product.b.shape();
  const i64 experts = product.counts ? std::ssize(*product.counts) : 1;
  if (a.size() != 2 || b.size() != (product.counts ? 3 : 2) || a.back() != b.back() ||
      (product.counts && b[0] != experts)) {
    return bad_argument("a is %s and b is %s; they must be [M, K] and [%sN, K]", to_string(a),
                        to_string(b), product.counts ? absl::StrFormat("%d, ", experts) : "");
  }
  i64 rows_left = a[0];
  for (const i64 count : product.counts.value_or(std::vector<i64>{})) {
    if (count < 0 || count > rows_left)
      return bad_argument("a count is %d; it must be 0 to the %d rows of a that are left", count,
                          rows_left);
    rows_left -= count;
  }
  const i64 n = product.b.rows();
  if (const auto& bias = product.bias;
      bias && (bias->as<HostTensor>() == nullptr ||
               (bias->shape() != Extents{n} && bias->shape() != Extents{experts, n}))) {
    return bad_argument("bias is %s; it must be plain, and [%d] or [%d, %d]", to_string(*bias), n,
                        experts, n);
  }
  return absl::OkStatus();
}

// A row that was given with an infinity or a NaN has no finite result to lose.
absl::Status check_still_finite(const std::string& name, const HostOperand& given,
                                const HostOperand& converted, i64 rows) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor before, given.dequantized());
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor after, converted.dequantized());
  const i64 cols = given.cols();
  const auto finite_cols = [cols](const HostTensor& matrix, i64 row) {
    i64 col = 0;
    while (col < cols && std::isfinite(matrix.get(row * cols + col))) ++col;
    return col;
  };
  for (i64 row = 0; row < rows; ++row) {
    const i64 col = finite_cols(after, row);
    if (col == cols || finite_cols(before, row) < cols) continue;
    return absl::AbortedError(absl::StrFormat(
        "%s has %g at row %d, column %d, which as %s became %g; it needs a format with more range",
        name, before.get(row * cols + col), row, col, name_of(converted.format()),
        after.get(row * cols + col)));
  }
  return absl::OkStatus();
}

absl::Status check_shapes(const HostProduct& product, const HostTensor& d) {
  TILEPIPE_RETURN_IF_ERROR(check_operands(product));
  if (d.shape() != product.output_shape() || !is_float(d.dtype()) || size_of(d.dtype()) < 2) {
    return bad_argument("d is %s %s; it must be %s, of floats with at least 16 bits",
                        to_string(d.shape()), name_of(d.dtype()),
                        to_string(product.output_shape()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<GemmCheck> check_gemm(const HostProduct& product, const HostTensor& d, i64 row_step,
                                     const ProgressFunction& progress) {
  if (row_step < 1) return bad_argument("row_step is %d; it must be positive", row_step);
  TILEPIPE_RETURN_IF_ERROR(check_shapes(product, d));
  const std::vector<Rows> ranges = rows_to_check(product, row_step);
  const detail::DefaultFloatEnvironment environment;
  Reference reference;
  TILEPIPE_RETURN_IF_ERROR(reference.compute(product, ranges, progress));

  Extents shape{0, d.shape()[1]};
  std::vector<double> values;
  for (const Rows& rows : ranges) {
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor part, rows_of(d, rows));
    shape[0] += part.shape()[0];
    for (i64 i = 0; i < part.size(); ++i) values.push_back(part.get(i));
  }
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor got, HostTensor::of(DType::kF64, shape, values));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor expected,
                            HostTensor::of(DType::kF64, shape, reference.values()));
  return detail::judge(got, std::move(expected), reference.allowance(), d.dtype());
}

absl::Status check_conversion(const HostProduct& given, const HostProduct& multiplied) {
  TILEPIPE_RETURN_IF_ERROR(check_operands(given));
  if (given.a.shape() != multiplied.a.shape() || given.b.shape() != multiplied.b.shape()) {
    return bad_argument(
        "a and b are given as %s and %s, and multiplied as %s and %s; a conversion keeps the "
        "shapes",
        to_string(given.a), to_string(given.b), to_string(multiplied.a), to_string(multiplied.b));
  }
  const std::vector<Rows> ranges = rows_to_check(given, 1);
  if (ranges.empty()) return absl::OkStatus();
  if (!given.a.is_copy_of(multiplied.a))
    TILEPIPE_RETURN_IF_ERROR(check_still_finite("a", given.a, multiplied.a, ranges.back().end));
  if (given.b.is_copy_of(multiplied.b)) return absl::OkStatus();
  for (const Rows& rows : ranges) {
    TILEPIPE_ASSIGN_OR_RETURN(const HostOperand before, given.b.matrix(rows.expert));
    TILEPIPE_ASSIGN_OR_RETURN(const HostOperand after, multiplied.b.matrix(rows.expert));
    const std::string name = given.counts ? absl::StrFormat("b[%d]", rows.expert) : "b";
    TILEPIPE_RETURN_IF_ERROR(check_still_finite(name, before, after, before.rows()));
  }
  return absl::OkStatus();
}

}  // namespace tilepipe
