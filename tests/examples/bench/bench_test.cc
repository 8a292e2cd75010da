#include <cstdlib>
#include <regex>
#include <set>

#include <absl/strings/match.h>

#include <tilepipe/ops/gemm/pairing.h>
#include <tilepipe/runtime/module/module.h>

#include "examples/cli/bench_child.h"
#include "examples/cli/csv/results.h"
#include "examples/timing/awkward.h"
#include "examples/timing/listing.h"
#include "examples/timing/session.h"
#include "tests/support/paths.h"
#include "tests/support/program.h"

namespace tilepipe::testing {
namespace {

using absl::StrContains;
using timing::Row;
using timing::Shape;

std::string path(const std::string& name) { return scratch_folder() / name; }

std::string file_with(const std::string& name, const std::string& text) {
  REQUIRE_OK(write_file(path(name), text));
  return path(name);
}

Outcome bench(std::vector<std::string> words) {
  words.insert(words.begin(), {command_path(), "bench"});
  return run_program(words);
}

std::vector<Row> rows_of(std::vector<std::string> words, int status = 0) {
  words.insert(words.end(), {"--csv", path("out.csv")});
  const Outcome outcome = bench(words);
  INFO(outcome.out, outcome.err);
  REQUIRE_EQ(outcome.status, status);
  return must(timing::rows_from_csv(must(read_file(path("out.csv")))));
}

// Figures that are made up, to test the arithmetic.
Row made_up(const std::string& shape, const std::string& peer, std::optional<double> peer_us) {
  return {.op = "fp8 block-scaled",
          .shape = shape,
          .us = 100,
          .peer = peer,
          .peer_us = peer_us,
          .suite = "fp8",
          .min_ratio = timing::kLeastRatio,
          .goal = timing::kBlockScaledGoal.name,
          .device = "A <card>, \"new\"",
          .measured = "GPU time"};
}

std::vector<Row> two_shapes() {
  return {made_up("1x1x1", "cuBLASLt", 200), made_up("1x1x1", "DeepGEMM", {}),
          made_up("2x2x2", "cuBLASLt", 90), made_up("2x2x2", "DeepGEMM", {})};
}

TEST_CASE("every suite runs on the simulator, whose time never passes for a GPU's") {
  std::set<std::string> suites;
  for (const Row& row : rows_of({"--small", "--suite", "all,sim", "--device", "sim:sm90"})) {
    INFO(to_csv(row));
    CHECK(row.us.has_value());
    CHECK(row.op.starts_with("sim "));
    CHECK_EQ(row.device, "sim:sm90");
    CHECK(StrContains(row.measured, "simulator"));
    CHECK_EQ(row.met(), "");
    suites.insert(row.suite);
  }
  CHECK_EQ(suites.size(), 16);
  const Outcome drawn = bench({"--from", path("out.csv"), "--chart", path("sim.svg")});
  CHECK_EQ(drawn.status, 2);
  CHECK_FALSE(std::filesystem::exists(path("sim.svg")));
}

TEST_CASE("every suite has a checked figure, and cuBLASLt's" * doctest::test_suite("gpu")) {
  for (const Row& row : rows_of({"--small", "--device", gpu_name(), "--timeout", "100"})) {
    INFO(to_csv(row));
    const bool blackwell = timing::is_blackwell(gpu().info().arch);
    if (blackwell && row.skipped == timing::kSkippedOp) continue;
    CHECK(row.us.has_value());
    const bool may_refuse =
        blackwell && (StrContains(row.op, "mxfp4") || StrContains(row.op, "scale"));
    if (row.peer == "cuBLASLt" && !gpu().info().simulated && !may_refuse)
      CHECK(row.peer_us.has_value());
  }
}

TEST_CASE("a Blackwell runs the products that it has, and skips the others") {
  for (const char* device : {"sim:sm100", "sim:sm120"}) {
    std::set<std::string> own;
    for (const Row& row :
         rows_of({"--small", "--suite", "blackwell,fp8,sparse", "--device", device})) {
      INFO(to_csv(row));
      const bool skipped = row.suite == "sparse";
      CHECK(row.op.starts_with("sim "));
      CHECK_EQ(row.us.has_value(), !skipped);
      CHECK_EQ(row.met(), skipped ? "skipped" : "");
      CHECK(StrContains(row.measured, skipped ? "nothing" : "simulator"));
      CHECK(StrContains(row.note, skipped ? "has no product of" : "it needs a GPU"));
      CHECK_NE(row.peer, "DeepGEMM");
      if (row.suite == "blackwell") own.insert(row.op);
    }
    CHECK_EQ(own.size(), 12);
  }
  for (const Row& row : rows_of({"--small", "--suite", "blackwell", "--device", "sim:sm90"}))
    CHECK_EQ(row.met(), "skipped");
}

TEST_CASE("a peer finds each expert's microscaled tokens on atoms of their own") {
  const Format nvfp4 = Format::microscaled(MicroFormat::kNvFp4);
  const Shape shape{.m = 48, .n = 128, .k = 512, .experts = 3, .weights = nvfp4, .tokens = nvfp4};
  const DeviceContext device = simulator();
  const auto problem = must(timing::Problem::create(device.stream(), shape, 0));
  const HostTensor whole = must(timing::download(device, problem->copies()[0].a.scales));
  const HostTensor apart = must(timing::download(device, problem->scales_by_expert()));
  // cuBLAS's tiles of 128 rows by 4 scales, written out.
  constexpr i64 kBlocks = 512 / 16;
  const auto offset = [](i64 row, i64 block) {
    return row / 128 * 128 * kBlocks + block / 4 * 512 + row % 32 * 16 + row % 128 / 32 * 4 +
           block % 4;
  };
  int wrong = 0;
  for (i64 row = 0; row < shape.experts * shape.m; ++row) {
    for (i64 block = 0; block < kBlocks; ++block) {
      const u8 scale = whole.bytes()[offset(row, block)];
      wrong += scale == 0 || scale != apart.bytes()[offset(row / 48 * 128 + row % 48, block)];
    }
  }
  CHECK_EQ(wrong, 0);
}

TEST_CASE("a peer that lacks a product is skipped, and hides no failure of ours") {
  Row row;
  const timing::Session session(simulator().stream(), {.report = [&](const Row& given) {
                                  row = must(timing::row_from_csv(to_csv(given)));
                                }});
  const auto met = [&](const timing::Time& ours, const absl::Status& peer) {
    session.report({.peer = "cuBLASLt", .min_ratio = 1}, ours, {peer});
    return row.met();
  };
  CHECK_EQ(met({absl::UnimplementedError("ours")}, absl::UnimplementedError("theirs")), "failed");
  CHECK_EQ(met({.us = 1}, absl::NotFoundError("no library")), "unmeasured");
  CHECK_EQ(met({.us = 1}, absl::UnimplementedError("no such product")), "skipped");
  CHECK(StrContains(summary(std::vector{row}), "failed: 0; skipped: 1"));
}

TEST_CASE("a row that fails leaves the others to run") {
  // No kernel can be had, and the last counts need none.
  const Outcome outcome =
      run_program({"/usr/bin/env", "TILEPIPE_MISS_IS_ERROR=1",
                   "TILEPIPE_CACHE_PATH=" + path("empty"), command_path(), "bench", "--small",
                   "--suite", "dense,counts", "--device", "sim:sm120", "--csv", path("out.csv")});
  CHECK_EQ(outcome.status, 1);
  const std::vector<Row> rows = must(timing::rows_from_csv(must(read_file(path("out.csv")))));
  CHECK_EQ(rows.front().met(), "failed");
  CHECK(rows.back().count.has_value());
}

TEST_CASE("a compile and a cache hit are timed with no GPU") {
  const bool has_nvrtc = Toolchain::find().nvrtc.ok();
  const std::vector<Row> rows =
      rows_of({"--small", "--suite", "compile", "--device", "sim:sm90"}, has_nvrtc ? 0 : 1);
  REQUIRE_EQ(rows.size(), 2);
  CHECK_EQ(rows[0].op, "cold compile bf16");
  CHECK_EQ(rows[0].mib.has_value(), has_nvrtc);
  CHECK_EQ(rows[1].max_us, 5000);
}

TEST_CASE("counts need no GPU, and never pass for times") {
  const bool has_ptx = DeviceContext::open("ptx:sm90").ok() && Toolchain::find().nvrtc.ok();
  const std::vector<Row> rows =
      rows_of({"--small", "--suite", "counts", "--device", "sim:sm90"}, has_ptx ? 0 : 1);
  REQUIRE_EQ(rows.size(), 5);
  CHECK(timing::series_of(rows).empty());
  for (const Row& row : rows) {
    INFO(to_csv(row));
    CHECK_FALSE((row.us || row.peer_us));
    CHECK(row.measured.starts_with("no time"));
    if (has_ptx) CHECK((row.count || StrContains(row.note, "no nvdisasm")));
  }
  if (has_ptx) CHECK_GT(rows[0].peer_count.value_or(0), 1000);
  CHECK_EQ(rows[3].min_count, 48);
  CHECK_GE(rows[4].count.value_or(0), 24);
  CHECK_EQ(bench({"--from", path("out.csv"), "--chart", path("counts.svg")}).status, 2);
}

TEST_CASE("affine weights unpack in at most 1.10x of MXFP4's instructions" *
          doctest::test_suite("disassembly")) {
  const std::string tools = std::filesystem::path(TILEPIPE_NVDISASM).parent_path();
  const char* others = std::getenv("PATH");
  REQUIRE_EQ(setenv("PATH", (tools + ":" + (others != nullptr ? others : "")).c_str(), 1), 0);
  std::vector<Row> rows;
  timing::Session session(simulator().stream(),
                          {.report = [&](const Row& row) { rows.push_back(row); }});
  for (const timing::Case& each : timing::count_cases(false)) {
    if (each.row.shape == "16x128") REQUIRE_OK(each.run(session, each.row));
  }
  REQUIRE_EQ(rows.size(), 8);
  CHECK_EQ(rows.back().variant, "prepared, grouped");
  for (const Row& row : rows) {
    INFO(to_csv(row));
    CHECK_LE(row.count_ratio().value_or(2), 1.10);
    CHECK_EQ(row.met(), "yes");
  }
}

TEST_CASE("a count has a verdict of its own") {
  const auto met = [](Row row) {
    row.suite = "counts";
    return must(timing::row_from_csv(to_csv(row))).met();
  };
  CHECK_EQ(met({.count = 47, .peer_count = 45, .max_count_ratio = 1.05}), "yes");
  CHECK_EQ(met({.count = 48, .peer_count = 45, .max_count_ratio = 1.05}), "no");
  CHECK_EQ(met({.mib = 33, .max_mib = 32, .count = 1, .peer_count = 1, .max_count_ratio = 2}),
           "no");
  CHECK_EQ(met({.count = 720, .max_count = 720}), "yes");
  CHECK_EQ(met({.count = 721, .max_count = 720}), "no");
  CHECK_EQ(met({.count = 0, .min_count = 48}), "no");
  CHECK_EQ(met({.count = 29}), "");
  CHECK_EQ(met({.max_count = 720}), "unmeasured");
  CHECK_EQ(met({}), "failed");
}

TEST_CASE("a listing's main loop and its path of wide accesses are found") {
  const std::string listing = R"(
        /*0000*/   @P0 BRA `(.L_x_2) ;
.L_x_0:
        /*0010*/       LDG.E.U16 R0, desc[UR4][R2.64] ;
.L_x_1:
        /*0020*/       HGMMA.64x256x16.F32.BF16 R24, gdesc[UR4], R24 ;
        /*0030*/   @P1 SYNCS.ARRIVE.TRANS64.A1T0 RZ, [UR7], RZ ;
        /*0040*/   @P2 BRA `(.L_x_1) ;
        /*0050*/   @P3 BRA `(.L_x_0) ;
        /*0060*/       EXIT ;
.L_x_2:
        /*0070*/       LDG.E.128 R8, desc[UR4][R8.64] ;
        /*0078*/       PREEXIT ;
        /*0080*/  @!P0 BRA `(.L_x_3) ;
        /*0090*/       CALL.REL.NOINC `(slow) ;
.L_x_3:
        /*00a0*/   @P0 EXIT ;
        /*00b0*/       STG.E.64 desc[UR4][R2.64], R4 ;
        /*00c0*/       EXIT ;
)";
  CHECK_EQ(must(timing::main_loop_length(listing)), 3);
  CHECK_EQ(must(timing::path_length(listing, 16, 8)), 7);
  CHECK_REFUSED(timing::path_length(listing, 32, 8), "no path");
  CHECK_REFUSED(timing::main_loop_length(""), "no main loop");
}

TEST_CASE("a main loop counts its shorter branch, but skips no barrier") {
  const std::string listing = R"(
.L_x_0:
        /*0000*/   @P0 BRA `(.L_x_1) ;
        /*0010*/       HMUL2 R0, R0, R1 ;
        /*0020*/       HMUL2 R0, R0, R2 ;
        /*0030*/       BRA `(.L_x_2) ;
.L_x_1:
        /*0040*/       HMUL2 R0, R0, R3 ;
.L_x_2:
        /*0050*/       HGMMA.64x16x16.F32.BF16 R24, R0, gdesc[UR4], R24 ;
        /*0060*/   @P1 BRA `(.L_x_3) ;
        /*0070*/       SYNCS.ARRIVE.TRANS64.A1T0 RZ, [UR7], RZ ;
.L_x_3:
        /*0080*/   @P2 BRA `(.L_x_0) ;
)";
  CHECK_EQ(must(timing::main_loop_length(listing)), 6);
}

TEST_CASE("an awkward input has no padding, and its neighbour needs none") {
  const auto tma_addresses = [](const TensorRef& t, bool either_way) {
    const i64 along = t.strides.back();
    return (along == 1 || either_way) &&
           std::max(along, t.strides.end()[-2]) * size_of(t.dtype) % 16 == 0;
  };
  const auto fits_tma = [&](const Shape& shape) {
    const auto problem = must(timing::Problem::create(simulator().stream(), shape, 0));
    const timing::Operands& x = problem->copies()[0];
    const bool narrow = size_of(shape.input()) == 2;
    return tma_addresses(x.a.values, narrow) && tma_addresses(x.b.values, narrow) &&
           tma_addresses(x.d, false) && x.d.cols() % 8 == 0 &&
           (!shape.fp8 ||
            (tma_addresses(x.a.scales.transposed(), false) && tma_addresses(x.b.scales, false)));
  };
  using enum timing::Awkward::Kind;
  for (const timing::Awkward& input : timing::awkward_inputs()) {
    INFO(input.name);
    const auto [m, n, k] = input.counted;
    const Shape shape = input.resized({m % 16 + 16, n % 256 + 256, k % 512 + 512});
    CHECK_EQ(fits_tma(shape), input.kind == kStep || input.kind == kExperts);
    CHECK(fits_tma(round_neighbour(shape)));
    const timing::Nearest nearest = nearest_for_cublaslt(shape);
    CHECK((nearest.shape == shape || !nearest.change.empty()));
  }
}

TEST_CASE("the check misses no addend") {
  const Shape shape{.m = 16, .n = 128, .k = 512, .addend = timing::Addend::kBias};
  const Stream stream = simulator().stream();
  const auto problem = must(timing::Problem::create(stream, shape, 0));
  const timing::Operands& x = problem->copies()[0];
  const timing::Contender bare =
      problem->contender([&](size_t) { return gemm(x.a.values, x.b.values, x.d, stream); });
  CHECK_REFUSED(best_of(our_entry(bare), 1, stream), "the result is wrong");
}

TEST_CASE("a worker's crash or hang is a status, after the lines that it sent") {
  using cli::Child;
  std::string lines;
  const auto outcome = [&](int seconds, absl::Status (*then)()) {
    Child child([&](Child::Send send) {
      send("one");
      return then();
    });
    return child.listen(seconds, [&](const std::string& line) { lines += line; });
  };
  CHECK_EQ(outcome(600, [] { return absl::NotFoundError("a\nb"); }), absl::NotFoundError("a b"));
  CHECK_REFUSED(outcome(600, [] { return absl::UnknownError(std::to_string(raise(SIGKILL))); }),
                "the process died");
  CHECK_EQ(lines, "oneone");
  CHECK_REFUSED(outcome(1, [] { return absl::UnknownError(std::to_string(pause())); }),
                "stopped after 1 s");
}

TEST_CASE("only a right result is timed") {
  const Stream stream = must(simulator().create_stream());
  const auto problem = must(timing::Problem::create(stream, {false, 16, 128, 512}, 0));
  const TensorRef& d = problem->copies()[0].d;
  const timing::Contender right = problem->ours();
  const auto then_fill = [&](u8 value, size_t bytes) {
    return problem->contender([&, value, bytes](size_t copy) {
      TILEPIPE_RETURN_IF_ERROR(right.launch(copy));
      return stream.fill(d.data, value, bytes);
    });
  };
  const timing::Contender idle = problem->contender([](size_t) { return absl::OkStatus(); });
  const timing::Contender not_in_a_graph = problem->contender([&](size_t copy) {
    return must(stream.is_capturing()) ? absl::OkStatus() : right.launch(copy);
  });
  const std::vector<timing::Entry> entries{
      our_entry(right),
      our_entry(idle),
      our_entry(then_fill(0xff, 2)),
      our_entry(then_fill(0, timing::span_bytes(d))),
      our_entry(not_in_a_graph),
      {"absent", [] { return absl::NotFoundError("no such library"); }},
      {"fast and wrong, or slow and right", [&] { return std::vector{idle, right}; }}};
  const std::vector<timing::Time> times =
      race(entries, 1, stream, {.sample_seconds = 0, .rounds = 1, .warm_up_rounds = 0});
  REQUIRE_OK(times[0].status);
  CHECK_REFUSED(times[1].status, "wrong in 2048 ");
  CHECK_REFUSED(times[2].status, "wrong in 1 ");
  CHECK_REFUSED(times[3].status, "wrong in 2 ");
  CHECK_REFUSED(times[4].status, "in a graph: the result is wrong");
  CHECK_REFUSED(times[5].status, "no such library");
  REQUIRE_OK(times[6].status);
}

void check_bits_of_simulator(const DeviceContext& device, const std::vector<Shape>& shapes) {
  const std::string& arch = device.info().arch;  // "sm_90a" is simulated by "sim:sm90".
  const DeviceContext other = must(DeviceContext::open("sim:sm" + arch.substr(3, arch.size() - 4),
                                                       {.sms = device.info().sms, .seed = 1}));
  for (const Shape& shape : shapes) {
    if (!can_multiply(shape.a_format(), shape.format(), arch)) continue;
    INFO(shape.op(), " ", shape.text());
    const auto result_on = [&](const DeviceContext& where) {
      const auto problem = must(timing::Problem::create(where.stream(), shape, 0));
      must(best_of(our_entry(problem->ours()), 1, where.stream()));
      return must(timing::download(where, problem->copies()[0].d));
    };
    CHECK(same_bits(result_on(device), result_on(other)));
  }
}

TEST_CASE("every product gives the simulator's bits" * doctest::test_suite("gpu")) {
  std::vector<Shape> shapes;
  for (const i64 m : {16, 512}) {
    for (const bool fp8 : {false, true}) {
      shapes.push_back({fp8, m, 512, 1024});
      shapes.push_back({fp8, m, 256, 512, 2});
      shapes.push_back({fp8, m, 512, 1024, 0, Format::sparse(fp8 ? DType::kE4m3 : DType::kBf16)});
    }
    for (const auto format : {MicroFormat::kMxFp4, MicroFormat::kNvFp4})
      shapes.push_back({false, m, 512, 1024, 0, Format::microscaled(format)});
  }
  // At the size of `--small`, whose kernels they share.
  for (const Format& format : timing::kUnpackedFormats) {
    if (format.is_affine()) shapes.push_back({false, 16, 128, 512, 0, format});
  }
  for (Shape shape : timing::product_shapes(gpu().info().arch)) {
    if (shape.m != 16 || (!shape.tokens && shape.scales == timing::Scales::kDefault)) continue;
    shape.n = 128;
    shape.k = 512;
    shape.experts = std::min<i64>(shape.experts, 2);
    shapes.push_back(shape);
  }
  check_bits_of_simulator(gpu(), shapes);
}

TEST_CASE("the check holds where inputs outgrow their pattern") {
  check_bits_of_simulator(simulator({.sms = 132}), {{true, 4, 1088, 512, 2}});
  const Format nvfp4 = Format::microscaled(MicroFormat::kNvFp4);
  check_bits_of_simulator(
      must(DeviceContext::open("sim:sm120")),
      {{.m = 16, .n = 1088, .k = 512, .experts = 2, .weights = nvfp4, .tokens = nvfp4}});
}

TEST_CASE("a goal takes each shape's faster peer, and is open while one is missing") {
  std::vector<Row> rows = two_shapes();
  CHECK_EQ(rows[0].met(), "yes");
  CHECK_EQ(rows[1].met(), "unmeasured");
  CHECK_EQ(rows[2].met(), "no");
  CHECK(StrContains(summary(rows), "1.342; worst 0.900, at fp8 block-scaled 2x2x2"));
  CHECK(StrContains(summary(rows), "1.342 of 2 shapes; target 1.05: open, for want of 2"));

  const std::string peers = file_with("peers.csv",
                                      "op,peer,shape,us,TFLOP/s,GB/s\r\n"
                                      "fp8 block-scaled,DeepGEMM,1x1x1,110,0,0\r\n"
                                      "fp8 block-scaled,DeepGEMM,2x2x2,400,0,0\r\n"
                                      "fp8 block-scaled,cuBLASLt,2x2x2,1,0,0\r\n"
                                      "fp8 block-scaled,raw,2x2x2,97,0,0\r\n"
                                      "bf16,DeepGEMM,2x2x2,1,0,0\r\n");
  rows = rows_of({"--from", file_with("in.csv", to_csv(rows)), "--peers", peers, "--chart",
                  path("chart.svg")});
  REQUIRE_EQ(rows.size(), 7);
  CHECK_EQ(rows[0].device, two_shapes()[0].device);
  CHECK_EQ(rows[1].met(), "unmeasured");
  CHECK_EQ(rows[3].peer_us, 90);
  CHECK_EQ(rows[6].peer, "raw");
  for (const Row& row : {rows[2], rows[5], rows[6]}) {
    CHECK(row.informs());
    CHECK(row.ratio().has_value());
    CHECK_EQ(row.met() + row.goal, "");
  }
  CHECK(StrContains(summary(rows), "1.342 of 2 shapes; target 1.05: open, for want of 2"));
  CHECK(StrContains(summary(rows), "against DeepGEMM in another process: geometric mean 2.098"));
  const std::string svg = must(read_file(path("chart.svg")));
  CHECK(StrContains(svg, "tilepipe on A &lt;card&gt;"));
  CHECK(StrContains(svg, "class='no'><title>fp8 block-scaled 2x2x2: 0.900x"));
  CHECK(StrContains(svg, "DeepGEMM *"));
}

TEST_CASE("a peer that was timed in turn with ours decides, in whichever file it comes") {
  const std::string run = file_with("run.csv", to_csv(two_shapes()));
  // As python/benchmarks writes them.
  const auto script = [](const std::string& card) {
    return file_with(
        "script.csv",
        absl::StrReplaceAll("op,shape,us,peer,peer_us,suite,variant,device,measured,note\n"
                            "fp8 block-scaled,1x1x1,50,DeepGEMM,55,fp8,,CARD,GPU time,\n"
                            "fp8 block-scaled,2x2x2,50,DeepGEMM,40,fp8,,CARD,GPU time,\n",
                            {{"CARD", card}}));
  };
  const std::string same = script(R"("A <card>, ""new""")");
  const std::vector<Row> rows = rows_of({"--from", run, same});
  REQUIRE_EQ(rows.size(), 4);
  CHECK_EQ(rows[1].us, 50);
  CHECK_EQ(rows[1].met(), "yes");
  CHECK_EQ(rows[3].met(), "no");
  for (const auto& either : {rows, rows_of({"--from", same, "--from", run})})
    CHECK(StrContains(summary(either), "0.938 of 2 shapes; target 1.05: open, for want of 9"));
  const Outcome mixed = bench({"--from", run, script("Another card")});
  CHECK_EQ(mixed.status, 2);
  CHECK(StrContains(mixed.err, "give one card's"));
}

TEST_CASE("a peer's figures are read however they were saved") {
  std::string utf16 = "\xfe\xff";
  for (const char c : std::string("op\tpeer\tshape\tus\r\nbf16\tA, B\t1x1x1\t110.500\r\n"))
    utf16 += {'\0', c};
  for (const std::string& text : std::vector<std::string>{
           "\ufeffOp,Peer,Shape,US\r\"BF16\",\"A, B\",1\u00d71\u00d71,\"110.5\"\r",
           "sep=;\nTimes of May;;;\n;;;\nop;peer;shape;us\n\nbf16;A, B;1x1x1;110,5\n;;;\n",
           "#,op, peer, shape, us\n#1,bf16, \"A, B\", 1x1x1, 110.5\n",
           "op;peer;shape;us;mib\nbf16;A, B;1x1x1;110,500;0,5", utf16}) {
    INFO(text);
    const std::vector<Row> peers = must(timing::peers_from_csv(text));
    REQUIRE_EQ(peers.size(), 1);
    CHECK_EQ(peers[0].op + "|" + peers[0].peer + "|" + peers[0].shape, "bf16|A, B|1x1x1");
    CHECK_EQ(peers[0].us, 110.5);
  }
  CHECK_REFUSED(
      timing::peers_from_csv("op,peer,shape,us\n\nbf16,x,1x1x1,\"1,234\""),
      "line 3: us is '1,234', which may have decimals or thousands; write 1,2340 or 1234");
  CHECK_REFUSED(timing::peers_from_csv("op;peer;shape;us\na;x;1;1.234\nb;x;1;2,5"),
                "us is '1.234'");
  CHECK_REFUSED(timing::peers_from_csv("op,peer,shape,us\nbf16,x,1x1x1,110,5"), "it has 5 cells");

  const Outcome outcome = bench({"--from", file_with("in.csv", to_csv(two_shapes())), "--peers",
                                 file_with("peers.csv",
                                           "op,peer,shape,us\nFP8 Block-Scaled,raw,1X1X1,9\n"
                                           "fp8 block-scaled,raw,1x1x2,9\n")});
  CHECK_EQ(outcome.err,
           "--peers: raw's row for 'fp8 block-scaled' at '1x1x2' matches no op and shape above\n");
}

TEST_CASE("cells stay text in a spreadsheet and in a chart, and read back unchanged") {
  for (const std::string text :
       {"=1+1", "+x", "-O2", "@a", "\t=b", "'=c", "'d", " e ", "f;\"g\",\r\nh", "#"}) {
    INFO(text);
    Row row = made_up("1x1x1", text, 50);
    row.op = row.note = text;
    const std::string file = to_csv(std::vector{row});
    CHECK_FALSE(std::regex_search(file, std::regex("[\n,]\"?\\s*[-=+@]")));
    const Row back = must(timing::rows_from_csv(file)).at(0);
    for (const std::string& cell : {back.op, back.peer, back.note}) CHECK_EQ(cell, text);
  }
  const std::string svg = must(timing::chart(
      std::vector{made_up("]]><a>&\x01", "caf\xe9", 50), made_up("1x1x1", "th\u00e9", 50)}));
  for (const char* part : {"]]&gt;&lt;a&gt;&amp; :", "caf\\xe9", "th\u00e9"})
    CHECK(StrContains(svg, part));
}

TEST_CASE("a CSV with no counts is read, and its figures from another process decide nothing") {
  const std::vector<Row> rows = must(timing::rows_from_csv(
      "op,shape,us,peer,peer_us,ratio,suite,variant,mib,min_ratio,max_us,max_mib,met,goal,device,"
      "measured,note\n"
      "fp8 block-scaled,1x1x1,100,DeepGEMM,110,1.1,fp8,,,0.98,,,yes,block-scaled fp8,H100,"
      "GPU time; the peer's is from another process,\n"));
  REQUIRE_EQ(rows.size(), 2);
  CHECK_EQ(rows[0].met(), "unmeasured");
  CHECK_EQ(rows[1].met(), "");
  CHECK(StrContains(summary(rows), "goal block-scaled fp8: unmeasured"));
}

TEST_CASE("the large FP8 shapes' lead over cuBLASLt is judged in the mean") {
  std::vector<Row> rows;
  for (const double us : {113, 118, 124, 132, 143})
    rows.push_back(made_up(std::to_string(us), "cuBLASLt", us));
  rows.push_back(made_up("1x1x1", "DeepGEMM", 100));
  CHECK(StrContains(summary(rows), "cuBLASLt: geometric mean 1.256 of 5 shapes; target 1.25: met"));
  CHECK_EQ(timing::product_cases("fp8", false).size(), timing::kLargeFp8Goal.shapes);
}

TEST_CASE("a goal is decided once all its shapes have a figure") {
  for (const auto& [goal, arch] : {std::pair{timing::kDenseGoal, "sm_90a"},
                                   {timing::kBlockScaledGoal, "sm_90a"},
                                   {timing::kDecodeGoal, "sm_90a"},
                                   {timing::kSparseGoal, "sm_90a"},
                                   {timing::kInvariantGoal, "sm_90a"},
                                   {timing::kInvariantGoal, "sm_100a"},
                                   {timing::kBlackwellGoal, "sm_100a"},
                                   {timing::kBlackwellDecodeGoal, "sm_120a"}}) {
    std::vector<Row> rows;
    for (const char* suite :
         {"dense", "middle", "fp8", "decode", "grouped", "sparse", "invariant", "blackwell"}) {
      for (const timing::Case& each : timing::product_cases(suite, false, arch)) {
        if (each.row.goal != goal.name) continue;
        rows.push_back(each.row);
        if (timing::is_blackwell(arch) && StrContains(each.row.op, "2:4"))
          rows.back().skipped = timing::kSkippedOp;
      }
    }
    REQUIRE_EQ(rows.size(), goal.shapes);
    for (const auto& [factor, verdict] : {std::pair{1.01, ": met\n"}, {0.99, ": missed\n"}}) {
      for (Row& row : rows) {
        if (row.skipped.empty()) std::tie(row.us, row.peer_us) = std::pair(1, factor * goal.mean);
      }
      CHECK(StrContains(summary(rows), verdict));
    }
  }
}

TEST_CASE("limits on time and memory decide a row too") {
  CHECK_EQ(Row{.us = 4.9, .max_us = 5}.met(), "yes");
  CHECK_EQ(Row{.us = 5, .max_us = 5}.met(), "no");
  CHECK_EQ(Row{.us = 1, .mib = 33, .max_mib = 32}.met(), "no");
  CHECK_EQ(Row{.max_us = 5}.met(), "failed");
}

TEST_CASE("bad input is refused before anything runs") {
  const auto refuses = [](const std::vector<std::string>& words, const std::string& text) {
    const Outcome outcome = bench(words);
    INFO(outcome.err);
    CHECK_EQ(outcome.status, 2);
    CHECK(StrContains(outcome.err, text));
  };
  const auto peers = [](const std::string& rows) {
    return std::vector<std::string>{"--peers", file_with("bad.csv", "op,peer,shape,us\n" + rows)};
  };
  refuses({"--suite", "dense", "--device", "sim:sm90"}, "needs a GPU");
  refuses({"--suite", "fastest"}, "fastest");
  refuses({"--device", "sim:sm90", "--chart", path("c.svg")}, "--from");
  refuses({"--from", path("missing.csv")}, "missing.csv");
  refuses({"--from", file_with("empty.csv", "")}, "no column 'op'");
  refuses({"--peers", file_with("own.csv", to_csv(two_shapes()))}, "own results");
  refuses(peers("bf16,x,1x1x1\n"), "line 2: it has 3 cells");
  refuses(peers("bf16,x,1x1x1,\n"), "needs both a peer and a time");
  for (const std::string number : {"0", "-1", "nan", "inf", "fast"})
    refuses(peers("bf16,x,1x1x1," + number), "us is '" + number + "'");
}

}  // namespace
}  // namespace tilepipe::testing
