#include "problem.h"

#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include <tilepipe/ops/formats/affine/reference.h>
#include <tilepipe/ops/formats/microscaled/reference.h>
#include <tilepipe/ops/formats/sparse/reference.h>

namespace tilepipe::timing {

// The pattern of an operand whose values the device repeats, and all its scales.
struct MicroPattern {
  HostMicro parts;
  Extents shape;
  HostTensor scales;
};

namespace {

constexpr i64 kMaxCopies = 64;
// Packing is done on the host. This many copies are still five times the L2 cache.
constexpr i64 kMaxPackedCopies = 4;
constexpr i64 kSamplePatch = 64;
// A pattern is a prime number of blocks, so that rows agree only when they are that far apart.
constexpr i64 kBlock = 128;
constexpr i64 kPatternBlocks = 7817;
// With a scale for each row, it is a prime number of whole rows instead.
constexpr i64 kWholeRows = 61;
// Block-scaled values fill e4m3's range, as quantised ones do.
constexpr double kSpread = 64;

// More experts than this would not fit in memory, so their weights overlap.
constexpr i64 kMaxDistinctExperts = 256;

absl::StatusOr<HostTensor> normal_pattern(const Shape& shape, i64 rows, u64 seed) {
  const Extents extents =
      shape.format().scale_block == Format::kEachRow
          ? Extents{std::min(rows, kWholeRows), shape.k}
          : Extents{std::min(ceil_div(rows * shape.k, kBlock), kPatternBlocks), kBlock};
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor wide, HostTensor::normal(DType::kF32, extents, seed));
  for (i64 i = 0; shape.block_scaled() && i < wide.size(); ++i)
    wide.set(i, std::clamp(wide.get(i) * kSpread, -448.0, 448.0));
  // Integers are even, so that no sum looks like an element that was never written.
  for (i64 i = 0; !is_float(shape.input()) && i < wide.size(); ++i)
    wide.set(i, 2 * std::clamp(std::round(16 * wide.get(i)), -63.0, 63.0));
  return wide.converted(shape.input());
}

// As large as the sums, so that the check misses neither.
absl::StatusOr<HostTensor> addend_pattern(const Shape& shape) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor values,
                            HostTensor::normal(shape.output, {kPatternBlocks}, 6));
  for (i64 i = 0; i < values.size(); ++i)
    values.set(i, values.get(i) * std::sqrt(static_cast<double>(shape.k)));
  return values;
}

// The pattern repeats in the order of memory.
absl::StatusOr<TensorRef> repeat_stored(Arena& arena, const HostTensor& pattern, Extents shape,
                                        bool transposed) {
  if (transposed) std::swap(shape.back(), shape.end()[-2]);
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef stored, arena.repeat(pattern, shape));
  return transposed ? stored.transposed() : stored;
}

absl::StatusOr<TensorRef> upload_scales(Arena& arena, const TensorRef& scales, bool column_major,
                                        bool padded) {
  const TensorRef lines = column_major ? scales.transposed() : scales;
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor host, HostTensor::copy_of(lines));
  if (padded) {
    TILEPIPE_ASSIGN_OR_RETURN(host, host.with_padded_rows());
  }
  TILEPIPE_ASSIGN_OR_RETURN(TensorRef stored, arena.upload(host));
  stored.shape = lines.shape;
  return column_major ? stored.transposed() : stored;
}

// Each copy has other busy experts, so that all copies can share the weights.
i64 busy_expert(const Shape& shape, i64 group, size_t copy) {
  return (group + 1) * shape.spacing - 1 - static_cast<i64>(copy) % shape.spacing;
}

// Reads along one row of a tensor that repeats `pattern`.
class PatternRow {
 public:
  PatternRow(std::span<const double> pattern, i64 first, i64 stride)
      : pattern_(pattern), at_(first % pattern.size()), stride_(stride % pattern.size()) {}

  double next() {
    const double value = pattern_[at_];
    at_ += stride_;
    if (at_ >= pattern_.size()) at_ -= pattern_.size();
    return value;
  }

