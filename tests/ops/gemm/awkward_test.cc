// Ordinary inputs that TMA cannot take as they are, and the splits that change no bit.
#include <absl/strings/match.h>

#include <tilepipe/ops/gemm/planning.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

// One product on real numbers, whose bits show any change in the order of a sum.
class Product {
 public:
  Product(const DeviceContext& device, DType type, i64 m, i64 n, i64 k, bool scaled = false)
      : device_(device), scaled_(scaled) {
    if (scaled) {
      qa_ = quantised(m, k, Fp8Block::k1x128, 1);
      qb_ = quantised(n, k, Fp8Block::k128x128, 2);
    }
    const auto values = [&](i64 rows, u64 seed) {
      return type == DType::kI8 ? small_integers(type, rows, k, seed) : normal(type, rows, k, seed);
    };
    a_ = values(m, 1);
    b_ = values(n, 2);
  }

  // With `bytes` of workspace, around which nothing may be written.
  HostTensor run(Call call, i64 bytes = 0) const {
    const Placed scratch(device_, filled(DType::kU8, {1, bytes}, 0xff));
    call.options.workspace = {scratch.view().data, static_cast<size_t>(bytes)};
    call.options.batch_invariant = true;
    HostTensor d = scaled_ ? run_gemm(device_, qa_, qb_, call) : run_gemm(device_, a_, b_, call);
    scratch.read();
    return d;
  }
  // From aligned operands, by the simplest kernel.
  HostTensor plain(DType output = DType::kF32) const {
    return must(run({.output = DType::kF32, .options = tiled(128, 1)}).converted(output));
  }

 private:
  DeviceContext device_;
  bool scaled_;
  HostTensor a_;
  HostTensor b_;
  HostFp8 qa_;
  HostFp8 qb_;
};

GemmOptions with_repack(GemmOptions options, bool repack = true) {
  options.tiling.repack = repack;
  return options;
}

HOPPER_TEST("a repack gives the bits of aligned operands, whole and in pieces along M, N and K") {
  const Product product(device, DType::kBf16, 261, 259, 701);
  const HostTensor expected = product.plain();
  // The input's gradient of a head, the weights' gradient, and two operands at any strides.
  for (const auto& [a, b, bytes] : {std::tuple<Placement, Placement, i64>{{701}, {}, 1 << 20},
                                    {{701}, {}, 128 << 10},
                                    {{1, 261}, {}, 128 << 10},
                                    {{701, 1, 3}, {1411, 2}, 400 << 10},
                                    {{701, 1, 3}, {1411, 2}, 128 << 10}}) {
    INFO(a.row_stride, " ", b.row_stride, " in ", bytes);
    CHECK(same_bits(product.run({DType::kF32, with_repack(tiled(128, 1)), a, b}, bytes), expected));
  }
}

HOPPER_TEST("8-bit and tf32 operands stored [K, N] give the same bits, repacked or not") {
  for (const auto& [type, scaled] :
       {std::pair{DType::kE4m3, true}, {DType::kI8, false}, {DType::kF32, false}}) {
    const Product product(device, type, 70, 266, 900, scaled);
    const HostTensor expected = product.plain();
    for (const Placement b : {Placement{1, 268}, Placement{1, 267, 1}}) {
      INFO(name_of(type), " with a stride of ", b.col_stride);
      CHECK(same_bits(product.run({DType::kF32, tiled(128, 1), {}, b}), expected));
      const i64 bytes = b.offset == 0 ? 4 << 20 : 100 << 10;
      CHECK(same_bits(product.run({DType::kF32, with_repack(tiled(128, 1)), {}, b}, bytes),
                      expected));
    }
  }
}

