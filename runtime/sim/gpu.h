// A simulated GPU: its memory, its streams, events and graphs, and the work given to them, which
// runs at once. The `sim:` backend and the simulated driver both stand on it. It knows none of the
// driver's rules, and its callers take turns.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <tilepipe/runtime/device/options.h>
#include <tilepipe/runtime/diagnostics/profile.h>
#include <tilepipe/runtime/diagnostics/timeline.h>
#include <tilepipe/runtime/sim/checks/stream_order.h>
#include <tilepipe/runtime/sim/core/fiber.h>
#include <tilepipe/runtime/sim/core/global_memory.h>
#include <tilepipe/runtime/sim/core/launch.h>

namespace tilepipe::sim {

struct Graph;

struct Stream {
  std::shared_ptr<StreamOrder::Queue> queue;
  std::shared_ptr<Graph> capture = nullptr;  // That it is adding to, as the branch `branch`.
  size_t branch = 0;

  // A capture points at its streams, so they stay where they are.
  explicit Stream(std::shared_ptr<StreamOrder::Queue> own) : queue(std::move(own)) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();
};

struct Event {
  std::optional<std::chrono::steady_clock::time_point> time;  // Once it has been recorded.
  Clock done;  // Over streams, or if it was recorded in a capture, over that one's branches.
  std::shared_ptr<Graph> capture;
  size_t index = 0;  // Among that capture's events.
};

// What a capture records. A stream that waits for one of its events becomes another branch.
struct Graph : std::enable_shared_from_this<Graph> {
  struct Command {
    size_t branch = 0;
    std::function<absl::Status(Stream&, std::vector<Event>& events)> run;
  };
  struct Branch {
    Stream* captured = nullptr;  // While the capture lasts.
    Clock done = {};
    // The first branch runs in the stream that launches the graph instead.
    std::shared_ptr<Stream> replayed = nullptr;
  };

  std::vector<Command> commands;
  std::vector<Branch> branches;
  size_t events = 0;

  bool is_open() const { return branches[0].captured != nullptr; }
  // Whether the first branch has waited for all the others' work.
  bool is_joined() const;
};

class Gpu {
 public:
  enum class Direction : u8 { kWithinDevice, kToDevice, kToHost };

  static absl::Status check(const DeviceOptions& options);
  Gpu(const detail::Architecture& architecture, DeviceOptions options);

  const detail::Architecture& architecture() const { return architecture_; }
  const DeviceOptions& options() const { return options_; }

  // Host memory that the GPU maps is the host's to order, so the checks leave it alone.
  absl::StatusOr<void*> allocate(size_t bytes, bool mapped_host_memory = false);
  // False if no buffer starts there.
  bool free(void* pointer);
  // Refuses bytes that are not inside one buffer.
  absl::Status check_range(const void* device, size_t bytes);
  // At once, for a buffer that no work has used yet.
  absl::Status initialise(void* device, std::span<const u8> bytes);

  std::shared_ptr<Stream> create_stream() { return std::make_shared<Stream>(order_.add_queue()); }
  Stream& default_stream() { return default_stream_; }
  void synchronize() { order_.host_waits_for_all(); }
  void synchronize(const Stream& stream) { order_.host_waits_for(stream.queue->done()); }
  void synchronize(const Event& event);

  // With the first `value_bytes` of `value`, over and over.
  absl::Status fill(Stream& stream, void* device, u32 value, size_t bytes, size_t value_bytes = 1);
  absl::Status copy(Stream& stream, void* to, const void* from, size_t bytes, Direction direction);
  absl::Status launch(Stream& stream, Launch launch);
  // The host's own work, in the stream's order.
  absl::Status call(Stream& stream, std::function<void()> work);
  static void record(Stream& stream, Event& event);
  void wait(Stream& stream, const Event& event);

  static void begin_capture(Stream& stream);
  static std::shared_ptr<Graph> end_capture(Stream& stream);
  absl::Status replay(Stream& stream, const std::shared_ptr<Graph>& graph);

  // From now on, work that could be done to its end succeeds, and its reports are only listed.
  void keep_going() { keeps_going_ = true; }
  // The kernels that have been run since the last call, those of graphs too.
  i64 take_launch_count() { return std::exchange(launch_count_, 0); }
  std::vector<Timeline> take_timelines() { return std::exchange(timelines_, {}); }
  std::vector<Profile> take_profiles() { return std::exchange(profiles_, {}); }
  ReportList take_reports() { return std::exchange(reports_, {}); }

 private:
  using Work = std::function<absl::Status(Stream&)>;

  static absl::Status enqueue(Stream& stream, Work work);
  absl::Status touch(StreamOrder::Turn& turn, const char* work, const void* device, size_t bytes,
                     Touch how);
  absl::Status run(Stream& stream, const Launch& launch);

  detail::Architecture architecture_;
  DeviceOptions options_;
  GlobalMemory memory_;
  FiberPool fibers_;
  StreamOrder order_;
  Stream default_stream_{order_.add_queue()};
  std::vector<Timeline> timelines_;
  std::vector<Profile> profiles_;
  ReportList reports_;
  i64 launch_count_ = 0;
  bool keeps_going_ = false;
};

}  // namespace tilepipe::sim