 private:
  std::span<const double> pattern_;
  size_t at_;
  size_t stride_;
};

template <class T> T element_at(const std::vector<u8>& bytes, i64 index) {
  T value;
  std::memcpy(&value, &bytes[index * sizeof(T)], sizeof(T));
  return value;
}

// Those with all of `bits` set.
template <class Word>
i64 count_marked(const std::vector<u8>& bytes, const TensorRef& d, Word bits) {
  i64 count = 0;
  for (i64 row = 0; row < d.shape[0]; ++row) {
    const i64 first = row * d.strides[0];
    for (i64 i = first, end = first + d.shape[1]; i < end; ++i)
      count += (element_at<Word>(bytes, i) & bits) == bits ? 1 : 0;
  }
  return count;
}

absl::StatusOr<HostTensor> random_scales(const Extents& shape, Scales kind, u64 seed) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor scales, HostTensor::zeros(DType::kF32, shape));
  std::mt19937_64 random(seed);
  std::uniform_real_distribution<double> uniform(0.5 / kSpread, 1 / kSpread);
  for (i64 i = 0; i < scales.size(); ++i) {
    const double scale = uniform(random);
    scales.set(i, kind == Scales::kPowersOfTwo ? std::exp2(std::round(std::log2(scale))) : scale);
  }
  return scales;
}

// Replaces `pattern` with its rounded values.
absl::StatusOr<HostMicro> microscale(MicroFormat format, HostTensor& pattern) {
  TILEPIPE_ASSIGN_OR_RETURN(
      HostMicro micro, reference_quantize_microscaled(
                           pattern, format, ScaleRule::kFloor,
                           has_tensor_scale(format) ? std::optional(kTensorScale) : std::nullopt));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor exact, dequantize(micro));
  TILEPIPE_ASSIGN_OR_RETURN(pattern, exact.converted(DType::kBf16));
  return micro;
}

absl::StatusOr<HostMicro> microscaled_weights(const Shape& shape, HostTensor& pattern) {
  const MicroFormat format = *shape.format().micro_format();
  TILEPIPE_ASSIGN_OR_RETURN(HostMicro micro, microscale(format, pattern));
  micro.k = shape.k;
  TILEPIPE_ASSIGN_OR_RETURN(
      micro.values, repeat_on_host(micro.values, {shape.n, shape.k / elements_per_byte(format)}));
  TILEPIPE_ASSIGN_OR_RETURN(micro.scales,
                            repeat_on_host(micro.scales, {shape.n, shape.k / block_of(format)}));
  return micro;
}

// The interleaved scales of a tensor of this shape that repeats `pattern`.
absl::StatusOr<HostTensor> repeat_scales(const HostMicro& pattern, const Extents& shape) {
  const MicroFormat format = pattern.format;
  const Extents extents = scale_shape(format, shape, ScaleLayout::kInterleaved);
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor scales, HostTensor::zeros(pattern.scales.dtype(), extents));
  const std::span<const u8> from = pattern.scales.bytes();
  const std::span<u8> to = scales.bytes();
  const i64 bands = extents.end()[-2];
  size_t next = 0;
  for (i64 matrix = 0; matrix < (shape.size() == 3 ? shape[0] : 1); ++matrix) {
    for (int row = 0; row < shape.end()[-2]; ++row) {
      for (int col = 0; col < shape.back() / block_of(format); col += kScaleAtomCols) {
        const Coord at = interleaved_position(row, col);
        std::copy_n(&from[next], kScaleAtomCols,
                    &to[(matrix * bands + at.row) * extents.back() + at.col]);
        next = (next + kScaleAtomCols) % from.size();
      }
    }
  }
  return scales;
}

absl::StatusOr<MicroPattern> micro_pattern(Format format, const Extents& shape,
                                           HostTensor& pattern) {
  TILEPIPE_ASSIGN_OR_RETURN(HostMicro parts, microscale(*format.micro_format(), pattern));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor scales, repeat_scales(parts, shape));
  return MicroPattern{std::move(parts), shape, std::move(scales)};
}

