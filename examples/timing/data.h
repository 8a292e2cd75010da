// The benchmark's tensors. Drawing and checking gigabytes on the host would take longer than the
// timing, so an input repeats a short random pattern, whose result is all that the host computes.
#pragma once

#include <algorithm>
#include <vector>

#include <tilepipe/runtime/device/context.h>

namespace tilepipe::timing {

// From a view's first element to past its last.
inline size_t span_bytes(const TensorRef& view) {
  i64 last = 0;
  for (int i = 0; i < view.rank(); ++i) last += (view.shape[i] - 1) * view.strides[i];
  return (last + 1) * size_of(view.dtype);
}

// Owns device memory, and hands out views of it.
class Arena {
 public:
  explicit Arena(Stream stream) : stream_(std::move(stream)) {}

  const Stream& stream() const { return stream_; }

  absl::StatusOr<TensorRef> allocate(DType type, const Extents& shape) {
    TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor tensor, stream_.device().allocate(type, shape));
    return tensors_.emplace_back(std::move(tensor)).view();
  }
  absl::StatusOr<TensorRef> upload(const HostTensor& host) { return repeat(host, host.shape()); }
  // The pattern's elements, over and over in row-major order.
  absl::StatusOr<TensorRef> repeat(const HostTensor& pattern, const Extents& shape) {
    TILEPIPE_ASSIGN_OR_RETURN(TensorRef view, allocate(pattern.dtype(), shape));
    const size_t total = span_bytes(view);
    size_t done = std::min(total, pattern.bytes().size());
    TILEPIPE_RETURN_IF_ERROR(stream_.device().write(view.data, pattern.bytes().first(done)));
    for (; done < total; done *= 2) {
      TILEPIPE_RETURN_IF_ERROR(stream_.copy(static_cast<u8*>(view.data) + done, view.data,
                                            std::min(done, total - done)));
    }
    return view;
  }

 private:
  Stream stream_;
  std::vector<DeviceTensor> tensors_;
};

inline absl::StatusOr<HostTensor> repeat_on_host(const HostTensor& pattern, const Extents& shape) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor whole, HostTensor::zeros(pattern.dtype(), shape));
  for (std::span<u8> rest = whole.bytes(); !rest.empty();) {
    const size_t count = std::min(rest.size(), pattern.bytes().size());
    std::copy_n(pattern.bytes().begin(), count, rest.begin());
    rest = rest.subspan(count);
  }
  return whole;
}

// A row-major copy of a view of device memory.
inline absl::StatusOr<HostTensor> download(const DeviceContext& device, TensorRef view) {
  const bool packed = view.strides == row_major_strides(view.shape);
  const Extents span{static_cast<i64>(span_bytes(view)) / size_of(view.dtype)};
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor stored,
                            HostTensor::zeros(view.dtype, packed ? view.shape : span));
  TILEPIPE_RETURN_IF_ERROR(device.read(stored.bytes(), view.data));
  if (packed) return stored;
  view.data = stored.view().data;
  return HostTensor::copy_of(view);
}

inline absl::Status wrong_unless_zero(i64 count, const char* what) {
  if (count == 0) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat("the result is wrong in %d %s", count, what));
}

// Whether `view` repeats the bytes of `pattern`.
inline absl::Status check_repeats(const DeviceContext& device, const TensorRef& view,
                                  const HostTensor& pattern) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor got, download(device, view));
  i64 wrong = 0;
  for (std::span<const u8> rest = got.bytes(); !rest.empty();) {
    const size_t count = std::min(rest.size(), pattern.bytes().size());
    wrong += std::equal(rest.data(), rest.data() + count, pattern.bytes().data()) ? 0 : 1;
    rest = rest.subspan(count);
  }
  return wrong_unless_zero(wrong, "bands of rows");
}

}  // namespace tilepipe::timing