HOPPER_TEST("without a workspace, threads load words at every alignment") {
  for (const DType type : {DType::kBf16, DType::kI8}) {
    const Product product(device, type, 270, 40, 203);
    const HostTensor expected = product.plain();
    for (const Placement a : {Placement{203}, {206, 1, 1}, {1, 271}, {1, 274, 2}, {1, 276}})
      CHECK(same_bits(product.run({DType::kF32, tiled(128, 1), a}), expected));
  }
}

HOPPER_TEST("few tokens and experts repack their weights too") {
  const Product product(device, DType::kBf16, 9, 520, 333);
  CHECK(same_bits(
      product.run({DType::kF32, with_repack(swapped(16, 64, 1)), {333}, {333}}, 200 << 10),
      product.plain()));

  const HostTensor a = small_integers(DType::kBf16, 50, 77, 1);
  const HostTensor b = small_integers(DType::kBf16, 3 * 264, 77, 2);
  const DeviceTensor d = must(device.allocate(DType::kF32, {50, 264}));
  const DeviceBuffer scratch = must(device.allocate(128 << 10));
  GemmOptions options = with_repack(tiled(128, 1));
  options.workspace = {scratch.data(), scratch.size()};
  REQUIRE_OK(grouped_gemm(
      must(device.upload(a)), must(device.upload(reshaped(b, {3, 264, 77}))), d,
      {must(device.upload(must(HostTensor::of(DType::kI32, {3}, std::array{20.0, 0.0, 30.0}))))},
      device.stream(), options));
  const HostTensor sums = must(reference_gemm(a, b));
  CHECK(same_values(must(d.download()), matrix_of(DType::kF32, 50, 264, [&](i64 row, i64 col) {
                      return sums.get(row * 792 + (row < 20 ? 0 : 528) + col);
                    })));
}

HOPPER_TEST("a split of the last wave changes no bit") {
  for (const bool scaled : {false, true}) {
    const Product product(device, scaled ? DType::kE4m3 : DType::kBf16, 136, 1100, 1500, scaled);
    const HostTensor expected = product.plain(DType::kBf16);
    GemmOptions options = tiled(256, 2);
    options.max_sms = 4;
    options.tiling.split_tail = true;
    CHECK(same_bits(product.run({.options = options}, 1 << 20), expected));
  }
}

TEST_CASE("every tile's K is covered once, whatever the split of the last wave") {
  for (const int sms : {3, 5, 7}) {
    const DeviceContext device = simulator({.sms = sms, .seed = static_cast<u64>(sms)});
    const Product product(device, DType::kBf16, 20, 13 * 32, 2560);
    GemmOptions options = tiled(32, 1);
    options.tiling.split_tail = true;
    CHECK(same_bits(product.run({DType::kF32, options}, 1 << 20), product.plain()));
  }
}

HOPPER_TEST("rows of any length and stride are written through shared memory") {
  for (const bool scaled : {false, true}) {
    const Product product(device, scaled ? DType::kE4m3 : DType::kBf16, 140, 521, 256, scaled);
    const HostTensor expected = product.plain(DType::kBf16);
    for (const Placement d : {Placement{521}, {528}, {528, 1, 1}})
      CHECK(same_bits(product.run({.options = tiled(256, 2), .d = d}), expected));
    CHECK(same_bits(product.run({.options = swapped(128, 64, 1), .d = {521}}), expected));
  }
}

HOPPER_TEST("a width that is a multiple of 16 gives the same bits") {
  for (const bool scaled : {false, true}) {
    const Product product(device, scaled ? DType::kE4m3 : DType::kBf16, 260, 536, 384, scaled);
    const HostTensor expected = product.plain(DType::kBf16);
    CHECK(same_bits(product.run({.options = tiled(176, 2)}), expected));
    CHECK(same_bits(product.run({DType::kF32, tiled(48, 1), {}, {}, {537}}), product.plain()));
  }
}

HOPPER_TEST("scales in any layout keep the widest tile") {
  const Product product(device, DType::kE4m3, 261, 520, 768, true);
  CHECK(same_bits(product.run({.options = tiled(256, 2), .row_major_scales = true}),
                  product.plain(DType::kBf16)));
}

