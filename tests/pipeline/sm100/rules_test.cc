// What the simulator requires of block-scaled MMAs and of the copies of their scales.
#include "tests/pipeline/sm100/tensor_script.h"

namespace tilepipe::testing {
namespace {

// Zeros in shared memory, which serve as both operands and as their scales.
struct Scaled {
  isa::Tcgen05Descriptor rows;

  static absl::Status run(const std::function<void(TensorScript&, const Scaled&)>& work) {
    return TensorScript::run([&](TensorScript& script) {
      const auto rows = write_rows(kA, 128, [](int) { return Vector<u8, 32>{}; });
      work(script, {rows});
    });
  }
  void copy(int column = 256) const { isa::tcgen05_cp_scales(isa::TmemAddress{} + column, rows); }
  void multiply(u32 instruction = isa::instruction_descriptor(kMxFp4, 128)) const {
    isa::tcgen05_mma_block_scaled<isa::MmaKind::kMxf4, 32>({}, rows, rows, instruction, {256},
                                                           {256}, false);
  }
};

absl::Status issued(const std::function<void(const Scaled&)>& work) {
  return Scaled::run(
      [&](TensorScript& script, const Scaled& s) { script.issue([&] { work(s); }); });
}

TEST_CASE("an MMA follows a copy of scales, but a copy does not follow an MMA") {
  const auto then_copy_to = [](int column) {
    return issued([&](const Scaled& s) {
      s.copy();
      s.multiply();
      s.copy(column);
    });
  };
  REQUIRE_OK(then_copy_to(260));
  CHECK_REFUSED(then_copy_to(256), "tensor-memory-race");
  CHECK_REFUSED(issued([](const Scaled& s) { s.multiply(); }),
                "a read of tensor memory that nothing has written");
}

TEST_CASE("an MMA follows another thread's copy across the two fences") {
  const auto handed_over = [](void (*sync)()) {
    return Scaled::run([&](TensorScript& script, const Scaled& s) {
      const bool copies = isa::thread_index() == 40;
      if (copies) s.copy();
      sync();
      script.issue([&] { s.multiply(); });
      script.issue([] {}, 40);
    });
  };
  REQUIRE_OK(handed_over(TensorScript::sync));
  CHECK_REFUSED(handed_over([] { isa::sync_block(); }), "tensor-memory-race");
}

TEST_CASE("the simulator refuses the descriptors and scales that ptxas cannot see") {
  const auto with = [](isa::MmaOp op, int m, int id, u32 more = 0) {
    return issued([&](const Scaled& s) {
      s.copy();
      s.multiply(isa::instruction_descriptor(op, m, id) | more);
    });
  };
  REQUIRE_OK(with(kMxFp4, 128, 2));
  CHECK_REFUSED(with(kMxFp4, 128, 1), "must be multiples of 2");
  CHECK_REFUSED(with(kMxFp4, 64, 0), "64 without scales");
  CHECK_REFUSED(with(kMxFp8, 128, 0), "types that an MMA of kind mxf4 with blocks of 32 lacks");
  CHECK_REFUSED(with(kNvFp4, 128, 0), "types that an MMA of kind mxf4 with blocks of 32 lacks");
  CHECK_REFUSED(with(kMxFp4, 128, 0, 1U << 15), "must have K adjacent");
  CHECK_REFUSED(with(kMxFp4, 128, 0, 1U << 6), "reserved bits 0x40");
  CHECK_REFUSED(with(kMxFp4, 128, 0, 1U << 2), "unsupported: a sparse");
  CHECK_REFUSED(Scaled::run([](TensorScript& script, const Scaled& s) {
                  script.fill(256, 32, [](int lane, int) { return lane; });
                  script.issue([&] { s.multiply(); });
                }),
                "the same in all four quarters");
}

}  // namespace
}  // namespace tilepipe::testing
