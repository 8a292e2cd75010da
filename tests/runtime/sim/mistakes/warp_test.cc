// What a warp computes in its registers.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/runtime/sim/mistakes/harness.h"
#include "tests/runtime/sim/mistakes/warp_kernels.h"

namespace tilepipe::mistakes {
namespace {

using namespace testing;

// Of both signs, with one bit set in all and one in none.
std::vector<u32> lane_words() {
  std::vector<u32> words;
  for (u32 lane = 1; lane <= kWarpThreads; ++lane) words.push_back((lane * 2654435761U | 1) & ~2U);
  return words;
}

std::vector<double> results_across(const std::vector<u32>& words) {
  const auto fold = [&](auto op) {
    return std::accumulate(words.begin() + 1, words.end(), words[0], op);
  };
  const auto as_signed = [](u32 word) { return static_cast<i32>(word); };
  u32 ballot = 0;
  for (int lane = 0; lane < kWarpThreads; ++lane) ballot |= (words[lane] >> 6 & 1) << lane;
  std::vector<double> results;
  for (const u32 all :
       {1U, 0U, 0U, 1U, ballot, fold(std::plus()), std::ranges::min(words), std::ranges::max(words),
        std::ranges::min(words, {}, as_signed), std::ranges::max(words, {}, as_signed),
        fold(std::bit_and()), fold(std::bit_or()), fold(std::bit_xor())})
    results.insert(results.end(), kWarpThreads, all);
  // In the order of the lanes, the halves are the matrix row by row.
  const auto transposed = [&](int index) {
    const int from = index % 8 * 8 + index / 8;
    return words[from / 2] >> from % 2 * 16 & 0xffff;
  };
  for (int lane = 0; lane < kWarpThreads; ++lane)
    results.push_back(transposed(2 * lane) | transposed(2 * lane + 1) << 16);
  return results;
}

TEST_CASE("votes, reductions and movmatrix take the whole warp") {
  using enum WarpMistake;
  const std::vector<u32> words = lane_words();
  HostTensor given = filled(DType::kU32, {kWarpThreads}, 0);
  for (int lane = 0; lane < kWarpThreads; ++lane) given.set(lane, words[lane]);
  on_both_devices<AcrossWarp>(
      "warp_kernels.h", "AcrossWarp", [&](const DeviceContext& device, const Kernel& kernel) {
        const DeviceTensor in = must(device.upload(given));
        const DeviceTensor out =
            must(device.allocate(DType::kU32, {AcrossWarp::kResults, kWarpThreads}));
        const auto with = [&](WarpMistake mistake) {
          return kernel.launch(
              device.stream(), 1,
              AcrossWarp::Params{start_of<const u32>(in), start_of<u32>(out), mistake});
        };
        REQUIRE_OK(with(kNone));
        CHECK(values_of(must(out.download())) == results_across(words));
        check_blames(with(kLaneReturns), ReportKind::kDivergentCollective, "vote-without-a-lane");
        check_blames(with(kTwoReductions), ReportKind::kDivergentCollective);
        check_blames(with(kTwoTransposes), ReportKind::kDivergentCollective);
      });
}

TEST_CASE("min, sub_rn, lg2_approx and sqrt_approx at their edges") {
  const auto bits = [](float x) { return bit_cast<u32>(x); };
  constexpr u32 kGpuNan = 0x7fffffff;
  CHECK_EQ(isa::min(NAN, 2), 2);
  CHECK_EQ(isa::min(2, NAN), 2);
  CHECK_EQ(bits(isa::min(NAN, -NAN)), kGpuNan);
  CHECK_EQ(bits(isa::min(0.0F, -0.0F)), bits(-0.0F));
  CHECK_EQ(bits(isa::min(-0.0F, 0.0F)), bits(-0.0F));
  CHECK_EQ(bits(isa::sub_rn(INFINITY, INFINITY)), kGpuNan);
  CHECK_EQ(isa::lg2_approx(8), 3);
  CHECK_EQ(isa::lg2_approx(-0x1p-130F), -INFINITY);
  CHECK_EQ(bits(isa::lg2_approx(-1)), kGpuNan);
  CHECK_EQ(isa::sqrt_approx(9), 3);
  CHECK_EQ(bits(isa::sqrt_approx(-0x1p-130F)), bits(-0.0F));
}

}  // namespace
}  // namespace tilepipe::mistakes
