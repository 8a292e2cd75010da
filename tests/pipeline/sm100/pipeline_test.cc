// The output pipeline and the MMA role in the ways that the built-in kernel does not use them.
#include <numeric>
#include <string_view>
#include <vector>

#include <tilepipe/pipeline/sm100/output_pipeline.h>
#include <tilepipe/pipeline/sm100/tensor_memory_mma.h>
#include <tilepipe/runtime/device/kernel.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

constexpr int kMembers = 7;  // In groups of 2, so the last is short.

u32 noise(int tile, int row, int k) {
  return static_cast<u32>((tile * 256 + row) * 1024 + k + 1) * 2654435761U >> 24;
}

// Sums of these are exact. Tiles 0 and 1 are A and B, and 2 and 3 their scales.
template <class T> T stored(int tile, int row, int col) {
  const u32 bits = noise(tile, row, col);
  if constexpr (std::is_same_v<T, u8>) {
    return static_cast<u8>(bits);
  } else if constexpr (std::is_same_v<T, ue8m0>) {
    return ue8m0::from_exponent(static_cast<int>(bits % 2));
  } else {
    return T::from(static_cast<int>(bits % 9) - 4);
  }
}

// A block sums `kMembers` payloads. With `PerK`, the epilogue adds up a product for each stage.
template <class Pipe, int Accumulators, bool PerK> struct Product {
  template <int I> using Tile = typename Pipe::PayloadType::template Tile<I>;
  static constexpr int kN = Tile<1>::kRows;
  using Store = Role<"epilogue", RoleShape{128}>;
  using Math = Role<"mma", RoleShape{32}>;
  using Load = Role<"load", RoleShape{32}>;
  using Team = Roles<Math, Load, Store>;
  using Ring = Link<Team, Load, Pipe, Math>;
  using Sums =
      OutputLink<Team, Math, OutputTilePipeline<Accumulators, kN>, Store, scale_columns<Ring>()>;
  static constexpr int kStages = ceil_div(kMembers, 2);

  struct Params {
    float* out;
    std::string_view mistake;
  };
  struct Smem {
    typename Ring::Storage ring;
    typename Sums::Storage sums;
  };
  static constexpr BlockShape kShape = Team::kShape;

  static int members(int stage) { return min_of(2, kMembers - 2 * stage); }

  template <int... I>
  static void load(typename Ring::Producer producer, detail::Indices<I...> /*tiles*/) {
    const auto fill = []<class T>(int index, T tile, int member) {
      for (int i = isa::lane_index(); i < T::kSize; i += kWarpThreads) {
        const Coord at{i / T::kCols, i % T::kCols};
        tile(at.row, at.col)
            .store(stored<typename T::Element>(index, at.row, member * T::kCols + at.col));
      }
    };
    for (int k = 0; k < kStages; ++k) {
      auto stage = producer.acquire();
      for (int j = 0; j < members(k); ++j) (fill(I, stage.template tile<I>(j), 2 * k + j), ...);
      stage.commit();
    }
  }

  static void multiply(typename Ring::Consumer consumer, Sums& output, const Params& p) {
    const TensorMemoryMma<Ring> mma(output.spare_columns());
    if constexpr (PerK) {
      for (int k = 0; k < kStages; ++k)
        mma.start(output.per_k().produce(), consumer.acquire(), members(k));
    } else {
      auto sums = output.acquire_for_mma();
      mma.start(sums, consumer.acquire());
      if (p.mistake == "MMA after release") sums.release();
      for (int k = 1; k < kStages; ++k) mma.add(sums, consumer.acquire(), members(k));
      output.release_from_mma(sums);
    }
  }

  static void store(Store role, Sums& output, const Params& p) {
    if (p.mistake == "other side") static_cast<void>(output.producer());
    for (int k = p.mistake == "one too few" ? 1 : 0; k < (PerK ? kStages : 1); ++k) {
      auto sums = PerK ? output.per_k().consume() : output.acquire_for_epilogue();
      if (p.mistake == "load after release") sums.arrive();
      for (int col = 0; col < kN + (p.mistake == "past the end" ? 8 : 0); col += 8) {
        const auto slice = sums.template load<8>(col);
        for (int i = 0; i < 8; ++i) {
          const Coord at = slice.origin(role.warp, i / 4) + slice.chunks[0].coord(i % 4);
          p.out[at.row * kN + col + at.col] += slice.chunks[i / 4][i % 4];
        }
      }
      if (!PerK) output.release_from_epilogue(sums);
      if (p.mistake == "second release") sums.release();
    }
  }

  static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    Sums output(smem.sums, "sums");
    Team::wire(output, ring)
        .run(
            [&](Load) { load(ring.producer(), detail::IndicesBelow<Pipe::PayloadType::kTiles>{}); },
            [&](Math) { multiply(ring.consumer(), output, p); },
            [&](Store role) { store(role, output, p); });
  }

  // Row `row` of operand I, with its scales.
  template <int I> static std::vector<double> values(int row) {
    std::vector<double> all;
    for (int col = 0; col < kMembers * Tile<I>::kCols; ++col) {
      const auto value = stored<typename Tile<I>::Element>(I, row, col);
      if constexpr (std::is_same_v<typename Tile<I>::Element, u8>) {
        for (const int half : {0, 1})
          all.push_back(e2m1x2{value}[half].to_float() *
                        stored<ue8m0>(I + 2, row, col / 16).to_float());
      } else {
        all.push_back(value.to_float());
      }
    }
    return all;
  }

  static absl::Status launch(std::vector<float>& out, std::string_view mistake, u64 seed = 0) {
    out.assign(128 * kN, 0);
    const DeviceContext device = must(DeviceContext::open("sim:sm100", {.sms = 1, .seed = seed}));
    return must(load_kernel<Product>(device))
        .launch(device.stream(), 1, Params{out.data(), mistake});
  }

  static void check(u64 seeds) {
    std::vector<float> out;
    for (u64 seed = 0; seed < seeds; ++seed) {
      REQUIRE_OK(launch(out, "", seed));
      // A diagonal meets every row and every column.
      for (int i = 0; i < std::max(kN, 128); ++i) {
        const Coord at{i * 37 % 128, i % kN};
        const std::vector<double> a = values<0>(at.row);
        CHECK_EQ(out[at.row * kN + at.col],
                 std::inner_product(a.begin(), a.end(), values<1>(at.col).begin(), 0.0));
      }
    }
  }
};

