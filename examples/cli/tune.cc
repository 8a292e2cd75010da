// `tilepipe tune`
#include <cstdlib>

#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/tuning/mode.h>

#include "commands.h"
#include "outputs.h"
#include "stand_in.h"
#include "workbench.h"

namespace tilepipe::cli {
namespace {

// The most multiplications that are simulated to see that a choice runs.
constexpr double kMaxSimulatedWork = 0x1p22;

absl::Status list_table() {
  const TuningTable table = default_tuning_table();
  TILEPIPE_ASSIGN_OR_RETURN(const TuningEntries entries, entries_as_found(table));
  for (const auto& [key, entry] : entries) {
    absl::PrintF("%s %s\n  on %s: %s (%s)\n", key.kernel, key.problem, key.target, entry.config,
                 entry.microseconds ? absl::StrFormat("%.2f us", *entry.microseconds) : "by cost");
  }
  absl::PrintF("table: %s (entries: %d)\n", table.path(), entries.size());
  return absl::OkStatus();
}

absl::Status check_table() {
  const TuningTable table = default_tuning_table();
  if (table.path().empty())
    return bad_argument("there is no cache folder to keep the table in; give --table FILE");
  if (table.pinned())
    return bad_argument("the table '%s' is pinned, by TILEPIPE_TUNING_PINNED", table.path());
  return table.entries().status();
}

bool mode_ignores_table() {
  const char* cached = std::getenv("TILEPIPE_CACHE_AUTOTUNING");
  return use_deterministic_mode() && (cached == nullptr || std::string_view(cached) != "1");
}

absl::Status check_shape(const ProductShape& shape, const TuneFlags& flags,
                         const DeviceContext& device) {
  TILEPIPE_ASSIGN_OR_RETURN(const auto forms,
                            StandIn::of(shape, flags.products, false, device.info().arch));
  return gemm_kernels(forms[0].arguments(), device.info().arch, 1, forms[0].options()[0]).status();
}

// The choice for a caller with a workspace, the library's strides and prepared weights.
absl::StatusOr<GemmChoice> tune(const Workbench& bench, const ProductShape& shape,
                                const TuneFlags& flags) {
  const DeviceContext& device = bench.device;
  TILEPIPE_ASSIGN_OR_RETURN(
      std::vector<StandIn> forms,
      StandIn::of(shape, flags.products, flags.device.batch_invariant, device.info().arch));
  const double work = static_cast<double>(std::max<i64>(shape.experts, 1) * shape.m) *
                      static_cast<double>(shape.n * shape.k);
  const bool simulated = device.info().simulated;
  const bool launches = !simulated || work <= kMaxSimulatedWork;
  const auto show = bench.progress.begin("tuning " + to_string(shape));
  TuningOptions tuning{.progress =
                           [&](const TuningProgress& at) {
                             show(static_cast<double>(at.done) / static_cast<double>(at.total));
                           },
                       .retune = flags.retune,
                       .flush_bytes = tuning_flush_bytes(shape.m, device),
                       .run_on_simulator = launches};
  GemmChoice choice;
  for (StandIn& form : forms) {
    StandIn product = std::move(form);  // So that only one has memory at a time.
    if (launches) TILEPIPE_RETURN_IF_ERROR(product.allocate(device));
    for (const GemmOptions& options : product.options()) {
      TILEPIPE_ASSIGN_OR_RETURN(choice,
                                tune_gemm(product.arguments(), device.stream(), options, tuning));
    }
  }
  bench.progress.clear();
  return choice;
}

absl::Status tune_all(const Workbench& bench, const std::vector<ProductShape>& shapes,
                      const TuneFlags& flags) {
  for (size_t i = 0; i < shapes.size(); ++i) {
    const absl::StatusOr<GemmChoice> choice = tune(bench, shapes[i], flags);
    TILEPIPE_RETURN_IF_ERROR(in_context(to_string(shapes[i]), choice.status()));
    absl::PrintF("[%d/%d] %s: %s, because %s\n", i + 1, shapes.size(), to_string(shapes[i]),
                 to_string(choice->candidates[choice->chosen].tiling), choice->reason);
    TILEPIPE_RETURN_IF_ERROR(flush_text());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status run_tune(const TuneFlags& flags) {
  TILEPIPE_RETURN_IF_ERROR(use_table(flags.device.table, flags.list));
  if (flags.list) return list_table();
  TILEPIPE_ASSIGN_OR_RETURN(std::vector<ProductShape> shapes, read_shapes(flags.products));
  if (flags.device.debug || !flags.device.trace.empty())
    return bad_argument("--trace and --debug change what is timed; use them with matmul or demo");
  TILEPIPE_RETURN_IF_ERROR(prepare_outputs(&flags.device, {{"--shapes", {flags.products.file}}},
                                           {{"--table", flags.device.table, ".json"}}));
  TILEPIPE_RETURN_IF_ERROR(check_table());

  DeviceFlags device = flags.device;
  device.table.clear();  // It is in use, and need not exist yet.
  return on_device(device, [&](const Workbench& bench) -> absl::Status {
    if (shapes.empty()) {
      shapes = benchmark_shapes(bench.device.info().arch);
      std::erase_if(shapes, [&](const ProductShape& shape) {
        return absl::IsUnimplemented(check_shape(shape, flags, bench.device));
      });
    }
    for (const ProductShape& shape : shapes)
      TILEPIPE_RETURN_IF_ERROR(
          in_context(to_string(shape), check_shape(shape, flags, bench.device)));
    if (mode_ignores_table()) {
      absl::PrintF(
          "Deterministic mode chooses by cost and ignores the table, so nothing is stored; "
          "TILEPIPE_CACHE_AUTOTUNING=1 changes that.\n");
    } else if (bench.device.info().simulated) {
      absl::PrintF(
          "The simulator has no real time: it selects by cost, launches only the smallest shapes, "
          "and its entries serve no GPU.\n");
    }
    const TuningTable table = default_tuning_table();
    TILEPIPE_RETURN_IF_ERROR(table.batch([&] { return tune_all(bench, shapes, flags); }));
    TILEPIPE_ASSIGN_OR_RETURN(const TuningEntries entries, table.entries());
    absl::PrintF("table: %s (entries: %d)\n", table.path(), entries.size());
    return absl::OkStatus();
  });
}

}  // namespace tilepipe::cli
