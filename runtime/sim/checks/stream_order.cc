#include <algorithm>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/checks/findings.h>
#include <tilepipe/runtime/sim/checks/places.h>
#include <tilepipe/runtime/sim/checks/stream_order.h>

namespace tilepipe::sim {
namespace {

constexpr std::array kTouches{Touch::kRead, Touch::kWrite, Touch::kAtomic};

bool conflict(Touch a, Touch b) { return a != b || a == Touch::kWrite; }

const char* verb_of(Touch how) {
  return how == Touch::kRead ? "reads" : how == Touch::kWrite ? "writes" : "updates";
}

}  // namespace

void StreamOrder::Queue::wait_for(const Clock& other) {
  done_.join(other);
  at_release_.join(other);
}

StreamOrder::Turn::Turn(StreamOrder& order, Queue& queue, std::string work, bool dependent)
    : queue_(queue), work_(std::move(work)), step_(queue.done_.at(queue.actor_) + 1) {
  queue.wait_for(order.host_);
  after_wait_ = queue.done_;
  at_start_ = dependent ? queue.at_release_ : queue.done_;
  overlaps_ = at_start_.at(queue.actor_) + 1 < step_;
  for (const auto& other : order.queues_) {
    if (at_start_.at(other->actor_) < other->done_.at(other->actor_))
      unordered_.push_back(other.get());
  }
  queue.done_.raise(queue.actor_, step_);
  queue.serialize();
}

void StreamOrder::Turn::release_dependents(bool transitively) {
  queue_.at_release_ = transitively ? at_start_ : after_wait_;
}

const std::shared_ptr<const StreamOrder::Source>& StreamOrder::Turn::source_of(const Culprit& who) {
  std::shared_ptr<const Source>& source = sources_[{who.role, who.site.file, who.site.line}];
  if (source == nullptr) source = std::make_shared<Source>(Source{work_, step_, line_of(who, "")});
  return source;
}

std::optional<Report> StreamOrder::Turn::touch(const GlobalMemory& memory, u64 address, u64 bytes,
                                               Touch how, bool waited, const Culprit& who) {
  const Clock& known = waited ? after_wait_ : at_start_;
  const u64 end = address + bytes;
  std::optional<Report> race;
  for (const Queue* other : unordered_) {
    for (const Touch earlier_how : kTouches) {
      if (!conflict(how, earlier_how) || (other == &queue_ && waited)) continue;
      const Ranges& ranges = other->touched_[static_cast<size_t>(earlier_how)];
      for (auto at = ranges.upper_bound(address);
           !race && at != ranges.end() && at->second.begin < end; ++at) {
        const u32 step = at->second.source->step;
        if (step > known.at(other->actor_) && (other != &queue_ || step != step_)) {
          race = describe(*other, at->second, earlier_how, how, who);
          race->place = global_place(memory, std::max(address, at->second.begin));
        }
      }
    }
  }
  assign(queue_.touched_[static_cast<size_t>(how)], end, {address, who.block, source_of(who)});
  return race;
}

Report StreamOrder::Turn::describe(const Queue& other, const Range& earlier, Touch earlier_how,
                                   Touch how, const Culprit& who) const {
  const Source& source = *earlier.source;
  const u32 back = step_ - source.step;
  Report report{.kind = ReportKind::kGlobalRace, .headline = {}, .lines = {}};
  std::string where = "in another stream";
  report.advice = "Order the streams with an event, or wait for the first.";
  if (&other == &queue_) {
    where = back == 1 ? "the launch before it" : absl::StrFormat("%d launches back", back);
    report.advice =
        "Call wait_for_previous_kernel() first. Memory that is loaded before that, as with "
        "constant_weights, must not be written by a kernel that may still be running.";
  }
  report.headline =
      absl::StrFormat("this work %s global memory while %s, %s, may be running and %s it",
                      verb_of(how), source.work, where, verb_of(earlier_how));
  if (source.line.line != 0) {
    Report::Line& line = report.lines.emplace_back(source.line);
    line.block = earlier.block;
    line.warp = line.thread = -1;  // A range joins the accesses of a whole block.
    line.text = absl::StrFormat("%s it in the earlier launch", verb_of(earlier_how));
  }
  if (who.site.line != 0)
    report.lines.push_back(line_of(who, absl::StrFormat("%s it in this one", verb_of(how))));
  return report;
}

void StreamOrder::erase(Ranges& ranges, u64 begin, u64 end) {
  auto at = ranges.upper_bound(begin);
  if (at != ranges.end() && at->second.begin < begin) {
    Range before = at->second;
    at->second.begin = begin;
    at = std::next(ranges.emplace_hint(at, begin, std::move(before)));
  }
  while (at != ranges.end() && at->first <= end) at = ranges.erase(at);
  if (at != ranges.end()) at->second.begin = std::max(at->second.begin, end);
}

void StreamOrder::assign(Ranges& ranges, u64 end, Range range) {
  const auto first = ranges.upper_bound(range.begin);
  if (first != ranges.end() && first->second.begin < end) {
    // Many blocks read each tile, and the first of a launch can stand for them all.
    if (first->second.begin <= range.begin && first->first >= end &&
        first->second.source->step == range.source->step)
      return;
    erase(ranges, range.begin, end);
  }
  const auto alike = [&](const Range& other) {
    return other.source == range.source && other.block == range.block;
  };
  auto next = ranges.lower_bound(range.begin);
  if (next != ranges.end() && next->first == range.begin) {
    if (alike(next->second)) {
      range.begin = next->second.begin;
      next = ranges.erase(next);
    } else {
      ++next;
    }
  }
  if (next != ranges.end() && next->second.begin == end && alike(next->second)) {
    next->second.begin = range.begin;
  } else {
    ranges.emplace_hint(next, end, std::move(range));
  }
}

std::shared_ptr<StreamOrder::Queue> StreamOrder::add_queue() {
  queues_.emplace_back(std::make_shared<Queue>())->actor_ = actors_++;
  return queues_.back();
}

void StreamOrder::host_waits_for(const Clock& work) {
  host_.join(work);
  std::erase_if(queues_, [&](const std::shared_ptr<Queue>& queue) {
    if (host_.at(queue->actor_) < queue->done_.at(queue->actor_)) return false;
    queue->touched_ = {};
    return queue.use_count() == 1;
  });
}

void StreamOrder::host_waits_for_all() {
  Clock all;
  for (const auto& queue : queues_) all.join(queue->done_);
  host_waits_for(all);
}

void StreamOrder::forget(u64 address, u64 bytes) {
  for (const auto& queue : queues_) {
    for (Ranges& ranges : queue->touched_) erase(ranges, address, address + bytes);
  }
}

}  // namespace tilepipe::sim
