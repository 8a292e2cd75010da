#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <random>

#include <tilepipe/ops/formats/sparse/detail/checks.h>
#include <tilepipe/ops/formats/sparse/generators.h>

namespace tilepipe {
namespace {

absl::Status check_size(i64 m, i64 k, DType dtype, GroupConfig config) {
  TILEPIPE_RETURN_IF_ERROR(byte_size(dtype, {m, k}).status());
  return detail::check_whole_groups(k, dtype, config);
}

// `next` gives the values before pruning, in row-major order.
template <class Next>
absl::StatusOr<HostTensor> generate(i64 m, i64 k, DType dtype, GroupConfig config, bool transposed,
                                    Next next) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor matrix, HostTensor::zeros(dtype, {m, k}));
  std::array<double, 4> group{};
  for (i64 first = 0; first < matrix.size(); first += config.group) {
    for (int i = 0; i < config.group; ++i) group[i] = next();
    for (int i = 0; i < config.group; ++i) {
      int below = 0;
      for (int j = 0; j < config.group; ++j)
        below += (j < i ? group[j] <= group[i] : group[j] < group[i]) ? 1 : 0;
      if (below < config.group - config.kept) matrix.set(first + i, group[i]);
    }
  }
  if (transposed) return HostTensor::copy_of(matrix.view().transposed());
  return matrix;
}

// The standard fixes this engine's output, but not that of its distributions.
class Random {
 public:
  explicit Random(u64 key) : engine_(key) {}

  // By Box and Muller's transform, which gives two at a time.
  float normal() {
    has_spare_ = !has_spare_;
    if (!has_spare_) return spare_;
    const double radius = std::sqrt(-2 * std::log(1 - uniform()));
    const double angle = 2 * std::numbers::pi * uniform();
    spare_ = static_cast<float>(radius * std::sin(angle));
    return static_cast<float>(radius * std::cos(angle));
  }
  // `count` is at most 2^32, so the remainder's bias is below 2^-32.
  i64 below(i64 count) { return static_cast<i64>(engine_() % static_cast<u64>(count)); }

 private:
  double uniform() { return static_cast<double>(engine_() >> 11) * 0x1p-53; }

  std::mt19937_64 engine_;
  float spare_ = 0;
  bool has_spare_ = false;
};

// The least and the largest of the unbroken run of integers that the type holds.
std::pair<i64, i64> exact_integers(DType dtype) {
  if (is_float(dtype)) {
    const i64 limit = i64{2} << format_of(dtype).mantissa_bits;
    return {-limit, limit};
  }
  const i64 count = i64{1} << (8 * size_of(dtype));
  return dtype == DType::kU8 ? std::pair{i64{0}, count - 1} : std::pair{-count / 2, count / 2 - 1};
}

bool overflows(i64 value, DType dtype) {
  if (!is_float(dtype)) return value > exact_integers(dtype).second;
  // With the type's precision and a double's range, codes order as their values do.
  const FloatFormat format = format_of(dtype);
  const FloatFormat unbounded{11, format.mantissa_bits};
  const FloatParts parts = detail::decode(DType::kF64, bit_cast<u64>(static_cast<double>(value)));
  return unbounded.encode(parts, {}) > unbounded.encode(format.decode(format.largest()), {});
}

absl::StatusOr<DeviceTensor> on_device(const DeviceContext& device,
                                       const absl::StatusOr<HostTensor>& matrix) {
  TILEPIPE_RETURN_IF_ERROR(matrix.status());
  return device.upload(*matrix);
}

}  // namespace

absl::StatusOr<HostTensor> randn_semi_sparse(i64 m, i64 k, u64 key,
                                             const SemiSparseOptions& options) {
  const DType dtype = options.dtype.value_or(DType::kF16);
  TILEPIPE_ASSIGN_OR_RETURN(const GroupConfig config, get_group_config(dtype));
  TILEPIPE_RETURN_IF_ERROR(check_size(m, k, dtype, config));
  Random random(key);
  return generate(m, k, dtype, config, options.transposed, [&] { return random.normal(); });
}

absl::StatusOr<HostTensor> randint_semi_sparse(i64 m, i64 k, i64 low, i64 high, u64 key,
                                               const SemiSparseOptions& options) {
  const DType dtype = options.dtype.value_or(DType::kI32);
  TILEPIPE_ASSIGN_OR_RETURN(const GroupConfig config,
                            dtype == DType::kI32 ? GroupConfig{2, 4} : get_group_config(dtype));
  TILEPIPE_RETURN_IF_ERROR(check_size(m, k, dtype, config));
  if (low >= high) return bad_argument("low is %d and high is %d; low must be less", low, high);
  if (const auto [least, largest] = exact_integers(dtype); low < least || high - 1 > largest) {
    return bad_argument("the range is [%d, %d); %s holds every integer only from %d to %d", low,
                        high, name_of(dtype), least, largest);
  }
  Random random(key);
  return generate(m, k, dtype, config, options.transposed,
                  [&] { return static_cast<double>(low + random.below(high - low)); });
}

absl::StatusOr<HostTensor> arange_semi_sparse(i64 m, i64 k, const SemiSparseOptions& options) {
  const DType dtype = options.dtype.value_or(DType::kF16);
  TILEPIPE_ASSIGN_OR_RETURN(const GroupConfig config, get_group_config(dtype));
  TILEPIPE_RETURN_IF_ERROR(check_size(m, k, dtype, config));
  if (const i64 last = m * k - 1 - config.kept; last > 0 && overflows(last, dtype)) {
    return bad_argument("a matrix of %d x %d keeps the value %d, which overflows %s", m, k, last,
                        name_of(dtype));
  }
  i64 index = 0;
  return generate(m, k, dtype, config, options.transposed,
                  [&] { return static_cast<double>(index++); });
}

absl::StatusOr<DeviceTensor> randn_semi_sparse(const DeviceContext& device, i64 m, i64 k, u64 key,
                                               const SemiSparseOptions& options) {
  return on_device(device, randn_semi_sparse(m, k, key, options));
}

absl::StatusOr<DeviceTensor> randint_semi_sparse(const DeviceContext& device, i64 m, i64 k, i64 low,
                                                 i64 high, u64 key,
                                                 const SemiSparseOptions& options) {
  return on_device(device, randint_semi_sparse(m, k, low, high, key, options));
}

absl::StatusOr<DeviceTensor> arange_semi_sparse(const DeviceContext& device, i64 m, i64 k,
                                                const SemiSparseOptions& options) {
  return on_device(device, arange_semi_sparse(m, k, options));
}

}  // namespace tilepipe
