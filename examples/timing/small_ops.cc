// Scatter-add, and batched Cholesky factorisation and FFT, all in f32.
#include <cmath>
#include <complex>
#include <numbers>
#include <random>

#include <absl/strings/str_join.h>

#include <tilepipe/ops/scatter/scatter_add.h>
#include <tilepipe/ops/tile/batched.h>
#include <tilepipe/runtime/module/mathdx.h>

#include "peers.h"
#include "session.h"

namespace tilepipe::timing {
namespace {

constexpr Timing kTiming{.sample_seconds = 0.01, .rounds = 11};
constexpr i64 kOrder = 32;
constexpr i64 kPoints = 1024;
// A batch repeats so many different problems.
constexpr i64 kDistinct = 7;

// Whether `view` repeats `expected`. NaN there is for an element that may be anything.
absl::Status check_near(const Session& session, const TensorRef& view,
                        const std::vector<double>& expected, double tolerance) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor got, download(session.device(), view));
  const auto* values = static_cast<const float*>(got.view().data);
  i64 wrong = 0;
  for (size_t i = 0, at = 0; i < static_cast<size_t>(got.size()); ++i, ++at) {
    if (at == expected.size()) at = 0;
    wrong += std::isnan(expected[at]) || std::abs(values[i] - expected[at]) <= tolerance ? 0 : 1;
  }
  return wrong_unless_zero(wrong, "elements");
}

absl::StatusOr<std::vector<TensorRef>> repeated(Arena& arena, const HostTensor& pattern,
                                                const Extents& shape, size_t copies) {
  std::vector<TensorRef> all(copies);
  for (TensorRef& each : all) {
    TILEPIPE_ASSIGN_OR_RETURN(each, arena.repeat(pattern, shape));
  }
  return all;
}

