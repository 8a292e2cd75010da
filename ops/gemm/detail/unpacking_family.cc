// Hopper's products with microscaled weights, which the MMA role unpacks to bf16 in registers.
#include <tilepipe/ops/formats/microscaled/detail/binding.h>
#include <tilepipe/ops/gemm/detail/cost.h>
#include <tilepipe/ops/gemm/detail/unpacking_tilings.h>
#include <tilepipe/ops/gemm/sm90/unpacking_kernel.h>

namespace tilepipe::detail::unpacking {
namespace {

bool multiplies(Format a, Format b) {
  return b.is_microscaled() && (a.is_microscaled() || a == Format::plain(DType::kBf16));
}

void describe(const GemmCall& call, GemmProblem& problem) {
  const auto& [a, b, d, groups, options] = call;
  const bool windows = !b.packed && b.scale_layout == ScaleLayout::kRowMajor &&
                       tma_loads(as_bytes(b.as_micro()).scales);
  problem.unpacking = {.weights = *b.micro_format,
                       .packed = b.packed.has_value(),
                       .tma_values = b.packed || tma_loads(b.values),
                       .tma_scales = b.packed || windows || scale_atoms(b),
                       .tma_tokens = !a.micro_format && tma_loads(a.values),
                       .widens_tokens = a.micro_format.has_value(),
                       .tokens = a.micro_format.value_or(*b.micro_format),
                       .scale_windows = windows};
  describe_swapped(DType::kBf16, problem);
}

StageTiles tiles(const GemmProblem& problem, const GemmConfig& c) {
  const UnpackingConfig& u = problem.unpacking;
  const StageTile tokens{DType::kBf16, c.stored_layout(c.tile_m, false), u.tma_tokens, 1,
                         c.cluster_n};
  if (u.packed)
    return {{tokens, {DType::kU8, packed_band_layout(u.weights), true, c.tile_n / Packing::kRows}}};
  const StageTile values{DType::kU8, stored_values_layout(u.weights, c.tile_n), u.tma_values, 1};
  if (!u.tma_scales || u.scale_windows)
    return {{tokens, values, {DType::kU8, stage_scales_layout(u, c.tile_n), u.tma_scales, 1}}};
  return {{tokens,
           values,
           {DType::kU32, scale_atoms_layout(kWeightStageCols / block_of(u.weights)), true,
            ceil_div(c.tile_n, kScaleAtomRows)}}};
}

KernelName kernel(const GemmProblem& problem, const GemmConfig& /*config*/) {
  const UnpackingConfig& config = problem.unpacking;
  Members members;
  members.add("weights", spelling_of(config.weights));
  members.add_flag("packed", config.packed);
  add_ways(config, members);
  members.add_flag("widens_tokens", config.widens_tokens);
  if (config.widens_tokens) members.add("tokens", spelling_of(config.tokens));
  members.add_flag("scale_windows", config.scale_windows);
  return {"ops/gemm/sm90/unpacking_kernel.h", "detail::UnpackingGemm",
          "detail::UnpackingConfig" + members.text()};
}

absl::Status bind_operands(const Binding& binding, BoundParams& params) {
  const auto& [a, b, d, groups, options] = binding.call;
  auto& p = params.emplace<UnpackingParams<>>();
  if (a.micro_format) {
    MicroRef tokens = a.as_micro();
    tokens.values = over_batch(tokens.values, binding.shape);
    tokens.scales = over_batch(tokens.scales, binding.shape);
    TILEPIPE_RETURN_IF_ERROR(bind_micro(binding.device, tokens, p.micro_tokens));
  } else {
    TILEPIPE_RETURN_IF_ERROR(binding.input(0, "a", a.values, p.a));
  }
  p.batch_rows = batch_rows(b);
  if (b.packed) return bind(binding.device, "b", *b.packed, binding.access[1], p.b);
  TILEPIPE_RETURN_IF_ERROR(binding.input(1, "b.values", b.values, p.b));
  if (binding.problem.unpacking.scale_windows)
    return binding.input(2, "b.scales", as_bytes(b.as_micro()).scales, p.scales.matrix);
  return binding.scales(2, "b.scales", b, p.scales);
}

std::string notes(const GemmProblem& problem) {
  const UnpackingConfig& u = problem.unpacking;
  return absl::StrCat("; the weights are ", u.packed ? "packed " : "stored ", name_of(u.weights),
                      slow_ways(u));
}

constexpr GemmFamily kFamily{"unpacking gemm", "sm_90a",      multiplies, check_swapped,
                             describe,         tiles,         candidates, hopper_estimate,
                             kernel,           bind_operands, notes,      true};

}  // namespace
}  // namespace tilepipe::detail::unpacking

const tilepipe::detail::GemmFamily tilepipe::detail::kUnpackingFamily = unpacking::kFamily;
