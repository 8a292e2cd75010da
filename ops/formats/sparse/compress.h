// The 2:4 conversions on a device, for matrices with any strides.
//
//   TILEPIPE_RETURN_IF_ERROR(prune(weight, weight, stream));  // Only this call drops values.
//   TILEPIPE_ASSIGN_OR_RETURN(SparseTensor sparse, compress(weight, stream));
//
// Only the data can tell whether a matrix is 2:4. So the calls that return a tensor allocate it,
// wait, and give the verdict. Those that take their outputs neither allocate nor wait, and leave
// the verdict in a `SparseErrorWord`.
#pragma once

#include <optional>
#include <vector>

#include <tilepipe/ops/formats/sparse/format.h>
#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe {

// Eight bytes of device memory, in which kernels keep the first offending row and group. A fault
// stays until `check` reports it, so one word can serve many calls and a captured graph.
class SparseErrorWord {
 public:
  static absl::StatusOr<SparseErrorWord> create(const DeviceContext& device);

  // Waits for the device's work, gives the fault if there was one, and clears it.
  absl::Status check() const;
  // The same where only this stream has used the word. It waits for no other.
  absl::Status check(const Stream& stream) const;

  const DeviceBuffer& buffer() const { return word_; }

 private:
  explicit SparseErrorWord(DeviceBuffer word) : word_(std::move(word)) {}

  DeviceBuffer word_;
};

struct CompressOptions {
  // By default `default_meta_dtype`, or the type of the output that is given.
  std::optional<DType> meta_dtype = std::nullopt;
  // The rows and columns of one block, which never change the result: by default 16 and 1024, or
  // less for a small matrix. `block_k` is a multiple of 32, and block_m * block_k / 32 at most
  // 1024.
  std::optional<int> block_m = std::nullopt;
  std::optional<int> block_k = std::nullopt;
};

// Refuses the first group, in row-major order, with too many nonzeros. -0 counts as zero.
absl::StatusOr<SparseTensor> compress(const TensorRef& dense, const Stream& stream,
                                      const CompressOptions& options = {});
// Such a group also gets an illegal code in `out`.
absl::Status compress(const TensorRef& dense, const SparseRef& out, const SparseErrorWord& errors,
                      const Stream& stream, const CompressOptions& options = {});

// Refuses the first illegal code.
absl::StatusOr<DeviceTensor> decompress(const SparseRef& matrix, const Stream& stream);
absl::Status decompress(const SparseRef& matrix, const TensorRef& out,
                        const SparseErrorWord& errors, const Stream& stream);

// Keeps the larger half of each group, as `reference_prune` does. `out` may be `dense` itself. It
// does not wait.
absl::Status prune(const TensorRef& dense, const TensorRef& out, const Stream& stream);

// Waits, and refuses the first illegal code. Products trust their metadata, so check any that came
// from elsewhere.
absl::Status check_metadata(const SparseRef& matrix, const Stream& stream);

// The same check, and the metadata in the order of the tensor cores' registers, for
// `SparseRef::packed_meta`. That order may change between releases, so do not store it.
absl::StatusOr<DeviceTensor> pack_metadata(const SparseRef& matrix, const Stream& stream);

namespace detail {

// Every kernel that these calls launch for elements of this size.
std::vector<KernelSpec> sparse_conversion_kernels(int element_bytes);

}  // namespace detail
}  // namespace tilepipe
