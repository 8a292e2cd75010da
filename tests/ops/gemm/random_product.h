// A seeded random product: its sizes, layout of experts, storage, steps, and one of its candidate
// kernels. The operands are small multiples of powers of two, so every sum is exact, and D must
// equal what float64 gives.
#pragma once

#include <map>
#include <numeric>

#include <tilepipe/ops/formats/affine/reference.h>
#include <tilepipe/ops/formats/microscaled/reference.h>
#include <tilepipe/ops/gemm/pairing.h>
#include <tilepipe/ops/gemm/planning.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {

struct RandomFormats {
  Format a;
  Format b;
  bool power_of_two_scales = false;
};

class RandomProduct {
 public:
  RandomProduct(DeviceContext device, RandomFormats formats, u64 seed)
      : device_(std::move(device)), formats_(formats), random_(seed) {
    choose_shape();
    a_ = operand(call_.a, formats_.a, shape_of(is_stacked(), m_, k_), false);
    b_ = operand(call_.b, formats_.b,
                 shape_of(layout_ != Layout::kSingle && layout_ != Layout::kAlongK, n_, k_), true);
    choose_groups();
    choose_output();
    choose_steps();
  }

  // Pins one of the kernels that have all that `wanted` sets. False if there is none.
  bool choose_kernel(const GemmTiling& wanted = {}) {
    options_.tiling = wanted;
    const absl::StatusOr<GemmChoice> choice = explain_gemm(call_, device_, options_);
    if (!choice.ok() && wanted != GemmTiling{}) return false;
    REQUIRE_OK(choice.status());
    // Schedules differ in how many candidates they have, so the schedule is drawn first.
    std::map<Schedule, std::vector<GemmTiling>> by_schedule;
    for (const GemmCandidate& each : choice->candidates)
      by_schedule[*each.tiling.schedule].push_back(each.tiling);
    const auto& tilings = std::next(by_schedule.begin(), below(std::ssize(by_schedule)))->second;
    options_.tiling = tilings[below(std::ssize(tilings))];
    return true;
  }

  std::vector<KernelSpec> kernels() const {
    return must(gemm_kernels(call_, device_.info().arch, device_.info().sms, options_));
  }

  void check() {
    INFO(device_.info().name, ": ", m_, "x", n_, "x", k_, " by ",
         must(explain_gemm(call_, device_, options_)).kernel);
    REQUIRE_OK(call_.groups ? grouped_gemm(call_.a, call_.b, call_.d, *call_.groups,
                                           device_.stream(), options_)
                            : gemm(call_.a, call_.b, call_.d, device_.stream(), options_));
    if (requantised_) return check_requantised();
    const HostTensor got = placed_d_ ? placed_d_->read() : must(whole_d_->download());
    CHECK(same_values(got, expected(got.dtype())));
  }

 private:
  enum class Layout : u8 { kSingle, kBatch, kContiguous, kMasked, kAlongK };
  static constexpr i64 kGroups = 3;
  static constexpr double kUntouched = -3;

  i64 below(i64 end) { return static_cast<i64>(random_() % end); }
  bool one_in(i64 count) { return below(count) == 0; }
  template <class T> T one_of(std::initializer_list<T> all) {
    return all.begin()[below(std::ssize(all))];
  }

  // Whether A has a matrix for each group, and whether D has.
  bool is_stacked() const { return layout_ == Layout::kBatch || layout_ == Layout::kMasked; }
  bool has_stacked_d() const { return is_stacked() || layout_ == Layout::kAlongK; }
  static Extents shape_of(bool stacked, i64 rows, i64 cols) {
    return stacked ? Extents{kGroups, rows, cols} : Extents{rows, cols};
  }
  i64 cols() const { return options_.epilogue.gate == Gate::kNone ? n_ : n_ / 2; }
  // The weights are the MMA's first operand, which rules out some steps.
  bool unpacks() const {
    const auto [a, b, powers] = formats_;
    const bool native = a.scale == b.scale && device_.info().arch != "sm_90a";
    return b.is_microscaled() ? !native : a.is_plain() && !b.is_plain();
  }
  bool has_line_scales() const { return formats_.b == Format::fp8(Fp8Block::k1x128); }

