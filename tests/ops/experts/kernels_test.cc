// The kernels that an expert layer gets, at real sizes. Nothing runs.
#include <tilepipe/ops/experts/expert_layer.h>
#include <tilepipe/ops/formats/detail/parts.h>

#include "tests/support/machine_code.h"

namespace tilepipe::testing {
namespace {

constexpr std::array kArchs{"sm_90a", "sm_100a", "sm_120a"};

// DeepSeek-V3's sizes unless others are given.
struct Model {
  Format up;
  Format down = up;
  Gate gate = Gate::kHalves;
  i64 inner = 2048;
  bool by_tma = true;
  DType tokens = DType::kBf16;
  DType ids = DType::kI64;
  DType out = DType::kBf16;
};

std::vector<KernelSpec> kernels_of(const Model& model, i64 tokens, const std::string& arch,
                                   const ExpertLayerOptions& options = {}) {
  detail::Placeholders place;
  Experts experts{.up = must(place.operand(model.up, {256, 2 * model.inner, 7168}, arch)),
                  .down = must(place.operand(model.down, {256, 7168, model.inner}, arch)),
                  .gate = model.gate};
  if (!model.by_tma) ++experts.up.values.strides[1];
  return must(expert_layer_kernels(place.tensor(model.tokens, {tokens, 7168}),
                                   place.tensor(model.ids, {tokens, 8}),
                                   place.tensor(DType::kF32, {tokens, 8}), experts,
                                   place.tensor(model.out, {tokens, 7168}), arch, 132, options));
}

i64 count_with(const std::vector<KernelSpec>& kernels, const char* text) {
  return std::ranges::count_if(
      kernels, [&](const KernelSpec& kernel) { return absl::StrContains(kernel.type, text); });
}

constexpr Format kBf16 = Format::plain(DType::kBf16);
constexpr Format kFp8 = Format::fp8(Fp8Block::k128x128);

TEST_CASE("every format and gate has kernels, and none repacks or sums slices") {
  std::vector<Model> models{{kFp8, kBf16},
                            {kBf16, kFp8},
                            {.up = kFp8, .inner = 2880},
                            {.up = kFp8, .by_tma = false},
                            {.up = kBf16, .by_tma = false}};
  for (const auto& [name, format] : kFormats) {
    if (!format.two_of_four) models.push_back({format});
  }
  for (Model model : models) {
    for (const std::string arch : kArchs) {
      for (const auto& [tokens, gate] : {std::pair{1, Gate::kHalves},
                                         {1, Gate::kInterleaved},
                                         {8192, Gate::kHalves},
                                         {8192, Gate::kInterleaved}}) {
        model.gate = gate;
        INFO(arch, " ", full_name_of(model.up), " ", full_name_of(model.down), " ", tokens);
        const std::vector<KernelSpec> kernels = kernels_of(model, tokens, arch);
        CHECK_LE(kernels.size(), 5);
        CHECK_EQ(count_with(kernels, "Gemm<") + count_with(kernels, "detail::Expert"),
                 kernels.size());
      }
    }
  }
}

TEST_CASE("the gate has a launch only where it would cost the kernel for few tokens") {
  const auto gates_apart = [](const Model& model, i64 tokens, const ExpertLayerOptions& options) {
    return count_with(kernels_of(model, tokens, "sm_90a", options), "ExpertGate") == 1;
  };
  for (const Format format : {kBf16, kFp8}) {
    CHECK_EQ(count_with(kernels_of({format}, 64, "sm_90a"), "SwappedGemm"), 2);
    CHECK(gates_apart({format}, 64, {}));
    CHECK_FALSE(gates_apart({format}, 8192, {}));
    CHECK(gates_apart({format}, 8192, {.batch_invariant = true}));
  }
  CHECK(gates_apart({kFp8}, 8192, {.power_of_two_scales = true}));
  CHECK_FALSE(gates_apart({.up = kBf16, .gate = Gate::kInterleaved}, 1, {.batch_invariant = true}));
}

#ifdef TILEPIPE_NVDISASM
void check_small_kernels(const Model& model, const std::string& arch) {
  const std::vector<KernelSpec> kernels = kernels_of(model, 1, arch);
  REQUIRE_EQ(count_with(kernels, "detail::Expert"), 3);
  for (const KernelSpec& kernel : kernels) {
    if (!absl::StrContains(kernel.type, "detail::Expert")) continue;
    INFO(arch, " ", kernel.type);
    check_clean(arch, kernel);
    // A load of 16 bytes, arithmetic on floats, and a store of 8 bytes or more.
    const std::string letters = letters_of(
        absl::StrSplit(listing_of(arch, kernel), '\n'),
        {{"LDG.E.128", 'l'}, {"FFMA", 'f'}, {"FMUL", 'f'}, {"STG.E.64", 's'}, {"STG.E.128", 's'}});
    const size_t loads = absl::StrContains(kernel.type, "Combine") ? 8 : 4;
    CHECK(absl::StrContains(letters, std::string(loads, 'l')));
    CHECK(absl::StrContains(letters, 's'));
  }
}

TEST_CASE("the small kernels do not spill, and have their wide loads in flight together" *
          doctest::test_suite("disassembly")) {
  check_small_kernels({.up = kBf16, .ids = DType::kI32}, "sm_90a");
}

TEST_CASE("so it is in other types, on every architecture" * doctest::test_suite("exhaustive")) {
  const Model in_f16{.up = Format::plain(DType::kF16),
                     .tokens = DType::kF16,
                     .ids = DType::kI32,
                     .out = DType::kF32};
  for (const std::string arch : kArchs) {
    for (const Model& model : {Model{kBf16}, Model{kFp8}, in_f16}) check_small_kernels(model, arch);
  }
}
#endif

}  // namespace
}  // namespace tilepipe::testing
