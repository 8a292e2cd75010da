#include <set>

#include <absl/strings/match.h>

#include <tilepipe/runtime/module/module.h>

#include "examples/cli/bench_child.h"
#include "examples/timing/problem.h"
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
          .device = "A <card>, \"new\""};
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
  CHECK_EQ(suites.size(), 14);
  const Outcome drawn = bench({"--from", path("out.csv"), "--chart", path("sim.svg")});
  CHECK_EQ(drawn.status, 2);
  CHECK_FALSE(std::filesystem::exists(path("sim.svg")));
}

TEST_CASE("every suite has a checked figure, and cuBLASLt's" * doctest::test_suite("gpu")) {
  for (const Row& row : rows_of({"--small", "--device", gpu_name(), "--timeout", "100"})) {
    INFO(to_csv(row));
    CHECK(row.us.has_value());
    if (row.peer == "cuBLASLt" && !gpu().info().simulated) CHECK(row.peer_us.has_value());
  }
}

TEST_CASE("a row that fails leaves the others to run") {
  // Hopper's sparse kernel is refused on this device, and the compressor is not.
  const std::vector<Row> rows =
      rows_of({"--small", "--suite", "sparse,compress", "--device", "sim:sm120"}, 1);
  CHECK_EQ(rows.front().met(), "failed");
  CHECK(StrContains(rows.front().note, "sm_90a"));
  CHECK_EQ(rows.back().op, "sim 2:4 compress");
  CHECK(rows.back().us.has_value());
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
  const DeviceContext other = simulator({.sms = device.info().sms, .seed = 1});
  for (const Shape& shape : shapes) {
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
  using enum timing::Weights;
  std::vector<Shape> shapes;
  for (const i64 m : {16, 512}) {
    for (const bool fp8 : {false, true}) {
      shapes.push_back({fp8, m, 512, 1024});
      shapes.push_back({fp8, m, 256, 512, 2});
      shapes.push_back({fp8, m, 512, 1024, 0, kSparse});
    }
    for (const auto format : {kMxFp4, kNvFp4}) shapes.push_back({false, m, 512, 1024, 0, format});
  }
  check_bits_of_simulator(gpu(), shapes);
}

TEST_CASE("the check holds where inputs outgrow their pattern") {
  check_bits_of_simulator(simulator({.sms = 132}), {{true, 4, 1088, 512, 2}});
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
  REQUIRE_EQ(rows.size(), 5);
  CHECK_EQ(rows[0].device, two_shapes()[0].device);
  CHECK(StrContains(rows[1].measured, "another process"));
  CHECK_EQ(rows[2].peer_us, 90);
  CHECK_EQ(rows[4].peer, "raw");
  CHECK_EQ(rows[4].met(), "no");
  CHECK(StrContains(summary(rows), "0.995 of 2 shapes; target 1.05: open, for want of 9"));
  const std::string svg = must(read_file(path("chart.svg")));
  CHECK(StrContains(svg, "tilepipe on A &lt;card&gt;"));
  CHECK(StrContains(svg, "class='no'><title>fp8 block-scaled 2x2x2: 0.900x"));
  CHECK(StrContains(svg, "DeepGEMM *"));
}

TEST_CASE("a goal is decided once all its shapes have a figure") {
  for (const timing::Goal& goal :
       {timing::kDenseGoal, timing::kBlockScaledGoal, timing::kDecodeGoal, timing::kSparseGoal,
        timing::kInvariantGoal}) {
    std::vector<Row> rows;
    for (const char* suite :
         {"dense", "middle", "fp8", "decode", "grouped", "sparse", "invariant"}) {
      for (const timing::Case& each : timing::product_cases(suite, false)) {
        if (each.row.goal == goal.name) rows.push_back(each.row);
      }
    }
    REQUIRE_EQ(rows.size(), goal.shapes);
    for (const auto& [factor, verdict] : {std::pair{1.01, ": met\n"}, {0.99, ": missed\n"}}) {
      for (Row& row : rows) std::tie(row.us, row.peer_us) = std::pair(1, factor * goal.mean);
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
