#include <algorithm>
#include <bit>
#include <numeric>

#include <tilepipe/ops/detail/stored_format.h>
#include <tilepipe/ops/formats/stored/detail/stored_weight.h>
#include <tilepipe/pipeline/load/bind.h>

namespace tilepipe::detail::stored {
namespace {

using enum DType;
using enum Role;

i64 count_of(const Extents& shape) { return byte_size(kU8, shape).value_or(0); }
bool is_eight_bit_float(DType type) { return type == kE4m3 || type == kE5m2; }

// The size of `blocks` blocks that cover `length`, if the two leave no doubt. 0 is all.
std::optional<int> only_block(i64 length, i64 blocks) {
  if (blocks == 1) return 0;
  if (blocks < 1 || blocks > length) return std::nullopt;
  const auto power = static_cast<i64>(std::bit_ceil(static_cast<u64>(ceil_div(length, blocks))));
  const bool even = length % blocks == 0;
  if (ceil_div(length, power) != blocks)
    return even ? std::optional<int>(length / blocks) : std::nullopt;
  return !even || length / blocks == power ? std::optional<int>(power) : std::nullopt;
}

class Recogniser {
 public:
  Recogniser(const TensorFile& file, const ModelConfig& config, const Companions& parts,
             const TensorRef& values)
      : file_(file),
        config_(config),
        parts_(parts),
        values_(values),
        weight_{parts, values.shape, Format::plain(values.dtype)} {}

  absl::StatusOr<StoredWeight> run() && {
    if (!is_narrow(values_) && !parts_.has(kMeta) && config_.is_uncompressed()) return weight_;
    TILEPIPE_RETURN_IF_ERROR(check_companions());
    if (parts_.has(kOwnFormat) || (parts_.has(kScales) && is_narrow(values_))) {
      absl::StatusOr<Statement> says = config_.statement_for(file_, parts_);
      TILEPIPE_RETURN_IF_ERROR(in_context(file_.describe(parts_.values), says.status()));
      says_ = *std::move(says);
    }
    TILEPIPE_RETURN_IF_ERROR(parts_.has(kMeta)     ? sparse()
                             : parts_.has(kScales) ? scaled()
                                                   : unscaled());
    TILEPIPE_RETURN_IF_ERROR(check_own_format());
    return weight_;
  }

 private:
  absl::Status refuse(const std::string& why) const {
    return absl::UnimplementedError(file_.describe(parts_.values) + " " + why);
  }
  absl::Status refuse_parts(const std::vector<std::string>& names) const {
    return refuse("is quantised with " + quoted(names) + ", in a way that tilepipe does not know");
  }
  absl::Status allow_only(std::initializer_list<Role> roles) const {
    std::vector<std::string> others;
    for (const auto& [role, name] : parts_.known) {
      if (role < kInputScale && std::ranges::count(roles, role) == 0) others.push_back(name);
    }
    return others.empty() ? absl::OkStatus() : refuse_parts(others);
  }

  absl::Status check_companions() const {
    std::vector<std::string> all = parts_.tensors();
    all.erase(all.begin());
    if (const auto index = file_.missing_index()) {
      std::vector<std::string> elsewhere;
      for (const std::string& name : parts_.tensors()) {
        if (file_.path_of(name) != file_.path()) elsewhere.push_back(name);
      }
      if (!elsewhere.empty()) {
        return absl::NotFoundError(
            absl::StrFormat("%s needs %s from another shard, and the index '%s' is missing",
                            file_.describe(parts_.values), quoted(elsewhere), *index));
      }
    }
    if (!parts_.unknown.empty()) return refuse_parts(all);
    for (const auto& [role, name] : parts_.known)
      TILEPIPE_RETURN_IF_ERROR(file_.header_of(name).status());
    return absl::OkStatus();
  }

  // A name leaves open the type of 2:4 values, of FP8 and of float scales.
  absl::Status check_own_format() const {
    if (!says_.own_format) return absl::OkStatus();
    const auto kind = [](Format of) {
      if (of.two_of_four) return Format::sparse(kBf16);
      if (of.is_affine()) of = Format::affine(of.element, of.scale_block);
      if (of.element == kE5m2) of.element = kE4m3;
      return of;
    };
    if (kind(*says_.own_format) == kind(weight_.format) && says_.columns == weight_.shape.back())
      return absl::OkStatus();
    return bad_argument("%s is %s of the shape %s, but %s says %s with %d columns",
                        file_.describe(parts_.values), name_of(weight_.format),
                        to_string(weight_.shape), says_.source, name_of(*says_.own_format),
                        says_.columns);
  }