  void choose_shape() {
    using enum Layout;
    layout_ =
        one_of({kSingle, kSingle, kSingle, kBatch, kContiguous, kContiguous, kMasked, kAlongK});
    if (layout_ == kAlongK && (unpacks() || !(formats_.b.is_plain() || has_line_scales())))
      layout_ = kSingle;
    Gate& gate = options_.epilogue.gate;
    gate = one_of({Gate::kNone, Gate::kNone, Gate::kNone, Gate::kInterleaved, Gate::kHalves});
    if (gate == Gate::kHalves && (unpacks() || has_line_scales())) gate = Gate::kInterleaved;
    const i64 unit = gate == Gate::kHalves && formats_.b.is_block_fp8() ? 256
                     : gate != Gate::kNone                              ? 2
                                                                        : 1;
    m_ = 1 + below(one_of({20, 140, 300}));
    n_ = round_up(1 + below(layout_ == kSingle ? 600 : 300),
                  std::max(unit, one_of<i64>({1, 32, 32})));
    k_ = round_up(1 + below(900), one_of<i64>({1, 32, 128}));
  }

  // Mostly what TMA can address, stored either way.
  Placement placement(i64 rows, i64 cols) {
    const i64 kind = below(12);
    if (kind == 0) return {cols + below(5), 1, below(3)};
    return kind == 1 ? Placement{1, round_up<i64>(rows, 16)}
                     : Placement{round_up<i64>(cols, 32) + 32 * below(2)};
  }
  TensorRef keep(const HostTensor& tensor, Placement at = {}) {
    if (tensor.shape().size() == 2) return placed_.emplace_back(device_, tensor, at).view();
    return owned_
        .emplace_back(must(
            DeviceOperand::upload(device_, HostOperand(must(HostTensor::copy_of(tensor.view()))))))
        .view()
        .values;
  }

  HostTensor integers(DType type, const Extents& shape) {
    HostTensor x = must(HostTensor::zeros(type, shape));
    fill_values(x, false);
    return x;
  }
  void fill_values(HostTensor& values, bool nibbles) {
    for (i64 i = 0; i < values.size(); ++i)
      values.set(i, static_cast<double>(nibbles ? below(256) : below(5) - 2));
  }
  void fill_scales(HostTensor& scales, bool powers_of_two) {
    for (i64 i = 0; i < scales.size(); ++i)
      scales.set(i, one_of({1.0, 2.0, 4.0, powers_of_two ? 1 : 1.5}));
  }

  HostOperand host_operand(Format format, const Extents& shape) {
    if (format.is_plain()) return HostOperand(integers(format.element, shape));
    const HostTensor zeros = must(HostTensor::zeros(DType::kF32, shape));
    if (format.is_block_fp8()) {
      HostFp8 x = must(reference_quantize_fp8(zeros, format.fp8_block()));
      fill_values(x.values, false);
      fill_scales(x.scales, formats_.power_of_two_scales);
      return HostOperand(std::move(x));
    }
    if (format.is_affine()) {
      HostAffine x = must(reference_quantize_affine(
          zeros, Format::affine(format.element, format.scale_block, *format.scale)));
      fill_values(x.values, format.packing() == 2);
      fill_scales(x.scales, false);
      if (format.zero_points) x.zero_points = integers(DType::kI8, x.scales.shape());
      return HostOperand(std::move(x));
    }
    HostMicro x = must(reference_quantize_microscaled(zeros, *format.micro_format()));
    fill_values(x.values, format.packing() == 2);
    // A row's last byte holds only one element if K is odd.
    for (i64 i = x.values.shape().back() - 1;
         format.packing() == 2 && k_ % 2 == 1 && i < x.values.size(); i += x.values.shape().back())
      x.values.bytes()[i] &= 0xf;
    for (u8& code : x.scales.bytes())
      code = static_cast<u8>(format.tensor_scale ? 0x38 + 8 * below(3) : 127 + below(3));
    for (i64 i = 0; format.tensor_scale && i < x.tensor_scale.size(); ++i)
      x.tensor_scale.set(i, 0.5);
    return HostOperand(std::move(x));
  }

  // Places it, and returns the numbers that it stands for.
  HostTensor operand(GemmOperand& placed, Format format, const Extents& shape, bool weights) {
    const HostOperand x = host_operand(format, shape);
    const bool prepares = weights && one_in(2);
    placed = owned_.emplace_back(
        must((prepares ? DeviceOperand::upload_weights : DeviceOperand::upload)(device_, x)));
    if (const GemmOperand host = x.view(); shape.size() == 2 && !placed.packed) {
      placed.values = keep(must(HostTensor::copy_of(host.values)),
                           placement(host.values.rows(), host.values.cols()));
      if (host.scales && one_in(4)) {
        placed.scales = keep(must(HostTensor::copy_of(*host.scales)),
                             one_in(2) ? Placement{} : Placement{host.scales->cols()});
        placed.scale_layout = ScaleLayout::kRowMajor;
      }
    }
    return must(x.dequantized());
  }

