// The suite "counts": what can be known of the kernels' speed with no GPU. None of it is a time.
#include <absl/strings/str_join.h>

#include <tilepipe/ops/formats/convert.h>

#include "awkward.h"
#include "listing.h"
#include "session.h"
#include "winners.h"

namespace tilepipe::timing {
namespace {

constexpr const char* kCountingDevice = "ptx:sm90";
constexpr const char* kNoWorkspace = "no workspace";

struct Executed {
  double instructions = 0;
  size_t launches = 0;
  GemmCandidate choice;

  std::string text() const {
    return to_string(choice.tiling) +
           (launches == 1 ? "" : absl::StrFormat(", in %d launches", launches));
  }
};

// By all the launches of one call, whose result is checked.
absl::StatusOr<Executed> executed_by(const Shape& shape, int sms, const GemmOptions& options,
                                     bool with_workspace) {
  TILEPIPE_ASSIGN_OR_RETURN(
      const DeviceContext device,
      DeviceContext::open(kCountingDevice, {.sms = sms, .checks = false, .profile = true}));
  TILEPIPE_ASSIGN_OR_RETURN(const auto problem, Problem::create(device.stream(), shape, 0));
  TILEPIPE_RETURN_IF_ERROR(
      best_of(our_entry(problem->ours(options, with_workspace)), 1, device.stream()).status());
  Executed executed;
  TILEPIPE_ASSIGN_OR_RETURN(executed.choice, problem->our_choice(options, with_workspace));
  for (const Profile& launch : device.take_profiles()) {
    executed.instructions += static_cast<double>(launch.total().warp_instructions);
    ++executed.launches;
  }
  return executed;
}

absl::Status count_product(const Awkward& input, std::optional<double> most, Session& session,
                           Row row) {
  const GemmOptions options{.batch_invariant = session.options.batch_invariant};
  const Shape shape = input.resized(input.counted);
  const Shape neighbour = round_neighbour(shape);
  TILEPIPE_ASSIGN_OR_RETURN(const Executed round, executed_by(neighbour, input.sms, options, true));
  TILEPIPE_ASSIGN_OR_RETURN(const Executed ours,
                            executed_by(shape, input.sms, options, row.variant != kNoWorkspace));
  row.count = ours.instructions;
  row.peer = "round neighbour";
  row.peer_count = round.instructions;
  row.mib = static_cast<double>(ours.choice.workspace_bytes) / (1 << 20);
  row.max_count_ratio = most;
  if (most) row.max_mib = 32;
  row.add_note(absl::StrFormat("SMs: %d; %s; the neighbour, %s: %s", input.sms, ours.text(),
                               neighbour.text(), round.text()));
  session.options.report(row);
  return absl::OkStatus();
}

// Nothing if there is no nvdisasm, as a note in `row` then says.
absl::StatusOr<std::optional<double>> count_listed(
    const KernelSpec& kernel, Row& row,
    absl::FunctionRef<absl::StatusOr<int>(const std::string&)> count) {
  TILEPIPE_ASSIGN_OR_RETURN(
      const Cubin cubin, kernel.module.find_or_compile_for_gpu(kernel.type, {}, kernel.overrides));
  const absl::StatusOr<std::string> listing = disassemble(cubin.bytes);
  if (absl::IsNotFound(listing.status())) {
    row.add_note(std::string(listing.status().message()));
    return std::nullopt;
  }
  TILEPIPE_RETURN_IF_ERROR(listing.status());
  TILEPIPE_ASSIGN_OR_RETURN(const int instructions, count(*listing));
  return instructions;
}

absl::StatusOr<std::optional<double>> count_loop(const GemmShape& shape, const GemmTiling& tiling,
                                                 Row& row) {
  TILEPIPE_ASSIGN_OR_RETURN(const GemmArguments arguments, placeholders_for(shape));
  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<KernelSpec> kernels,
                            gemm_kernels(arguments, kH100Sms, {.tiling = tiling}));
  return count_listed(kernels[0], row, main_loop_length);
}

absl::Status count_main_loop(bool fp8, int raw_instructions, Session& session, Row row) {
  const GemmShape shape{.m = 4096,
                        .n = 4096,
                        .k = 4096,
                        .input = fp8 ? DType::kE4m3 : DType::kBf16,
                        .block_scaled = fp8};
  const GemmTiling large{.schedule = Schedule::kCooperative,
                         .tile_m = 128,
                         .tile_n = 256,
                         .cluster_m = 2,
                         .cluster_n = 1};
  row.peer = "raw";
  row.peer_count = raw_instructions;
  row.max_count_ratio = 1.05;
  TILEPIPE_ASSIGN_OR_RETURN(row.count, count_loop(shape, large, row));
  session.options.report(row);
  return absl::OkStatus();
}

struct UnpackedWeights {
  Format format;
  bool prepared = false;
  i64 experts = 0;
};

std::vector<UnpackedWeights> counted_weights() {
  std::vector<UnpackedWeights> all;
  for (const Format& format : kUnpackedFormats) {
    if (!format.is_affine()) continue;
    if (format.packing() == 2) all.push_back({format, true});
    all.push_back({format});
  }
  all.push_back({Format::fp8(Fp8Block::k128x128)});
  all.push_back({*format_named("int4-group"), true, 8});
  return all;
}

absl::Status count_unpacking(const UnpackedWeights& weights, Session& session, Row row) {
  const GemmTiling tiling{.tile_m = 16, .tile_n = 128, .split_k = 1, .blocks_per_sm = 2};
  GemmShape shape{.m = 16,
                  .n = 7168,
                  .k = 16384,
                  .experts = weights.experts,
                  .format = weights.format,
                  .a_format = Format::plain(DType::kBf16),
                  .prepared_for = weights.prepared ? "sm_90a" : ""};
  row.peer = "mxfp4";
  row.max_count_ratio = 1.10;
  TILEPIPE_ASSIGN_OR_RETURN(row.count, count_loop(shape, tiling, row));
  if (row.count) {
    shape.format = Format::microscaled(MicroFormat::kMxFp4);
    TILEPIPE_ASSIGN_OR_RETURN(row.peer_count, count_loop(shape, tiling, row));
  }
  session.options.report(row);
  return absl::OkStatus();
}

absl::Status count_quantiser(Session& session, Row row) {
  constexpr int kElements = 32;
  row.max_count = 720;
  row.add_note("of one thread, in an inner patch");
  // The first is for bf16 and 1 x 128.
  const KernelSpec kernel = conversion_kernels(Format::fp8(Fp8Block::k1x128), false)[0];
  TILEPIPE_ASSIGN_OR_RETURN(row.count, count_listed(kernel, row, [](const std::string& listing) {
                              return path_length(listing, kElements * sizeof(bf16),
                                                 kElements + sizeof(float));
                            }));
  session.options.report(row);
  return absl::OkStatus();
}

absl::Status count_winners(bool WinnerStanding::* what, Session& session, Row row) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<WinnerStanding> all, standing_of_winners());
  std::vector<std::string> others;
  for (const WinnerStanding& each : all) {
    if (!(each.*what)) others.push_back(each.product);
  }
  row.count = static_cast<double>(all.size() - others.size());
  row.shape = absl::StrFormat("%d shapes", all.size());
  if (what == &WinnerStanding::timed) row.min_count = static_cast<double>(all.size());
  if (!others.empty()) row.add_note("not " + absl::StrJoin(others, ", "));
  session.options.report(row);
  return absl::OkStatus();
}

}  // namespace

