// The same products on SM100 and SM120. Each pair of formats keeps to the tiling that serves every
// shape, so that there are few kernels; blackwell_tilings_test.cc has the others.
#include <cmath>
#include <optional>

#include <tilepipe/ops/formats/microscaled/reference.h>
#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/ops/gemm/microscaled.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

using enum MicroFormat;
using enum ScaleLayout;

// Placements that TMA cannot address.
constexpr Placement kShifted{.offset = 1};
constexpr Placement kColumnMajor{.row_stride = 1, .col_stride = 301};

struct Shape {
  i64 m;
  i64 n;
  i64 k;
};

struct Output {
  DType type;
  Placement at = {};
  std::optional<DType> bias = {};
  int max_sms = 0;
};

// Makes the test case that calls it run once for each device.
const DeviceContext& each_target() {
  static const std::vector<DeviceContext> kSm100 = both_simulators("sm100", {.sms = 2});
  static const std::vector<DeviceContext> kSm120 = both_simulators("sm120", {.sms = 2});
  const DeviceContext* target = kSm100.data();
  for (const std::vector<DeviceContext>* devices : {&kSm100, &kSm120}) {
    for (const DeviceContext& device : *devices) {
      SUBCASE(device.info().name.c_str()) { target = &device; }
    }
  }
  return *target;
}

HostTensor magnitudes(HostTensor matrix) {
  for (i64 i = 0; i < matrix.size(); ++i) matrix.set(i, std::abs(matrix.get(i)));
  return matrix;
}

using Multiply = std::function<absl::Status(const TensorRef& d, const GemmOptions& options)>;

// Holds every element to the output's rounding, and to what the sums can lose: at most one unit of
// f32 for each instruction, and half of one for each term that it aligns.
void check_product(const DeviceContext& on, const HostTensor& a, const HostTensor& b,
                   const Output& out, const Multiply& multiply) {
  const i64 n = b.shape()[0];
  const Placed d(on, filled(out.type, {a.shape()[0], n}, NAN), out.at);
  const HostTensor terms = normal(out.bias.value_or(DType::kF32), 1, n, 7);
  const Placed placed(on, terms, {.col_stride = 3});
  const TensorRef bias{placed.view().data, terms.dtype(), {n}, {3}};
  GemmOptions options = tiled(128, 1);
  options.max_sms = out.max_sms;
  if (out.bias) options.epilogue.bias = bias;
  REQUIRE_OK(multiply(d.view(), options));

  const HostTensor got = d.read();
  const HostTensor exact = must(reference_gemm(a, b));
  const HostTensor scale = must(reference_gemm(magnitudes(must(a.converted(DType::kF64))),
                                               magnitudes(must(b.converted(DType::kF64)))));
  const double rounding = std::ldexp(1.0, -1 - format_of(out.type).mantissa_bits) + 0x1p-24;
  const double summing = (static_cast<double>(a.shape()[1]) / 2 + 16) * 0x1p-23;
  const double underflow = out.type == DType::kF16 ? 0x1p-25 : 0;
  int wrong = 0;
  for (i64 i = 0; i < got.size(); ++i) {
    const double expected = exact.get(i) + (out.bias ? terms.get(i % n) : 0);
    const double bound = rounding * std::abs(expected) + summing * scale.get(i) + underflow;
    const bool right =
        std::isnan(expected) ? std::isnan(got.get(i)) : std::abs(got.get(i) - expected) <= bound;
    wrong += right ? 0 : 1;
  }
  CHECK_EQ(wrong, 0);
}

// Neighbouring rows and blocks differ in size, so that a wrong scale shows.
HostMicro quantised(MicroFormat format, i64 rows, i64 k, u64 seed) {
  HostTensor x = normal(DType::kF32, rows, k, seed);
  for (i64 i = 0; i < x.size(); ++i) {
    x.set(i, std::ldexp(x.get(i), static_cast<int>((i / k * 3 + i % k / 16) % 7) - 4));
  }
  return must(reference_quantize_microscaled(x, format));
}

