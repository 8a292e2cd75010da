// The shape of a launch of a `PtxKernel`.
#pragma once

#include <tilepipe/layout/base.h>

namespace tilepipe {

struct Dim3 {
  i64 x = 1;
  i64 y = 1;
  i64 z = 1;

  friend bool operator==(const Dim3&, const Dim3&) = default;
};

struct PtxLaunch {
  Dim3 grid = {};        // In blocks. With a 0, nothing is launched.
  Dim3 block = {};       // In threads.
  Dim3 cluster = {};     // In blocks. All 1 leaves it to the kernel's `.reqnctapercluster`.
  i64 shared_bytes = 0;  // Of dynamic shared memory.
  // It may start before the stream's previous kernel ends, and waits with `griddepcontrol.wait`.
  bool overlaps_previous = false;
  // All its blocks must be resident at once, so that they can wait for each other.
  bool cooperative = false;
};

}  // namespace tilepipe