std::vector<Case> count_cases(bool small) {
  using enum Awkward::Kind;
  std::vector<Case> cases;
  const auto add = [&](Row row, decltype(Case::run) run) {
    row.suite = "counts";
    row.measured = "no time, but a count of " + row.measured;
    cases.push_back({std::move(row), std::move(run)});
  };
  const auto add_product = [&](const Awkward& input, std::optional<double> most,
                               const char* variant = "") {
    add({.op = input.name,
         .shape = input.resized(input.counted).text(),
         .variant = variant,
         .device = kCountingDevice,
         .measured = "the warps' PTX instructions"},
        std::bind_front(count_product, input, most));
  };
  for (Awkward input : awkward_inputs()) {
    if (small && input.shape.addend != Addend::kBias) continue;
    add_product(input, input.kind == kScales || input.kind == kStep ? 1.25 : 2);
    if (input.kind == kOperand) {
      // No copy is then spread over the rows, so few of them tell as much. They keep their
      // remainder.
      while (input.counted[0] > 512) input.counted[0] -= 128;
      input.sms = 2;
      add_product(input, std::nullopt, kNoWorkspace);
    }
    if (input.kind != kExperts) continue;
    input.name = "8 busy experts of 65536";
    input.shape.spacing = 65536 / input.shape.experts;
    input.counted = {4, 128, 512};
    input.sms = 1;
    add_product(input, std::nullopt);
  }
  const auto listed = [](const std::string& op, const char* shape) {
    return Row{.op = op, .shape = shape, .device = "sm_90a", .measured = "machine instructions"};
  };
  add(listed("main loop, bf16", "128x256"), std::bind_front(count_main_loop, false, 45));
  if (!small) {
    add(listed("main loop, fp8 block-scaled", "128x256"),
        std::bind_front(count_main_loop, true, 202));
    for (const UnpackedWeights& weights : counted_weights()) {
      Row row = listed("main loop, " + name_of(weights.format), "16x128");
      row.variant = std::string(weights.prepared ? "prepared" : "stored") +
                    (weights.experts > 0 ? ", grouped" : "");
      add(row, std::bind_front(count_unpacking, weights));
    }
  }
  add(listed("quantize fp8 1x128, from bf16", "32 elements"), count_quantiser);
  for (const auto& [op, what] :
       {std::pair{"H100's winners that tune times", &WinnerStanding::timed},
        {"H100's winners chosen untuned", &WinnerStanding::chosen}})
    add({.op = op, .device = "sm_90a", .measured = "shapes"}, std::bind_front(count_winners, what));
  return cases;
}

}  // namespace tilepipe::timing
