// A simulated device's global memory: host pages whose bounds and written bytes are known.
#pragma once

#include <map>

#include <tilepipe/layout/base.h>

namespace tilepipe::sim {

class GlobalMemory {
 public:
  struct Allocation {
    u64 begin = 0;
    u64 bytes = 0;
    u16* written = nullptr;  // A bit for each byte.
    bool checked = true;

    bool holds(u64 address, u64 size) const {
      return address >= begin && size <= bytes && address - begin <= bytes - size;
    }
    void mark_written(u64 address, u64 size) const;
    bool is_written(u64 address, u64 size) const;
  };

  GlobalMemory() = default;
  GlobalMemory(const GlobalMemory&) = delete;
  GlobalMemory& operator=(const GlobalMemory&) = delete;
  ~GlobalMemory();

  // Null when the addresses cannot be reserved. Only the pages that are touched take memory.
  void* allocate(u64 bytes, bool checked);
  void free(void* pointer);
  // The allocation that holds all of these bytes, or null.
  const Allocation* find(u64 address, u64 size);
  // The one that starts at or last before the address, or null.
  const Allocation* before(u64 address) const;

 private:
  std::map<u64, Allocation> allocations_;
  const Allocation* recent_ = nullptr;
};

inline u8* host_pointer(u64 address) {
  return reinterpret_cast<u8*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace tilepipe::sim
