#include "compare.h"

#include <array>

#include "peers.h"

namespace tilepipe::timing {
namespace {

absl::Status race_and_print(const std::string& title, const std::array<Entry, 2>& entries,
                            size_t copies, const Stream& stream) {
  const std::vector<Time> times = race(entries, copies, stream, {});
  const Time& ours = times[0];
  const Time& peer = times[1];
  TILEPIPE_RETURN_IF_ERROR(ours.status);
  absl::PrintF("%s: %.1f us; %s: %s\n", title, ours.us, entries[1].name,
               peer.status.ok() ? absl::StrFormat("%.1f us; ratio %.3f", peer.us, peer.us / ours.us)
                                : absl::StrFormat("not timed (%s)", peer.status.message()));
  return absl::OkStatus();
}

}  // namespace

absl::Status compare(const Stream& stream, const std::string& title, const Work& ours,
                     const std::string& peer_name, const Work& peer) {
  const Contender theirs{[&](size_t /*copy*/) { return peer(); }};
  return race_and_print(title,
                        {our_entry({[&](size_t /*copy*/) { return ours(); }}),
                         Entry{peer_name, [&] { return std::vector{theirs}; }}},
                        1, stream);
}

absl::Status compare_with_cublaslt(
    const DeviceContext& device, const Shape& shape,
    const std::function<absl::Status(const Operands&, const Stream&)>& ours) {
  TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device.create_stream());
  TILEPIPE_ASSIGN_OR_RETURN(const auto problem, Problem::create(stream, shape, kRotationBytes));
  const auto launch = [&](size_t copy) { return ours(problem->copies()[copy], stream); };
  return race_and_print(absl::StrFormat("%s %s", shape.op(), shape.text()),
                        {our_entry(problem->contender(launch)),
                         Entry{"cuBLASLt", [&] { return cublaslt_product(*problem); }}},
                        problem->copies().size(), stream);
}

}  // namespace tilepipe::timing