constexpr Layout kTransposedA = transpose(k_major<bf16>(16, 128));
constexpr Layout kTransposedB = transpose(k_major<bf16>(16, 16, 32));
using Transposed = TilePipeline<bf16, bf16, kTransposedA, kTransposedB, 4, 2, 2>;

constexpr Layout kBytesA = k_major<u8>(128, 32, 32);
constexpr Layout kBytesB = k_major<u8>(24, 32, 16);
using Fp8 = Product<TilePipeline<e4m3, e5m2, kBytesA, kBytesB, 4, 2, 2>, 1, false>;

constexpr Layout kPackedA = k_major<u8>(128, 128);
constexpr Layout kPackedB = k_major<u8>(256, 128);
constexpr Layout kScalesA = scale_factor_layout(128, 8);
constexpr Layout kScalesB = stacked_scale_layout(256, 8);
using WideMxFp4 =
    BlockScaledTilePipeline<u8, u8, ue8m0, ue8m0, kPackedA, kPackedB, kScalesA, kScalesB, 4, 2, 2>;

TEST_CASE("accumulators are handed over at each step, with M and N adjacent in shared memory") {
  Product<Transposed, 3, true>::check(4);
}

TEST_CASE("fp8 multiplies without scales") { Fp8::check(1); }

TEST_CASE("scales serve 256 columns, in groups of stages") {
  Product<WideMxFp4, 1, false>::check(1);
}

TEST_CASE("mistakes with an output pipeline are reported") {
  std::vector<float> out;
  CHECK_REFUSED(Fp8::launch(out, "MMA after release"), "use-after-release");
  CHECK_REFUSED(Fp8::launch(out, "load after release"), "use-after-release");
  CHECK_REFUSED(Fp8::launch(out, "second release"), "already been released");
  CHECK_REFUSED(Fp8::launch(out, "past the end"), "the slice is outside its accumulator");
  CHECK_REFUSED(Fp8::launch(out, "other side"), "a link that it does not feed");
  CHECK_REFUSED(Fp8::launch(out, "one too few"),
                "0 of 128 arrivals, 0 of 0 bytes; owed by 'epilogue'");
}

}  // namespace
}  // namespace tilepipe::testing