absl::StatusOr<MicroRef> repeat_micro(Arena& arena, const MicroPattern& pattern) {
  const auto& [parts, shape, scales] = pattern;
  MicroRef x{parts.format, {}, {}, shape.back(), ScaleLayout::kInterleaved};
  TILEPIPE_ASSIGN_OR_RETURN(x.values, arena.repeat(parts.values, value_shape(x.format, shape)));
  TILEPIPE_ASSIGN_OR_RETURN(x.scales, arena.upload(scales));
  if (has_tensor_scale(x.format)) {
    TILEPIPE_ASSIGN_OR_RETURN(x.tensor_scale, arena.upload(parts.tensor_scale));
  }
  return x;
}

absl::StatusOr<TensorRef> upload_scalar(Arena& arena, double value) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor host,
                            HostTensor::of(DType::kF32, {1}, std::vector{value}));
  return arena.upload(host);
}

Extents weight_extents(const Shape& shape) {
  Extents extents{shape.n, shape.k};
  if (shape.experts > 0) extents.insert(extents.begin(), shape.experts * shape.spacing);
  return extents;
}

// Replaces `pattern` with the weights that the kernel multiplies. A peer gets those in bf16, so
// scales that the kernel applies to its sums are powers of two.
absl::StatusOr<HostAffine> affine_weights(const Shape& shape, HostTensor& pattern) {
  Format format = shape.format();
  const bool zero_points = std::exchange(format.zero_points, false);
  TILEPIPE_ASSIGN_OR_RETURN(
      HostAffine q,
      reference_quantize_affine(
          pattern, format, format.has_outer_scales() ? ScaleRule::kRoundUp : ScaleRule::kFloor));
  if (zero_points) {
    TILEPIPE_ASSIGN_OR_RETURN(q.zero_points, HostTensor::zeros(DType::kI8, q.scales.shape()));
  }
  // Neighbours differ, so that the check sees one taken for another.
  for (i64 i = 0; i < q.scales.size(); ++i) {
    if (format.has_outer_scales() && i % 2 == 1) q.scales.set(i, q.scales.get(i) / 2);
    if (q.zero_points) q.zero_points->set(i, static_cast<double>(i % 3 - 1));
  }
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor exact, reference_unpack(q.view(), DType::kBf16));
  TILEPIPE_ASSIGN_OR_RETURN(pattern, exact.converted(DType::kBf16));
  q.k = shape.k;
  const Extents grid = scale_shape({shape.n, shape.k}, q.block);
  TILEPIPE_ASSIGN_OR_RETURN(q.values,
                            repeat_on_host(q.values, {shape.n, shape.k / format.packing()}));
  TILEPIPE_ASSIGN_OR_RETURN(q.scales, repeat_on_host(q.scales, grid));
  if (q.zero_points) {
    TILEPIPE_ASSIGN_OR_RETURN(q.zero_points, repeat_on_host(*q.zero_points, grid));
  }
  return q;
}

absl::StatusOr<HostSparse> compressed(const Shape& shape, const HostTensor& pattern) {
  TILEPIPE_ASSIGN_OR_RETURN(HostSparse sparse, reference_compress(pattern));
  const i64 words = sparse.meta.shape()[1] * (shape.k / kBlock);
  TILEPIPE_ASSIGN_OR_RETURN(sparse.values, repeat_on_host(sparse.values, {shape.n, shape.k / 2}));
  TILEPIPE_ASSIGN_OR_RETURN(sparse.meta, repeat_on_host(sparse.meta, {shape.n, words}));
  return sparse;
}

std::vector<double> values_of(const HostTensor& tensor) {
  std::vector<double> values(tensor.size());
  for (i64 i = 0; i < tensor.size(); ++i) values[i] = tensor.get(i);
  return values;
}

}  // namespace