absl::Status scatter(i64 records, i64 rows, Session& session, const Row& base) {
  const Stream& stream = session.stream;
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor values,
                            HostTensor::normal(DType::kF32, {std::min<i64>(records, 100'003)}, 1));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor places, HostTensor::zeros(DType::kI64, {records}));
  std::vector<double> sums(rows);
  std::mt19937_64 random(2);
  for (i64 i = 0; i < records; ++i) {
    const u64 place = random() % rows;
    places.set(i, static_cast<double>(place));
    sums[place] += values.get(i % values.size());
  }
  Arena arena(stream);
  const size_t copies = session.copies_of(12 * records);
  TILEPIPE_ASSIGN_OR_RETURN(const auto index, repeated(arena, places, {records}, copies));
  TILEPIPE_ASSIGN_OR_RETURN(const auto source, repeated(arena, values, {records}, copies));
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef out, arena.allocate(DType::kF32, {rows}));

  using enum DeterministicMode;
  for (const auto& [mode, name] : {std::pair{kRunToRun, "run to run"}, {kGpuToGpu, "GPU to GPU"}}) {
    TILEPIPE_ASSIGN_OR_RETURN(const AtomicsWorkspace workspace,
                              AtomicsWorkspace::create(session.device()));
    const ScatterAddOptions options{.deterministic = mode, .workspace = &workspace};
    const Contender ours{[&](size_t copy) {
                           TILEPIPE_RETURN_IF_ERROR(stream.fill(out.data, 0, span_bytes(out)));
                           return scatter_add(out, index[copy], source[copy], stream, options);
                         },
                         {out},
                         [&] {
                           TILEPIPE_RETURN_IF_ERROR(workspace.check());
                           return check_near(session, out, sums, 1e-3);
                         }};
    const Time time = session.time({our_entry(ours)}, copies, kTiming)[0];
    const auto bytes = static_cast<double>(workspace.bytes());
    Row row = base;
    row.variant = name;
    row.peer = "PyTorch";
    row.min_ratio = 1;
    row.mib = bytes / (1 << 20);
    row.add_note(absl::StrFormat("%.1f bytes a record", bytes / static_cast<double>(records)));
    session.report(row, time, time_from_file());
  }
  return absl::OkStatus();
}

// One of the two ways to build a tile op.
struct Build {
  const char* variant;
  ModuleOptions options;
};

std::vector<Build> builds() {
  return {{"built-in", {.enable_mathdx_solver = false, .enable_mathdx_fft = false}},
          {"libmathdx", {.enable_mathdx_solver = true, .enable_mathdx_fft = true}}};
}

// Where the switch links nothing, the kernel is the built-in one, and is not timed again.
void race_builds(Session& session, const Row& base, size_t copies,
                 absl::FunctionRef<absl::StatusOr<KernelSpec>(const ModuleOptions&)> kernel_of,
                 absl::FunctionRef<Contender(const ModuleOptions&)> ours,
                 const std::vector<Entry>& peer) {
  const auto links = [&](const ModuleOptions& options) -> absl::Status {
    if (session.device().info().simulated) return absl::NotFoundError("it needs a GPU");
    TILEPIPE_RETURN_IF_ERROR(mathdx_version().status());
    TILEPIPE_ASSIGN_OR_RETURN(const KernelSpec spec, kernel_of(options));
    TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                              spec.module.kernel(session.device(), spec.type, spec.overrides));
    return kernel.linked().empty() ? absl::NotFoundError("nothing was linked") : absl::OkStatus();
  };
  std::vector<Build> ways = builds();
  const absl::Status mathdx = links(ways[1].options);
  if (!mathdx.ok()) ways.pop_back();
  std::vector<Entry> entries(ways.size());
  for (size_t i = 0; i < ways.size(); ++i) entries[i] = our_entry(ours(ways[i].options));
  entries.insert(entries.end(), peer.begin(), peer.end());
  const std::vector<Time> times = session.time(entries, copies, kTiming);
  // A second entry of the peer's is what it must do besides its work.
  Time theirs = times[ways.size()];
  if (peer.size() > 1) {
    theirs.status.Update(times.back().status);
    theirs.us -= times.back().us;
    theirs.note += absl::StrFormat("%s%.1f us of %s are taken off", theirs.note.empty() ? "" : "; ",
                                   times.back().us, peer.back().name);
  }
  for (size_t i = 0; i < ways.size(); ++i) {
    Row row = base;
    row.variant = ways[i].variant;
    row.peer = peer[0].name;
    if (!mathdx.ok()) row.add_note(absl::StrFormat("no row for libmathdx: %s", mathdx.message()));
    session.report(row, times[i], theirs);
  }
}

// The matrices are made from their factors, whose heavy diagonal keeps them well conditioned.
absl::Status cholesky(i64 batch, Session& session, const Row& base) {
  const Stream& stream = session.stream;
  const Extents distinct{kDistinct, kOrder, kOrder};
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor noise, HostTensor::normal(DType::kF32, distinct, 1));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor pattern, HostTensor::zeros(DType::kF32, distinct));
  std::vector<double> lower(noise.size(), NAN);
  std::vector<double> upper = lower;
  for (i64 first = 0; first < noise.size(); first += kOrder * kOrder) {
    const auto at = [&](i64 row, i64 col) { return first + row * kOrder + col; };
    for (i64 row = 0; row < kOrder; ++row) {
      for (i64 col = 0; col <= row; ++col) {
        upper[at(col, row)] = lower[at(row, col)] = noise.get(at(row, col)) + (row == col ? 16 : 0);
        double sum = 0;
        for (i64 k = 0; k <= col; ++k) sum += lower[at(row, k)] * lower[at(col, k)];
        pattern.set(at(row, col), sum);
        pattern.set(at(col, row), sum);
      }
    }
  }
  constexpr double kTolerance = 1e-4;
  Arena arena(stream);
  const Extents shape{batch, kOrder, kOrder};
  const size_t copies = session.copies_of(8 * batch * kOrder * kOrder);
  TILEPIPE_ASSIGN_OR_RETURN(const auto a, repeated(arena, pattern, shape, copies));
  TILEPIPE_ASSIGN_OR_RETURN(const auto factor, repeated(arena, pattern, shape, copies));
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef info, arena.allocate(DType::kI32, {batch}));

  const auto ours = [&](const ModuleOptions& module) {
    return Contender{[&, options = CholeskyOptions{.module = module}](size_t copy) {
                       return batched_cholesky(a[copy], factor[copy], info, stream, options);
                     },
                     {factor[0]},
                     [&] { return check_near(session, factor[0], lower, kTolerance); }};
  };
  // cuSOLVER works in place, so its input must be put back each time.
  const Contender restore{
      [&](size_t copy) { return stream.copy(factor[copy].data, a[copy].data, span_bytes(a[0])); }};
  const auto cusolver = [&]() -> Candidates {
    TILEPIPE_ASSIGN_OR_RETURN(const Launch launch, cusolver_cholesky(factor, info, arena));
    return std::vector{
        Contender{[&, launch](size_t copy) {
                    TILEPIPE_RETURN_IF_ERROR(restore.launch(copy));
                    return launch(copy);
                  },
                  {factor[0]},
                  [&] { return check_near(session, factor[0], upper, kTolerance); }}};
  };
  race_builds(
      session, base, copies,
      [](const ModuleOptions& module) {
        return batched_cholesky_kernel(DType::kF32, kOrder, {.module = module});
      },
      ours,
      {{"cuSOLVER", cusolver}, {"restoring its input", [&] { return std::vector{restore}; }}});
  return absl::OkStatus();
}

