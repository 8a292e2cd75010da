// The instructions that only other people's kernels use.
#include <bit>

#include "harness.h"

namespace tilepipe::testing {
namespace {

TEST_CASE("parts of a warp shuffle, vote, match and reduce, and a barrier counts") {
  const Foreign run = run_foreign("parts_of_warps", {.block = {48}});
  check_found(run, "");
  for (u32 thread = 0; thread < 48; ++thread) {
    const u32 lane = thread % 32;
    const std::vector<u32> expected{thread ^ 1,
                                    thread < 32 ? 0x49249249U : 0x9249U,
                                    lane < 16 ? 120U : 31U,
                                    0xfU << lane / 4 * 4,
                                    10,
                                    2,
                                    lane < 16 ? 1U : 0U,
                                    (1U << lane) - 1};
    CHECK(std::ranges::equal(std::span(run.out).subspan(size_t{8} * thread, 8), expected));
  }
  CHECK_EQ(run_foreign("parts_of_warps", {.block = {48}}, 1).out[0], ~0U);
  check_found(run_foreign("parts_of_warps", {.block = {48}}, 2), "error divergent-collective",
              {"outsider"});
}

TEST_CASE("a fence on each side, of a wide enough scope, hands a word to another block") {
  for (u64 seed = 0; seed < 4; ++seed) {
    const Foreign run = run_foreign("message", {.grid = {2}}, 0, {.seed = seed});
    check_found(run, "");
    CHECK_EQ(run.out[2], 42);
    for (int mode = 1; mode <= 3; ++mode)
      check_found(run_foreign("message", {.grid = {2}}, mode, {.seed = seed}), "error global-race",
                  {"sends", "receives"});
  }
}

TEST_CASE("atomics lock shared memory, add vectors, and keep to their scope") {
  const Foreign run = run_foreign("counters", {.grid = {2}, .block = {96}});
  check_found(run, "");
  CHECK_EQ(run.out[1], 96 * (32 + 64));
  CHECK_EQ(run.out[7], std::bit_cast<u32>(4.0F * 192));
  CHECK_EQ(run.out[8], 1095);
  check_found(run_foreign("counters", {.grid = {2}, .block = {96}}, 1), "error global-race",
              {"narrow"});
}

TEST_CASE("cp.async fills with zeros and counts as an arrival, and a barrier can be given up") {
  const Foreign run = run_foreign("short_copies", {.block = {32}});
  check_found(run, "");
  for (int word = 0; word < 128; ++word) {
    const int bytes = std::clamp((31 - word / 4) % 17 - word % 4 * 4, 0, 4);
    REQUIRE_EQ(run.out[word], (u64{1} << 8 * bytes) - 1);
  }
  check_found(run_foreign("short_copies", {.block = {32}}, 1), "warning out-of-bounds", {"reuses"});
  check_found(run_foreign("short_copies", {.block = {32}}, 2), "error barrier-init", {"stale"});
}

TEST_CASE("a function calls itself with a pointer to local memory") {
  CHECK_EQ(run_foreign("recursion", {}, 10).out[1], 89);
}

TEST_CASE("each cluster's work is done once, whoever cancels it") {
  const PtxLaunch shape{.grid = {6, 2, 3}, .cluster = {2}};
  for (const int sms : {4, 132}) {
    const Foreign run = run_foreign("steals_work", shape, 0, {.sms = sms, .seed = 1}, "ptx:sm100");
    check_found(run, "");
    for (int block = 0; block < 36; ++block)
      CHECK_EQ(static_cast<int>(run.out[block]) & 0xff, 1 - block % 2);
    CHECK_GT(std::ranges::count(run.out, 0x101), 0);
  }
  CHECK_REFUSED(run_foreign("steals_work", shape, 1, {}, "ptx:sm100").status,
                "after it has seen a try fail");
}

TEST_CASE("a pair of blocks shares B, in both layouts and with A in tensor memory") {
  const PtxLaunch shape{.grid = {2}, .block = {128}, .cluster = {2}};
  for (int mode = 0; mode < 3; ++mode) {
    const Foreign run = run_foreign("pair", shape, mode, {}, "ptx:sm100");
    check_found(run, "");
    const int rows = mode == 1 ? 64 : 128;
    for (int i = 0; i < 2 * rows; ++i) {
      for (int j = 0; j < 32; ++j) {
        int sum = 0;
        for (int k = 0; k < 16; ++k) sum += (i + k) % 5 * (j * k % 7);
        const Coord at =
            mode == 1 ? Coord{i / 64 * 128 + j / 16 * 64 + i % 64, j % 16} : Coord{i, j};
        REQUIRE_EQ(run.out[at.row * 32 + at.col], sum);
      }
    }
  }
  CHECK_REFUSED(run_foreign("pair", shape, 3, {}, "ptx:sm100").status, "cluster-race");
  check_found(run_foreign("pair", shape, 4, {}, "ptx:sm100"), "warning missing-tensor-fence");
}

TEST_CASE("a scale's id may be in its address as well") {
  for (int id = 0; id < 4; ++id) {
    const Foreign run = run_foreign("scale_ids", {.grid = {2}, .block = {128}, .cluster = {2}}, id,
                                    {}, "ptx:sm100");
    check_found(run, "");
    CHECK_EQ(run.out[255], 32 << 2 * id);
  }
}

TEST_CASE("TMA counts packed nibbles, also by a map that the kernel has changed") {
  const DeviceContext device = must(DeviceContext::open("ptx:sm100"));
  HostTensor words = filled(DType::kU32, {3, 16}, 0);
  for (int i = 0; i < words.size(); ++i) words.set(i, i);
  const DeviceTensor x = must(device.upload(words));
  const TensorMap map = must(device.encode({.address = x.view().data,
                                            .dims = {128, 2},
                                            .stride_bytes = {64},
                                            .box = {64, 2},
                                            .packed_nibbles = true}));
  for (int mode = 0; mode < 2; ++mode) {
    const Foreign run =
        run_on(device, "nibbles", {.block = {32}}, mode, {map, x.view().slice(0, 1, 3)});
    check_found(run, "");
    for (int i = 0; i < 16; ++i) CHECK_EQ(run.out[i], (mode + i / 8) * 16 + 4 + i % 8);
  }
}

}  // namespace
}  // namespace tilepipe::testing
