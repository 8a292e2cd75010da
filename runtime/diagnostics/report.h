// What the simulator, or a GPU in debug mode, says about a kernel that went wrong. A launch
// returns it as an `absl::Status` whose message is the readable form.
//
//   if (std::optional<Report> report = Report::from(status)) log(report->to_json());
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/status.h>

#include <tilepipe/layout/base.h>

namespace tilepipe {

// docs/debugging.md explains each. Where one mistake has several effects, the earliest kind in
// this list is reported, since it tends to be the cause of the later ones.
enum class ReportKind : u8 {
  kMissingInstruction,
  kBarrierInit,
  kSurplusArrival,
  kByteCount,
  kPhaseSkipped,
  kUseAfterRelease,
  kReleasedUnderMma,
  kReusedUnderStore,
  kSharedRace,
  kClusterRace,
  kGlobalRace,
  kTensorMemoryRace,
  kMissingProxyFence,
  kMissingTensorFence,
  kRegistersInFlight,
  kMissingMmaFence,
  kDivergentCollective,
  kOutOfBounds,
  kMisaligned,
  kBudget,
  kMisuse,
  kUnsupported,
  kEarlyExit,
  kTensorMemoryLeak,
  kDeadlock,
  kEndlessSpin,
  kUninitialized,
};

// "surplus-arrival"
std::string name_of(ReportKind kind);
std::optional<ReportKind> report_kind_named(std::string_view name);

enum class ReportLevel : u8 {
  kError,    // It can give a wrong result or a hang on a card.
  kWarning,  // It breaks the letter of PTX in a way that shipped libraries rely on.
};

struct Report {
  // The state of the barrier that a line is about. A GPU cannot tell the counts, and gives -1.
  struct Barrier {
    std::string name;  // "operands.full"
    int stage = 0;
    int parity = 0;
    int arrivals = -1;
    int expected_arrivals = -1;
    i64 bytes = -1;
    i64 expected_bytes = -1;
    std::string supplier;  // The role that should complete it.
  };

  struct Caller {
    std::string file;
    int line = 0;
  };

  // What some threads did, and where.
  struct Line {
    std::string role;
    int block = 0;
    std::string file;
    int line = 0;
    std::string text;
    std::optional<Barrier> barrier = std::nullopt;
    int warp = -1;    // In the block; -1 where the line is about several, or it is not known.
    int thread = -1;  // Likewise.
    std::vector<Caller> callers =
        {};  // In a foreign kernel, what it was inlined into, innermost first.
  };

  // The first byte of memory that the report is about.
  struct Place {
    std::string memory;  // "shared", "global" or "tensor"
    // Of shared memory, the offset from its start; of tensor memory, lane << 16 | column.
    u64 address = 0;
    std::string text;         // All of this in words.
    std::string member = {};  // "smem.ring.first", on a `sim:` device.
    int tile = -1;            // These three where that member holds tiles.
    int row = -1;
    int column = -1;
  };

  ReportKind kind = ReportKind::kMisuse;
  std::string headline;
  std::vector<Line> lines;
  std::string advice = {};
  std::string kernel = {};
  std::optional<u64> seed = std::nullopt;  // Replays the schedule on the simulator.
  std::optional<Place> place = std::nullopt;
  // Only a foreign kernel gets warnings: for tilepipe's own, each is an error.
  ReportLevel level = ReportLevel::kError;

  // Nothing for a status that is OK or is another error.
  static std::optional<Report> from(const absl::Status& status);
  // Of what `to_json` gave. It throws for other text.
  static Report from_json(std::string_view text);

  std::string to_text() const;
  std::string to_json() const;
  // kAborted, or kUnimplemented for what the simulator cannot model.
  absl::Status to_status() const;
};

}  // namespace tilepipe
