#include "problem.h"

#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include <tilepipe/ops/formats/microscaled/reference.h>
#include <tilepipe/ops/formats/sparse/reference.h>

namespace tilepipe::timing {
namespace {

constexpr i64 kMaxCopies = 64;
// Packing is done on the host. This many copies are still five times the L2 cache.
constexpr i64 kMaxPackedCopies = 4;
constexpr i64 kSamplePatch = 64;
// A pattern is a prime number of blocks, so that rows agree only when they are that far apart.
constexpr i64 kBlock = 128;
constexpr i64 kPatternBlocks = 7817;
// Block-scaled values fill e4m3's range, as quantised ones do.
constexpr double kSpread = 64;

absl::StatusOr<HostTensor> normal_pattern(const Shape& shape, i64 rows, u64 seed) {
  const Extents extents{std::min(rows * shape.k / kBlock, kPatternBlocks), kBlock};
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor wide, HostTensor::normal(DType::kF32, extents, seed));
  for (i64 i = 0; shape.block_scaled() && i < wide.size(); ++i)
    wide.set(i, std::clamp(wide.get(i) * kSpread, -448.0, 448.0));
  return wide.converted(shape.fp8 ? DType::kE4m3 : DType::kBf16);
}

absl::StatusOr<HostTensor> random_scales(const Extents& shape, u64 seed) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor scales, HostTensor::zeros(DType::kF32, shape));
  std::mt19937_64 random(seed);
  std::uniform_real_distribution<double> uniform(0.5 / kSpread, 1 / kSpread);
  for (i64 i = 0; i < scales.size(); ++i) scales.set(i, uniform(random));
  return scales;
}

// Replaces `pattern` with its rounded values, which a tensor scale of 2^-6 keeps exact in bf16.
absl::StatusOr<HostMicro> microscale(const Shape& shape, HostTensor& pattern) {
  const MicroFormat format = *shape.format().micro_format();
  TILEPIPE_ASSIGN_OR_RETURN(HostMicro micro,
                            reference_quantize_microscaled(
                                pattern, format, ScaleRule::kFloor,
                                has_tensor_scale(format) ? std::optional(0x1p-6F) : std::nullopt));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor exact, dequantize(micro));
  TILEPIPE_ASSIGN_OR_RETURN(pattern, exact.converted(DType::kBf16));
  micro.k = shape.k;
  TILEPIPE_ASSIGN_OR_RETURN(
      micro.values, repeat_on_host(micro.values, {shape.n, shape.k / elements_per_byte(format)}));
  TILEPIPE_ASSIGN_OR_RETURN(micro.scales,
                            repeat_on_host(micro.scales, {shape.n, shape.k / block_of(format)}));
  return micro;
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

Format Shape::format() const {
  if (weights == Weights::kDense)
    return fp8 ? Format::fp8(Fp8Block::k128x128) : Format::plain(DType::kBf16);
  if (weights == Weights::kSparse) return Format::sparse(fp8 ? DType::kE4m3 : DType::kBf16);
  return Format::microscaled(weights == Weights::kMxFp4 ? MicroFormat::kMxFp4
                                                        : MicroFormat::kNvFp4);
}

std::string Shape::op() const {
  if (format().is_microscaled()) return name_of(format()) + " weights";
  if (weights == Weights::kSparse) return fp8 ? "2:4 fp8" : "2:4 bf16";
  return absl::StrFormat("%s%s", experts > 0 ? "grouped " : "", fp8 ? "fp8 block-scaled" : "bf16");
}

std::string Shape::text() const {
  return absl::StrFormat("%s%dx%dx%d", experts > 0 ? absl::StrFormat("%dx", experts) : "", m, n, k);
}

i64 Shape::weight_bytes() const {
  const i64 count = groups() * n * k;
  const Format of = format();
  const i64 values = count * size_of(of.stored_type()) / of.packing();
  if (of.two_of_four) return values / 2 + count / 8;
  return values + (of.is_microscaled() ? count / of.scale_block.col : 0);
}

struct Problem::Patterns {
  HostTensor a;
  HostTensor b;
  HostTensor a_scales;  // [K / 128, rows]
  HostTensor b_scales;
  std::optional<HostOperand> weights;  // Whole, where they are not dense.
  std::optional<Groups> groups;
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
  const i64 blocks = shape_.k / kBlock;
  Patterns p;
  TILEPIPE_ASSIGN_OR_RETURN(p.a, normal_pattern(shape_, rows, 1));
  TILEPIPE_ASSIGN_OR_RETURN(p.b, normal_pattern(shape_, shape_.groups() * shape_.n, 2));
  if (shape_.weights == Weights::kSparse) {
    TILEPIPE_ASSIGN_OR_RETURN(p.b, reference_prune(p.b));
    TILEPIPE_ASSIGN_OR_RETURN(p.weights, HostOperand::of(compressed(shape_, p.b)));
  } else if (shape_.format().is_microscaled()) {
    TILEPIPE_ASSIGN_OR_RETURN(p.weights, HostOperand::of(microscale(shape_, p.b)));
  } else if (shape_.fp8) {
    Extents extents{ceil_div(shape_.n, kBlock), blocks};
    if (shape_.experts > 0) extents.insert(extents.begin(), shape_.experts);
    TILEPIPE_ASSIGN_OR_RETURN(p.a_scales, random_scales({blocks, rows}, 3));
    TILEPIPE_ASSIGN_OR_RETURN(p.b_scales, random_scales(extents, 4));
    TILEPIPE_ASSIGN_OR_RETURN(
        const HostTensor by_expert,
        HostTensor::copy_of(
            {p.a_scales.view().data, DType::kF32, {shape_.groups(), blocks, m}, {m, rows, 1}}));
    TILEPIPE_ASSIGN_OR_RETURN(scales_by_expert_, arena_.upload(by_expert));
  }
  if (shape_.experts > 0) {
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor count,
                              HostTensor::of(DType::kI32, {1}, std::array{static_cast<double>(m)}));
    TILEPIPE_ASSIGN_OR_RETURN(const TensorRef counts, arena_.repeat(count, {shape_.experts}));
    // Each expert starts on a whole tile if its rows allow, as the peers' layouts demand.
    p.groups = Groups{.counts = counts, .alignment = static_cast<int>(std::gcd(m, kBlock))};
  }
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef workspace,
                            arena_.allocate(DType::kU8, {static_cast<i64>(kMaxWorkspaceBytes)}));
  workspace_ = {workspace.data, kMaxWorkspaceBytes};
  const i64 most = shape_.format().is_microscaled() ? kMaxPackedCopies : kMaxCopies;
  for (i64 i = 0; i < std::min(rotation_bytes / shape_.bytes() + 1, most); ++i)
    TILEPIPE_RETURN_IF_ERROR(add_copy(p));
  sample(p);
  return stream().synchronize();
}

