// What a launch on a `ptx:` device executed. These are counts, and never times. A device opened
// with `profile` collects one for each launch.
//
//   std::vector<Profile> launches = device.take_profiles();
//   write(to_json(launches));
//   std::puts(launches.back().summary().c_str());
#pragma once

#include <span>
#include <string>
#include <vector>

#include <tilepipe/layout/base.h>

namespace tilepipe {

struct Profile {
  struct Counts {
    // PTX instructions, each once for the lanes of a warp. A blocking wait is one.
    u64 warp_instructions = 0;
    u64 mma_instructions = 0;  // Each once, for all the threads that issue it together.
    u64 mma_flops = 0;         // 2 M N K, with a sparse operand's zeros.
    u64 tma_load_bytes = 0;    // Of whole boxes, and once for a multicast.
    u64 tma_store_bytes = 0;
    // The 32-byte sectors that ordinary accesses and cp.async touch, and the bytes that they use.
    u64 global_sectors = 0;
    u64 global_bytes = 0;
    u64 shared_accesses = 0;  // Those kinds and matrix moves, each once for a warp.
    u64 bank_conflicts = 0;   // Passes over the banks beyond those that the bytes need.

    Counts& operator+=(const Counts& other);
    friend bool operator==(const Counts&, const Counts&) = default;
  };

  // A line of the kernel, with all that is inlined there from tilepipe's own headers.
  struct Line {
    std::string file;
    int line = 0;
    Counts counts;
  };

  // One spelling of an instruction, and the innermost line that it was compiled from.
  struct Opcode {
    std::string name;  // "fma.rn.f32"
    std::string file;
    int line = 0;
    u64 warp_instructions = 0;
    bool executed = false;  // Not if its predicate was false in every lane, each time.
  };

  struct Role {
    std::string name;  // Empty for what threads run before they take a role, or with none.
    Counts counts;
    std::vector<Line> lines;  // The most instructions first.
    std::vector<Opcode> opcodes;
  };

  std::string kernel;
  int blocks = 0;
  int threads = 0;  // Of a block.
  std::vector<Role> roles;

  Counts total() const;
  std::string summary() const;
};

// docs/ptx.md describes it.
std::string to_json(std::span<const Profile> launches);

}  // namespace tilepipe
