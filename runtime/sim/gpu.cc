#include <algorithm>
#include <cstring>
#include <thread>

#include <tilepipe/runtime/device/detail/float_environment.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/sim/checks/findings.h>
#include <tilepipe/runtime/sim/gpu.h>
#include <tilepipe/runtime/sim/machine.h>

namespace tilepipe::sim {
namespace {

// A cluster of the built-in kernels keeps four warpgroups' MMAs in flight.
constexpr int kUsefulHostThreads = 4;

u64 address_of(const void* pointer) { return reinterpret_cast<u64>(pointer); }

}  // namespace

Stream::~Stream() {
  if (capture != nullptr) capture->branches[branch].captured = nullptr;
}

bool Graph::is_joined() const {
  for (u32 i = 1; i < branches.size(); ++i) {
    if (branches[0].done.at(i) < branches[i].done.at(i)) return false;
  }
  return true;
}

absl::Status Gpu::check(const DeviceOptions& options) {
  if (options.sms < 1 || options.sms > 1024)
    return bad_argument("sms is %d; the simulator takes 1 to 1024", options.sms);
  if (options.host_threads < 0 || options.host_threads > 64) {
    return bad_argument("host_threads is %d; the simulator takes 0 to 64", options.host_threads);
  }
  if (options.loop_limit < 1)
    return bad_argument("loop_limit is %d; it must be at least 1", options.loop_limit);
  for (const std::string& each : options.suppress)
    TILEPIPE_RETURN_IF_ERROR(Suppression::parse(each).status());
  return absl::OkStatus();
}

Gpu::Gpu(const detail::Architecture& architecture, DeviceOptions options)
    : architecture_(architecture), options_(std::move(options)) {
  if (options_.host_threads == 0) {
    options_.host_threads =
        std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, kUsefulHostThreads);
  }
}

absl::StatusOr<void*> Gpu::allocate(size_t bytes, bool mapped_host_memory) {
  if (void* pointer = memory_.allocate(bytes, !mapped_host_memory)) return pointer;
  return absl::ResourceExhaustedError(
      absl::StrFormat("the host cannot reserve %d bytes for the simulator", bytes));
}

bool Gpu::free(void* pointer) {
  const GlobalMemory::Allocation* allocation = memory_.before(address_of(pointer));
  if (allocation == nullptr || allocation->begin != address_of(pointer)) return false;
  order_.forget(allocation->begin, allocation->bytes);
  memory_.free(pointer);
  return true;
}

absl::Status Gpu::check_range(const void* device, size_t bytes) {
  if (memory_.find(address_of(device), bytes) != nullptr) return absl::OkStatus();
  return bad_argument("the %d bytes at %p are not inside a buffer of this device", bytes, device);
}

absl::Status Gpu::initialise(void* device, std::span<const u8> bytes) {
  TILEPIPE_RETURN_IF_ERROR(check_range(device, bytes.size()));
  memory_.find(address_of(device), bytes.size())->mark_written(address_of(device), bytes.size());
  std::ranges::copy(bytes, static_cast<u8*>(device));
  return absl::OkStatus();
}

void Gpu::synchronize(const Event& event) {
  if (event.capture == nullptr) order_.host_waits_for(event.done);
}

absl::Status Gpu::enqueue(Stream& stream, Work work) {
  if (stream.capture == nullptr) return work(stream);
  Clock& done = stream.capture->branches[stream.branch].done;
  const auto branch = static_cast<u32>(stream.branch);
  done.raise(branch, done.at(branch) + 1);
  stream.capture->commands.push_back(
      {stream.branch,
       [work = std::move(work)](Stream& in, std::vector<Event>& /*events*/) { return work(in); }});
  return absl::OkStatus();
}

absl::Status Gpu::touch(StreamOrder::Turn& turn, const char* work, const void* device, size_t bytes,
                        Touch how) {
  TILEPIPE_RETURN_IF_ERROR(check_range(device, bytes));
  if (!options_.checks) return absl::OkStatus();
  if (how == Touch::kWrite)
    memory_.find(address_of(device), bytes)->mark_written(address_of(device), bytes);
  std::optional<Report> race = turn.touch(memory_, address_of(device), bytes, how, true);
  if (!race) return absl::OkStatus();
  race->kernel = absl::StrFormat("none, but %s", work);
  if (!keeps_going_) return race->to_status();
  Findings findings(true, options_.suppress);
  findings.add(*std::move(race));
  reports_.add(findings.all());
  return absl::OkStatus();
}