std::string Shape::op() const {
  if (sparse()) return fp8 ? "2:4 fp8" : "2:4 bf16";
  if (unpacked()) return name_of(*weights) + (weights->zero_points ? "" : " weights");
  const std::string start = experts > 0 ? "grouped " : "";
  if (tokens)
    return start + name_of(*tokens) + (tokens == weights ? "" : " x " + name_of(*weights));
  if (scales == Scales::kPerTensor) return start + "fp8";
  if (scales == Scales::kPowersOfTwo) return start + "fp8 power-of-two";
  return start + (fp8 ? "fp8 block-scaled" : name_of(plain));
}

std::string Shape::text() const {
  return absl::StrFormat("%s%dx%dx%d", experts > 0 ? absl::StrFormat("%dx", experts) : "", m, n, k);
}

i64 Shape::weight_bytes() const {
  const i64 count = groups() * n * k;
  const Format of = format();
  const i64 values = count * size_of(of.stored_type()) / of.packing();
  if (of.two_of_four) return values / 2 + count / 8;
  if (!weights || !of.scale) return values;
  const Extents grid = scale_shape({n, k}, of.scale_block);
  return values + groups() * grid[0] * grid[1] * (size_of(*of.scale) + (of.zero_points ? 1 : 0));
}

i64 Shape::bytes() const {
  const i64 token =
      tokens ? k / tokens->packing() + k / tokens->scale_block.col : k * size_of(input());
  return weight_bytes() + groups() * m * (token + n * size_of(output));
}

struct Problem::Patterns {
  HostTensor a;
  HostTensor b;
  HostTensor a_scales;  // [K / 128, rows]
  HostTensor b_scales;
  std::optional<HostOperand> weights;  // Whole, where they are not dense.
  std::optional<MicroPattern> micro_a;
  std::optional<MicroPattern> micro_b;
  HostTensor addend;
};

absl::StatusOr<std::unique_ptr<Problem>> Problem::create(const Stream& stream, const Shape& shape,
                                                         i64 rotation_bytes) {
  auto problem = std::make_unique<Problem>(stream, shape);
  TILEPIPE_RETURN_IF_ERROR(problem->fill(rotation_bytes));
  return problem;
}

absl::Status Problem::fill(i64 rotation_bytes) {
  const i64 m = shape_.padded_m();
  const i64 rows = shape_.groups() * m;
  const i64 blocks = ceil_div(shape_.k, kBlock);
  Patterns p;
  TILEPIPE_ASSIGN_OR_RETURN(p.a, normal_pattern(shape_, rows, 1));
  TILEPIPE_ASSIGN_OR_RETURN(p.b, normal_pattern(shape_, shape_.groups() * shape_.n, 2));
  if (shape_.sparse()) {
    TILEPIPE_ASSIGN_OR_RETURN(p.b, reference_prune(p.b));
    TILEPIPE_ASSIGN_OR_RETURN(p.weights, HostOperand::of(compressed(shape_, p.b)));
  } else if (shape_.tokens) {
    TILEPIPE_ASSIGN_OR_RETURN(p.micro_a, micro_pattern(*shape_.tokens, {rows, shape_.k}, p.a));
    TILEPIPE_ASSIGN_OR_RETURN(p.micro_b,
                              micro_pattern(shape_.format(), weight_extents(shape_), p.b));
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor by_expert,
                              repeat_scales(p.micro_a->parts, {shape_.groups(), m, shape_.k}));
    TILEPIPE_ASSIGN_OR_RETURN(scales_by_expert_, arena_.upload(by_expert));
  } else if (shape_.format().is_microscaled()) {
    TILEPIPE_ASSIGN_OR_RETURN(p.weights, HostOperand::of(microscaled_weights(shape_, p.b)));
  } else if (shape_.unpacked()) {
    TILEPIPE_ASSIGN_OR_RETURN(p.weights, HostOperand::of(affine_weights(shape_, p.b)));
  } else if (shape_.fp8) {
    Extents extents{ceil_div(shape_.n, kBlock), blocks};
    if (shape_.experts > 0) extents.insert(extents.begin(), shape_.experts * shape_.spacing);
    TILEPIPE_ASSIGN_OR_RETURN(p.a_scales, random_scales({blocks, rows}, shape_.scales, 3));
    TILEPIPE_ASSIGN_OR_RETURN(p.b_scales, random_scales(extents, shape_.scales, 4));
    TILEPIPE_ASSIGN_OR_RETURN(
        const HostTensor by_expert,
        HostTensor::copy_of(
            {p.a_scales.view().data, DType::kF32, {shape_.groups(), blocks, m}, {m, rows, 1}}));
    TILEPIPE_ASSIGN_OR_RETURN(scales_by_expert_, arena_.upload(by_expert));
  }
  if (shape_.addend != Addend::kNone) {
    TILEPIPE_ASSIGN_OR_RETURN(p.addend, addend_pattern(shape_));
  }
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef workspace,
                            arena_.allocate(DType::kU8, {static_cast<i64>(kMaxWorkspaceBytes)}));
  workspace_ = {workspace.data, kMaxWorkspaceBytes};
  const i64 most = shape_.unpacked() ? kMaxPackedCopies : kMaxCopies;
  for (i64 i = 0; i < std::min(rotation_bytes / shape_.bytes() + 1, most); ++i)
    TILEPIPE_RETURN_IF_ERROR(add_copy(p));
  sample(p);
  return stream().synchronize();
}

