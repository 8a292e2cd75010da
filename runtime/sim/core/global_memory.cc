#include <algorithm>
#include <sys/mman.h>

#include <tilepipe/runtime/sim/checks/history.h>
#include <tilepipe/runtime/sim/core/global_memory.h>

namespace tilepipe::sim {
namespace {

constexpr u64 kPageBytes = 4096;

// The data, a gap so that an overrun lands in no other allocation, and then the written bits.
u64 bits_offset(u64 bytes) { return round_up(bytes, kPageBytes) + kPageBytes; }
u64 mapping_bytes(u64 bytes) {
  return bits_offset(bytes) + ceil_div<u64>(bytes, kCellBytes) * sizeof(u16);
}

// Calls `visit(word, mask)` for the bits of these bytes, until it returns false.
template <class F>
bool all_words(const GlobalMemory::Allocation& in, u64 address, u64 size, F visit) {
  for (u64 at = address - in.begin, end = at + size; at < end;) {
    const u64 count = std::min(end - at, kCellBytes - at % kCellBytes);
    if (!visit(in.written[at / kCellBytes], byte_mask(at, count))) return false;
    at += count;
  }
  return true;
}

}  // namespace

void GlobalMemory::Allocation::mark_written(u64 address, u64 size) const {
  all_words(*this, address, size, [](u16& word, u16 mask) { return (word |= mask) != 0; });
}

bool GlobalMemory::Allocation::is_written(u64 address, u64 size) const {
  return all_words(*this, address, size, [](u16 word, u16 mask) { return (word & mask) == mask; });
}

GlobalMemory::~GlobalMemory() {
  while (!allocations_.empty()) free(host_pointer(allocations_.begin()->first));
}

void* GlobalMemory::allocate(u64 bytes, bool checked) {
  void* mapping = mmap(nullptr, mapping_bytes(bytes), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const auto begin = reinterpret_cast<u64>(mapping);
  allocations_[begin] = {begin, bytes,
                         reinterpret_cast<u16*>(host_pointer(begin + bits_offset(bytes))), checked};
  return mapping;
}

void GlobalMemory::free(void* pointer) {
  if (const auto freed = allocations_.extract(reinterpret_cast<u64>(pointer))) {
    munmap(pointer, mapping_bytes(freed.mapped().bytes));
    recent_ = nullptr;
  }
}

const GlobalMemory::Allocation* GlobalMemory::before(u64 address) const {
  const auto after = allocations_.upper_bound(address);
  return after == allocations_.begin() ? nullptr : &std::prev(after)->second;
}

const GlobalMemory::Allocation* GlobalMemory::find(u64 address, u64 size) {
  if (recent_ == nullptr || !recent_->holds(address, size)) recent_ = before(address);
  return recent_ != nullptr && recent_->holds(address, size) ? recent_ : nullptr;
}

}  // namespace tilepipe::sim