HOPPER_TEST("zigzag, bands and the cache's settings keep FP8 exact") {
  const HostFp8 a = scaled_integers(390, 900, Fp8Block::k1x128, 3);
  const HostFp8 b = scaled_integers(520, 900, Fp8Block::k128x128, 4);
  const HostTensor expected = exact_product(a, b, DType::kBf16);
  GemmOptions options = tiled(256, 2);
  options.tiling.zigzag = options.tiling.evict_weights = true;
  options.tiling.band_rows = 256;
  CHECK(same_values(run_gemm(device, a, b, {.options = options}), expected));
  options = swapped(128, 64, 2);
  options.tiling.lead = 3;
  CHECK(same_values(run_gemm(device, a, b, {.options = options}), expected));
}

HOPPER_TEST("the steps follow a split of K in the workspace") {
  const HostTensor a = small_integers(DType::kBf16, 21, 1500, 1);
  const HostTensor b = small_integers(DType::kBf16, 75, 1500, 2);
  const HostTensor c = small_integers(DType::kF32, 21, 75, 3);
  const HostTensor bias = small_integers(DType::kBf16, 1, 75, 4);
  const Placed left(device, a);
  const Placed right(device, b);
  const Placed biases(device, bias);
  const Placed d(device, c, {77});
  const DeviceBuffer scratch = must(device.allocate(1 << 20));
  REQUIRE_OK(gemm(
      left.view(), right.view(), d.view(), device.stream(),
      {.epilogue = {.alpha = 2, .beta = 3, .bias = biases.view(), .activation = Activation::kRelu},
       .workspace = {scratch.data(), scratch.size()},
       .tiling = {Schedule::kCooperative, 64, 128, 0, 0, 1, 1, 8}}));
  const HostTensor sums = must(reference_gemm(a, b));
  CHECK(same_values(d.read(), matrix_of(DType::kF32, 21, 75, [&](i64 row, i64 col) {
                      const i64 i = row * 75 + col;
                      return std::max(2 * sums.get(i) + 3 * c.get(i) + bias.get(col), 0.0);
                    })));
  CHECK_REFUSED(gemm(left.view(), right.view(), d.view(), device.stream(),
                     {.epilogue = {.bias = biases.view()}, .workspace = {biases.view().data, 64}}),
                "the workspace overlaps bias");
}

HOPPER_TEST("a preloaded residual or C is added to each of a block's tiles, also in place") {
  const HostTensor a = small_integers(DType::kBf16, 300, 200, 1);
  const HostTensor b = small_integers(DType::kBf16, 776, 200, 2);
  const HostTensor c = small_integers(DType::kBf16, 300, 776, 3);
  const HostTensor sums = must(reference_gemm(a, b));
  const Placed left(device, a);
  const Placed right(device, b);
  for (const bool in_place : {false, true}) {
    const Placed residual(device, c);
    const Placed d(device, small_integers(DType::kBf16, 300, 776, in_place ? 3 : 4));
    GemmOptions options = tiled(in_place ? 208 : 256, 2);
    options.epilogue =
        in_place ? GemmEpilogue{.beta = 2} : GemmEpilogue{.residual = residual.view()};
    options.max_sms = 4;
    REQUIRE_OK(gemm(left.view(), right.view(), d.view(), device.stream(), options));
    CHECK(same_values(d.read(), matrix_of(DType::kBf16, 300, 776, [&](i64 row, i64 col) {
                        return sums.get(row * 776 + col) +
                               (in_place ? 2 : 1) * c.get(row * 776 + col);
                      })));
  }
}

