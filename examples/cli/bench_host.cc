#include "bench_host.h"

#include <chrono>
#include <ctime>
#include <sstream>
#include <sys/resource.h>

#include "../timing/problem.h"
#include "../timing/winners.h"
#include "bench_child.h"
#include "workbench.h"

namespace tilepipe::cli {
namespace {

using timing::median;
using timing::Row;
using timing::Shape;

struct Cost {
  double wall_us = 0;
  double cpu_us = 0;    // Of all threads. Other work on the machine changes it less.
  double peak_mib = 0;  // Of the whole process so far.
};

absl::StatusOr<Cost> cost_of(absl::FunctionRef<absl::Status()> work) {
  const auto start = std::chrono::steady_clock::now();
  const std::clock_t cpu_start = std::clock();
  TILEPIPE_RETURN_IF_ERROR(work());
  const std::chrono::duration<double, std::micro> wall = std::chrono::steady_clock::now() - start;
  const double cpu_us = 1e6 * static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return Cost{wall.count(), cpu_us, static_cast<double>(usage.ru_maxrss) / 1024};
}

absl::StatusOr<Cost> median_cost(int samples, absl::FunctionRef<absl::StatusOr<Cost>()> sample) {
  std::vector<double> wall;
  std::vector<double> cpu;
  double peak_mib = 0;
  for (int i = 0; i < samples; ++i) {
    TILEPIPE_ASSIGN_OR_RETURN(const Cost cost, sample());
    wall.push_back(cost.wall_us);
    cpu.push_back(cost.cpu_us);
    peak_mib = std::max(peak_mib, cost.peak_mib);
  }
  return Cost{median(wall), median(cpu), peak_mib};
}

absl::Status time_simulator(DeviceFlags flags, const Shape& shape, int samples,
                            timing::Session& session, const Row& base) {
  std::array<Cost, 2> costs;
  for (const bool checks : {false, true}) {
    flags.no_checks = !checks;
    TILEPIPE_ASSIGN_OR_RETURN(const DeviceContext device, open_device(flags, nullptr));
    TILEPIPE_ASSIGN_OR_RETURN(const auto problem,
                              timing::Problem::create(device.stream(), shape, 0));
    const timing::Entry entry =
        our_entry(problem->ours({.batch_invariant = flags.batch_invariant}));
    session.options.announce(entry);
    TILEPIPE_ASSIGN_OR_RETURN(const timing::Contender ours, best_of(entry, 1, device.stream()));
    TILEPIPE_ASSIGN_OR_RETURN(costs.at(checks ? 1 : 0), median_cost(samples, [&] {
                                return cost_of([&] { return ours.launch(0); });
                              }));
  }
  Row row = base;
  row.us = costs[0].wall_us;
  row.peer = "checks on";
  row.peer_us = costs[1].wall_us;
  row.mib = costs[1].peak_mib;
  row.add_note(
      absl::StrFormat("CPU time %.0f and %.0f ms", costs[0].cpu_us / 1e3, costs[1].cpu_us / 1e3));
  session.options.report(row);
  return absl::OkStatus();
}

enum class Step : u8 { kCompile, kFind, kLoad };

// What the first call of `gemm` for this shape does about its kernel. A compile starts from an
// empty cache, and leaves there what the other steps find.
absl::StatusOr<Cost> first_use(const GemmShape& shape, Step step, const std::string& cache) {
  set_cache_config(CacheConfig{.path = cache, .miss_is_error = step != Step::kCompile});
  TILEPIPE_ASSIGN_OR_RETURN(const GemmArguments arguments, placeholders_for(shape));
  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<KernelSpec> kernels,
                            gemm_kernels(arguments, timing::kH100Sms));
  const KernelSpec& spec = kernels[0];
  if (step != Step::kLoad)
    return cost_of([&] { return spec.module.find_or_compile_for_gpu(spec.type).status(); });
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceContext device, DeviceContext::open("gpu"));
  return cost_of([&] { return spec.module.kernel(device, spec.type).status(); });
}

