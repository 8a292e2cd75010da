// A tensor on the host, as a file stores it or as a kernel multiplies it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>

#include <tilepipe/ops/quantize/quantize.h>
#include <tilepipe/ops/sparse/format.h>

#include "format.h"

namespace tilepipe::cli {

// It never changes, so copies share their data.
class Operand {
 public:
  using Parts = std::variant<HostTensor, HostFp8, HostMicro, HostSparse>;

  explicit Operand(Parts parts) : parts_(std::make_shared<const Parts>(std::move(parts))) {}

  // Null unless it is held in that way.
  template <class T> const T* as() const { return std::get_if<T>(parts_.get()); }
  bool is_copy_of(const Operand& other) const { return parts_ == other.parts_; }

  Format format() const;
  // Of the numbers that it stands for.
  Extents shape() const;
  i64 rows() const { return shape().end()[-2]; }
  i64 cols() const { return shape().back(); }
  // "[768, 3072] f32"
  std::string describe() const;

  // The numbers that it stands for, exactly.
  absl::StatusOr<HostTensor> values() const;
  // Those of one matrix of [E, N, K], which may be too large to expand whole. [N, K] has only one.
  absl::StatusOr<HostTensor> values_of_matrix(i64 index) const;

 private:
  std::shared_ptr<const Parts> parts_;
};

// With the last two dimensions exchanged.
absl::StatusOr<Operand> transposed(const Operand& operand);

// The tensor of an operand that a function has made, or that function's error.
template <class T> absl::StatusOr<Operand> operand_of(absl::StatusOr<T> parts) {
  TILEPIPE_RETURN_IF_ERROR(parts.status());
  return Operand(*std::move(parts));
}

}  // namespace tilepipe::cli
