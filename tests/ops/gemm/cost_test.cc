// The cost model against kernels that were timed on an H100. The exhaustive case repeats the fit,
// and prints the constants and the error on shapes that are held out of it.
#include <fstream>
#include <map>
#include <sstream>

#include <absl/strings/match.h>

#include <tilepipe/ops/gemm/detail/cost.h>
#include <tilepipe/ops/gemm/detail/problem.h>

#include "tests/support/paths.h"
#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

using detail::CostConstants;

struct Record {
  std::string line;
  std::string shape;
  detail::GemmProblem problem;
  detail::GemmPlan plan;
  double figure = 0;
  bool is_time = false;

  bool decodes() const { return problem.m <= 128; }
  // The logarithm of the estimate over what was measured.
  double error(const CostConstants& constants) const {
    const detail::GemmEstimate estimate = estimate_with(constants, problem, plan);
    if (is_time) return std::log(estimate.microseconds() / figure);
    const double busy = static_cast<double>(problem.m * problem.n * problem.k) *
                        size_of(plan.config.input) / (4096.0 * 132);
    return std::log(estimate.cycles / (busy * 100 / figure));
  }
};

Record parse_record(const std::string& line) {
  std::istringstream in(line);
  std::string format;
  std::string schedule;
  std::string unit;
  GemmShape shape;
  in >> format >> shape.m >> shape.n >> shape.k >> schedule;
  shape.format = format == "sparse" ? Format::sparse(DType::kBf16)
                 : format == "fp8"  ? Format::fp8(Fp8Block::k128x128)
                                    : format_named(format);
  shape.prepared_for = "sm_90a";
  const GemmArguments x = must(placeholders_for(shape));
  Record record{line,
                absl::StrFormat("%s %dx%dx%d", format, shape.m, shape.n, shape.k),
                must(detail::check_call({x.a, x.b, x.d, nullptr, {}}, "sm_90a", 132)).problem,
                {}};
  GemmConfig& c = record.plan.config = record.problem.given;
  c.schedule = schedule == "swapped"     ? Schedule::kSwapped
               : schedule == "ping-pong" ? Schedule::kPingPong
                                         : Schedule::kCooperative;
  in >> c.tile_m >> c.tile_n >> c.depth >> c.cluster_m >> c.cluster_n >> c.cluster_k >>
      c.blocks_per_sm >> record.plan.split_tail >> record.problem.constant_weights >>
      record.figure >> unit;
  REQUIRE_MESSAGE(!in.fail(), line);
  record.is_time = unit == "us";
  return record;
}

std::vector<Record> measured_records() {
  std::ifstream file(source_file("tests/ops/gemm/h100_times.txt"));
  std::vector<Record> records;
  for (std::string line; std::getline(file, line);) {
    if (line[0] != '#') records.push_back(parse_record(line));
  }
  REQUIRE_GT(records.size(), 100);
  return records;
}

using Values = std::array<double, sizeof(CostConstants) / sizeof(double)>;

// Least squares, by a search along one constant at a time. It starts well off the library's
// constants, which have seen every record.
CostConstants fitted_to(const std::vector<Record>& records) {
  auto values = std::bit_cast<Values>(CostConstants{});
  for (size_t i = 0; i < values.size(); ++i) values[i] *= i % 2 == 0 ? 1.25 : 0.8;
  const auto loss = [&](const Values& tried) {
    double sum = 0;
    for (const Record& record : records)
      sum += std::pow(record.error(std::bit_cast<CostConstants>(tried)), 2);
    return sum;
  };
  double least = loss(values);
  for (double step = 0.25; step > 0.002;) {
    const double before = least;
    for (size_t i = 0; i < 2 * values.size(); ++i) {
      Values tried = values;
      tried[i / 2] *= std::exp(i % 2 == 0 ? step : -step);
      if (const double error = loss(tried); error < least) {
        least = error;
        values = tried;
      }
    }
    if (least > 0.998 * before) step /= 2;
  }
  return std::bit_cast<CostConstants>(values);
}

// Of the tiled records, and of those for few tokens.
struct Errors {
  std::array<std::vector<double>, 2> all;

  void add(const Record& record, const CostConstants& constants) {
    all[record.decodes() ? 1 : 0].push_back(std::abs(std::exp(record.error(constants)) - 1));
  }
  double mean(size_t kind) const {
    return std::reduce(all[kind].begin(), all[kind].end()) / static_cast<double>(all[kind].size());
  }
  void print(const char* title) {
    for (size_t kind = 0; kind < all.size(); ++kind) {
      std::ranges::sort(all[kind]);
      absl::PrintF("%s, %d %s: mean %.1f%%, nine in ten within %.1f%%, worst %.1f%%\n", title,
                   all[kind].size(), kind == 0 ? "tiled" : "decode", 100 * mean(kind),
                   100 * all[kind][all[kind].size() * 9 / 10], 100 * all[kind].back());
    }
  }
};

template <class Key> Errors held_out_by(const std::vector<Record>& records, Key key) {
  std::map<std::string, CostConstants> fits;
  Errors errors;
  for (const Record& record : records) {
    if (!fits.contains(key(record))) {
      std::vector<Record> others = records;
      std::erase_if(others, [&](const Record& other) { return key(other) == key(record); });
      fits[key(record)] = fitted_to(others);
    }
    errors.add(record, fits[key(record)]);
  }
  return errors;
}

TEST_CASE("the model is within 5% of the measured kernels in the mean") {
  Errors errors;
  for (const Record& record : measured_records()) errors.add(record, {});
  CHECK_LT(errors.mean(0), 0.05);
  CHECK_LT(errors.mean(1), 0.05);
}

TEST_CASE("it holds for shapes that it was not fitted to" * doctest::test_suite("exhaustive")) {
  const std::vector<Record> records = measured_records();
  const CostConstants fit = fitted_to(records);
  for (const double value : std::bit_cast<Values>(fit)) absl::PrintF("%.4g\n", value);
  Errors own;
  for (const Record& record : records) own.add(record, {});
  own.print("the library's constants");
  Errors by_shape = held_out_by(records, [](const Record& record) { return record.shape; });
  by_shape.print("each shape held out");
  CHECK_LT(by_shape.mean(0), 0.05);
  CHECK_LT(by_shape.mean(1), 0.08);
  held_out_by(records, [](const Record& record) {
    return absl::StrFormat("%dx%d", record.problem.n, record.problem.k);
  }).print("each N x K held out");
}

}  // namespace
}  // namespace tilepipe::testing
