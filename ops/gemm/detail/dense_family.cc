// Hopper's products of plain operands, and of FP8 with f32 block scales.
#include <tilepipe/ops/formats/detail/parts.h>
#include <tilepipe/ops/gemm/detail/cost.h>
#include <tilepipe/ops/gemm/detail/dense_family.h>

namespace tilepipe::detail::dense {
namespace {

bool multiplies(Format a, Format b) {
  if (a.is_plain() && b.is_plain()) return are_partners(a.element, b.element);
  return a == Format::fp8(Fp8Block::k1x128) && b.is_block_fp8();
}

absl::Status check_workspace(const GemmCall& call) {
  const auto [data, bytes] = call.options.workspace;
  if (bytes == 0) return absl::OkStatus();
  if (data == nullptr || reinterpret_cast<u64>(data) % 16 != 0)
    return bad_argument("the workspace is at %p; it needs an address that is a multiple of 16",
                        data);
  const TensorRef used{data, DType::kU8, {static_cast<i64>(std::min(bytes, kMaxWorkspaceBytes))}};
  TILEPIPE_RETURN_IF_ERROR(check_apart({"the workspace", used}, "a", call.a));
  TILEPIPE_RETURN_IF_ERROR(check_apart({"the workspace", used}, "b", call.b));
  TILEPIPE_RETURN_IF_ERROR(check_apart({"the workspace", used}, "d", call.d));
  const GemmEpilogue& steps = call.options.epilogue;
  const auto counts = call.groups != nullptr ? std::optional(call.groups->counts) : std::nullopt;
  for (const auto& [name, input] : {std::pair{"a_scale", &steps.a_scale},
                                    {"b_scale", &steps.b_scale},
                                    {"c", &steps.c},
                                    {"bias", &steps.bias},
                                    {"residual", &steps.residual},
                                    {"counts", &counts}}) {
    // One that is no matrix is refused later, with its shape.
    if (*input && check_matrix(name, **input, (*input)->dtype).ok())
      TILEPIPE_RETURN_IF_ERROR(check_output({"the workspace", used}, {{name, **input}}));
  }
  return absl::OkStatus();
}

absl::Status check(const GemmCall& call) {
  const auto& [a, b, d, groups, options] = call;
  const bool square_blocks = b.format().is_block_fp8() && b.block == Fp8Block::k128x128;
  if (square_blocks && groups != nullptr && groups->layout == Groups::Layout::kAlongK)
    return bad_argument("b has blocks of 128x128; with groups along K they must be 1x128");
  if (b.format().is_block_fp8() && options.epilogue.gate == Gate::kHalves) {
    if (!square_blocks)
      return bad_argument("b has blocks of 1x128; a gate of two halves needs 128x128");
    if (b.values.rows() % (i64{2} * kScaleBlock) != 0) {
      return bad_argument(
          "b has %d rows; a gate of two halves needs each to be whole blocks of 128",
          b.values.rows());
    }
  }
  if (d.scales) {
    if (d.block != Fp8Block::k1x128)
      return bad_argument("d has blocks of %s; they must be 1x128", name_of(d.block));
    TILEPIPE_RETURN_IF_ERROR(check_type({"d.values", d.values}, {DType::kE4m3}));
  } else if (d.values.dtype != DType::kI32 || is_float(a.format().element)) {
    TILEPIPE_RETURN_IF_ERROR(check_type(
        {"d", d.values}, {DType::kBf16, DType::kF16, DType::kF32, DType::kE4m3, DType::kE5m2}));
  }
  return check_workspace(call);
}

StoredOperand stored_as(const TensorRef& values) {
  // The stride of a dimension of one element means nothing.
  const bool along_k = values.strides.back() == 1 || values.cols() == 1;
  const bool along_rows = values.strides.end()[-2] == 1 && values.rows() > 1;
  return {along_k      ? StoredOrder::kAlongK
          : along_rows ? StoredOrder::kAlongRows
                       : StoredOrder::kScattered,
          values.rank() == 3 ? values.shape[0] : 1};
}

void describe(const GemmCall& call, GemmProblem& problem) {
  const auto& [a, b, d, groups, options] = call;
  GemmConfig& c = problem.given;
  c.input = as_multiplied(a.values.dtype);  // Block-scaled values may also be e5m2.
  c.input_b = as_multiplied(b.values.dtype);
  if (b.scales)
    c.summing = b.block == Fp8Block::k1x128 ? Summing::kLineScales : Summing::kBlockScales;

  const auto reach = [&](const TensorRef& values, bool may_transpose, bool& transposed,
                         StoredOperand& stored) {
    if (tma_loads(values)) return true;
    transposed = may_transpose && size_of(c.input) == 2 && tma_loads(values.transposed());
    if (!transposed) stored = stored_as(values);
    return transposed;
  };
  const bool tma_a = reach(a.values, true, c.a_transposed, problem.a);
  const bool tma_b = reach(b.values, !c.halves(), c.b_transposed, problem.b);
  c.tma_operands = tma_a && tma_b;
  c.copied = tma_a == tma_b ? Copied::kBoth : tma_a ? Copied::kB : Copied::kA;
  c.tma_scales =
      !c.scaled() ||
      (tma_loads(a.scales->transposed()) &&
       tma_loads(c.summing == Summing::kLineScales ? b.scales->transposed() : *b.scales));
  c.ragged_output = !c.tma_output && fits_tma(d.values, MatrixAccess::Way::kRaggedStore);
  c.tma_output |= c.ragged_output;
  problem.workspace_bytes = std::min(options.workspace.bytes, kMaxWorkspaceBytes);
}

StageTiles tiles(const GemmProblem& /*problem*/, const GemmConfig& c) {
  const int halves = c.holds_halves() ? 2 : 1;
  StageTiles tiles{
      {{c.input, c.stored_layout(c.held_m(), c.a_transposed), c.tma_a(), 1, c.share_a().blocks},
       {c.input_b, c.stored_layout(c.held_n() / halves, c.b_transposed), c.tma_b(), halves,
        c.share_b().blocks}}};
  if (!c.scaled()) return tiles;
  tiles[2] = {DType::kF32, c.sfa_layout(), c.tma_scales, 1};
  tiles[3] = {DType::kF32, c.halves() ? b_scale_layout(kScaleBlock) : c.sfb_layout(), c.tma_scales,
              c.halves() ? 2 : 1};
  return tiles;
}

KernelName kernel(const GemmProblem& /*problem*/, const GemmConfig& c) {
  if (c.swapped()) return {"ops/gemm/sm90/swapped_kernel.h", "SwappedGemm"};
  if (c.looks_ahead()) return {"ops/gemm/sm90/block_scaled_kernel.h", "BlockScaledGemm"};
  if (c.schedule == Schedule::kPingPong)
    return {"ops/gemm/sm90/ping_pong_kernel.h", "PingPongGemm"};
  return {"ops/gemm/sm90/dense_kernel.h", "DenseGemm"};
}

absl::Status bind_operands(const Binding& bind, BoundParams& params) {
  const auto& [a, b, d, groups, options] = bind.call;
  const GemmConfig& c = bind.config;
  auto& p = params.emplace<GemmParams<>>();
  TILEPIPE_RETURN_IF_ERROR(bind.input(0, "a", a.values, p.a, c.a_transposed));
  TILEPIPE_RETURN_IF_ERROR(bind.input(1, "b", b.values, p.b, c.b_transposed));
  if (!c.scaled()) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(bind.input(2, "a.scales", *a.scales, p.sfa, true));
  return bind.input(3, "b.scales", *b.scales, p.sfb, c.summing == Summing::kLineScales);
}

constexpr GemmFamily kFamily{
    "gemm",          "sm_90a", multiplies,    check,   describe, tiles, candidates,
    hopper_estimate, kernel,   bind_operands, nullptr, false,    true,  true};

}  // namespace
}  // namespace tilepipe::detail::dense

const tilepipe::detail::GemmFamily tilepipe::detail::kDenseFamily = dense::kFamily;
