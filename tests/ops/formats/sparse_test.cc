// The format's tables, the conversions on the host and on a device, the generators and the files.
#include <array>
#include <cstdint>
#include <map>
#include <numeric>
#include <random>

#include <tilepipe/ops/formats/sparse/checkpoint.h>
#include <tilepipe/ops/formats/sparse/compress.h>
#include <tilepipe/ops/formats/sparse/generators.h>
#include <tilepipe/ops/formats/sparse/reference.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

using enum DType;
using Values = std::vector<double>;
using Bytes = std::vector<u8>;

HostTensor row_of(DType type, const Values& values) {
  return must(HostTensor::of(type, {1, std::ssize(values)}, values));
}

Bytes bytes_of(const HostTensor& tensor) { return {tensor.bytes().begin(), tensor.bytes().end()}; }

bool same_parts(const HostSparse& a, const HostSparse& b) {
  return same_bits(a.values, b.values) && same_bits(a.meta, b.meta);
}

// Random bits, so with NaNs and subnormals, among many zeros of either sign and many ties.
HostTensor rough(DType type, i64 rows, i64 cols, u64 seed) {
  HostTensor matrix = must(HostTensor::zeros(type, {rows, cols}));
  std::mt19937_64 random(seed);
  const int width = size_of(type);
  const u64 sign = u64{1} << (8 * width - 1);
  for (i64 i = 0; i < matrix.size(); ++i) {
    const u64 choices[] = {0, 0, 0, sign, 1, sign + 1, random(), random()};
    std::memcpy(&matrix.bytes()[i * width], &choices[random() % 8], width);
  }
  return matrix;
}

// The device's result, which must be the reference's, or else their common error.
absl::StatusOr<HostSparse> compressed(const DeviceContext& device, const HostTensor& dense,
                                      const CompressOptions& options = {}) {
  auto expected = reference_compress(dense, options.meta_dtype);
  const auto got = compress(must(device.upload(dense)), device.stream(), options);
  REQUIRE_EQ(got.status().ToString(), expected.status().ToString());
  if (got.ok()) CHECK(same_parts(must(got->download()), *expected));
  return expected;
}

TEST_CASE("the tables give each type's group, e_factor and replication") {
  for (const auto& [type, config] : GROUP_CONFIG) {
    const int factor = type == kF32 ? 4 : 8;
    CHECK(config == (type == kF32 ? GroupConfig{1, 2} : GroupConfig{2, 4}));
    CHECK(must(get_group_config(type)) == config);
    for (const DType word : {kI8, kU8, kI16, kU16, kI32, kU32})
      CHECK_EQ(must(get_e_factor(type, word)), factor * size_of(word));
    CHECK_EQ(must(get_e_replicate_factor(type)), size_of(type) == 1 ? 1 : 2);
    CHECK(default_meta_dtype(type) == (type == kI8 ? kI32 : kI16));
  }
  for (const DType type : {kF64, kI32, kE2m1, kBool}) {
    CHECK_REFUSED(get_e_factor(type, kI16), "the element type is " + name_of(type));
    CHECK_REFUSED(get_e_replicate_factor(type), "a sparse matrix is f32 or f16");
  }
  for (const DType word : {kI64, kF16, kBool})
    CHECK_REFUSED(get_e_factor(kF16, word), "an integer of 8, 16 or 32 bits");
}

DEVICE_TEST("each pattern of nonzeros has its one code") {
  const std::map<std::string, int> codes{{"xx..", 0x4}, {"x.x.", 0x8}, {"x..x", 0xc}, {".xx.", 0x9},
                                         {".x.x", 0xd}, {"..xx", 0xe}, {"x...", 0x8}, {".x..", 0x9},
                                         {"..x.", 0xe}, {"...x", 0xe}, {"....", 0xe}, {"xxx.", 0},
                                         {"xx.x", 0},   {"xxxx", 0},   {"x.xx", 0},   {".xxx", 0},
                                         {"x.", 0x4},   {".x", 0xe},   {"..", 0xe},   {"xx", 0}};
  for (const auto& [type, config] : GROUP_CONFIG) {
    for (const auto& [pattern, code] : codes) {
      if (std::ssize(pattern) != config.group) continue;
      Values group;
      for (const char c : pattern)
        group.push_back(c == 'x' ? 1.0 + static_cast<double>(group.size()) : 0);
      const auto result = compressed(device, row_of(type, group), {.meta_dtype = kU8});
      if (code == 0) {
        CHECK_REFUSED(result, "row 0, group 0");
      } else {
        CHECK_EQ(result->meta.get(0), 0xe0 + code);
        CHECK(values_of(must(decompress(*result))) == group);
      }
    }
  }
}

