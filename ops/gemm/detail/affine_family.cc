// Hopper's products of bf16 or f16 tokens with INT4, int8 or FP8 weights, which the MMA role
// unpacks to the tokens' type in registers.
#include <tilepipe/ops/detail/spelling.h>
#include <tilepipe/ops/gemm/detail/cost.h>
#include <tilepipe/ops/gemm/detail/unpacking_tilings.h>
#include <tilepipe/pipeline/sm90/affine_weights.h>

namespace tilepipe::detail::affine {
namespace {

bool multiplies(Format a, Format b) {
  return (b.is_affine() || b.is_block_fp8()) &&
         (a == Format::plain(DType::kBf16) || a == Format::plain(DType::kF16));
}

absl::Status check(const GemmCall& call) {
  const Format b = call.b.format();
  if (!b.has_kernel_blocks()) {
    return absl::UnimplementedError(
        absl::StrFormat("b is %s; a product takes a scale for each row, for 16, 32, 64 or a "
                        "multiple of 128 of its columns, or for 8-bit values one in f32 for all",
                        name_of(b)));
  }
  return unpacking::check_swapped(call);
}

// As the kernel's tiles have them.
TensorRef as_loaded(const TensorRef& grid, const AffineScheme& scheme) {
  return scheme.square ? grid : grid.transposed();
}

void describe(const GemmCall& call, GemmProblem& problem) {
  const AffineRef b = call.b.as_affine();
  AffineScheme scheme{.element = b.element, .scaled = !b.format().has_outer_scales()};
  if (scheme.scaled) {
    scheme = {b.element,
              true,
              b.scales.dtype,
              b.block.col,
              b.block.row > 1,
              b.zero_points.has_value(),
              call.b.packed.has_value()};
  }
  const auto by_tma = [&](const TensorRef& grid) { return tma_loads(as_loaded(grid, scheme)); };
  problem.unpacking = {.packed = scheme.packed,
                       .tma_values = tma_loads(call.b.packed.value_or(b.values)),
                       .tma_scales = !scheme.scaled || (by_tma(b.scales) &&
                                                        (!b.zero_points || by_tma(*b.zero_points))),
                       .tma_tokens = tma_loads(call.a.values),
                       .affine = scheme};
  unpacking::describe_swapped(call.a.values.dtype, problem);
}

StageTiles tiles(const GemmProblem& problem, const GemmConfig& c) {
  const UnpackingConfig& u = problem.unpacking;
  const Layout grid = affine_scales_layout(u.affine, c.tile_n);
  return {{{c.input, c.stored_layout(c.tile_m, false), u.tma_tokens, 1, c.cluster_n},
           {DType::kU8, affine_values_layout(u.affine, c.tile_n), u.tma_values, 1},
           u.affine.scaled ? StageTile{u.affine.scale, grid, u.tma_scales, 1} : StageTile{},
           u.affine.zero_points ? StageTile{DType::kI8, grid, u.tma_scales, 1} : StageTile{}}};
}

KernelName kernel(const GemmProblem& problem, const GemmConfig& /*config*/) {
  const AffineScheme& scheme = problem.unpacking.affine;
  Members of_scheme;
  of_scheme.add("element", spelling_of(scheme.element));
  of_scheme.add_flag("scaled", scheme.scaled, true);
  if (scheme.scaled) of_scheme.add("scale", spelling_of(scheme.scale));
  of_scheme.add_number("group", scheme.group, AffineScheme{}.group);
  of_scheme.add_flag("square", scheme.square);
  of_scheme.add_flag("zero_points", scheme.zero_points);
  of_scheme.add_flag("packed", scheme.packed);
  Members members;
  unpacking::add_ways(problem.unpacking, members);
  members.add("affine", of_scheme.text());
  return {"ops/gemm/sm90/affine_kernel.h", "detail::AffineGemm",
          "detail::UnpackingConfig" + members.text()};
}

absl::Status bind_operands(const Binding& binding, BoundParams& params) {
  const AffineRef b = binding.call.b.as_affine();
  const AffineScheme& scheme = binding.problem.unpacking.affine;
  auto& p = params.emplace<GemmParams<>>();
  TILEPIPE_RETURN_IF_ERROR(binding.input(0, "a", binding.call.a.values, p.a));
  TILEPIPE_RETURN_IF_ERROR(
      binding.input(1, "b.values", binding.call.b.packed.value_or(b.values), p.b));
  if (!scheme.scaled) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(binding.input(2, "b.scales", as_loaded(b.scales, scheme), p.sfb));
  if (!b.zero_points) return absl::OkStatus();
  return binding.input(3, "b.zero_points", as_loaded(*b.zero_points, scheme), p.sfa);
}

std::string notes(const GemmProblem& problem) { return unpacking::slow_ways(problem.unpacking); }

constexpr GemmFamily kFamily{
    "affine gemm",         "sm_90a",        multiplies, check,         describe, tiles,
    unpacking::candidates, hopper_estimate, kernel,     bind_operands, notes,    true};

}  // namespace
}  // namespace tilepipe::detail::affine

const tilepipe::detail::GemmFamily tilepipe::detail::kAffineFamily = affine::kFamily;
