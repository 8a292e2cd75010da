#include <algorithm>
#include <cstdlib>
#include <numeric>

#include <tilepipe/ops/gemm/detail/footprint.h>

namespace tilepipe::detail {
namespace {

// From a tensor's first byte to its last.
i64 reach_of(const TensorRef& tensor) {
  i64 elements = 1;
  for (int i = 0; i < tensor.rank(); ++i)
    elements += (tensor.shape[i] - 1) * std::abs(tensor.strides[i]);
  return elements * size_of(tensor.dtype);
}

// A view may repeat its elements.
double distinct_bytes(const TensorRef& tensor) {
  double bytes = size_of(tensor.dtype);
  for (int i = 0; i < tensor.rank(); ++i) {
    if (tensor.shape[i] == 0) return 0;
    if (tensor.strides[i] != 0) bytes *= static_cast<double>(tensor.shape[i]);
  }
  return std::min(bytes, static_cast<double>(reach_of(tensor)));
}

bool may_share_memory(const TensorRef& a, const TensorRef& b) {
  const i64 distance = reinterpret_cast<i64>(b.data) - reinterpret_cast<i64>(a.data);
  return distance < reach_of(a) && -distance < reach_of(b);
}

}  // namespace

absl::Status check_footprint(const GemmCall& call, const CheckedGemm& checked,
                             const BoundCall& bound, const Stream& stream) {
  const DeviceContext& device = stream.device();
  // A product that is repacked in pieces takes a launch for each.
  if (!device.info().simulated ||
      std::ranges::count_if(bound.launches, &BoundLaunch::persistent) != 1) {
    return absl::OkStatus();
  }
  const auto check_shares = [&](double of_a, double of_b, double of_d) {
    const double a = of_a * distinct_bytes(call.a.values);
    const double b = of_b * distinct_bytes(call.b.values);
    const double inputs = may_share_memory(call.a.values, call.b.values) ? std::max(a, b) : a + b;
    return device.check_launch_size(
        static_cast<u64>(inputs + of_d * distinct_bytes(call.d.values)));
  };
  absl::Status whole = check_shares(1, 1, 1);
  if (whole.ok() || call.groups == nullptr) return whole;

  // Padding and the matrices of empty experts stay untouched.
  TILEPIPE_ASSIGN_OR_RETURN(const bool capturing, stream.is_capturing());
  if (capturing) return absl::OkStatus();
  std::vector<i32> counts(static_cast<size_t>(call.groups->counts.cols()));
  TILEPIPE_RETURN_IF_ERROR(
      stream.read({reinterpret_cast<u8*>(counts.data()), counts.size() * sizeof(i32)},
                  call.groups->counts.data));
  const auto share = [](i64 part, i64 all) {
    return static_cast<double>(part) / static_cast<double>(std::max<i64>(all, 1));
  };
  const i64 groups = std::ssize(counts);
  const i64 total = std::accumulate(counts.begin(), counts.end(), i64{0});
  const double experts = share(groups - std::ranges::count(counts, 0), groups);
  const Groups::Layout layout = call.groups->layout;
  if (layout == Groups::Layout::kAlongK)
    return check_shares(share(total, checked.shape.k), share(total, checked.shape.k), experts);
  const double rows =
      share(total, checked.shape.m * (layout == Groups::Layout::kMasked ? groups : 1));
  return check_shares(rows, experts, rows);
}

}  // namespace tilepipe::detail
