// One simulated launch. It starts the kernel's blocks, runs each thread on a fiber, and ends them.
//
// The units in units/ answer the instruction seam at the level of the hardware: real descriptors,
// real swizzled addresses, and asynchronous operations that complete at some later step. Of
// pipelines they know only the names that they are given.
#pragma once

#include <memory>
#include <vector>

#include <absl/status/status.h>

#include <tilepipe/runtime/sim/seam.h>
#include <tilepipe/runtime/sim/units/hardware.h>

namespace tilepipe::sim {

class Machine {
 public:
  Machine(const Launch& launch, const Surroundings& surroundings);
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  ~Machine();

  absl::Status run();
  bool reached_end() const { return blocks_done() == core_.launch.blocks; }

 private:
  int blocks_done() const {
    return blocks_ended_ + core_.waiting.cancelled() * core_.shape.cluster;
  }
  bool start_next_cluster();
  bool build_block(Cluster& cluster, int rank);
  void release_fibers(Cluster& cluster);
  void retire_finished_clusters();
  static void thread_main(void* thread);
  void exit_thread(Thread& thread);
  void exit_block(Block& block);

  std::unique_ptr<KernelBody> body_;
  Hardware hardware_;
  Core& core_ = hardware_.core;
  Seam seam_{hardware_};
  int resident_clusters_;  // How many the SMs hold at once.
  std::vector<std::unique_ptr<Cluster>> resident_;
  int blocks_ended_ = 0;
  bool holds_dependents_ = false;  // Some block releases them only after its own wait.
  absl::Status host_failure_;
};

}  // namespace tilepipe::sim