absl::StatusOr<Cost> in_new_process(int timeout_seconds,
                                    absl::FunctionRef<absl::StatusOr<Cost>()> work) {
  Child child([&](Child::Send send) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const Cost cost, work());
    send(absl::StrFormat("%f %f %f", cost.wall_us, cost.cpu_us, cost.peak_mib));
    return absl::OkStatus();
  });
  Cost cost;
  TILEPIPE_RETURN_IF_ERROR(child.listen(timeout_seconds, [&](const std::string& line) {
    std::istringstream(line) >> cost.wall_us >> cost.cpu_us >> cost.peak_mib;
  }));
  return cost;
}

Row row_for(Step step, const Shape& shape, const absl::StatusOr<Cost>& cost) {
  constexpr double kHalfGigabyte = 500e6 / (1 << 20);
  const bool cold = step == Step::kCompile;
  const char* what = cold                  ? "cold compile "
                     : step == Step::kFind ? "cache hit "
                                           : "cache hit and load ";
  Row row{.op = what + shape.op(),
          .shape = shape.text(),
          .suite = "compile",
          .max_us = cold ? 2e6 : 5e3,
          .device = step == Step::kLoad ? "" : "the host",
          .measured = "the host's time in a new process"};
  if (!cost.ok()) {
    row.note = std::string(cost.status().message());
    return row;
  }
  row.us = cost->wall_us;
  row.note = absl::StrFormat("CPU time %.2f ms", cost->cpu_us / 1e3);
  if (cold) {
    row.mib = cost->peak_mib;
    row.max_mib = kHalfGigabyte;
  }
  return row;
}

}  // namespace

std::vector<timing::Case> simulator_cases(DeviceFlags flags, bool small) {
  if (flags.device.empty() || flags.device == "gpu") flags.device = "sim:sm90";
  // The third is ten times the work of the second.
  std::vector<Shape> shapes{{false, 512, 512, 512},
                            {false, 1024, 1024, 1024},
                            {false, 2048, 2048, 2560},
                            {true, 512, 512, 512},
                            {true, 1024, 1024, 1024}};
  if (small) shapes = {{false, 16, 128, 512}};
  std::vector<timing::Case> cases(shapes.size());
  std::ranges::transform(shapes, cases.begin(), [&](const Shape& shape) {
    return timing::Case{
        {.op = "sim " + shape.op(), .shape = shape.text(), .suite = "sim", .device = flags.device},
        std::bind_front(time_simulator, flags, shape, small ? 1 : 3)};
  });
  return cases;
}

std::vector<Row> time_compiler(bool gpu, bool small, int timeout_seconds) {
  std::vector<Shape> shapes{
      {false, 4096, 4096, 4096}, {true, 4096, 4096, 7168}, {true, 16, 4096, 7168}};
  if (small) shapes.resize(1);
  std::vector<Row> rows;
  for (const Shape& shape : shapes) {
    const GemmShape product{.m = shape.m,
                            .n = shape.n,
                            .k = shape.k,
                            .input = shape.fp8 ? DType::kE4m3 : DType::kBf16,
                            .block_scaled = shape.fp8};
    // A cache of its own, so that the user's is neither read nor filled.
    absl::StatusOr<TemporaryPath> cache;
    for (const Step step : {Step::kCompile, Step::kFind, Step::kLoad}) {
      if (step == Step::kLoad && !gpu) continue;
      const auto cost = median_cost(small ? 1 : 3, [&]() -> absl::StatusOr<Cost> {
        if (step == Step::kCompile) cache = TemporaryPath::scratch_folder();
        TILEPIPE_RETURN_IF_ERROR(cache.status());
        return in_new_process(timeout_seconds,
                              [&] { return first_use(product, step, cache->path()); });
      });
      rows.push_back(row_for(step, shape, cost));
    }
  }
  return rows;
}

}  // namespace tilepipe::cli