absl::StatusOr<TensorRef> Problem::add_weights(const HostTensor& pattern) {
  if (shape_.spacing > 1 && !copies_.empty()) return copies_[0].b.values;
  const i64 experts = shape_.experts * shape_.spacing;
  const Extents extents = weight_extents(shape_);
  if (experts <= kMaxDistinctExperts)
    return repeat_stored(arena_, pattern, extents, shape_.storage.b_transposed);
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef rows,
                            arena_.repeat(pattern, {experts + shape_.n, shape_.k}));
  return TensorRef{rows.data, rows.dtype, extents, {shape_.k, shape_.k, 1}};
}

absl::StatusOr<Groups> Problem::add_groups() {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor rows,
                            HostTensor::zeros(DType::kI32, {shape_.experts * shape_.spacing}));
  for (i64 group = 0; group < shape_.experts; ++group)
    rows.set(busy_expert(shape_, group, copies_.size()), static_cast<double>(shape_.padded_m()));
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef counts, arena_.upload(rows));
  // Each expert starts on a whole tile if its rows allow, as the peers' layouts demand.
  return Groups{.counts = counts,
                .alignment = static_cast<int>(std::gcd(shape_.padded_m(), kBlock))};
}

absl::Status Problem::add_inputs(const Patterns& p, Operands& x, GemmArguments& ours) {
  if (shape_.tokens) {
    TILEPIPE_ASSIGN_OR_RETURN(ours.a, repeat_micro(arena_, *p.micro_a));
    TILEPIPE_ASSIGN_OR_RETURN(ours.b, repeat_micro(arena_, *p.micro_b));
    x.a = ours.a.as_fp8();
    x.b = ours.b.as_fp8();
    return absl::OkStatus();
  }
  const Storage& storage = shape_.storage;
  const i64 rows = shape_.groups() * shape_.m;
  TILEPIPE_ASSIGN_OR_RETURN(
      x.a.values, repeat_stored(arena_, p.a, {x.d.rows(), shape_.k}, storage.a_transposed));
  TILEPIPE_ASSIGN_OR_RETURN(x.b.values, add_weights(p.b));
  ours.a = x.a.values.slice(0, 0, rows);
  ours.b = x.b.values;
  if (shape_.block_scaled()) {
    using enum ScaleOrder;
    TILEPIPE_ASSIGN_OR_RETURN(x.a.scales, upload_scales(arena_, p.a_scales.view().transposed(),
                                                        storage.a_scales != kRowMajor, false));
    TILEPIPE_ASSIGN_OR_RETURN(
        x.b.scales, upload_scales(arena_, p.b_scales.view(), storage.b_scales == kColumnMajor,
                                  storage.b_scales == kPadded));
    x.b.block = Fp8Block::k128x128;
    ours.a.scales = x.a.scales.slice(0, 0, rows);
    ours.b = x.b;
  } else if (shape_.scales == Scales::kPerTensor) {
    // They cancel, so the sums are those of the values.
    TILEPIPE_ASSIGN_OR_RETURN(x.a.scales, upload_scalar(arena_, 0.5));
    TILEPIPE_ASSIGN_OR_RETURN(x.b.scales, upload_scalar(arena_, 2));
  } else if (p.weights) {
    TILEPIPE_ASSIGN_OR_RETURN(DeviceOperand prepared,
                              DeviceOperand::upload_weights(stream().device(), *p.weights));
    ours.b = weights_.emplace_back(std::move(prepared));
  }
  return absl::OkStatus();
}

