// A script with all of tensor memory to itself, whose every step ends before the next begins.
#pragma once

#include <vector>

#include "tests/runtime/sim/blackwell/script.h"

namespace tilepipe::testing {

inline constexpr isa::MmaOp kMxFp8{
    .a = DType::kE4m3, .b = DType::kE4m3, .k = 32, .kind = isa::MmaKind::kMxf8f6f4};
inline constexpr isa::MmaOp kMxFp4{
    .a = DType::kE2m1, .b = DType::kE2m1, .k = 64, .kind = isa::MmaKind::kMxf4};
inline constexpr isa::MmaOp kNvFp4{.a = DType::kE2m1,
                                   .b = DType::kE2m1,
                                   .k = 64,
                                   .kind = isa::MmaKind::kMxf4nvf4,
                                   .scale = DType::kUe4m3};

// Writes rows of 32 bytes with no swizzle, and describes them.
inline isa::Tcgen05Descriptor write_rows(u32 address, int rows,
                                         const std::function<Vector<u8, 32>(int)>& row) {
  for (int index = isa::thread_index(); index < rows; index += Script::kShape.threads) {
    const auto halves = bit_cast<Vector<Vector<u8, 16>, 2>>(row(index));
    for (int half = 0; half < 2; ++half)
      (SharedPtr<u8>{address} + 16 * (half * rows + index)).store(halves[half]);
  }
  Script::write(address, {});
  return isa::Tcgen05Descriptor::of(isa::MatrixDescriptor::make(address, 16 * rows, 128, 16));
}

inline constexpr u32 kA = Script::kFirstByte;
inline constexpr u32 kB = kA + 32 * 128;

// Tensor memory's words, as [lane][column].
using TensorWords = std::vector<std::vector<u32>>;

// Every thread has one, and makes each call.
class TensorScript {
 public:
  static absl::Status run(const std::function<void(TensorScript&)>& body) {
    return run_script(simulated("sm100"), [&](const Script::Params& /*p*/, Script::Smem& smem) {
      const bool allocates = isa::thread_index() < kWarpThreads;
      if (isa::thread_index() == 0) smem.barrier.init();
      if (allocates) isa::tcgen05_alloc(smem.word.view().ptr, kTmemColumns);
      sync();
      TensorScript script(smem);
      body(script);
      sync();
      if (allocates) isa::tcgen05_dealloc({}, kTmemColumns);
    });
  }

  // The first lane of this warp.
  static isa::TmemAddress lanes(int column = 0) {
    return isa::TmemAddress{} + (isa::thread_index() / 32 * 32 * kTmemLaneStride + column);
  }

  // One thread calls `work`, and commits.
  void issue(const std::function<void()>& work, int thread = 0) {
    if (isa::thread_index() == thread) {
      work();
      isa::tcgen05_commit(smem_.barrier.address());
    }
    smem_.barrier.wait(std::exchange(phase_, phase_ ^ 1));
    sync();
  }

  // Columns come in 32s.
  static void fill(int first, int columns, const std::function<u32(int lane, int column)>& word) {
    for (int column = first; column < first + columns; column += 32) {
      Vector<u32, 32> words{};
      for (int i = 0; i < 32; ++i) words[i] = word(isa::thread_index(), column + i);
      isa::tcgen05_st<isa::TmemShape::k32x32b>(lanes(column), words);
    }
    isa::tcgen05_wait_st();
    sync();
  }
  static void read(int first, int columns, TensorWords& to) {
    to.resize(kTmemLanes);
    for (int column = first; column < first + columns; column += 32) {
      const auto words = isa::tcgen05_ld<isa::TmemShape::k32x32b, 32>(lanes(column));
      for (const u32 word : words.values) to[isa::thread_index()].push_back(word);
    }
    isa::tcgen05_wait_ld();
    sync();
  }

  static void sync() {
    isa::tcgen05_fence_before_thread_sync();
    isa::sync_block();
    isa::tcgen05_fence_after_thread_sync();
  }

 private:
  explicit TensorScript(Script::Smem& smem) : smem_(smem) {}

  Script::Smem& smem_;
  u32 phase_ = 0;
};

}  // namespace tilepipe::testing