// Expert g's weights are one vector from its element 8g on, so 65,536 take little memory.
void check_many_experts(const DeviceContext& device, i64 experts, int alignment,
                        const GemmOptions& options, u64 seed) {
  constexpr i64 kRows = 700;
  constexpr i64 kSize = 72;
  INFO(experts, " experts by ", to_string(options.tiling), " on ", device.info().name);
  std::mt19937_64 random(seed);
  std::vector<double> counts(experts);
  for (int i = 0; i < 8; ++i) counts[random() % experts] = static_cast<double>(1 + random() % 40);
  counts[seed % 2 == 0 ? 0 : experts - 1] = 140;
  const HostTensor a = small_integers(DType::kBf16, kRows, 64, 1);
  const HostTensor b = small_integers(DType::kBf16, 1, 8 * experts + 64 * kSize, 2);
  const DeviceTensor weights = must(device.upload(b));
  const Placed d(device, filled(DType::kF32, {kRows, kSize}, -1));
  REQUIRE_OK(grouped_gemm(
      must(device.upload(a)),
      TensorRef{weights.view().data, DType::kBf16, {experts, kSize, 64}, {8, 64, 1}}, d.view(),
      {must(device.upload(must(HostTensor::of(DType::kI32, {experts}, counts)))),
       Groups::Layout::kContiguous, alignment},
      device.stream(), options));
  std::vector<i64> expert_of;
  for (i64 g = 0; g < experts; ++g) {
    if (counts[g] == 0) continue;
    expert_of.resize(round_up<i64>(std::ssize(expert_of), alignment), -1);
    expert_of.resize(expert_of.size() + static_cast<size_t>(counts[g]), g);
  }
  expert_of.resize(kRows, -1);
  CHECK(same_values(d.read(), matrix_of(DType::kF32, kRows, kSize, [&](i64 row, i64 col) {
                      if (expert_of[row] < 0) return -1.0;
                      double sum = 0;
                      for (i64 k = 0; k < 64; ++k)
                        sum += a.get(row * 64 + k) * b.get(8 * expert_of[row] + col * 64 + k);
                      return sum;
                    })));
}

HOPPER_TEST("a few busy experts are found among many") {
  u64 seed = 0;
  for (const i64 experts : {9, 33, 256, 65536}) {
    check_many_experts(device, experts, 1, swapped(32, 64, 1), ++seed);
    check_many_experts(device, experts, 16, tiled(64, 2), ++seed);
  }
}

TEST_CASE("and on Blackwell") {
  for (const char* arch : {"sm100", "sm120"}) {
    for (const DeviceContext& device : both_simulators(arch, {.sms = 3}))
      check_many_experts(device, 256, 4, {}, 5);
  }
}

TEST_CASE("on 132 SMs, awkward inputs keep a large tile and say what they cost") {
  const DeviceContext device = simulator({.sms = 132});
  const GemmOptions options{.workspace = {std::bit_cast<void*>(u64{1} << 60), kMaxWorkspaceBytes}};
  const auto best = [&](const GemmArguments& x, const GemmOptions& given) {
    return must(explain_gemm(x, device, given)).candidates.at(0);
  };
  GemmArguments head = must(placeholders_for({4096, 768, 50257}));
  const double padded_us = best(head, options).estimated_us;
  head.a.values.strides[0] = 50257;
  const GemmCandidate repacked = best(head, options);
  CHECK_EQ(repacked.tiling.repack, true);
  CHECK_GE(repacked.tiling.tile_m * repacked.tiling.tile_n, 128 * 192);
  CHECK_LE(repacked.workspace_bytes, kMaxWorkspaceBytes);
  CHECK_GT(repacked.estimated_us, 1.2 * padded_us);
  CHECK_GT(best(head, {}).estimated_us, repacked.estimated_us);
  CHECK_EQ(best(head, {}).limit, "copying threads");

  GemmOptions accumulating = options;
  accumulating.epilogue.beta = 1;
  CHECK_GT(best(must(placeholders_for({256, 256, 65536})), accumulating).tiling.split_k, 4);
}

}  // namespace
}  // namespace tilepipe::testing