absl::Status Problem::add_copy(const Patterns& p) {
  const i64 rows = shape_.groups() * shape_.padded_m();
  const i64 pitch =
      round_up<i64>(shape_.n, shape_.storage.padded_d ? 16 / size_of(shape_.output) : 1);
  Operands x;
  TILEPIPE_ASSIGN_OR_RETURN(x.d, arena_.allocate(shape_.output, {rows, pitch}));
  x.d.shape[1] = shape_.n;
  if (shape_.addend != Addend::kNone) {
    TILEPIPE_ASSIGN_OR_RETURN(
        x.addend,
        arena_.repeat(p.addend, shape_.addend == Addend::kBias ? Extents{shape_.n} : x.d.shape));
  }
  GemmArguments ours{TensorRef{}, TensorRef{}, x.d.slice(0, 0, shape_.groups() * shape_.m)};
  TILEPIPE_RETURN_IF_ERROR(add_inputs(p, x, ours));
  if (shape_.experts > 0) {
    TILEPIPE_ASSIGN_OR_RETURN(ours.groups, add_groups());
  }
  copies_.push_back(std::move(x));
  arguments_.push_back(std::move(ours));
  return absl::OkStatus();
}

void Problem::sample(const Patterns& p) {
  const std::vector<double> a = values_of(p.a);
  const std::vector<double> b = values_of(p.b);
  // In elements, of which a stored byte may hold two.
  const Extents a_strides =
      p.micro_a ? row_major_strides(p.micro_a->shape) : copies_[0].a.values.strides;
  const Extents b_strides =
      p.micro_b ? row_major_strides(p.micro_b->shape) : copies_[0].b.values.strides;
  const i64 blocks = ceil_div(shape_.k, kBlock);
  const auto value_at = [&](i64 group, i64 row, i64 col) {
    const i64 expert = busy_expert(shape_, group, 0);
    const i64 scale_row = expert * ceil_div(shape_.n, kBlock) + col / kBlock;
    PatternRow x(a, row * a_strides[0], a_strides[1]);
    PatternRow w(b, expert * b_strides[0] + col * b_strides.end()[-2], b_strides.back());
    double sum = 0;
    for (i64 block = 0; block < blocks; ++block) {
      double part = 0;
      for (i64 i = std::min(kBlock, shape_.k - block * kBlock); i > 0; --i)
        part += x.next() * w.next();
      sum += !shape_.block_scaled() ? part
                                    : part * p.a_scales.get(block * p.a_scales.shape()[1] + row) *
                                          p.b_scales.get(scale_row * blocks + block);
    }
    if (shape_.addend == Addend::kNone) return sum;
    const i64 at = shape_.addend == Addend::kBias ? col : row * shape_.n + col;
    return shape_.alpha() * sum + shape_.beta() * p.addend.get(at % p.addend.size());
  };
  std::mt19937_64 random(5);
  const auto within = [&](i64 first, i64 end) {
    return first + static_cast<i64>(random() % std::min(kSamplePatch, end - first));
  };
  for (i64 group = 0; group < shape_.groups(); ++group) {
    for (i64 top = 0; top < shape_.m; top += kSamplePatch) {
      for (i64 left = 0; left < shape_.n; left += kSamplePatch) {
        const i64 row = group * shape_.m + within(top, shape_.m);
        const i64 col = within(left, shape_.n);
        samples_.push_back({row, col, value_at(group, row, col)});
      }
    }
  }
}