absl::Status Gpu::fill(Stream& stream, void* device, u32 value, size_t bytes, size_t value_bytes) {
  return enqueue(stream, [=, this](Stream& in) -> absl::Status {
    StreamOrder::Turn turn(order_, *in.queue, "a fill", false);
    TILEPIPE_RETURN_IF_ERROR(touch(turn, "a fill", device, bytes, Touch::kWrite));
    if (value_bytes == 1) {
      std::memset(device, static_cast<int>(value), bytes);
    } else {
      for (size_t at = 0; at < bytes; at += value_bytes)
        std::memcpy(static_cast<u8*>(device) + at, &value, value_bytes);
    }
    return absl::OkStatus();
  });
}

absl::Status Gpu::copy(Stream& stream, void* to, const void* from, size_t bytes,
                       Direction direction) {
  return enqueue(stream, [=, this](Stream& in) -> absl::Status {
    StreamOrder::Turn turn(order_, *in.queue, "a copy", false);
    if (direction != Direction::kToDevice)
      TILEPIPE_RETURN_IF_ERROR(touch(turn, "a copy", from, bytes, Touch::kRead));
    if (direction != Direction::kToHost)
      TILEPIPE_RETURN_IF_ERROR(touch(turn, "a copy", to, bytes, Touch::kWrite));
    std::memmove(to, from, bytes);
    return absl::OkStatus();
  });
}

absl::Status Gpu::launch(Stream& stream, Launch launch) {
  return enqueue(stream,
                 [this, launch = std::move(launch)](Stream& in) { return run(in, launch); });
}

absl::Status Gpu::call(Stream& stream, std::function<void()> work) {
  return enqueue(stream, [this, work = std::move(work)](Stream& in) {
    // The work may tell the host that the stream has come this far.
    synchronize(in);
    work();
    return absl::OkStatus();
  });
}

absl::Status Gpu::run(Stream& stream, const Launch& launch) {
  // A GPU knows nothing of the program's modes. The fibers and the workers start within this.
  const detail::DefaultFloatEnvironment environment;
  StreamOrder::Turn turn(order_, *stream.queue, launch.name, launch.shape.overlaps_previous);
  Timeline* timeline = options_.trace ? &timelines_.emplace_back() : nullptr;
  Profile* profile = options_.profile ? &profiles_.emplace_back() : nullptr;
  Machine machine(launch,
                  {architecture_, options_, memory_, fibers_, turn, reports_, timeline, profile});
  ++launch_count_;
  const absl::Status status = machine.run();
  return keeps_going_ && machine.reached_end() ? absl::OkStatus() : status;
}

void Gpu::record(Stream& stream, Event& event) {
  event.time = std::chrono::steady_clock::now();
  event.capture = stream.capture;
  if (stream.capture == nullptr) {
    event.done = stream.queue->done();
    return;
  }
  event.done = stream.capture->branches[stream.branch].done;
  event.index = stream.capture->events++;
  stream.capture->commands.push_back(
      {stream.branch, [index = event.index](Stream& in, std::vector<Event>& events) {
         record(in, events[index]);
         return absl::OkStatus();
       }});
}

void Gpu::wait(Stream& stream, const Event& event) {
  if (event.capture == nullptr) return stream.queue->wait_for(event.done);
  Graph& graph = *event.capture;
  if (stream.capture == nullptr && graph.is_open()) {
    stream.capture = event.capture;
    stream.branch = graph.branches.size();
    graph.branches.push_back({.captured = &stream, .replayed = create_stream()});
  }
  if (stream.capture != event.capture) return;
  graph.branches[stream.branch].done.join(event.done);
  graph.commands.push_back(
      {stream.branch, [this, index = event.index](Stream& in, std::vector<Event>& events) {
         wait(in, events[index]);
         return absl::OkStatus();
       }});
}

void Gpu::begin_capture(Stream& stream) {
  stream.capture = std::make_shared<Graph>();
  stream.branch = 0;
  stream.capture->branches.push_back({.captured = &stream});
}

std::shared_ptr<Graph> Gpu::end_capture(Stream& stream) {
  std::shared_ptr<Graph> graph = stream.capture;
  for (Graph::Branch& branch : graph->branches) {
    if (branch.captured != nullptr) std::exchange(branch.captured, nullptr)->capture = nullptr;
  }
  return graph;
}

absl::Status Gpu::replay(Stream& stream, const std::shared_ptr<Graph>& graph) {
  return enqueue(stream, [graph](Stream& in) {
    in.queue->serialize();
    std::vector<Event> events(graph->events);
    absl::Status status;
    for (const auto& [branch, run] : graph->commands) {
      if (status.ok()) status = run(branch == 0 ? in : *graph->branches[branch].replayed, events);
    }
    in.queue->serialize();
    return status;
  });
}

}  // namespace tilepipe::sim