HostTensor in_layout(const HostMicro& tensor, ScaleLayout layout) {
  HostTensor scales =
      must(HostTensor::zeros(DType::kU8, scale_shape(tensor.format, tensor.shape(), layout)));
  const i64 blocks = tensor.scales.shape()[1];
  for (i64 i = 0; i < tensor.scales.size(); ++i) {
    Coord at{static_cast<int>(i / blocks), static_cast<int>(i % blocks)};
    if (layout == kInterleaved) at = interleaved_position(at.row, at.col);
    scales.bytes()[at.row * scales.shape()[1] + at.col] = tensor.scales.bytes()[i];
  }
  return scales;
}

struct Input {
  MicroFormat format;
  ScaleLayout layout;
  Placement values = {};
  Placement scales = {};
};

// With NaN scales all around its own.
class PlacedMicro {
 public:
  PlacedMicro(const DeviceContext& on, const HostMicro& tensor, const Input& input)
      : values_(on, tensor.values, input.values),
        scales_(on, in_layout(tensor, input.layout), input.scales),
        view_{tensor.format, values_.view(), scales_.view(), tensor.k, input.layout} {
    if (tensor.format != kNvFp4) return;
    tensor_scale_ = must(on.upload(tensor.tensor_scale));
    view_.tensor_scale = tensor_scale_->view();
  }
  const MicroRef& view() const { return view_; }

 private:
  Placed values_;
  Placed scales_;
  std::optional<DeviceTensor> tensor_scale_;
  MicroRef view_;
};

void check_scaled(const DeviceContext& on, const HostMicro& a, const HostMicro& b,
                  const Input& as_a, const Input& as_b, const Output& out) {
  const PlacedMicro left(on, a, as_a);
  const PlacedMicro right(on, b, as_b);
  check_product(on, must(dequantize(a)), must(dequantize(b)), out,
                [&](const TensorRef& d, const GemmOptions& options) {
                  return microscaled_gemm(left.view(), right.view(), d, on.stream(), options);
                });
}

void check_scaled(const DeviceContext& on, Shape s, const Input& a, const Input& b,
                  const Output& out) {
  INFO(s.m, " x ", s.n, " x ", s.k);
  check_scaled(on, quantised(a.format, s.m, s.k, 1), quantised(b.format, s.n, s.k, 2), a, b, out);
}

TEST_CASE("Blackwell multiplies NVFP4, with its tensor scales") {
  const DeviceContext& on = each_target();
  const Input fast{kNvFp4, kInterleaved};
  check_scaled(on, {130, 260, 336}, fast, fast, {DType::kF32, {}, DType::kBf16});
  check_scaled(on, {3, 16, 64}, fast, fast, {DType::kF32});
  const Input stored{kNvFp4, kRowMajor};
  check_scaled(on, {129, 40, 656}, stored, stored, {.type = DType::kBf16, .max_sms = 1});
  check_scaled(on, {5, 136, 77}, fast, {kNvFp4, kRowMajor, {}, {5}},
               {DType::kBf16, {}, DType::kF16});
  check_scaled(on, {5, 8, 200}, {kNvFp4, kInterleaved, {}, kShifted}, fast, {DType::kBf16});
}

TEST_CASE("Blackwell multiplies MXFP4") {
  const DeviceContext& on = each_target();
  const Input fast{kMxFp4, kInterleaved};
  check_scaled(on, {140, 136, 672}, fast, fast, {DType::kBf16});
  const Input scattered{kMxFp4, kRowMajor, kColumnMajor, kColumnMajor};
  check_scaled(on, {33, 131, 161}, scattered, fast, {DType::kF32, kColumnMajor, DType::kF32});
  check_scaled(on, {2, 3, 0}, fast, fast, {DType::kF32, kShifted, DType::kF32});
}

