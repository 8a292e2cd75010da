#include "compare.h"

#include <algorithm>

namespace tilepipe::timing {
namespace {

void print(const std::string& title, std::span<const double> us, const std::string& peer_name,
           const absl::Status& peer) {
  absl::PrintF("%s: %.1f us; %s: %s\n", title, us[0], peer_name,
               peer.ok() ? absl::StrFormat("%.1f us; ratio %.3f", us[1], us[1] / us[0])
                         : absl::StrFormat("not timed (%s)", peer.message()));
}

}  // namespace

absl::Status compare(const Stream& stream, const std::string& title, const Work& ours,
                     const std::string& peer_name, const Work& peer) {
  constexpr Timing kTiming;
  TILEPIPE_RETURN_IF_ERROR(ours());
  const absl::Status peer_works = peer();
  TILEPIPE_ASSIGN_OR_RETURN(const double seconds, seconds_of(stream, ours));
  const auto launches = static_cast<i64>(std::clamp(kTiming.sample_seconds / seconds, 1.0, 1e4));
  std::vector<Graph> graphs;
  for (const Work* work : {&ours, &peer}) {
    if (work == &peer && !peer_works.ok()) continue;
    TILEPIPE_ASSIGN_OR_RETURN(
        Graph graph, capture_launches(stream, launches, [&](i64 /*index*/) { return (*work)(); }));
    graphs.push_back(std::move(graph));
  }
  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<double> us, race(graphs, launches, stream, kTiming));
  print(title, us, peer_name, peer_works);
  return absl::OkStatus();
}

absl::Status compare_with_cublaslt(const DeviceContext& device, const Shape& shape,
                                   decltype(Contender::run) ours) {
  TILEPIPE_ASSIGN_OR_RETURN(const Result result,
                            time_product(device, shape, {"the example", std::move(ours)}));
  print(absl::StrFormat("%s %s", shape.op(), shape.text()), result.us, "cuBLASLt", result.peer);
  return absl::OkStatus();
}

}  // namespace tilepipe::timing
