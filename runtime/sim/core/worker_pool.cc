#include <system_error>

#include <tilepipe/runtime/sim/core/worker_pool.h>

namespace tilepipe::sim {

WorkerPool::~WorkerPool() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  queued_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

bool WorkerPool::run_one(std::unique_lock<std::mutex>& lock) {
  if (jobs_.empty()) return false;
  std::packaged_task<void()> job = std::move(jobs_.front());
  jobs_.pop_front();
  lock.unlock();
  job();
  lock.lock();
  return true;
}

std::future<void> WorkerPool::submit(std::function<void()> job) {
  try {
    while (std::ssize(threads_) < wanted_) {
      threads_.emplace_back([this] {
        std::unique_lock lock(mutex_);
        while (!closing_) {
          if (!run_one(lock)) queued_.wait(lock);
        }
      });
    }
  } catch (const std::system_error&) {
    wanted_ = 0;  // The host allows no more threads, and `wait` does the work instead.
  }
  const std::lock_guard lock(mutex_);
  std::future<void> done = jobs_.emplace_back(std::move(job)).get_future();
  queued_.notify_one();
  return done;
}

void WorkerPool::wait(std::future<void>& job) {
  std::unique_lock lock(mutex_);
  while (job.wait_for(std::chrono::seconds(0)) != std::future_status::ready && run_one(lock)) {
  }
  lock.unlock();
  job.get();
}

}  // namespace tilepipe::sim