  void choose_groups() {
    if (layout_ == Layout::kSingle || layout_ == Layout::kBatch) return;
    std::vector<double> counts;
    i64 first = 0;
    const i64 extent = layout_ == Layout::kAlongK ? k_ : m_;
    for (i64 group = 0; group < kGroups; ++group) {
      const i64 count = one_in(4) ? 0 : below(extent - first + 1);
      spans_.emplace_back(first, first + count);
      counts.push_back(static_cast<double>(count));
      if (layout_ != Layout::kMasked) first += count;
    }
    call_.groups = Groups{keep(must(HostTensor::of(DType::kI32, {kGroups}, counts))),
                          layout_ == Layout::kContiguous ? Groups::Layout::kContiguous
                          : layout_ == Layout::kMasked   ? Groups::Layout::kMasked
                                                         : Groups::Layout::kAlongK};
  }

  void choose_output() {
    const Extents shape = shape_of(has_stacked_d(), m_, cols());
    // Hopper gates into 8 bits only from FP8 that TMA can address.
    const bool gated = options_.epilogue.gate != Gate::kNone;
    const bool narrow = one_in(4) && !unpacks() &&
                        !(gated && (has_line_scales() || device_.info().arch == "sm_90a"));
    if (narrow && layout_ == Layout::kSingle && !one_in(3)) {
      call_.d = requantised_.emplace(must(Fp8Tensor::allocate(device_, shape, Fp8Block::k1x128)));
      return;
    }
    const HostTensor before = filled(
        narrow ? DType::kE4m3 : one_of({DType::kBf16, DType::kBf16, DType::kF16, DType::kF32}),
        shape, kUntouched);
    call_.d = has_stacked_d() ? whole_d_.emplace(must(device_.upload(before))).view()
                              : placed_d_.emplace(device_, before, placement(m_, cols())).view();
  }

  void choose_steps() {
    GemmEpilogue& steps = options_.epilogue;
    const auto add = [&](bool wanted, std::optional<TensorRef>& input, HostTensor& host, DType type,
                         const Extents& shape) {
      if (wanted) input = keep(host = integers(type, shape));
    };
    const bool scales_itself = formats_.b.is_microscaled() || formats_.b.has_outer_scales();
    add(!scales_itself && one_in(6), steps.a_scale, a_scale_, DType::kF32, {1, m_});
    add(!scales_itself && one_in(6), steps.b_scale, b_scale_, DType::kF32, {1, n_});
    add(one_in(6), steps.c, c_, DType::kF32, shape_of(has_stacked_d(), m_, n_));
    add(one_in(2), steps.bias, bias_, DType::kBf16, {1, n_});
    add(one_in(6), steps.residual, residual_, DType::kBf16, shape_of(has_stacked_d(), m_, cols()));
    steps.alpha = one_in(4) ? 0.5 : 1;
    steps.beta = steps.c ? 2 : 0;
    steps.activation = one_in(4) ? Activation::kRelu : Activation::kNone;
    options_.constant_weights = one_in(2);
    options_.power_of_two_scales = formats_.power_of_two_scales;
    if (one_in(2)) options_.workspace = {scratch_.data(), scratch_.size()};
  }

  // Of matrix `batch` of D, before the activation.
  float element(i64 batch, i64 group, i64 row, i64 col) const {
    const bool along_k = layout_ == Layout::kAlongK;
    const auto [begin, end] = along_k ? spans_[group] : std::pair<i64, i64>{0, k_};
    const double* a = &wide_a_[((is_stacked() ? batch : 0) * m_ + row) * k_];
    const double* b = &wide_b_[((along_k ? 0 : group) * n_ + col) * k_];
    double x = std::inner_product(a + begin, a + end, b + begin, 0.0);
    const GemmEpilogue& steps = options_.epilogue;
    x *= (steps.a_scale ? a_scale_.get(row) : 1) * (steps.b_scale ? b_scale_.get(col) : 1) *
         steps.alpha;
    if (steps.c) x += steps.beta * c_.get((batch * m_ + row) * n_ + col);
    return static_cast<float>(x + (steps.bias ? bias_.get(col) : 0));
  }

