// The kernels' layouts and the simulator, each against the outside tables of tcgen05.
#include <array>
#include <map>
#include <tuple>

#include <absl/strings/str_split.h>

#include <tilepipe/pipeline/sm100/tensor_memory_mma.h>
#include <tilepipe/runtime/sim/arithmetic/fragments.h>
#include <tilepipe/runtime/sim/arithmetic/tcgen05_operands.h>

#include "tests/pipeline/sm100/tensor_script.h"
#include "tests/pipeline/sm120/records.h"

namespace tilepipe::testing {
namespace {

using enum DType;
using isa::MmaKind;

// A swizzled K-major operand and a copy of scales never use their leading offset.
constexpr u64 kWithoutLeading = ~(u64{0x3fff} << 16);

u64 bits_of(Record& r) { return std::stoul(r.word(), nullptr, 0); }
int number_or_zero(Record& r) {
  const std::string word = r.word();
  return word == "-" ? 0 : std::stoi(word);
}

GOLDEN_TEST("instruction descriptors are made and read as recorded") {
  const std::map<std::string, MmaKind> kinds{{"f16", MmaKind::kPlain},
                                             {"f8f6f4", MmaKind::kF8f6f4},
                                             {"mxf8f6f4", MmaKind::kMxf8f6f4},
                                             {"mxf4", MmaKind::kMxf4},
                                             {"mxf4nvf4", MmaKind::kMxf4nvf4}};
  const std::map<std::string, DType> types{{"f32", kF32},     {"f16", kF16},   {"bf16", kBf16},
                                           {"e4m3", kE4m3},   {"e5m2", kE5m2}, {"e3m2", kE3m2},
                                           {"e2m3", kE2m3},   {"e2m1", kE2m1}, {"ue4m3", kUe4m3},
                                           {"ue8m0", kUe8m0}, {"-", kUe8m0}};
  for_each_record("sm100_instr_desc", [&](Record& r) {
    isa::MmaOp op{.kind = kinds.at(r.word())};
    for (DType* type : {&op.a, &op.b, &op.d, &op.scale}) *type = types.at(r.word());
    const int m = r.number();
    op.n = r.number();
    op.k = 32 / size_of(op.a) * op.elements_per_byte();
    for (bool* transposed : {&op.transpose_a, &op.transpose_b}) *transposed = r.word() == "MN";
    for (bool* negated : {&op.negate_a, &op.negate_b}) *negated = r.number() != 0;
    const int a_id = number_or_zero(r);
    const int b_id = number_or_zero(r);
    const auto bits = static_cast<u32>(bits_of(r));
    CHECK_EQ(isa::instruction_descriptor(op, m, a_id, b_id), bits);
    const auto read = sim::Tcgen05Instruction::decode(op.kind, bits);
    CHECK(read.op == op);
    CHECK(std::tuple(read.m, read.a_scale_id, read.b_scale_id, read.other_bits) ==
          std::tuple(m, a_id, b_id, 0U));
  });
}

struct RecordedTile {
  Layout layout;  // Of stored values.
  int width = 0;
  int per_value = 0;
  bool transposed = false;
  u32 base = 0;
  u64 descriptor = 0;
  int first_col = 0;
};

GOLDEN_TEST("shared-memory descriptors and addresses are as recorded") {
  std::map<std::pair<int, int>, RecordedTile> tiles;
  for_each_record("sm100_smem_desc", [&](Record& r) {
    const int index = r.number();
    const int bits = r.number();
    RecordedTile tile{.layout = {}, .width = ceil_div(bits, 8), .per_value = bits == 4 ? 2 : 1};
    tile.transposed = r.word() == "MN";
    const int span = std::max(r.number(), 16);
    const int rows = r.number();
    const int cols = r.number() / tile.per_value;
    tile.layout = tile.transposed ? transpose(k_major(tile.width, cols, rows, span))
                                  : k_major(tile.width, rows, cols, span);
    tile.base = r.number();
    const int step = r.number();
    tile.first_col = step * 32 / tile.width;
    tile.descriptor = bits_of(r);
    tiles[{index, step}] = tile;

    const auto geometry = detail::OperandGeometry::of(tile.layout, tile.width);
    const auto made = isa::Tcgen05Descriptor::of(
        isa::MatrixDescriptor::make(tile.base, geometry.leading_bytes, geometry.stride_bytes,
                                    geometry.span_bytes)
            .advanced(tile.layout(0, tile.first_col) * tile.width));
    const u64 used = tile.transposed || span == 16 ? ~u64{0} : kWithoutLeading;
    CHECK_EQ(made.bits & used, tile.descriptor & used);
    CHECK_FALSE(sim::refusal_of_descriptor(tile.descriptor).has_value());
  });

  // Three memories, each of which holds one byte of every address.
  std::array<std::vector<u8>, 3> memories;
  for (int byte = 0; byte < 3; ++byte) {
    for (u32 address = 0; address < 1 << 18; ++address)
      memories[byte].push_back(static_cast<u8>(address >> 8 * byte));
  }
  for_each_record("sm100_smem_addr", [&](Record& r) {
    const RecordedTile& tile = tiles.at({r.number(), r.number()});
    const int row = r.number();
    const int k = r.number();
    const u32 address = r.number();
    const int col = k / tile.per_value;
    CHECK_EQ(tile.layout.swizzle(tile.base + tile.layout(row, tile.first_col + col) * tile.width),
             address);
    CHECK_EQ(sim::unpack_nibbles(std::array<u8, 1>{0x40})[k % tile.per_value], r.number());
    const sim::SharedOperand operand(tile.descriptor, tile.layout.mode(0).size(), 32,
                                     tile.transposed, tile.width);
    u32 read = 0;
    for (int byte = 0; byte < 3; ++byte)
      read |= u32{operand.gather(memories[byte], 0)[row * 32 + col * tile.width]} << 8 * byte;
    CHECK_EQ(read, address);
  });
}

// After an MMA whose element (row, col) is 256 * row + col.
TensorWords numbered_product(int m, int n) {
  const auto pair = [](int x, int y) {
    return bit_cast<Vector<u8, 32>>(Vector<bf16, 16>{bf16::from(x), bf16::from(y)});
  };
  TensorWords words;
  REQUIRE_OK(TensorScript::run([&](TensorScript& script) {
    const auto a = write_rows(kA, m, [&](int row) { return pair(row, 1); });
    const auto b = write_rows(kB, n, [&](int col) { return pair(256, col); });
    script.fill(0, n, [](int, int) { return ~0U; });
    script.issue([&] {
      isa::tcgen05_mma<MmaKind::kPlain>({}, a, b, isa::instruction_descriptor({.n = n}, m), false);
    });
    script.read(0, n, words);
  }));
  return words;
}

GOLDEN_TEST("accumulators lie as recorded") {
  std::map<std::pair<int, int>, TensorWords> products;
  for_each_record("sm100_tmem_acc", [&](Record& r) {
    const int group = r.number();
    const std::pair shape{r.number(), r.number()};
    const Coord at{r.number(), r.number()};
    const Coord place{r.number(), r.number()};
    CHECK_EQ(tmem_accumulator_layout(shape.first, shape.second, group)(at.row, at.col),
             place.row * kTmemLaneStride + place.col);
    // The seam has no MMA of two blocks, but one of 128 rows each is two MMAs of one block.
    const int rows = shape.first / group;
    if (group == 2 && rows == 64) return;
    TensorWords& words = products[{rows, shape.second}];
    if (words.empty()) words = numbered_product(rows, shape.second);
    CHECK_EQ(bit_cast<float>(words[place.row][place.col]), 256 * at.row + at.col);
  });
}

GOLDEN_TEST("each shape of load gives the recorded registers") {
  using enum isa::TmemShape;
  std::map<std::tuple<std::string, int, int>, u32> loaded;
  std::map<std::pair<int, int>, Coord> slice;
  REQUIRE_OK(TensorScript::run([&](TensorScript& script) {
    script.fill(0, 32, [](int lane, int column) { return lane * kTmemLaneStride + column; });
    if (isa::thread_index() >= kWarpThreads) return;
    const auto keep = [&](const char* shape, const auto& words) {
      for (int i = 0; i < std::ssize(words.values); ++i)
        loaded[{shape, isa::lane_index(), i}] = words[i];
    };
    keep("32x32b.x4", isa::tcgen05_ld<k32x32b, 4>({}));
    keep("16x64b.x2", isa::tcgen05_ld<k16x64b, 2>({}));
    keep("16x128b.x2", isa::tcgen05_ld<k16x128b, 4>({}));
    keep("16x256b.x2", isa::tcgen05_ld<k16x256b, 8>({}));
    isa::tcgen05_wait_ld();
    for (int i = 0; i < 8; ++i)
      slice[{isa::lane_index(), i}] = AccumulatorSlice<16>::Chunk::coord(i);
  }));
  for_each_record("sm100_tmem_load", [&](Record& r) {
    const std::string shape = r.word();
    const std::pair held{r.number(), r.number()};
    const Coord place{r.number(), r.number()};
    CHECK_EQ(loaded.at({shape, held.first, held.second}), place.row * kTmemLaneStride + place.col);
    if (shape == "16x256b.x2") CHECK(slice.at(held) == place);
  });
}

// The three tables of scales, for one operand of one tile.
struct RecordedScales {
  struct Scale {
    int offset;
    int lane;
    int column;
    int byte;
  };
  u32 base = 0;
  std::vector<std::pair<int, u64>> copies;  // Column and descriptor.
  std::vector<std::pair<int, int>> steps;   // Column and id.
  std::vector<std::vector<Scale>> rows;
};

template <int Rows, int Scales> void check_layouts(const RecordedScales& recorded, int per_step) {
  static constexpr Layout kTile = stacked_scale_layout(Rows, Scales);
  using Copies = detail::ScaleCopies<kTile>;
  std::vector<std::pair<int, u64>> copies;
  Copies::each(Copies::descriptor(recorded.base, {}), [&](int column, isa::Tcgen05Descriptor atom) {
    copies.emplace_back(column, atom.bits | u64{1} << 16);
  });
  CHECK(copies == recorded.copies);
  std::vector<std::pair<int, int>> steps;
  for (int first = 0; first < Scales; first += per_step)
    steps.emplace_back(Copies::column(first), Copies::id(first));
  CHECK(steps == recorded.steps);
  for (int i = 0; i < Rows * Scales; ++i) {
    const RecordedScales::Scale& scale = recorded.rows[i / Scales][i % Scales];
    CHECK_EQ(kTile(i / Scales, i % Scales), scale.offset);
    CHECK_EQ(Copies::kPlaces(i / Scales, i % Scales),
             4 * (scale.lane * kTmemLaneStride + scale.column) + scale.byte);
  }
}

// Replays the copies and the steps. The other operand's scales are 1, and block j of a step has
// j + 1 ones, so that each result is a weighted sum of one row's scales.
template <isa::MmaOp Op> void check_simulator(const RecordedScales& recorded, int n, bool of_a) {
  constexpr int kColumn = 256;
  constexpr isa::TmemAddress kOnes{kColumn + 32};
  constexpr int kBlock = Op.k / Op.scales();
  constexpr bool kE4m3Scales = Op.scale == kUe4m3;
  std::vector<u8> tile(recorded.rows.size() * recorded.rows[0].size());
  for (u32 i = 0; i < tile.size(); ++i)
    tile[i] = static_cast<u8>((kE4m3Scales ? 0x30 : 120) + (i * 2654435761U >> 28));
  Vector<u8, 32> row{};
  for (int k = 0; k < Op.k; ++k) {
    const int one = Op.a == kE4m3 ? 0x38 : 2 << k % 2 * 4;
    if (k % kBlock <= k / kBlock) row[k / Op.elements_per_byte()] |= static_cast<u8>(one);
  }
  isa::MmaOp op = Op;
  op.n = n;

  TensorWords copied;
  std::vector<TensorWords> sums(recorded.steps.size());
  REQUIRE_OK(TensorScript::run([&](TensorScript& script) {
    const auto a = write_rows(kA, 128, [&](int) { return row; });
    const auto b = write_rows(kB, n, [&](int) { return row; });
    Script::write(recorded.base, tile);
    script.fill(kColumn, 64, [](int, int) { return kE4m3Scales ? 0x38383838 : 0x7f7f7f7f; });
    script.issue([&] {
      for (const auto& [column, bits] : recorded.copies)
        isa::tcgen05_cp_scales(isa::TmemAddress{kColumn} + column, {bits});
    });
    script.read(kColumn, 32, copied);
    for (size_t step = 0; step < sums.size(); ++step) {
      const isa::TmemAddress scales = isa::TmemAddress{kColumn} + recorded.steps[step].first;
      const int id = recorded.steps[step].second;
      script.issue([&] {
        isa::tcgen05_mma_block_scaled<Op.kind, kBlock>(
            {}, a, b, isa::instruction_descriptor(op, 128, of_a ? id : 0, of_a ? 0 : id),
            of_a ? scales : kOnes, of_a ? kOnes : scales, false);
      });
      script.read(0, n, sums[step]);
    }
  }));

  int wrong = 0;
  for (size_t index = 0; index < recorded.rows.size(); ++index) {
    std::vector<float> expected(sums.size());
    for (int i = 0; const RecordedScales::Scale& scale : recorded.rows[index]) {
      const u8 code = tile[scale.offset];
      for (int lane = scale.lane; lane < kTmemLanes; lane += 32)
        wrong += static_cast<u8>(copied[lane][scale.column] >> 8 * scale.byte) == code ? 0 : 1;
      const float value = kE4m3Scales ? ue4m3{code}.to_float() : ue8m0{code}.to_float();
      expected[i / Op.scales()] += static_cast<float>(i % Op.scales() + 1) * value;
      ++i;
    }
    for (size_t step = 0; step < sums.size(); ++step)
      wrong +=
          bit_cast<float>(of_a ? sums[step][index][5] : sums[step][77][index]) == expected[step]
              ? 0
              : 1;
  }
  CHECK_EQ(wrong, 0);
}

GOLDEN_TEST("scales are copied, placed and stepped through as recorded") {
  std::map<std::tuple<std::string, int, int, std::string>, RecordedScales> all;
  const auto of = [&](Record& r) -> RecordedScales& {
    return all[{r.word(), r.number(), r.number(), r.word()}];
  };
  for_each_record("sm100_scale_copies", [&](Record& r) {
    RecordedScales& recorded = of(r);
    recorded.base = r.number();
    const u64 descriptor = bits_of(r);
    recorded.copies.emplace_back(r.number(), (descriptor & kWithoutLeading) | u64{1} << 16);
  });
  for_each_record("sm100_scale_steps", [&](Record& r) {
    auto& steps = of(r).steps;
    REQUIRE_EQ(r.number(), steps.size());
    const int column = r.number();
    steps.emplace_back(column, r.number());
  });
  for_each_record("sm100_tmem_scales", [&](Record& r) {
    auto& rows = of(r).rows;
    REQUIRE_EQ(r.number(), rows.size());
    rows.emplace_back();
    for (std::string word = r.word(); !word.empty(); word = r.word()) {
      const std::vector<std::string> f = absl::StrSplit(word, ':');
      rows.back().push_back({std::stoi(f[0]), std::stoi(f[1]), std::stoi(f[2]), std::stoi(f[3])});
    }
  });

  const std::map<std::pair<size_t, size_t>, decltype(&check_layouts<128, 4>)> layouts{
      {{128, 4}, check_layouts<128, 4>},   {{128, 8}, check_layouts<128, 8>},
      {{128, 16}, check_layouts<128, 16>}, {{256, 4}, check_layouts<256, 4>},
      {{256, 8}, check_layouts<256, 8>},   {{256, 16}, check_layouts<256, 16>}};
  const std::map<std::string, std::pair<int, decltype(&check_simulator<kMxFp8>)>> atoms{
      {"mxf8f6f4_1X", {kMxFp8.scales(), check_simulator<kMxFp8>}},
      {"mxf4_2X", {kMxFp4.scales(), check_simulator<kMxFp4>}},
      {"mxf4nvf4_4X", {kNvFp4.scales(), check_simulator<kNvFp4>}}};
  for (const auto& [key, recorded] : all) {
    const std::string atom = std::get<0>(key);
    const int n = std::get<1>(key);
    const std::string operand = std::get<3>(key);
    INFO(atom, " ", n, " ", operand);
    layouts.at({recorded.rows.size(), recorded.rows.at(0).size()})(recorded, atoms.at(atom).first);
    atoms.at(atom).second(recorded, n, operand == "SFA");
  }
}

}  // namespace
}  // namespace tilepipe::testing