absl::Status Problem::verify(bool transposed) const {
  const TensorRef& d = arguments_[0].d.values;
  const bool narrow = d.dtype == DType::kBf16;
  const bool exact = d.dtype == DType::kI32;
  result_.resize(span_bytes(d));
  TILEPIPE_RETURN_IF_ERROR(stream().device().read(result_, d.data));
  // These are not finite, or are odd.
  i64 wrong = narrow ? count_marked<u16>(result_, d, 0x7f80)
                     : count_marked<u32>(result_, d, exact ? 1 : 0x7f800000);
  // Without block scales, FP8 may be summed in the tensor cores alone, which keep 14 bits.
  const double slack = (shape_.input() == DType::kE4m3 && !shape_.block_scaled() ? 0.05 : 0.005) *
                       std::sqrt(static_cast<double>(shape_.k));
  for (const auto& [row, col, expected] : samples_) {
    const i64 at = transposed ? col * shape_.m + row : row * d.strides[0] + col;
    const double got = exact    ? static_cast<double>(element_at<i32>(result_, at))
                       : narrow ? bf16{element_at<u16>(result_, at)}.to_float()
                                : element_at<float>(result_, at);
    wrong += std::abs(got - expected) > (exact ? 0 : std::abs(expected) / 128 + slack) ? 1 : 0;
  }
  return wrong_unless_zero(wrong, "checked elements");
}

Contender Problem::contender(decltype(Contender::launch) launch, bool writes_transposed) const {
  return {std::move(launch), {copies_[0].d}, [=, this] { return verify(writes_transposed); }};
}

GemmOptions Problem::options_for(size_t copy, GemmOptions options, bool with_workspace) const {
  if (with_workspace) options.workspace = workspace_;
  const TensorRef& addend = copies_[copy].addend;
  if (shape_.addend == Addend::kBias) {
    options.epilogue.bias = addend;
  } else if (shape_.addend == Addend::kResidual) {
    options.epilogue.residual = addend;
  } else if (shape_.addend != Addend::kNone) {
    options.epilogue = {.alpha = shape_.alpha(), .beta = shape_.beta(), .c = addend};
  }
  options.power_of_two_scales = shape_.scales == Scales::kPowersOfTwo;
  if (shape_.scales == Scales::kPerTensor) {
    options.epilogue.a_scale = copies_[copy].a.scales;
    options.epilogue.b_scale = copies_[copy].b.scales;
  }
  return options;
}

Contender Problem::ours(const GemmOptions& options, bool with_workspace) const {
  // They are made here, so that the host's time in a call is the library's alone.
  std::vector<GemmOptions> each(copies_.size());
  for (size_t i = 0; i < each.size(); ++i) each[i] = options_for(i, options, with_workspace);
  return contender([this, each](size_t copy) {
    const auto& [a, b, d, groups] = arguments_[copy];
    return groups ? grouped_gemm(a, b, d, *groups, stream(), each[copy])
                  : gemm(a, b, d, stream(), each[copy]);
  });
}

absl::StatusOr<GemmCandidate> Problem::our_choice(const GemmOptions& options,
                                                  bool with_workspace) const {
  TILEPIPE_ASSIGN_OR_RETURN(
      const GemmChoice choice,
      explain_gemm(arguments_[0], stream().device(), options_for(0, options, with_workspace)));
  return choice.candidates[choice.chosen];
}

}  // namespace tilepipe::timing
