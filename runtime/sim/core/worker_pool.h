// Host threads for the tensor cores' arithmetic. Simulated threads all stay on one host thread, so
// a seed replays a launch exactly; only this pure computation runs beside them.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

namespace tilepipe::sim {

class WorkerPool {
 public:
  // Threads start with the first job.
  explicit WorkerPool(int workers) : wanted_(workers) {}
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  // Finishes the jobs that have begun, and drops the others.
  ~WorkerPool();

  std::future<void> submit(std::function<void()> job);
  // Works on queued jobs until this one is done.
  void wait(std::future<void>& job);

 private:
  bool run_one(std::unique_lock<std::mutex>& lock);

  int wanted_;
  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<std::packaged_task<void()>> jobs_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace tilepipe::sim