absl::Status fft(i64 batch, Session& session, const Row& base) {
  const Stream& stream = session.stream;
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor pattern,
                            HostTensor::normal(DType::kF32, {kDistinct, kPoints, 2}, 1));
  const auto* signals = static_cast<const float*>(pattern.view().data);
  std::vector<std::complex<double>> roots(kPoints);
  for (i64 i = 0; i < kPoints; ++i)
    roots[i] = std::polar(1.0, -2 * std::numbers::pi * static_cast<double>(i) / kPoints);
  std::vector<double> spectra;
  for (i64 i = 0; i < std::min(batch, kDistinct) * kPoints; ++i) {
    const float* x = signals + i / kPoints * kPoints * 2;
    std::complex<double> sum;
    for (i64 t = 0; t < kPoints; ++t)
      sum += std::complex<double>(x[2 * t], x[2 * t + 1]) * roots[t * i % kPoints];
    spectra.insert(spectra.end(), {sum.real(), sum.imag()});
  }
  Arena arena(stream);
  const size_t copies = session.copies_of(16 * batch * kPoints);
  TILEPIPE_ASSIGN_OR_RETURN(const auto x, repeated(arena, pattern, {batch, kPoints, 2}, copies));
  TILEPIPE_ASSIGN_OR_RETURN(const auto y, repeated(arena, pattern, {batch, kPoints, 2}, copies));

  const auto checked = [&](Launch launch) {
    return Contender{
        std::move(launch), {y[0]}, [&] { return check_near(session, y[0], spectra, 1e-3); }};
  };
  const auto cufft = [&]() -> Candidates {
    TILEPIPE_ASSIGN_OR_RETURN(Launch launch, cufft_forward(x, y, stream));
    return std::vector{checked(std::move(launch))};
  };
  race_builds(
      session, base, copies,
      [](const ModuleOptions& module) {
        return batched_fft_kernel(DType::kF32, kPoints, {.module = module});
      },
      [&](const ModuleOptions& module) {
        return checked([&, options = FftOptions{.module = module}](size_t copy) {
          return batched_fft(x[copy], y[copy], stream, options);
        });
      },
      {{"cuFFT", cufft}});
  return absl::OkStatus();
}

}  // namespace

std::vector<Case> small_op_cases(const std::string& suite, bool small) {
  std::vector<Case> cases;
  const auto add = [&](const char* op, const Extents& shape, decltype(Case::run) run) {
    cases.push_back(
        {{.op = op, .shape = absl::StrJoin(shape, "x"), .suite = suite}, std::move(run)});
  };
  if (suite == "scatter") {
    const i64 rows = small ? 16 : i64{1} << 16;
    // The second size shows how the memory grows.
    for (const i64 records : {256 * rows, 64 * rows})
      add("scatter-add", {records, rows}, std::bind_front(scatter, records, rows));
  }
  if (suite == "tile") {
    const i64 batch = small ? 2 : 16384;
    add("cholesky", {batch, kOrder, kOrder}, std::bind_front(cholesky, batch));
    add("fft", {batch, kPoints}, std::bind_front(fft, batch));
  }
  return cases;
}

}  // namespace tilepipe::timing
