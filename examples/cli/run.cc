// `tilepipe run`: a CUDA program on the simulator, and then all that the checks found in it.
#include <cstring>
#include <sys/wait.h>

#include <absl/strings/str_replace.h>

#include <tilepipe/runtime/device/context.h>
#include <tilepipe/runtime/io/cleanup.h>
#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/io/journal.h>

#include "commands.h"
#include "guest.h"
#include "outputs.h"

namespace tilepipe::cli {
namespace {

constexpr int kSignalled = 128;

absl::StatusOr<Journal::Settings> settings_of(const RunFlags& flags) {
  const DeviceFlags& device = flags.device;
  if (!device.device.starts_with("ptx:"))
    return bad_argument("--device is '%s'; run takes ptx:sm90, ptx:sm100 or ptx:sm120",
                        device.device);
  if (flags.loop_limit < 1)
    return bad_argument("--loop-limit is %d; it must be at least 1", flags.loop_limit);
  for (const std::string& each : flags.suppress) {
    if (const absl::Status parsed = Suppression::parse(each).status(); !parsed.ok())
      return bad_argument("--%s", parsed.message());
  }
  const DeviceOptions options{.trace = !device.trace.empty(),
                              .sms = device.sms,
                              .seed = device.seed,
                              .checks = !device.no_checks,
                              .profile = !device.profile.empty(),
                              .suppress = flags.suppress,
                              .loop_limit = flags.loop_limit};
  // The program would meet a bad option only at its first call.
  TILEPIPE_RETURN_IF_ERROR(DeviceContext::open(device.device, options).status());
  return Journal::Settings{device.device, options};
}

// In the command's words, where they name the library's options.
std::string with_flags(const std::string& text) {
  return absl::StrReplaceAll(text, {{"the device option checks = false", "--no-checks"},
                                    {"the device's loop_limit", "--loop-limit"}});
}

void print_events(const Journal::Events& events, const RunFlags& flags, int status) {
  for (const Timeline& launch : events.timelines) absl::FPrintF(stderr, "%s", launch.summary());
  for (const Profile& launch : events.profiles) absl::FPrintF(stderr, "%s", launch.summary());
  for (const std::string& each : events.failed_calls) absl::FPrintF(stderr, "tilepipe: %s\n", each);
  absl::FPrintF(stderr, "%s", with_flags(events.reports.to_text()));
  for (const std::string& each : events.unserved) absl::FPrintF(stderr, "tilepipe: %s\n", each);
  if (WIFSIGNALED(status)) {
    absl::FPrintF(stderr, "tilepipe: the program was ended by signal %d (%s)\n", WTERMSIG(status),
                  strsignal(WTERMSIG(status)));
  }
  if (events.launches > 0) {
    const char* const verdict = flags.device.no_checks             ? ", with no race checks"
                                : events.reports.reports().empty() ? ", with no findings"
                                                                   : "";
    absl::FPrintF(stderr, "tilepipe: %d launch%s on %s%s\n", events.launches,
                  events.launches == 1 ? "" : "es", flags.device.device, verdict);
  } else if (events.unserved.empty() && !WIFSIGNALED(status)) {
    absl::FPrintF(stderr, "tilepipe: no kernel was launched, so nothing was checked\n");
  }
}

absl::Status write_events(const Journal::Events& events, const DeviceFlags& flags) {
  absl::Status status;
  if (!flags.report_json.empty())
    status.Update(write_file(flags.report_json, with_flags(events.reports.to_json()) + "\n"));
  if (!flags.trace.empty())
    status.Update(write_file(flags.trace, to_perfetto_json(events.timelines)));
  if (!flags.profile.empty())
    status.Update(write_file(flags.profile, to_json(events.profiles) + "\n"));
  return status;
}

}  // namespace

absl::StatusOr<int> run_program(const RunFlags& flags, const std::vector<std::string>& strays) {
  constexpr const char* kUsage = "tilepipe run [FLAGS] -- PROGRAM [ARG...]";
  if (!strays.empty()) return bad_argument("run has no flag '%s'; write %s", strays[0], kUsage);
  if (flags.command.empty()) return bad_argument("run needs a program; write %s", kUsage);
  TILEPIPE_ASSIGN_OR_RETURN(const std::string stand_ins, find_stand_ins());
  TILEPIPE_ASSIGN_OR_RETURN(const Journal::Settings settings, settings_of(flags));
  // Any argument may be a file that the program reads.
  TILEPIPE_RETURN_IF_ERROR(prepare_outputs(&flags.device, {{"PROGRAM", flags.command}}, {}));
  TILEPIPE_ASSIGN_OR_RETURN(const TemporaryPath scratch, TemporaryPath::scratch_folder());
  const std::string path = scratch.path() + "/journal";
  TILEPIPE_RETURN_IF_ERROR(Journal(path).begin(settings));
  TILEPIPE_ASSIGN_OR_RETURN(const int status,
                            run_guest(flags.command, stand_ins, scratch.path(), path));

  TILEPIPE_ASSIGN_OR_RETURN(const Journal::Events events, Journal(path).events());
  print_events(events, flags, status);
  const bool has_errors = events.reports.count(ReportLevel::kError) > 0;
  // An empty list would say that a program which could not be run is sound.
  if (!events.unserved.empty() && !has_errors) return kBadInput;
  TILEPIPE_RETURN_IF_ERROR(write_events(events, flags.device));
  if (has_errors) return kFailed;
  return WIFSIGNALED(status) ? kSignalled + WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace tilepipe::cli
