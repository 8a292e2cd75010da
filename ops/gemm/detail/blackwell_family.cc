// The products of SM100 and SM120. Each family takes its operands as one of Hopper's does, or as
// microscaled_family.cc says, and has its architecture's tilings and kernel.
#include <tilepipe/ops/gemm/detail/blackwell_family.h>
#include <tilepipe/ops/gemm/detail/cost.h>

namespace tilepipe::detail {
namespace blackwell {
namespace {

template <const GemmFamily& Operands> bool multiplies(Format a, Format b) {
  const bool only_on_hopper = a.is_plain() && (!is_float(a.element) || size_of(a.element) > 2);
  return !only_on_hopper && Operands.multiplies(a, b);
}

template <const GemmFamily& Operands> void describe(const GemmCall& call, GemmProblem& problem) {
  Operands.describe(call, problem);
  GemmConfig& c = problem.given;
  // These tensor cores keep 25 bits of an FP8 sum, where Hopper's keep 13.
  if (c.summing == Summing::kPromoted) c.summing = Summing::kTensorCores;
  c.power_of_two_scales = call.options.power_of_two_scales;

  EpilogueConfig& steps = c.epilogue;
  steps.bias = {};
  steps.any_bias = true;
  steps.paired |= !steps.c.present && !steps.residual.present &&
                  steps.b_scale != EpilogueConfig::Scales::kEachRow;
}

// The kernel that takes a family's operands, on each architecture.
struct KernelTypes {
  const char* sm100;
  const char* sm120;
};
constexpr KernelTypes kGemm{"detail::Sm100Gemm", "detail::Sm120Gemm"};
constexpr KernelTypes kUnpackingGemm{"detail::Sm100UnpackingGemm", "detail::Sm120UnpackingGemm"};
constexpr KernelTypes kAffineGemm{"detail::Sm100AffineGemm", "detail::Sm120AffineGemm"};

template <const GemmFamily& Operands, const KernelTypes& Types>
KernelName kernel(const GemmProblem& problem, const GemmConfig& config) {
  const std::string arguments = Operands.unpacks ? Operands.kernel(problem, config).arguments : "";
  if (problem.family->is_on("sm_100a")) return {"ops/gemm/sm100/kernel.h", Types.sm100, arguments};
  return {"ops/gemm/sm120/kernel.h", Types.sm120, arguments};
}

template <const GemmFamily& Operands, const KernelTypes& Types>
GemmFamily family_of(const char* name, const char* arch) {
  GemmFamily family = Operands;
  family.name = name;
  family.arch = arch;
  family.multiplies = multiplies<Operands>;
  family.describe = describe<Operands>;
  family.candidates = blackwell_candidates;
  family.estimate = blackwell_estimate;
  family.kernel = kernel<Operands, Types>;
  return family;
}

std::vector<GemmFamily> make_families() {
  std::vector<GemmFamily> all;
  for (const auto& [name, arch] : {std::pair{"sm100 gemm", "sm_100a"}, {"sm120 gemm", "sm_120a"}}) {
    all.insert(all.end(), {family_of<kDenseFamily, kGemm>(name, arch),
                           family_of<kMicroscaledOperands, kGemm>(name, arch),
                           family_of<kUnpackingFamily, kUnpackingGemm>(name, arch),
                           family_of<kAffineFamily, kAffineGemm>(name, arch)});
  }
  return all;
}

}  // namespace
}  // namespace blackwell

std::span<const GemmFamily> blackwell_families() {
  static const std::vector<GemmFamily> kFamilies = blackwell::make_families();
  return kFamilies;
}

}  // namespace tilepipe::detail