  absl::Status sparse() {
    TILEPIPE_RETURN_IF_ERROR(allow_only({kMeta}));
    TILEPIPE_RETURN_IF_ERROR(check_version(file_, kSparseName));
    weight_.format = Format::sparse(values_.dtype);
    weight_.shape.back() *= 2;
    if (!file_.metadata().contains(kFormatKey) && !says_.own_format) {
      weight_.warning = file_.describe(parts_.values) +
                        " does not state the order of its 2:4 metadata, and is read in tilepipe's. "
                        "PyTorch's has the same shape in another order, and gives wrong values: "
                        "save such a matrix dense, and compress that";
    }
    return absl::OkStatus();
  }

  absl::Status unscaled() const {
    TILEPIPE_RETURN_IF_ERROR(allow_only({}));
    const std::string& values = parts_.values;
    const std::string stated = metadata_or(file_, kFormatKey, "");
    const std::string wanted =
        parts_.in_blocks        ? values.substr(0, values.rfind("blocks")) + "scales"
        : parts_.of_torchao     ? values.substr(0, values.rfind("qdata")) + "scale"
        : stated == kSparseName ? values + "_meta"
        : stated == kFp8Name    ? values + "_scale_inv"
                                : parts_.name + "_scale";
    if (values == "weight" && !stated.empty())
      return bad_argument("'%s' says that it is %s, but has no '%s'", file_.path(), stated, wanted);
    if (!is_narrow(values_)) return absl::OkStatus();
    if (parts_.name != values) return file_.header_of(wanted).status();
    if (parts_.has(kInputScale) || parts_.has(kInverseInputScale))
      return refuse("has " + quoted(parts_.tensors()) + ", but no scales of its own");
    if (!values.ends_with("weight") && !is_float(values_.dtype)) return absl::OkStatus();
    if (const auto index = file_.missing_index()) {
      return absl::NotFoundError(
          absl::StrFormat("%s is %s with no scales in its shard, and the index '%s' is missing",
                          file_.describe(values), name_of(values_.dtype), *index));
    }
    if (const auto& config = config_.quantized_by()) {
      return refuse(absl::StrFormat("is %s with no scales, although '%s' says that it is quantised",
                                    name_of(values_.dtype), *config));
    }
    return absl::OkStatus();
  }

  absl::Status scaled() {
    if (!is_narrow(values_)) return refuse_parts({parts_[kScales]});
    scales_ = *file_.header_of(parts_[kScales]);
    two_levels_ = parts_.has(kTensorScale) || parts_.has(kInverseTensorScale);
    weight_.swizzled = says_.swizzled;
    weight_.scale = scales_.dtype != kU8 && scales_.dtype != kE4m3 ? scales_.dtype
                    : two_levels_ || scales_.dtype == kE4m3        ? kUe4m3
                                                                   : kUe8m0;
    if (!is_float(weight_.scale)) return refuse_parts({parts_[kScales]});
    TILEPIPE_RETURN_IF_ERROR(find_coding());
    if (says_.block_is_of_fp8 && weight_.element == kE2m1) says_.block = {};
    TILEPIPE_RETURN_IF_ERROR(find_block());
    TILEPIPE_RETURN_IF_ERROR(check_further_parts());
    choose_format();
    if (config_.has_online_transforms()) {
      weight_.warning = *config_.quantized_by() +
                        " has transforms that run with the model; the weights expect their results";
    }
    return check_version(file_, name_of(weight_.format));
  }

  bool has_byte_scales() const { return size_of(weight_.scale) == 1; }

