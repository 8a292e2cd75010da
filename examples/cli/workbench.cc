#include "workbench.h"

#include <cstdio>
#include <unistd.h>

#include <absl/strings/str_replace.h>

#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/options.h>
#include <tilepipe/runtime/tuning/mode.h>

#include "outputs.h"

namespace tilepipe::cli {

using namespace std::chrono_literals;

namespace {

absl::Status apply(DeterministicMode level) {
  TILEPIPE_RETURN_IF_ERROR(set_global_config(ModuleOptions{.deterministic = level}));
  set_deterministic_mode(level != DeterministicMode::kNotGuaranteed);
  return absl::OkStatus();
}

}  // namespace

absl::Status use_table(const std::string& path, bool must_exist) {
  if (path.empty()) return absl::OkStatus();
  if (must_exist) TILEPIPE_RETURN_IF_ERROR(in_context("--table", InputFile::open(path).status()));
  set_default_tuning_table(TuningTable(path, {.pinned = default_tuning_table().pinned()}));
  return absl::OkStatus();
}

absl::StatusOr<TuningEntries> entries_as_found(const TuningTable& table) {
  absl::StatusOr<TuningEntries> entries = TuningTable(table.path(), {.pinned = true}).entries();
  if (absl::IsNotFound(entries.status()) && !table.pinned()) return TuningEntries();
  return entries;
}

std::function<void(double)> Progress::begin(std::string step) {
  clear();
  step_ = std::move(step);
  next_ = std::chrono::steady_clock::now() + 1s;
  return [this](double share) { show(share); };
}

// A terminal gets one line that is redrawn, and a log a line now and then.
void Progress::show(double share) {
  const auto now = std::chrono::steady_clock::now();
  if (share >= 1) return clear();
  if (now < next_) return;
  on_screen_ = isatty(STDERR_FILENO) != 0;
  next_ = now + (on_screen_ ? 200ms : 3000ms);
  absl::FPrintF(stderr, "%s: %.0f%%%s", step_, 100 * share, on_screen_ ? "\r" : "\n");
}

void Progress::clear() {
  if (std::exchange(on_screen_, false)) std::fputs("\033[K", stderr);
}

std::string describe(const DeviceInfo& info) {
  return absl::StrFormat("%s (%s, %d SMs)", info.name,
                         info.ptx         ? "the GPU's code on the CPU simulator"
                         : info.simulated ? "the CPU simulator"
                                          : info.arch,
                         info.sms);
}

absl::StatusOr<DeviceContext> open_device(const DeviceFlags& flags,
                                          std::function<void(double)> progress) {
  const DeviceOptions options{.trace = !flags.trace.empty(),
                              .debug = flags.debug,
                              .sms = flags.sms,
                              .seed = flags.seed,
                              .checks = !flags.no_checks,
                              .progress = std::move(progress),
                              .profile = !flags.profile.empty()};
  if (options.profile && !flags.device.starts_with("ptx:"))
    return bad_argument("--profile needs a ptx: device, as in --device ptx:sm90");
  return flags.device.empty() ? DeviceContext::gpu_or_simulator(options)
                              : DeviceContext::open(flags.device, options);
}

absl::Status deliver_report(const DeviceFlags& flags, const absl::Status& status) {
  std::optional<Report> report = Report::from(status);
  if (!report) return status;
  const auto with_flags = [](absl::string_view text) {
    return absl::StrReplaceAll(text, {{"the device option checks = false", "--no-checks"}});
  };
  report->advice = with_flags(report->advice);
  if (!flags.report_json.empty()) {
    const absl::Status written = write_file(flags.report_json, report->to_json() + "\n");
    if (!written.ok()) absl::FPrintF(stderr, "tilepipe: %s\n", written.message());
  }
  return with_message(status, with_flags(status.message()));
}

absl::Status on_device(const DeviceFlags& flags,
                       absl::FunctionRef<absl::Status(const Workbench&)> work) {
  if (flags.deterministic) TILEPIPE_RETURN_IF_ERROR(apply(*flags.deterministic));
  TILEPIPE_RETURN_IF_ERROR(use_table(flags.table, true));
  if (!flags.table.empty())
    TILEPIPE_RETURN_IF_ERROR(in_context("--table", default_tuning_table().reload()));
  Progress progress;
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceContext device,
                            open_device(flags, [&](double share) { progress.show(share); }));
  absl::PrintF("device: %s\n", describe(device.info()));
  TILEPIPE_RETURN_IF_ERROR(flush_text());

  absl::Status status = work({device, progress});
  progress.clear();
  // A trace is most useful when the kernel hung.
  if (const std::vector<Timeline> launches = device.take_timelines();
      !flags.trace.empty() && (status.ok() || !launches.empty())) {
    for (const Timeline& launch : launches) absl::PrintF("%s", launch.summary());
    status.Update(write_file(flags.trace, to_perfetto_json(launches)));
  }
  if (!flags.profile.empty() && status.ok()) {
    const std::vector<Profile> launches = device.take_profiles();
    for (const Profile& launch : launches) absl::PrintF("%s", launch.summary());
    status = write_file(flags.profile, to_json(launches) + "\n");
  }
  return deliver_report(flags, status);
}

}  // namespace tilepipe::cli
