#include <algorithm>

#include <tilepipe/ops/experts/detail/layer.h>

namespace tilepipe::detail {
namespace {

// Hands out the parts of a workspace in order.
class WorkspaceCursor {
 public:
  explicit WorkspaceCursor(const void* address) : address_(bit_cast<u64>(address)) {}

  size_t used() const { return used_; }

  TensorRef vector(DType type, i64 length) {
    return {matrix(type, 1, length).data, type, {length}};
  }

  // Rows are whole lines of L2, so that no box of TMA straddles two.
  TensorRef matrix(DType type, i64 rows, i64 cols) {
    constexpr i64 kLineBytes = 128;
    const i64 pitch = round_up(cols, kLineBytes / size_of(type));
    const u64 start = address_ + used_;
    used_ += rows * pitch * size_of(type);
    return {bit_cast<void*>(start), type, {rows, cols}, {pitch, 1}};
  }

  GemmOperand operand(Format format, i64 rows, i64 cols) {
    const TensorRef values = matrix(format.element, rows, cols);
    if (format.is_plain()) return values;
    const i64 blocks = scale_shape(rows, cols, Fp8Block::k1x128)[1];
    return Fp8Ref{values, matrix(DType::kF32, blocks, rows).transposed()};
  }

 private:
  u64 address_;
  size_t used_ = 0;
};

}  // namespace

Format staged_format(DType wide, const GemmOperand& weights) {
  return weights.format().is_block_fp8() ? Format::fp8(Fp8Block::k1x128) : Format::plain(wide);
}

bool is_always_fused(const Experts& experts) {
  return experts.gate == Gate::kInterleaved && !experts.down.format().is_block_fp8();
}

LayerWorkspace LayerWorkspace::at(const void* address, const LayerSizes& sizes,
                                  const Experts& experts, DType wide) {
  const i64 choices = sizes.choices();
  WorkspaceCursor next(address);
  LayerWorkspace parts{next.vector(DType::kF32, 1),
                       next.vector(DType::kI32, sizes.experts),
                       next.vector(DType::kI32, choices),
                       next.vector(DType::kI32, choices),
                       next.vector(DType::kF32, choices),
                       next.operand(staged_format(wide, experts.up), choices, sizes.hidden),
                       next.operand(staged_format(wide, experts.down), choices, sizes.inner),
                       {},
                       {}};
  // The gate has read the sums before the second product writes its results.
  WorkspaceCursor again = next;
  if (!is_always_fused(experts)) parts.sums = next.matrix(DType::kF32, choices, 2 * sizes.inner);
  parts.results = again.matrix(wide, choices, sizes.hidden);
  parts.bytes = choices == 0 ? 0 : std::max(next.used(), again.used());
  return parts;
}

}  // namespace tilepipe::detail
