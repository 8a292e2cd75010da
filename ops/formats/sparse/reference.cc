#include <algorithm>
#include <array>
#include <cstring>

#include <tilepipe/ops/formats/sparse/detail/checks.h>
#include <tilepipe/ops/formats/sparse/reference.h>

namespace tilepipe {
namespace {

// The sizes of one type's groups. A code names two quarters of a group's bytes.
struct Sizes {
  int element_bytes;
  int group = sparse_group(element_bytes);
  i64 quarter_bytes = group * element_bytes / 4;
};

// An integer that orders as the element's magnitude does, and is 0 only for a zero.
i64 magnitude_at(const HostTensor& tensor, i64 index) {
  const int width = size_of(tensor.dtype());
  u32 bits = 0;
  std::memcpy(&bits, &tensor.bytes()[index * width], width);
  if (is_float(tensor.dtype())) return bits & ((1U << (8 * width - 1)) - 1);
  return tensor.dtype() == DType::kI8 ? std::abs(static_cast<i8>(bits)) : i64{bits};
}

// The code of the group from element `first`, or nothing if it is overfull.
std::optional<u32> code_of(const HostTensor& dense, i64 first, int group) {
  std::array<u32, 4> nonzero{};
  size_t count = 0;
  for (int i = 0; i < group; ++i) {
    if (magnitude_at(dense, first + i) != 0) nonzero[count++] = i;
  }
  if (static_cast<int>(count) > group / 2) return std::nullopt;
  if (group == 2) return count == 1 && nonzero[0] == 0 ? 0x4 : 0xe;
  if (count == 2) return nonzero[0] + 4 * nonzero[1];
  // A lone nonzero in the left half pairs with position 2, and anything else takes the right half.
  return count == 1 && nonzero[0] < 2 ? nonzero[0] + 4 * 2 : 0xe;
}

}  // namespace

absl::StatusOr<HostSparse> reference_compress(const HostTensor& dense,
                                              std::optional<DType> meta_dtype) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_dense("dense", dense.view()));
  const DType word = meta_dtype.value_or(default_meta_dtype(dense.dtype()));
  const i64 rows = dense.shape()[0];
  const i64 k = dense.shape()[1];
  TILEPIPE_ASSIGN_OR_RETURN(const i64 words, detail::meta_cols(dense.dtype(), word, k));
  HostSparse result;
  TILEPIPE_ASSIGN_OR_RETURN(result.values, HostTensor::zeros(dense.dtype(), {rows, k / 2}));
  TILEPIPE_ASSIGN_OR_RETURN(result.meta, HostTensor::zeros(word, {rows, words}));
  std::ranges::fill(result.meta.bytes(), static_cast<u8>(kEmptyCodes));

  const Sizes sizes{size_of(dense.dtype())};
  const i64 groups = k / sizes.group;
  u8* kept = result.values.bytes().data();
  for (i64 index = 0; index < rows * groups; ++index) {
    const i64 row = index / groups;
    const i64 group = index % groups;
    const std::optional<u32> code = code_of(dense, index * sizes.group, sizes.group);
    if (!code) return detail::refusal({row, group, sizes.group, false});
    for (const u32 quarter : {*code & 3, *code >> 2}) {
      kept = std::copy_n(&dense.bytes()[(4 * index + quarter) * sizes.quarter_bytes],
                         sizes.quarter_bytes, kept);
    }
    u8& pair = result.meta.bytes()[row * words * size_of(word) + group / 2];
    pair = static_cast<u8>(group % 2 == 0 ? (pair & 0xf0) | *code : (pair & 0x0f) | *code << 4);
  }
  return result;
}

absl::StatusOr<HostTensor> decompress(const HostTensor& values, const HostTensor& meta) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_natural("matrix", {values.view(), meta.view()}));
  const Sizes sizes{size_of(values.dtype())};
  const i64 rows = values.shape()[0];
  const i64 k = 2 * values.shape()[1];
  const i64 groups = k / sizes.group;
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor dense, HostTensor::zeros(values.dtype(), {rows, k}));
  const u8* kept = values.bytes().data();
  for (i64 index = 0; index < rows * groups; ++index) {
    const u32 code = detail::code_at(meta, index / groups, index % groups);
    if (!is_legal_code(code, sizes.element_bytes))
      return detail::refusal({index / groups, index % groups, sizes.group, true});
    for (const u32 quarter : {code & 3, code >> 2}) {
      std::copy_n(kept, sizes.quarter_bytes,
                  &dense.bytes()[(4 * index + quarter) * sizes.quarter_bytes]);
      kept += sizes.quarter_bytes;
    }
  }
  return dense;
}

absl::StatusOr<HostTensor> reference_prune(const HostTensor& dense) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_dense("dense", dense.view()));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor pruned, HostTensor::copy_of(dense.view()));
  const Sizes sizes{size_of(dense.dtype())};
  for (i64 first = 0; first < dense.size(); first += sizes.group) {
    // Largest first, and among equals the lowest position.
    std::array<std::pair<i64, int>, 4> order{{{1, 0}, {1, 0}, {1, 0}, {1, 0}}};
    for (int i = 0; i < sizes.group; ++i) order[i] = {-magnitude_at(dense, first + i), i};
    std::ranges::sort(order);
    for (int rank = sizes.group / 2; rank < sizes.group && order[rank].first != 0; ++rank) {
      std::fill_n(&pruned.bytes()[(first + order[rank].second) * sizes.element_bytes],
                  sizes.element_bytes, 0);
    }
  }
  return pruned;
}

}  // namespace tilepipe
