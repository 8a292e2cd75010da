#include "session.h"

#include "problem.h"

namespace tilepipe::timing {
namespace {

// Enough to go through the capture and its check.
constexpr Timing kOnce{.sample_seconds = 0, .rounds = 1, .warm_up_rounds = 0};

}  // namespace

size_t Session::copies_of(i64 bytes) const {
  return real() ? std::min<i64>(kRotationBytes / bytes + 1, 8) : 1;
}

absl::Status Session::admit(const Entry& entry) const {
  if (entry.ours) return absl::OkStatus();
  if (!real()) return absl::NotFoundError("it needs a GPU");
  return options.without_peers.empty() ? absl::OkStatus()
                                       : absl::UnavailableError(options.without_peers);
}

std::vector<Time> Session::time(std::vector<Entry> entries, size_t copies, Timing timing) const {
  for (Entry& entry : entries) {
    if (const absl::Status refusal = admit(entry); !refusal.ok())
      entry.candidates = [refusal] { return Candidates(refusal); };
  }
  return race(entries, copies, stream, real() ? timing : kOnce, options.announce);
}

// A graph's copy may take another engine than the stream's, so both are tried.
absl::StatusOr<double> Session::measure_copy() const {
  constexpr size_t kBytes = size_t{512} << 20;
  constexpr int kLaunches = 16;
  Arena arena(stream);
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor pattern, HostTensor::normal(DType::kBf16, {65536}, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef from, arena.repeat(pattern, {kBytes / 2}));
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef to, arena.allocate(DType::kBf16, from.shape));
  const Contender copy{[&](size_t /*copy*/) { return stream.copy(to.data, from.data, kBytes); },
                       {to},
                       [&] { return check_repeats(device(), to, pattern); }};
  const Time in_graph = time({our_entry(copy)}, 1, {.sample_seconds = 0.005})[0];
  TILEPIPE_RETURN_IF_ERROR(in_graph.status);
  std::vector<double> direct(9);
  for (double& us : direct) {
    TILEPIPE_ASSIGN_OR_RETURN(const double seconds, seconds_of(stream, [&] {
                                absl::Status status;
                                for (int i = 0; i < kLaunches; ++i) status.Update(copy.launch(0));
                                return status;
                              }));
    us = 1e6 * seconds / kLaunches;
  }
  return std::min(in_graph.us, median(direct)) / (2 * kBytes);
}

Time Session::time_to_move(i64 bytes) {
  if (!real()) return {absl::NotFoundError("it needs a GPU")};
  if (!us_per_byte_) us_per_byte_ = measure_copy();
  if (!us_per_byte_->ok()) return {us_per_byte_->status()};
  return {absl::OkStatus(), **us_per_byte_ * static_cast<double>(bytes),
          absl::StrFormat("%.0f GB/s", 1e-3 / **us_per_byte_)};
}

void Session::report(Row row, const Time& ours, const Time& peer) const {
  const auto take = [&](const Time& time, std::optional<double>& us, const std::string& who) {
    if (time.status.ok() && time.us > 0) us = time.us;
    const std::string text =
        time.status.ok() ? time.note : std::string(options.failed(time.status).message());
    if (!text.empty()) row.add_note(who + text);
  };
  take(ours, row.us, "");
  take(peer, row.peer_us, row.peer + ": ");
  if (absl::IsUnimplemented(peer.status)) row.skipped = kSkippedPeer;
  options.report(row);
}

void Session::skip(Row row, const std::string& reason) const {
  row.skipped = kSkippedOp;
  row.add_note(reason);
  options.report(row);
}

}  // namespace tilepipe::timing
