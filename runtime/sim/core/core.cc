#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <tilepipe/runtime/sim/core/core.h>

namespace tilepipe::sim {
namespace {

constexpr int kTracedBlocks = 4;
constexpr size_t kMaxSpans = 1 << 17;

}  // namespace

Core::Core(const Launch& given, const Surroundings& surroundings)
    : Surroundings(surroundings),
      launch(given),
      shape(given.shape),
      smem_bytes(static_cast<u32>(given.smem_bytes)),
      scheduler(options.seed),
      findings(given.foreign, options.suppress),
      checker(findings, shape, memory),
      workers(options.host_threads - 1) {
  if (timeline != nullptr || profile != nullptr) profiler.emplace();
}

void Core::sleep(Thread& thread, Thread::State state, Site site) {
  thread.state = state;
  thread.site = site;
  scheduler.suspend();
}

void Core::learn(Thread& thread, const SharedClock& clock) {
  if (options.checks) thread.knowledge.seen = joiner.join(thread.knowledge.seen, clock);
}

void Core::learn(Thread& thread, u32 actor, u32 step) {
  if (!options.checks || thread.knowledge.seen->at(actor) >= step) return;
  auto clock = std::make_shared<Clock>(*thread.knowledge.seen);
  clock->raise(actor, step);
  thread.knowledge.seen = std::move(clock);
}

void Core::stop() {
  scheduler.suspend();
  __builtin_unreachable();
}

void Core::note(ReportKind kind, const std::string& headline, const Culprit& who,
                const std::string& did, const std::string& advice) {
  findings.add(
      {.kind = kind, .headline = headline, .lines = {line_of(who, did)}, .advice = advice});
}

void Core::warn_or_fail(ReportKind kind, const std::string& headline, const Culprit& who,
                        const std::string& did, const std::string& advice) {
  if (!launch.foreign) fail(kind, headline, who, did, advice);
  if (!findings.wants(kind, ReportLevel::kWarning, who.site)) return;
  findings.add({.kind = kind,
                .headline = headline,
                .lines = {line_of(who, did)},
                .advice = advice,
                .level = ReportLevel::kWarning});
}

void Core::fail(ReportKind kind, const std::string& headline, const Culprit& who,
                const std::string& did, const std::string& advice) {
  note(kind, headline, who, did, advice);
  throw Fault();
}

void Core::fail_at(Report::Place place, ReportKind kind, const std::string& headline,
                   const Culprit& who, const std::string& did) {
  findings.add({.kind = kind,
                .headline = headline,
                .lines = {line_of(who, did)},
                .place = std::move(place)});
  throw Fault();
}

void Core::out_of_bounds(const char* sentence, Site site) {
  fail(ReportKind::kOutOfBounds, sentence, current().at(site), "uses it here");
}

void Core::misuse(const char* sentence, Site site) {
  fail(ReportKind::kMisuse, sentence, current().at(site), "does so here");
}

void Core::require_feature(bool detail::Architecture::* feature, const char* name, Site site) {
  if (architecture.*feature) return;
  std::vector<std::string> others;
  for (const detail::Architecture& other : detail::kArchitectures) {
    if (other.*feature) others.emplace_back(other.target);
  }
  fail(ReportKind::kMissingInstruction, absl::StrFormat("%s has no %s", architecture.target, name),
       current().at(site), "uses it here", "It needs " + absl::StrJoin(others, " or ") + ".");
}

void Core::trace(const Thread& thread, Timeline::Activity activity, u64 begin, u64 end,
                 absl::FunctionRef<std::string()> name, const std::string& supplier) {
  if (timeline == nullptr || thread.place.block >= kTracedBlocks) return;
  const Warp& warp = *thread.warp;
  if (activity == Timeline::Activity::kWait) {
    const bool follows_its_role =
        warp.index % 4 != 0 && (&warp - 1)->threads[0].role == thread.role;
    if (follows_its_role || &thread != &warp.leader()) return;
  }
  timeline->truncated |= timeline->spans.size() == kMaxSpans;
  if (timeline->truncated) return;
  timeline->spans.push_back({thread.place.block, warp.index,
                             *thread.role == '\0' ? "block" : thread.role, activity, name(),
                             supplier, begin, end});
}

void Core::wait_until(Thread& thread, u64 time, absl::FunctionRef<std::string()> name,
                      const char* supplier) {
  if (time <= thread.time) return;
  if (timeline != nullptr)
    trace(thread, Timeline::Activity::kWait, thread.time, time, name, supplier);
  thread.time = time;
}

void Core::hold(Warp& warp, Thread::State state) {
  warp.for_each(warp.live, [&](Thread& thread) { thread.state = state; });
}

}  // namespace tilepipe::sim
