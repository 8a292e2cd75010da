// A launch of decoded PTX on the simulator's machine.
#pragma once

#include <array>
#include <memory>

#include <tilepipe/runtime/sim/core/launch.h>
#include <tilepipe/runtime/sim/ptx/program.h>

namespace tilepipe::sim::ptx {

// As x, y and z.
using Extent3 = std::array<u32, 3>;

struct LaunchShape {
  Extent3 grid{1, 1, 1};  // In blocks, and a multiple of the cluster.
  Extent3 block{1, 1, 1};
  Extent3 cluster{1, 1, 1};
  u32 dynamic_shared_bytes = 0;
  bool cooperative = false;
};

std::unique_ptr<KernelBody> make_body(std::shared_ptr<const Program> program,
                                      const LaunchShape& shape);

}  // namespace tilepipe::sim::ptx