  absl::Status find_coding() {
    Extents& shape = weight_.shape;
    const DType type = values_.dtype;
    if (parts_.in_blocks) {
      const i64 length = type == kU8 ? 16 : 32;
      if (shape.size() < 3 || shape.back() != length) {
        return bad_argument("%s has the shape %s; it must be [.., N, K / 32, %d]",
                            file_.describe(parts_.values), to_string(shape), length);
      }
      shape.pop_back();
      shape.back() *= length;
    }
    if (shape.size() > 3 || std::ranges::max(shape) > kMaxMatrixExtent / 32)
      return refuse(
          absl::StrFormat("has the shape %s; one with scales has 2 or 3 sizes of at most %d",
                          to_string(shape), kMaxMatrixExtent / 32));

    const auto stream = [&](DType element, int bits) {
      weight_.element = element;
      weight_.coding = Coding::kBitStream;
      weight_.bits = bits;
      const i64 row_bits = shape.back() * 8 * size_of(type);
      shape.back() = says_.columns >= 0 ? says_.columns : row_bits / bits;
      if (shape.back() <= row_bits &&
          round_up<i64>(shape.back() * bits, i64{8} * size_of(type)) == row_bits)
        return absl::OkStatus();
      return bad_argument("%s has the shape %s, which does not hold %d columns of %d bits",
                          file_.describe(parts_.values), to_string(values_.shape), shape.back(),
                          bits);
    };
    // DeepSeek's FP4 is typed as int8.
    const bool hides_fp4 = type == kI8 && weight_.scale == kUe8m0 && says_.bits == 0 &&
                           !parts_.of_torchao && scales_.cols() * 16 == shape.back();
    weight_.element = type;
    if (type == kI32 && parts_.values.ends_with("_packed")) {
      TILEPIPE_RETURN_IF_ERROR(read_logical_shape());
      return stream(kI8, says_.bits);
    }
    if (type == kU8 && says_.element == kI4) return stream(kI8, 4);
    if (type == kU8 && says_.element && parts_.of_torchao) {
      weight_.element = *says_.element;
    } else if (type == kU8 && says_.element) {
      return stream(*says_.element, 6);
    } else if ((type == kU8 && has_byte_scales()) || hides_fp4) {
      return stream(kE2m1, 4);
    } else if (type == kU8 && says_.packed_along_rows) {
      weight_.element = kI8;
      weight_.coding = Coding::kRowPairs;
      weight_.bits = 4;
      shape.end()[-2] *= 2;
    } else if (!is_eight_bit_float(type) && type != kI8 && type != kE2m1) {
      return refuse_parts({parts_[kScales]});
    }
    return absl::OkStatus();
  }

  // Of compressed-tensors' packed integers, whose width follows if the config does not give it.
  absl::Status read_logical_shape() {
    if (parts_.has(kShape)) {
      TILEPIPE_ASSIGN_OR_RETURN(const HostTensor sizes, file_.read(parts_[kShape]));
      const double columns = sizes.size() == values_.rank() ? sizes.get(sizes.size() - 1) : -1;
      if (!(columns >= 0 && columns <= kMaxMatrixExtent) ||
          sizes.get(sizes.size() - 2) != static_cast<double>(values_.rows()))
        return refuse("has " + quoted({parts_[kShape]}) + ", which is not its shape");
      says_.columns = static_cast<i64>(columns);
    }
    if (says_.bits == 0 && says_.columns >= 32) {
      for (const int bits : {2, 4, 8})
        says_.bits = ceil_div<i64>(says_.columns * bits, 32) == values_.cols() ? bits : says_.bits;
    }
    if (says_.bits >= 1 && says_.bits <= 8) return absl::OkStatus();
    return refuse("holds packed integers, and no config.json gives their width as 1 to 8 bits");
  }

  // Whether the scales' tensor is the grid of these blocks, give or take sizes of 1.
  bool fits(Coord block) const {
    const Extents grid = scale_shape(weight_.shape, block);
    if (weight_.swizzled) {
      const i64 rows = std::reduce(grid.begin(), grid.end() - 1, i64{1}, std::multiplies());
      return block.row == 1 && has_byte_scales() &&
             count_of(scales_.shape) ==
                 round_up<i64>(rows, kScaleAtomRows) * round_up<i64>(grid.back(), kScaleAtomCols);
    }
    if (scales_.rank() == std::ssize(grid)) return scales_.shape == grid || is_one_for_all(block);
    const auto squeezed = [](Extents shape) {
      shape.erase(std::remove(shape.begin(), shape.end(), 1), shape.end());
      return shape;
    };
    return squeezed(scales_.shape) == squeezed(grid) || is_one_for_all(block);
  }
  bool is_one_for_all(Coord block) const {
    const Extents grid = scale_shape(weight_.shape, block);
    const bool whole = block == Format::kWholeMatrix || (grid.back() == 1 && grid.end()[-2] == 1);
    return whole && count_of(scales_.shape) == 1;
  }