absl::Status Problem::add_copy(const Patterns& p) {
  const i64 rows = shape_.groups() * shape_.padded_m();
  Extents weights{shape_.n, shape_.k};
  if (shape_.experts > 0) weights.insert(weights.begin(), shape_.experts);
  Operands& x = copies_.emplace_back();
  TILEPIPE_ASSIGN_OR_RETURN(x.a.values, arena_.repeat(p.a, {rows, shape_.k}));
  TILEPIPE_ASSIGN_OR_RETURN(x.b.values, arena_.repeat(p.b, weights));
  TILEPIPE_ASSIGN_OR_RETURN(x.d, arena_.allocate(DType::kBf16, {rows, shape_.n}));
  const auto unpadded = [&](const TensorRef& t) {
    return t.slice(0, 0, shape_.groups() * shape_.m);
  };
  GemmArguments ours{unpadded(x.a.values), x.b.values, unpadded(x.d), p.groups};
  if (shape_.block_scaled()) {
    TILEPIPE_ASSIGN_OR_RETURN(const TensorRef stored, arena_.upload(p.a_scales));
    TILEPIPE_ASSIGN_OR_RETURN(x.b.scales, arena_.upload(p.b_scales));
    x.a.scales = stored.transposed();
    x.b.block = Fp8Block::k128x128;
    ours.a.scales = unpadded(x.a.scales);
    ours.b = x.b;
  } else if (p.weights) {
    TILEPIPE_ASSIGN_OR_RETURN(DeviceOperand prepared,
                              DeviceOperand::upload_weights(stream().device(), *p.weights));
    ours.b = weights_.emplace_back(std::move(prepared));
  }
  arguments_.push_back(std::move(ours));
  return absl::OkStatus();
}

void Problem::sample(const Patterns& p) {
  const std::vector<double> a = values_of(p.a);
  const std::vector<double> b = values_of(p.b);
  const i64 blocks = shape_.k / kBlock;
  const auto value_at = [&](i64 group, i64 row, i64 col) {
    const i64 scale_row = group * ceil_div(shape_.n, kBlock) + col / kBlock;
    double sum = 0;
    for (i64 block = 0; block < blocks; ++block) {
      const double* x = &a[(row * blocks + block) * kBlock % p.a.size()];
      const double* w = &b[((group * shape_.n + col) * blocks + block) * kBlock % p.b.size()];
      const double scale = !shape_.block_scaled()
                               ? 1
                               : p.a_scales.get(block * p.a_scales.shape()[1] + row) *
                                     p.b_scales.get(scale_row * blocks + block);
      sum += scale * std::transform_reduce(x, x + kBlock, w, 0.0);
    }
    return sum;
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
  constexpr u16 kExponent = 0x7f80;
  result_.resize(shape_.groups() * shape_.m * shape_.n);
  TILEPIPE_RETURN_IF_ERROR(stream().device().read(
      {reinterpret_cast<u8*>(result_.data()), result_.size() * sizeof(u16)}, copies_[0].d.data));
  i64 wrong = std::ranges::count_if(result_, [](u16 x) { return (x & kExponent) == kExponent; });
  // Without block scales, FP8 may be summed in the tensor cores alone, which keep 14 bits.
  const double slack = (shape_.fp8 && !shape_.block_scaled() ? 0.05 : 0.005) *
                       std::sqrt(static_cast<double>(shape_.k));
  for (const auto& [row, col, expected] : samples_) {
    const bf16 got{result_[transposed ? col * shape_.m + row : row * shape_.n + col]};
    wrong += std::abs(got.to_float() - expected) > std::abs(expected) / 128 + slack ? 1 : 0;
  }
  return wrong_unless_zero(wrong, "checked elements");
}

Contender Problem::contender(decltype(Contender::launch) launch, bool writes_transposed) const {
  return {std::move(launch), {copies_[0].d}, [=, this] { return verify(writes_transposed); }};
}

Contender Problem::ours(GemmOptions options) const {
  options.workspace = workspace_;
  return contender([this, options](size_t copy) {
    const auto& [a, b, d, groups] = arguments_[copy];
    return groups ? grouped_gemm(a, b, d, *groups, stream(), options)
                  : gemm(a, b, d, stream(), options);
  });
}

absl::StatusOr<GemmCandidate> Problem::our_choice(GemmOptions options) const {
  options.workspace = workspace_;
  TILEPIPE_ASSIGN_OR_RETURN(const GemmChoice choice,
                            explain_gemm(arguments_[0], stream().device(), options));
  return choice.candidates[choice.chosen];
}

}  // namespace tilepipe::timing