  HostTensor expected(DType type) {
    wide_a_ = values_of(a_);
    wide_b_ = values_of(b_);
    const GemmEpilogue& steps = options_.epilogue;
    HostTensor d = filled(type, shape_of(has_stacked_d(), m_, cols()), kUntouched);
    for (i64 group = 0; group < (layout_ == Layout::kSingle ? 1 : kGroups); ++group) {
      const bool clipped = layout_ == Layout::kContiguous || layout_ == Layout::kMasked;
      const auto [begin, end] = clipped ? spans_[group] : std::pair<i64, i64>{0, m_};
      const i64 batch = has_stacked_d() ? group : 0;
      for (i64 i = begin * cols(); i < end * cols(); ++i) {
        const i64 col = i % cols();
        const auto at = [&](i64 j) { return element(batch, group, i / cols(), j); };
        float x = at(steps.gate == Gate::kInterleaved ? 2 * col : col);
        if (steps.activation == Activation::kRelu) x = std::max(x, 0.0F);
        if (steps.gate != Gate::kNone)
          x *= at(steps.gate == Gate::kHalves ? col + cols() : 2 * col + 1);
        const i64 index = batch * m_ * cols() + i;
        if (steps.residual) x += static_cast<float>(residual_.get(index));
        d.set(index, type == DType::kE4m3 ? std::clamp(x, -448.0F, 448.0F) : x);
      }
    }
    return d;
  }

  void check_requantised() {
    const HostFp8 got = must(requantised_->download());
    const HostFp8 wanted = must(reference_quantize_fp8(expected(DType::kF32), Fp8Block::k1x128));
    CHECK(same_values(got.values, wanted.values));
    CHECK(same_values(got.scales, wanted.scales));
  }

  DeviceContext device_;
  RandomFormats formats_;
  std::mt19937_64 random_;
  Layout layout_ = Layout::kSingle;
  i64 m_ = 0;
  i64 n_ = 0;
  i64 k_ = 0;
  std::vector<std::pair<i64, i64>> spans_;  // Each group's rows, or its columns of K.
  GemmArguments call_{TensorRef{}, TensorRef{}, TensorRef{}};
  GemmOptions options_;

  HostTensor a_, b_, a_scale_, b_scale_, c_, bias_, residual_;
  std::vector<double> wide_a_, wide_b_;

  DeviceBuffer scratch_ = must(device_.allocate(kMaxWorkspaceBytes / 16));
  std::vector<Placed> placed_;
  std::vector<DeviceOperand> owned_;
  std::optional<Placed> placed_d_;
  std::optional<DeviceTensor> whole_d_;
  std::optional<Fp8Tensor> requantised_;
};

namespace formats {
inline constexpr Format kBf16 = Format::plain(DType::kBf16);
inline constexpr Format kF16 = Format::plain(DType::kF16);
inline constexpr Format kLines = Format::fp8(Fp8Block::k1x128);
inline constexpr Format kSquares = Format::fp8(Fp8Block::k128x128);
inline constexpr Format kMxFp8 = Format::microscaled(MicroFormat::kMxFp8);
inline constexpr Format kMxFp4 = Format::microscaled(MicroFormat::kMxFp4);
inline constexpr Format kNvFp4 = Format::microscaled(MicroFormat::kNvFp4);
}  // namespace formats

// Each of the first `kKindsOfOperand` has an MMA role of its own somewhere. The last two are
// Hopper's alone.
inline constexpr int kKindsOfOperand = 8;
inline constexpr RandomFormats kRandomFormats[] = {
    {formats::kBf16, formats::kBf16},
    {Format::plain(DType::kE4m3), Format::plain(DType::kE5m2)},
    {formats::kLines, formats::kSquares},
    {formats::kLines, formats::kSquares, true},
    {formats::kNvFp4, formats::kNvFp4},
    {formats::kMxFp8, formats::kMxFp4},
    {formats::kBf16, formats::kMxFp4},
    {formats::kF16, Format::affine(DType::kI4, {1, 64}, DType::kF16, true)},
    {formats::kF16, formats::kF16},
    {formats::kLines, formats::kLines},
    {formats::kLines, formats::kLines, true},
    {formats::kMxFp8, formats::kMxFp8},
    {formats::kMxFp4, formats::kMxFp4},
    {formats::kMxFp4, formats::kMxFp8},
    {formats::kMxFp8, formats::kNvFp4},
    {formats::kBf16, formats::kNvFp4},
    {formats::kBf16, formats::kMxFp8},
    {formats::kBf16, formats::kSquares},
    {formats::kBf16, Format::affine(DType::kI4, {1, 128}, DType::kBf16)},
    {formats::kBf16, Format::affine(DType::kI8, Format::kEachRow)},
    {formats::kF16, Format::affine(DType::kE4m3, {1, 128}, DType::kBf16)},
    {Format::affine(DType::kE4m3, Format::kEachRow),
     Format::affine(DType::kE4m3, Format::kWholeMatrix)},
    {Format::plain(DType::kI8), Format::plain(DType::kI8)},
    {Format::plain(DType::kTf32), Format::plain(DType::kTf32)}};

}  // namespace tilepipe::testing