  // The first is the one that a refusal names.
  std::vector<Coord> possible_blocks() const {
    if (says_.block) return {*says_.block};
    const bool deepseek =
        parts_[kScales].ends_with("_scale_inv") || parts_[kScales].ends_with(".scale");
    const bool fp8 = is_eight_bit_float(weight_.element);
    if (weight_.scale == kUe4m3) return {{1, 16}};
    if (!fp8 && has_byte_scales()) return {{1, 32}};
    if (fp8 && deepseek)
      return {{128, 128}, {1, 128}, {1, 32}, Format::kEachRow, Format::kWholeMatrix};
    if (has_byte_scales()) return {{1, 32}, {128, 128}, {1, 128}};
    std::vector blocks{Format::kEachRow, Format::kWholeMatrix};
    if (fp8) blocks.push_back({128, 128});
    if (scales_.rank() == std::ssize(weight_.shape)) {
      const std::optional<int> rows = only_block(weight_.shape.end()[-2], scales_.rows());
      const std::optional<int> cols = only_block(weight_.shape.back(), scales_.cols());
      if (rows && cols)
        blocks.push_back({*rows == 0 && weight_.shape.end()[-2] == 1 ? 1 : *rows, *cols});
    }
    return blocks;
  }

  absl::Status find_block() {
    const std::vector<Coord> blocks = possible_blocks();
    const auto found = std::ranges::find_if(blocks, [&](Coord block) { return fits(block); });
    if (found != blocks.end()) {
      weight_.block = *found;
      return absl::OkStatus();
    }
    const bool doubtful = !says_.block && blocks[0] == Format::kEachRow;
    return bad_argument(
        "'%s': %s has the shape %s; %s", file_.path(), absl::Utf8SafeCEscape(parts_[kScales]),
        to_string(scales_.shape),
        doubtful ? absl::StrFormat("without a config.json that does not tell the blocks of a %s",
                                   to_string(weight_.shape))
                 : absl::StrFormat("it must be %s for %s in blocks of %dx%d%s",
                                   to_string(scale_shape(weight_.shape, blocks[0])),
                                   to_string(weight_.shape), blocks[0].row, blocks[0].col,
                                   says_.block ? ", as " + says_.source + " has them" : ""));
  }

  absl::Status check_further_parts() {
    if (weight_.scale == kUe4m3) {
      TILEPIPE_RETURN_IF_ERROR(weight_.element == kE2m1
                                   ? allow_only({kScales, kTensorScale, kInverseTensorScale,
                                                 kColumnScales, kZeroPoints, kShape})
                                   : refuse_parts({parts_[kScales]}));
      if (!two_levels_ && !says_.no_tensor_scale)
        return file_
            .header_of(parts_.name + (parts_.name == parts_.values ? "_scale_2" : "_global_scale"))
            .status();
    } else if (weight_.coding !=
               Coding::kRowPairs) {  // Whose second scale only requantises to FP8.
      TILEPIPE_RETURN_IF_ERROR(
          allow_only({kScales, kZeroPoints, kShape, kGroupIndex, kColumnScales}));
    }
    if (says_.asymmetric && !parts_.has(kZeroPoints))
      return file_.header_of(parts_.name + "_zero_point").status();
    if (const auto index = file_.missing_index();
        index && weight_.element == kI8 && !parts_.has(kZeroPoints) && !config_.quantized_by())
      return refuse("may have zero points in another shard, and the index '" + *index +
                    "' is missing");
    for (const Role role : {kColumnScales, kGroupIndex}) {
      if (parts_.has(role) &&
          count_of(file_.header_of(parts_[role])->shape) != weight_.shape.back())
        return refuse("has " + quoted({parts_[role]}) + ", which lacks one value for each column");
    }
    if (parts_.has(kZeroPoints)) {
      TILEPIPE_ASSIGN_OR_RETURN(const HostTensor zeros, read_zero_points(file_, weight_));
      weight_.zero_points = std::ranges::any_of(zeros.bytes(), std::identity());
      if (weight_.zero_points && weight_.element != kI8) return refuse_parts({parts_[kZeroPoints]});
    }
    return parts_.has(kGroupIndex) ? check_group_index() : absl::OkStatus();
  }