DEVICE_TEST("worked examples compress as documented") {
  const HostTensor mixed = row_of(kF16, {1, 2, 0, 0, 0, 3, 0, 4, 0, 0, 5, 0, 6, 0, 0, 0});
  HostSparse result = must(compressed(device, mixed));
  CHECK(values_of(result.values) == Values{1, 2, 3, 4, 5, 0, 6, 0});
  CHECK(values_of(result.meta) == Values{-28972});
  CHECK(values_of(must(compressed(device, mixed, {kU8})).meta) == Values{0xd4, 0x8e});

  result = must(compressed(device, filled(kF16, {1, 16}, 0)));
  CHECK(values_of(result.values) == Values(8, 0));
  CHECK(bytes_of(result.meta) == Bytes(2, 0xee));
  result = must(compressed(device, filled(kI8, {1, 32}, 0)));
  CHECK(result.meta.shape() == Extents{1, 1});
  CHECK(bytes_of(result.meta) == Bytes(4, 0xee));

  result = must(compressed(device, row_of(kF32, {1, 0, 0, 2, 0, 0, 3, 0})));
  CHECK(values_of(result.values) == Values{1, 2, 0, 3});
  CHECK(values_of(result.meta) == Values{0x4ee4});

  result = must(compressed(device, row_of(kF16, {NAN, 0, -0.0, 0})));
  CHECK(same_bits(result.values, row_of(kF16, {NAN, -0.0})));
  CHECK(bytes_of(result.meta) == Bytes{0xe8, 0xee});
  CHECK_REFUSED(compressed(device, row_of(kF16, {1, 2, 3, 0})), "the matrix is not 2:4");

  result = must(compressed(device, must(randn_semi_sparse(128, 256, 1))));
  CHECK(result.values.shape() == Extents{128, 128});
  CHECK(result.meta.shape() == Extents{128, 16});
  CHECK(must(compressed(device, filled(kI8, {128, 256}, 0))).meta.shape() == Extents{128, 8});

  result = must(compressed(device, must(arange_semi_sparse(1, 16))));
  CHECK(values_of(result.values) == Values{1, 0, 4, 5, 8, 9, 12, 13});
  CHECK(values_of(result.meta) == Values{0x4449});
}

DEVICE_TEST("a float's sign alone is zero, and a subnormal or an integer's top bit is not") {
  for (const DType type : {kE4m3, kE5m2, kBf16}) {
    const HostSparse result = must(compressed(device, row_of(type, {-0.0, -0.0, 1, 2})));
    CHECK(same_bits(must(decompress(result)), row_of(type, {0, 0, 1, 2})));
  }
  CHECK_REFUSED(compressed(device, row_of(kI8, {-128, -128, 1, 0})), "not 2:4");
  CHECK_REFUSED(compressed(device, row_of(kU8, {128, 128, 1, 0})), "not 2:4");
  CHECK_REFUSED(compressed(device, row_of(kF16, {0x1p-24, INFINITY, NAN, 0})), "not 2:4");
  CHECK_REFUSED(compressed(device, row_of(kF32, {0x1p-149, 0x1p-149})), "not 1:2");
}

DEVICE_TEST("the first overfull group is named, and only pruning drops its values") {
  HostTensor dense = must(randn_semi_sparse(64, 64, 2));
  const Values overfull{1, -4, 2, 3};
  for (const i64 first : {5 * 64 + 8, 5 * 64 + 60, 6 * 64, 63 * 64 + 4}) {
    for (int i = 0; i < 4; ++i) dense.set(first + i, overfull[i]);
  }
  for (const CompressOptions& options : {CompressOptions{}, {.block_m = 3, .block_k = 32}})
    CHECK_REFUSED(compressed(device, dense, options), "row 5, group 2 (columns 8 to 11)");

  const DeviceTensor x = must(device.upload(dense));
  const SparseTensor out = must(SparseTensor::allocate(device, kF16, 64, 64));
  const SparseErrorWord errors = must(SparseErrorWord::create(device));
  REQUIRE_OK(compress(x, out, errors, device.stream()));
  CHECK_REFUSED(check_metadata(out, device.stream()), "illegal metadata at row 5, group 2");

  REQUIRE_OK(prune(x, x, device.stream()));
  const Values pruned = values_of(must(x.download()));
  CHECK(Values(&pruned[5 * 64 + 8], &pruned[5 * 64 + 12]) == Values{0, -4, 0, 3});
  // The fault outlasts a call that has none, until it is reported.
  REQUIRE_OK(compress(x, out, errors, device.stream()));
  CHECK_REFUSED(errors.check(), "row 5, group 2");
  REQUIRE_OK(errors.check());
  CHECK(values_of(must(must(decompress(out, device.stream())).download())) == pruned);
}

