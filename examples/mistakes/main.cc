// Makes pipeline mistakes on request, and prints what the simulator says. It never takes a GPU,
// where they would hang or pass unseen.
#include <algorithm>
#include <array>
#include <iostream>
#include <string_view>

#include <absl/strings/numbers.h>

#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

#include "kernel.h"

namespace {

constexpr int kReported = 1;
constexpr int kBadInput = 2;

struct Entry {
  std::string_view name;
  Mistake mistake;
  std::string_view what;
};

constexpr std::array<Entry, 10> kEntries{{
    {"none", Mistake::kNone, "the correct kernel"},
    {"short-loop", Mistake::kShortLoop, "the producer loads one stage too few"},
    {"no-commit", Mistake::kNoCommit, "the producer fills a stage and drops it uncommitted"},
    {"wrong-bytes", Mistake::kWrongBytes, "a barrier expects bytes that no copy brings"},
    {"early-release", Mistake::kEarlyRelease, "a stage is released before its MMA is over"},
    {"stale-tile", Mistake::kStaleTile, "a tile is used after its stage was released"},
    {"early-read", Mistake::kEarlyRead, "the sums are used before the MMA's wait"},
    {"no-fence", Mistake::kNoFence, "no proxy fence comes before a TMA store"},
    {"no-sync", Mistake::kNoSync, "a TMA store does not wait for the other warps"},
    {"no-store-wait", Mistake::kNoStoreWait, "the block ends under its TMA store"},
}};

void print_usage(std::ostream& out) {
  out << "usage: mistakes [NAME] [--json] [--seed N]\n"
         "With no NAME it shows the report of each of these:\n";
  for (const Entry& entry : kEntries)
    out << absl::StrFormat("  %-15s%s\n", std::string(entry.name), std::string(entry.what));
}

absl::Status run(Mistake mistake, u64 seed) {
  constexpr int kSize = Product::kSize;
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceContext device,
                            DeviceContext::open("sim:sm90", {.seed = seed}));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor values,
                            HostTensor::normal(DType::kBf16, {kSize, Product::kSteps * kSize}, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor a, device.upload(values));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor d, device.allocate(DType::kF32, {kSize, kSize}));
  Product::Params p{};
  p.mistake = mistake;
  TILEPIPE_RETURN_IF_ERROR(bind(device, "a", a, p.a));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "b", a, p.b));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "d", d, p.d));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<Product>(device));
  return kernel.launch(device.stream(), 1, p);
}

std::string describe(const absl::Status& status, bool json) {
  if (status.ok()) return json ? "null" : "clean";
  const std::optional<Report> report = Report::from(status);
  return report && json ? report->to_json() : std::string(status.message());
}

// Fails only if a mistake goes unreported, or the correct kernel does not run.
int show_all(bool json, u64 seed) {
  bool as_expected = true;
  for (const Entry& entry : kEntries) {
    const absl::Status status = run(entry.mistake, seed);
    if (json) {
      std::cout << (&entry == &kEntries.front() ? "{\"" : ",\"") << entry.name << "\": ";
    } else {
      std::cout << "== " << entry.name << ": " << entry.what << '\n';
    }
    std::cout << describe(status, json) << (json ? "\n" : "\n\n");
    as_expected &= entry.mistake == Mistake::kNone ? status.ok() : Report::from(status).has_value();
  }
  if (json) std::cout << "}\n";
  return as_expected ? 0 : kReported;
}

int refuse(std::string_view why, std::string_view word) {
  std::cerr << "mistakes: " << why << " '" << word << "'\n";
  print_usage(std::cerr);
  return kBadInput;
}

}  // namespace

int main(int argc, char** argv) {
  const Entry* chosen = nullptr;
  bool json = false;
  u64 seed = 0;
  for (int i = 1; i < argc; ++i) {
    const std::string_view word = argv[i];
    if (word == "--help" || word == "-h") {
      print_usage(std::cout);
      return 0;
    }
    if (word == "--json") {
      json = true;
    } else if (word == "--seed") {
      const char* number = ++i < argc ? argv[i] : "";
      if (!absl::SimpleAtoi(number, &seed))
        return refuse("--seed takes a whole number from 0 up, not", number);
    } else {
      if (chosen != nullptr) return refuse("give one mistake at a time, without", word);
      chosen = std::ranges::find(kEntries, word, &Entry::name);
      if (chosen == kEntries.end()) return refuse("there is no mistake or option", word);
    }
  }
  if (chosen == nullptr) return show_all(json, seed);
  const absl::Status status = run(chosen->mistake, seed);
  (status.ok() ? std::cout : std::cerr) << describe(status, json) << '\n';
  return status.ok() ? 0 : kReported;
}
