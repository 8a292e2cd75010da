// A copy of a kernel's outputs from before any trial.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include <tilepipe/runtime/device/context.h>

namespace tilepipe::detail {

// It touches only the outputs' own elements: what lies between a strided one's rows may be an
// input, or another stream's.
class SavedOutputs {
 public:
  using Contents = std::vector<HostTensor>;  // Each output's elements, in the order of memory.

  static absl::StatusOr<SavedOutputs> save(std::span<const TensorRef> outputs,
                                           const Stream& stream);

  absl::Status restore() const;
  // Sets every bit, which is NaN in each float type that has one.
  absl::Status poison() const;
  absl::StatusOr<Contents> read() const;

 private:
  struct Output {
    std::vector<u8*> runs;  // Stretches without a gap, all of one length.
    size_t run_bytes = 0;
    DeviceTensor copy;
  };

  explicit SavedOutputs(Stream stream) : stream_(std::move(stream)) {}
  absl::Status pack(const Output& output, const DeviceTensor& into) const;

  Stream stream_;
  std::vector<Output> outputs_;
};

// An error that names the first element of `actual` that is too far from `expected`.
absl::Status compare_outputs(const SavedOutputs::Contents& actual,
                             const SavedOutputs::Contents& expected,
                             std::optional<double> tolerance);

}  // namespace tilepipe::detail
