// The instruction seam as kernels use it.
#include <algorithm>

#include <tilepipe/pipeline/sm90/mma.h>
#include <tilepipe/runtime/module/module.h>

#include "tests/runtime/sim/hardware/raw_product.h"
#include "tests/runtime/sim/hardware/run_every_instruction.h"
#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

template <class K> void check_raw_product(const DeviceContext& device) {
  const i64 depth = K::kRowBytes / size_of(K::kType);
  const HostTensor a = small_integers(K::kType, {64, depth}, 1);
  const HostTensor b = small_integers(K::kType, {64, depth}, 2);
  const std::vector<double> a_values = values_of(a);
  const std::vector<double> b_values = values_of(b);
  std::vector<double> product(64 * 64);
  for (int i = 0; i < 64 * 64; ++i) {
    for (int k = 0; k < depth; ++k)
      product[i] += a_values[i / 64 * depth + k] * b_values[i % 64 * depth + k];
  }

  const auto map_of = [&](const TensorRef& tensor, i64 box_rows) {
    return must(device.encode({.address = tensor.data,
                               .dtype = tensor.dtype,
                               .dims = {tensor.cols(), tensor.rows()},
                               .stride_bytes = {tensor.cols() * size_of(tensor.dtype)},
                               .box = {K::kRowBytes / size_of(tensor.dtype), box_rows},
                               .swizzle_bytes = K::kRowBytes}));
  };
  const DeviceTensor device_a = must(device.upload(a));
  const DeviceTensor device_b = must(device.upload(b));
  const DeviceTensor slabs = must(device.allocate(DType::kBf16, {64, 64}));
  const DeviceTensor sums = must(device.allocate(DType::kF32, {64, 64}));
  const typename K::Params params{map_of(device_a, 64), map_of(device_b, 64), map_of(slabs, 16),
                                  pointer_to<float>(sums)};
  REQUIRE_OK(must(load_kernel<K>(device)).launch(device.stream(), 1, params));
  CHECK(same_bits(must(sums.download()), must(HostTensor::of(DType::kF32, {64, 64}, product))));
  CHECK(same_bits(must(slabs.download()), must(HostTensor::of(DType::kBf16, {64, 64}, product))));
}

DEVICE_TEST("descriptors, swizzles and fragments that work on an H100 give the right product") {
  check_raw_product<RawBf16Product>(device);
  check_raw_product<RawNarrowProduct>(device);
  check_raw_product<RawRegisterProduct>(device);
}

template <class T, int RowBytes> void check_descriptors() {
  // A swizzled operand that is one span deep never uses its leading offset.
  constexpr u64 kUsedBits = ~(u64{0x3fff} << 16);
  constexpr int kWidth = sizeof(T);
  static constexpr Layout kTile = k_major<T>(128, RowBytes / kWidth, RowBytes);
  for (const u32 address : {0x400U, 0x10000U, 0x34c00U, 0x1000400U}) {
    const auto operand = mma_operand(TensorView<SharedPtr<T>, kTile>{{address}});
    for (int half = 0; half < 2; ++half) {
      for (int byte = 0; byte < RowBytes; byte += 32) {
        CHECK_EQ(operand.template rows<64>(half).at_depth(byte / kWidth).bits() & kUsedBits,
                 raw_descriptor(address + half * 64 * RowBytes + byte, RowBytes).bits());
      }
    }
  }
}

TEST_CASE("mma_operand derives the descriptors that work on an H100") {
  check_descriptors<bf16, 128>();
  check_descriptors<bf16, 64>();
  check_descriptors<e4m3, 128>();
  check_descriptors<e4m3, 64>();
}

DEVICE_TEST("every instruction gives the bits of the simulator under another schedule") {
  const auto results_on = [](const DeviceContext& where) {
    return must(run_every_instruction(where, must(load_kernel<EveryInstruction>(where))));
  };
  const std::vector<HostTensor> results = results_on(device);
  const std::vector<HostTensor> expected = results_on(simulator({.sms = 4, .seed = 7}));
  for (size_t output = 0; output < results.size(); ++output) {
    const auto bytes = results[output].bytes();
    const auto differing = std::ranges::mismatch(bytes, expected[output].bytes()).in1;
    const i64 word = (differing - bytes.begin()) / 4;
    CHECK_MESSAGE(word == results[output].size(), "output ", output, " differs at entry ",
                  word % EveryInstruction::kLogWords, " of row ",
                  word / EveryInstruction::kLogWords);
  }
}

#ifdef TILEPIPE_HAS_CUDA
TEST_CASE("NVRTC compiles every instruction, and keeps all operands in registers") {
  const Module module = must(
      Module::from_file(TILEPIPE_SOURCE_DIR "/tests/runtime/sim/hardware/every_instruction.h"));
  const Cubin cubin = must(module.compile_for_gpu("tilepipe::testing::EveryInstruction"));
  CHECK(cubin.bytes.starts_with("\177ELF"));
  CHECK_MESSAGE(cubin.log.find(" 0 bytes stack frame") != std::string::npos, cubin.log);
}
#endif

}  // namespace
}  // namespace tilepipe::testing