  // All -1 is an index that was never set.
  absl::Status check_group_index() {
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor groups, file_.read(parts_[kGroupIndex]));
    const i64 count = scale_shape(weight_.shape, weight_.block).back();
    bool unset = true;
    bool legal = !is_float(groups.dtype());
    for (i64 col = 0; legal && col < groups.size(); ++col) unset &= groups.get(col) == -1;
    for (i64 col = 0; legal && !unset && col < groups.size(); ++col) {
      const double group = groups.get(col);
      legal = group >= 0 && group < static_cast<double>(count);
      const i64 usual = weight_.block.col == 0 ? 0 : col / weight_.block.col;
      weight_.reordered |= group != static_cast<double>(usual);
    }
    return legal ? absl::OkStatus()
                 : refuse("has " + quoted({parts_[kGroupIndex]}) +
                          ", which names groups that it lacks");
  }

  // The format that holds the same numbers, and that a product takes.
  std::optional<Format> exact_format() const {
    const auto [n, k] = std::pair(weight_.shape.end()[-2], weight_.shape.back());
    const Coord block = weight_.block;
    for (const MicroFormat micro : kMicroFormats) {
      const Format format = Format::microscaled(micro);
      if (format.element == weight_.element && format.scale == weight_.scale && block.row == 1 &&
          block.col > 0 && block.col % format.scale_block.col == 0 &&
          (format.packing() == 2 || block.col == 32))
        return format;
    }
    if (weight_.element != kI8 && !is_eight_bit_float(weight_.element)) return std::nullopt;
    const bool own = file_.metadata().contains(kFormatKey);
    const bool deepseek = parts_[kScales].ends_with("_scale_inv") || has_byte_scales();
    // Block-scaled FP8 may be e5m2 as well.
    if (is_eight_bit_float(weight_.element) &&
        (block == Coord{128, 128} || (deepseek && block == Coord{1, 128})))
      return Format::affine(kE4m3, block);
    const DType element = weight_.element == kI8 && weight_.bits <= 4 ? kI4 : weight_.element;
    const DType scale = size_of(weight_.scale) == 2 ? weight_.scale : kF32;
    if (says_.own_format || (own && metadata_or(file_, kFormatKey, "") != kFp8Name))
      return Format::affine(element, block, scale, parts_.has(kZeroPoints));

    Format format = Format::affine(element, {1, block.col}, scale, weight_.zero_points);
    // Eight-bit values with one group are exact with their scales in the epilogue.
    if (block.col == 0 || (block.col >= k && (element != kI4 || !format.has_kernel_blocks()))) {
      const bool whole = (block.row == 0 || (block.row >= n && block.row > 1)) &&
                         !weight_.zero_points && element != kI4;
      return Format::affine(element, whole ? Format::kWholeMatrix : Format::kEachRow, kF32,
                            weight_.zero_points);
    }
    if (!format.has_kernel_blocks()) format.scale_block.col = std::gcd(block.col, 64);
    return format.has_kernel_blocks() ? std::optional(format) : std::nullopt;
  }

  void choose_format() {
    const std::optional<Format> exact = exact_format();
    if (exact && !weight_.reordered && !parts_.has(kColumnScales)) {
      weight_.format = *exact;
      return;
    }
    weight_.format = Format::plain(kF32);
    weight_.is_widened = true;
    weight_.warning = absl::StrFormat(
        "%s is read as f32, since no product takes %s", file_.describe(parts_.values),
        parts_.has(kColumnScales) ? "the factors of " + quoted({parts_[kColumnScales]})
        : weight_.reordered       ? "the order of " + quoted({parts_[kGroupIndex]})
                            : absl::StrFormat("%s in blocks of %dx%d", name_of(weight_.element),
                                              weight_.block.row, weight_.block.col));
  }

  const TensorFile& file_;
  const ModelConfig& config_;
  const Companions& parts_;
  TensorRef values_;
  TensorRef scales_;
  Statement says_;
  bool two_levels_ = false;
  StoredWeight weight_;
};

}  // namespace

absl::StatusOr<StoredWeight> recognise(const TensorFile& file, const ModelConfig& config,
                                       const Companions& parts) {
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef values, file.header_of(parts.values));
  return Recogniser(file, config, parts, values).run();
}

}  // namespace tilepipe::detail::stored
