// A short, seeded run of every fuzz target, and the inputs that once broke one.
#include <absl/strings/escaping.h>

#include "mutator.h"
#include "tests/support/testing.h"

namespace tilepipe::fuzz {
namespace {

// Whether the input was accepted.
bool survives(const Target& target, const std::string& input) {
  try {
    return target.run(input);
  } catch (const std::exception& broken) {
    FAIL_CHECK(absl::StrFormat("%s breaks the rule '%s' on \"%s\"", target.name, broken.what(),
                               absl::CEscape(input)));
    return false;
  }
}

TEST_CASE("mutated inputs give an error or a consistent value") {
  constexpr int kRuns = 1500;
  for (const Target& target : all_targets()) {
    CAPTURE(target.name);
    for (const std::string& seed : target.seeds) CHECK_MESSAGE(survives(target, seed), seed);
    Mutator mutator(target, 1);
    // What is accepted is mutated further.
    std::vector<std::string> pool = target.seeds;
    int refused = 0;
    for (int run = 0; run < kRuns; ++run) {
      std::string input = mutator.mutated(mutator.pick(pool));
      if (survives(target, input)) {
        pool.push_back(std::move(input));
      } else {
        ++refused;
      }
    }
    // Otherwise the run would say nothing about one of the two sides.
    CHECK_GT(refused, kRuns / 20);
    CHECK_GT(kRuns - refused, kRuns / 20);
  }
}

// Each breaks no rule, and is refused.
void check_refusals(const std::string& name, const std::vector<std::string>& inputs) {
  const std::vector<Target> targets = all_targets();
  const auto target = std::ranges::find(targets, name, &Target::name);
  REQUIRE(target != targets.end());
  for (const std::string& input : inputs) CHECK_MESSAGE(!survives(*target, input), input);
}

TEST_CASE("a tensor's name puts no control character into a message") {
  check_refusals("sparse", {"\x1b f16 2 8", "\x1b f16 2 8\n\x1b_meta i16 2 1"});
  check_refusals("quantized",
                 {"\x1b_packed u8 2 8", "\x1b i32 2 8\n\x1b_scale u8 2 1",
                  "\x1b u8 2 8\n\x1b_scale u8 3 1", "\x1b_blocks u8 2 8\n\x1b_scales u8 2 1",
                  "\x1b u8 2 8\n\x1b_scale e4m3 2 1\n\x1b_scale_2 i32",
                  "\x1b e4m3 2 8\n\x1b_scale_inv f32 3 3", "\x1b e4m3 2 8\n\x1b_scales f32",
                  "\x1bweight f32\n\x1binput_scale f32 2"});
}

TEST_CASE("an index names no shard with a control character, and none that leads back to it") {
  for (const std::string shard : {"\\u001b", "1\\u0000", ".", "model.safetensors.index.json"})
    check_refusals("index",
                   {R"({"weight_map":{"a.weight_scale":"2","a.weight":")" + shard + "\"}}"});
}

TEST_CASE("a stored FP4 tensor has no value after an odd K, and no signed scale") {
  check_refusals("quantized", {"tilepipe_columns=3\nw u8 2 2|\x01\x01\x01\x11\nw_scale u8 2 1",
                               "w u8 2 8\nw_scale e4m3 2 1|\x38\xb8\nw_scale_2 f32|?"});
}

TEST_CASE("a tuning table holds no negative time") {
  check_refusals("tuning_table",
                 {R"({"format": "tilepipe tuning table", "version": 1, "entries": [{"kernel": "",
                      "problem": "", "target": "", "compiler": "", "kernel_hash": "",
                      "configs_hash": "", "config": "", "microseconds": -1}]})"});
}

}  // namespace
}  // namespace tilepipe::fuzz