TEST_CASE("pruning keeps the largest magnitudes, NaN, and the first of equals") {
  const auto check = [](DType type, const Values& dense, const Values& pruned) {
    CHECK(same_bits(must(reference_prune(row_of(type, dense))), row_of(type, pruned)));
  };
  check(kBf16, {2, -2, 2, -2, 1, 5, NAN, INFINITY}, {2, -2, 0, 0, 0, 0, NAN, INFINITY});
  check(kE4m3, {-0.0, 3, -0.0, -0.0}, {-0.0, 3, -0.0, -0.0});
  check(kI8, {127, -128, -127, 1}, {127, -128, 0, 0});
  check(kU8, {127, 128, 255, 1}, {0, 128, 255, 0});
  check(kF32, {1, -2, 3, -3}, {0, -2, 3, 0});
}

DEVICE_TEST("the kernels give the reference's bits for any shape, strides, words and blocks") {
  const std::vector<CompressOptions> blocks{
      {}, {.block_m = 1, .block_k = 32}, {.block_m = 5, .block_k = 96}, {.block_m = 32}};
  const std::vector<Placement> places{{}, {.row_stride = 1601, .offset = 1}, {1, 25}};
  const SparseErrorWord errors = must(SparseErrorWord::create(device));
  const Stream stream = device.stream();
  u64 turn = 0;
  for (const auto& [type, config] : GROUP_CONFIG) {
    for (const auto& [rows, groups] : {std::pair{24, 384}, {1, 1}, {17, 21}, {3, 70}}) {
      const DType word = std::array{kI8, kU16, kI32}[++turn % 3];
      const auto place = [&](u64 which) { return groups == 384 ? Placement{} : places[which % 3]; };
      INFO(name_of(type), " ", rows, " x ", groups, " groups");
      const HostTensor dense = rough(type, rows, groups * config.group, turn);
      const HostTensor pruned = must(reference_prune(dense));
      const HostSparse expected = must(reference_compress(pruned, word));

      const Placed x(device, dense, place(turn));
      const Placed y(device, filled(type, dense.shape(), 1), place(turn / 2));
      REQUIRE_OK(prune(x.view(), y.view(), stream));
      CHECK(same_bits(y.read(), pruned));

      const Placed values(device, filled(type, expected.values.shape(), 1), place(turn / 3));
      const Placed meta(device, filled(word, expected.meta.shape(), 1), place(turn / 5));
      const SparseRef out{values.view(), meta.view()};
      const CompressOptions& options = blocks[groups == 384 ? turn / 4 % 2 * 3 : turn / 4 % 4];
      REQUIRE_OK(compress(y.view(), out, errors, stream, options));
      CHECK(same_parts({values.read(), meta.read()}, expected));

      REQUIRE_OK(decompress(out, x.view(), errors, stream));
      CHECK(same_bits(x.read(), must(decompress(expected))));
      CHECK(same_parts(must(reference_compress(x.read(), word)), expected));
      REQUIRE_OK(errors.check());
      CHECK_EQ(compress(must(device.upload(dense)), stream).status().ToString(),
               reference_compress(dense).status().ToString());
    }
  }
  for (const Extents& shape : {Extents{0, 64}, {5, 0}, {0, 0}}) {
    const SparseTensor empty =
        must(SparseTensor::upload(device, must(compressed(device, filled(kF16, shape, 0)))));
    CHECK(must(decompress(empty, stream)).view().shape == shape);
  }
}

DEVICE_TEST("every illegal code is refused, wherever metadata enters") {
  for (const DType type : {kF16, kE4m3, kF32}) {
    HostSparse matrix = must(reference_compress(filled(type, {20, 88}, 0), kU8));
    const i64 row_bytes = matrix.meta.shape()[1];
    for (int code = 0; code < 16; ++code) {
      matrix.meta.set(17 * row_bytes + 9, 0x0e + 16 * code);
      matrix.meta.set(19 * row_bytes, 0xe0 + code);
      const DeviceTensor values = must(device.upload(matrix.values));
      const DeviceTensor meta = must(device.upload(matrix.meta));
      const SparseRef view{values, meta};
      const bool legal = code == 4 || code == 14 ||
                         (type != kF32 && (code == 8 || code == 9 || code == 12 || code == 13));
      for (const absl::Status& status :
           {check_metadata(matrix), decompress(matrix).status(),
            SparseTensor::upload(device, matrix).status(), check_metadata(view, device.stream()),
            decompress(view, device.stream()).status(),
            pack_metadata(view, device.stream()).status()}) {
        if (legal) REQUIRE_OK(status);
        if (!legal) CHECK_REFUSED(status, "illegal metadata at row 17, group 19");
      }
    }
  }
}

