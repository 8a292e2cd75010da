// Checks contenders, and times them against each other. Power limits make a card's clock drift, so
// only figures taken in turns in one process can be compared.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include <tilepipe/runtime/device/context.h>

namespace tilepipe::timing {

struct Timing {
  double sample_seconds = 0.02;  // A sample is one replay of a graph of about this length.
  int rounds = 15;
  int warm_up_rounds = 2;
};

// One way to do a piece of work.
struct Contender {
  // Gives the stream the work on one copy of the operands.
  std::function<absl::Status(size_t copy)> launch;
  // The first copy's. They are filled with NaN before a run that is checked.
  std::vector<TensorRef> outputs = {};
  std::function<absl::Status()> verify = [] { return absl::OkStatus(); };
};

// A library's algorithms for one piece of work, or why it has none.
using Candidates = absl::StatusOr<std::vector<Contender>>;

struct Entry {
  std::string name;
  std::function<Candidates()> candidates;
  bool ours = false;
};

inline Entry our_entry(Contender contender) {
  return {"tilepipe", [only = std::move(contender)] { return std::vector{only}; }, true};
}

// Of one launch, or why there is none.
struct Time {
  absl::Status status = {};
  double us = 0;
  std::string note = {};
};

// Told whose code is about to run, so that a crash or a hang can be blamed.
using Announce = std::function<void(const Entry&)>;

double median(std::vector<double> values);
absl::StatusOr<double> seconds_of(const Stream& stream, absl::FunctionRef<absl::Status()> work);

// The fastest candidate that gives the right result.
absl::StatusOr<Contender> best_of(const Entry& entry, size_t copies, const Stream& stream);

// Each entry's median. Its best candidate is checked alone, and again from its graph, in which
// launches overlap. An entry that fails leaves the others in the race.
std::vector<Time> race(std::span<const Entry> entries, size_t copies, const Stream& stream,
                       Timing timing, const Announce& announce = nullptr);

}  // namespace tilepipe::timing