TEST_CASE("Blackwell multiplies MXFP8") {
  const DeviceContext& on = each_target();
  const Input fast{kMxFp8, kInterleaved};
  check_scaled(on, {131, 136, 416}, fast, fast, {DType::kF16});
  const Input stored{kMxFp8, kRowMajor, {}, {5}};
  check_scaled(on, {17, 129, 150}, stored, stored, {DType::kF32, kShifted});
  check_scaled(on, {1, 1, 1}, stored, fast, {DType::kF32, kShifted});

  // A NaN block spoils its own row alone, and zeros give zeros.
  HostTensor x = normal(DType::kF32, 4, 96, 3);
  for (i64 k = 0; k < 96; ++k) x.set(k, 0);
  x.set(2 * 96 + 40, NAN);
  const HostMicro a = must(reference_quantize_microscaled(x, kMxFp8));
  check_scaled(on, a, quantised(kMxFp8, 9, 96, 4), stored, stored, {DType::kF32, kShifted});
}

TEST_CASE("Blackwell multiplies MXFP8 by MXFP4, either way round") {
  const DeviceContext& on = each_target();
  // The K of gpt-oss, whose rows of scales are 90 bytes.
  check_scaled(on, {4, 24, 2880}, {kMxFp8, kInterleaved}, {kMxFp4, kRowMajor, {}, {90}},
               {DType::kF32, {}, DType::kBf16});
  check_scaled(on, {129, 130, 190}, {kMxFp4, kInterleaved}, {kMxFp8, kInterleaved}, {DType::kBf16});
  // SM100's TMA spreads rows of whole 128s.
  check_scaled(on, {129, 130, 896}, {kMxFp4, kInterleaved}, {kMxFp8, kInterleaved}, {DType::kBf16});
  check_scaled(on, {3, 1, 256}, {kMxFp8, kInterleaved}, {kMxFp4, kRowMajor},
               {DType::kF32, {}, DType::kBf16});
}

void check_dense(const DeviceContext& on, Shape s, DType type, Placement at, const Output& out) {
  INFO(s.m, " x ", s.n, " x ", s.k);
  const HostTensor a = normal(type, s.m, s.k, 1);
  const HostTensor b = normal(type, s.n, s.k, 2);
  const Placed left(on, a);
  const Placed right(on, b, at);
  check_product(on, a, b, out, [&](const TensorRef& d, const GemmOptions& options) {
    return gemm(left.view(), right.view(), d, on.stream(), options);
  });
}

TEST_CASE("Blackwell multiplies bf16 and f16") {
  const DeviceContext& on = each_target();
  check_dense(on, {130, 264, 200}, DType::kBf16, {}, {DType::kBf16, {}, DType::kBf16});
  check_dense(on, {1, 8, 3}, DType::kBf16, {}, {DType::kBf16});
  check_dense(on, {65, 133, 70}, DType::kF16, kColumnMajor, {DType::kF16, kColumnMajor});
  check_dense(on, {3, 5, 0}, DType::kF16, {}, {DType::kF16, kShifted, DType::kF32});
}

TEST_CASE(
    "with batch invariance, a row's bits on Blackwell depend on neither the batch nor the "
    "schedule") {
  const DeviceContext& on = each_target();
  const HostTensor a = normal(DType::kBf16, 257, 328, 1);
  const HostTensor b = normal(DType::kBf16, 256, 328, 2);
  const auto last_row = [&](i64 rows, const DeviceOptions& options) {
    const DeviceContext device = must(DeviceContext::open(on.info().name, options));
    const Placed left(device, a);
    const Placed right(device, b);
    const DeviceTensor d = must(device.allocate(DType::kBf16, {rows, 256}));
    REQUIRE_OK(gemm(left.view().slice(0, 257 - rows, 257), right.view(), d, device.stream(),
                    {.batch_invariant = true}));
    for (const Timeline& timeline : device.take_timelines())
      CHECK_GT(
          std::ranges::count(timeline.spans, Timeline::Activity::kCopy, &Timeline::Span::activity),
          0);
    const std::vector<double> values = values_of(must(d.download()));
    return std::vector(values.end() - 256, values.end());
  };
  const std::vector<double> alone = last_row(1, {.sms = 4});
  CHECK(last_row(257, {.sms = 1, .seed = 1}) == alone);
  CHECK(last_row(257, {.trace = true, .sms = 4, .seed = 2, .checks = false}) == alone);
}

}  // namespace
}  // namespace tilepipe::testing