TEST_CASE("compressing needs no Hopper") {
  for (const char* name : {"sim:sm100", "sim:sm120"})
    REQUIRE_OK(
        compressed(must(DeviceContext::open(name)), must(randn_semi_sparse(3, 72, 8))).status());
}

TEST_CASE("bad arguments to the conversions are refused by name") {
  const DeviceContext device = simulator();
  const Stream stream = device.stream();
  CHECK_REFUSED(compressed(device, filled(kF16, {2, 6}, 0)),
                "K is 6; for f16 it must be a multiple of 4");
  CHECK_REFUSED(compressed(device, filled(kF32, {2, 3}, 0)), "a multiple of 2");
  CHECK_REFUSED(compressed(device, filled(kF16, {8}, 0)), "it must have 2 dimensions");
  CHECK_REFUSED(compressed(device, filled(kF64, {2, 8}, 0)), "dense: the element type is f64");
  CHECK_REFUSED(compressed(device, filled(kF16, {2, 8}, 0), {kI64}), "the metadata type is i64");

  const DeviceTensor x = must(device.upload(filled(kF16, {4, 64}, 0)));
  CHECK_REFUSED(compress(x, stream, {.block_m = 0}), "block_m is 0");
  CHECK_REFUSED(compress(x, stream, {.block_k = -32}), "block_k is -32");
  CHECK_REFUSED(compress(x, stream, {.block_k = 48}), "multiple of 32");
  CHECK_REFUSED(compress(x, stream, {.block_m = 64, .block_k = 1024}), "need 2048 threads");
  CHECK_REFUSED(compress(x, stream, {.block_m = 1 << 30, .block_k = 1 << 30}), "the limit is 1024");

  SparseTensor out = must(compress(x, stream));
  const auto [values, meta, packed] = out.view();
  const SparseErrorWord errors = must(SparseErrorWord::create(device));
  CHECK_REFUSED(compress(x, {values, meta.slice(1, 0, 3)}, errors, stream), "it must be [4, 4]");
  CHECK_REFUSED(compress(x, {x.view().slice(1, 0, 32), meta}, errors, stream), "overlaps dense");
  CHECK_REFUSED(compress(x, out, errors, stream, {kI8}), "out.meta is i16; it must be i8");
  CHECK_REFUSED(compress(x, out, errors, simulator().stream()), "different devices");
  CHECK_REFUSED(decompress({values.slice(1, 0, 31), meta}, stream), "K is 62");
  CHECK_REFUSED(prune(x.view().slice(1, 0, 32), x.view().slice(1, 4, 36), stream), "overlaps");
  REQUIRE_OK(out.prepare(stream));
  CHECK_REFUSED(compress(x, out, errors, stream), "would go stale");
  CHECK_REFUSED(SparseTensor::allocate(device, kF16, -1, 8), "negative");
}

DEVICE_TEST("arange keeps the first half of each group, and refuses an overflow") {
  const HostTensor plain = must(must(arange_semi_sparse(device, 2, 8)).download());
  CHECK(plain.dtype() == kF16);
  CHECK(values_of(plain) == Values{0, 1, 0, 0, 4, 5, 0, 0, 8, 9, 0, 0, 12, 13, 0, 0});
  const HostTensor down = must(arange_semi_sparse(2, 8, {.transposed = true}));
  CHECK(down.shape() == Extents{8, 2});
  CHECK(values_of(down) == Values{0, 8, 1, 9, 0, 0, 0, 0, 4, 12, 5, 13, 0, 0, 0, 0});
  CHECK(values_of(must(arange_semi_sparse(1, 8, {kF32}))) == Values{0, 0, 2, 0, 4, 0, 6, 0});

  for (const auto& [type, k] : {std::pair{kF16, 65520}, {kI8, 128}, {kU8, 256}, {kE4m3, 464}}) {
    const HostTensor longest = must(arange_semi_sparse(1, k, {type}));
    CHECK(longest.get(k - 3) > 0.9 * k);
    CHECK(longest.get(k - 3) < k);
    CHECK_EQ(longest.get(k - 2), 0);
    CHECK_REFUSED(arange_semi_sparse(1, k + 4, {type}), "overflows " + name_of(type));
  }
  CHECK_REFUSED(arange_semi_sparse(2, 6), "K is 6");
  CHECK_REFUSED(arange_semi_sparse(-2, 8), "negative");
  CHECK_REFUSED(arange_semi_sparse(2, 8, {kI32}), "the element type is i32");
}

DEVICE_TEST("the random generators repeat by key, and keep the smaller half") {
  const HostTensor wide = must(randn_semi_sparse(64, 128, 3, {kF32}));
  const Values halves = values_of(must(randn_semi_sparse(64, 128, 3)));
  // The mean of the smaller of two normal values, and of the smaller two of four.
  const auto mean = [](const Values& all) { return std::reduce(all.begin(), all.end()) / 4096; };
  CHECK(std::abs(mean(values_of(wide)) + 0.564) < 0.05);
  CHECK(std::abs(mean(halves) + 0.663) < 0.05);
  for (const auto& [type, config] : GROUP_CONFIG) {
    const HostTensor matrix = must(randn_semi_sparse(5, 24, 4, {type}));
    const HostTensor down =
        must(must(randn_semi_sparse(device, 5, 24, 4, {type, true})).download());
    CHECK(same_bits(must(HostTensor::copy_of(down.view().transposed())), matrix));
    CHECK_FALSE(same_bits(must(randn_semi_sparse(5, 24, 5, {type})), matrix));
    REQUIRE_OK(reference_compress(matrix).status());
  }

  const HostTensor integers = must(must(randint_semi_sparse(device, 16, 64, -3, 2, 6)).download());
  CHECK(integers.dtype() == kI32);
  CHECK(same_bits(integers, must(randint_semi_sparse(16, 64, -3, 2, 6))));
  CHECK_EQ(std::ranges::min(values_of(integers)), -3);
  CHECK_EQ(std::ranges::max(values_of(integers)), 1);
  CHECK(values_of(must(randint_semi_sparse(1, 4, 7, 8, 0))) == Values{7, 7, 0, 0});
  REQUIRE_OK(randint_semi_sparse(1, 4, -128, 128, 0, {kI8}).status());
  CHECK_REFUSED(randint_semi_sparse(1, 4, 3, 3, 0), "low must be less");
  CHECK_REFUSED(randint_semi_sparse(1, 4, 0, 129, 0, {kI8}), "from -128 to 127");
  CHECK_REFUSED(randint_semi_sparse(1, 4, -1, 4, 0, {kU8}), "from 0 to 255");
  CHECK_REFUSED(randint_semi_sparse(1, 4, 0, 5000, 0, {kF16}), "from -2048 to 2048");
  CHECK_REFUSED(randint_semi_sparse(1, 4, INT64_MIN, INT64_MAX, 0), "i32 holds");
}

TEST_CASE("a stored matrix is recognised, read back, and refused when it is damaged") {
  const std::string path = scratch_folder() / "sparse.safetensors";
  HostSparse matrix = must(reference_compress(must(randn_semi_sparse(3, 40, 7, {kBf16}))));
  REQUIRE_OK(write_sparse(path, matrix));
  const TensorFile file = must(TensorFile::open(path));
  CHECK(file.names() == std::vector<std::string>{"weight", "weight_meta"});
  CHECK(must(is_stored_as_sparse(file, "weight")));
  CHECK_FALSE(must(is_stored_as_sparse(file, "weight_meta")));
  CHECK(is_sparse_metadata(file, "weight_meta"));
  CHECK(same_parts(must(read_sparse(file, "weight")), matrix));

  const auto stored = [&](const HostTensor* meta, const Metadata& metadata) {
    std::map<std::string, const HostTensor*> tensors{{"weight", &matrix.values}};
    if (meta != nullptr) tensors["weight_meta"] = meta;
    REQUIRE_OK(write_safetensors(path, tensors, metadata));
    return must(TensorFile::open(path));
  };
  Metadata later = file.metadata();
  later.at("tilepipe_format_version") = "2";
  CHECK_REFUSED(read_sparse(stored(&matrix.meta, later), "weight"), "format sparse, version 2");
  CHECK_REFUSED(is_stored_as_sparse(stored(nullptr, file.metadata()), "weight"),
                "no 'weight_meta'");
  CHECK_FALSE(must(is_stored_as_sparse(stored(nullptr, {}), "weight")));
  CHECK_REFUSED(read_sparse(stored(&matrix.values, {}), "weight"), "the metadata type is bf16");
  matrix.meta.set(4, 0x44f4);
  CHECK_REFUSED(read_sparse(stored(&matrix.meta, {}), "weight"), "metadata at row 1, group 5");
  CHECK_REFUSED(write_sparse(path, matrix), "illegal metadata");
}

}  // namespace
}  // namespace tilepipe::testing
