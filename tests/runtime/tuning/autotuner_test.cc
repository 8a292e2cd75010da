// Deterministic mode, the choice among configurations, the table and the tuner.
#include <fstream>
#include <set>
#include <stdexcept>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

#include <tilepipe/runtime/tuning/autotuner.h>
#include <tilepipe/runtime/tuning/warning.h>

#include "tests/runtime/tuning/fixtures.h"

namespace tilepipe::testing {
namespace {

namespace fs = std::filesystem;
using Reason = TuningChoice::Reason;
using Configs = std::vector<TuningConfig>;

TuningConfig blocks(i64 m, i64 n, int stages, int warps) {
  return {{{"BLOCK_M", m}, {"BLOCK_N", n}}, stages, warps};
}

const Configs kFour{blocks(128, 64, 3, 4), blocks(64, 64, 4, 8), blocks(64, 128, 2, 4),
                    blocks(128, 64, 2, 4)};

struct Tuning : Settings {
  Tuning() {
    set("TILEPIPE_CACHE_AUTOTUNING", nullptr);
    set_tuning_warning_handler([this](const std::string& text) { warnings.push_back(text); });
    detail::autotune_warning_issued = true;
    fs::remove_all(folder);
    fs::create_directories(folder);
  }
  Tuning(const Tuning&) = delete;
  Tuning& operator=(const Tuning&) = delete;
  ~Tuning() { set_tuning_warning_handler(nullptr); }

  void expect_warning(const std::string& text) {
    REQUIRE_EQ(warnings.size(), 1);
    CHECK_REFUSED(absl::UnknownError(warnings[0]), text);
    warnings.clear();
  }

  std::vector<std::string> warnings;
  fs::path folder = scratch_folder() / "tuning";
  std::string path = folder / "table.json";
};

TuningKey key_of(const std::string& problem) { return {"k", problem, "card", "cc", "h", "c"}; }

TEST_CASE_FIXTURE(Tuning, "the override, then the variable, then the global config sets the mode") {
  CHECK_FALSE(use_deterministic_mode());
  CHECK(deterministic_level() == kAtomics);
  CHECK(deterministic_level(kGpuToGpu) == kGpuToGpu);
  for (const char* on : {"1", "10"}) {
    set("TILEPIPE_DETERMINISTIC", on);
    CHECK(deterministic_level() == kRunToRun);
  }
  REQUIRE_OK(set_global_config({.deterministic = kGpuToGpu}));
  for (const char* off : {"0", "true", " 1"}) {
    set("TILEPIPE_DETERMINISTIC", off);
    CHECK(deterministic_level() == kAtomics);
  }
  std::jthread([] { set_deterministic_mode(true); }).join();
  CHECK(use_deterministic_mode());
  set("TILEPIPE_DETERMINISTIC", "");
  set_deterministic_mode(false);
  CHECK(deterministic_level(kRunToRun) == kRunToRun);
  CHECK_FALSE(use_deterministic_mode());
  set_deterministic_mode(std::nullopt);
  CHECK(deterministic_level() == kGpuToGpu);
}

TEST_CASE("a config's cost is its blocks times its stages, and then its warps") {
  CHECK(estimate_config_cost(kFour[0]) == ConfigCost{24576, 4});
  CHECK(estimate_config_cost(kFour[1]) == ConfigCost{16384, 8});
  CHECK(estimate_config_cost({}) == ConfigCost{1, 1});
  const TuningConfig mixed{{{"BLOCKS", 3}, {"BLOCK_ORDER", "rows"}, {"GROUP", 8}}, 2};
  CHECK(estimate_config_cost(mixed) == ConfigCost{6, 1});
  CHECK_EQ(to_string(mixed), "BLOCKS=3 BLOCK_ORDER='rows' GROUP=8 num_stages=2");
  CHECK_EQ(estimate_config_cost(blocks(1 << 20, 1 << 20, 2, 0)).footprint, i64{1} << 41);
  CHECK(estimate_config_cost(blocks(i64{1} << 32, i64{1} << 32, 2, 0)) >
        estimate_config_cost(kFour[0]));
}

TEST_CASE_FIXTURE(Tuning, "deterministic mode leaves the filter's match or the cheapest config") {
  set("TILEPIPE_AUTOTUNE_BLOCK_M", "12x");
  CHECK(must(autotune_configs(kFour)) == kFour);
  set_deterministic_mode(true);
  CHECK(must(autotune_configs({})).empty());
  CHECK_REFUSED(autotune_configs(kFour), "TILEPIPE_AUTOTUNE_BLOCK_M is '12x'");
  detail::autotune_warning_issued = false;
  set("TILEPIPE_CACHE_AUTOTUNING", "1");
  CHECK(must(autotune_configs(kFour)) == kFour);
  CHECK(warnings.empty());

  set("TILEPIPE_CACHE_AUTOTUNING", "10");
  set("TILEPIPE_AUTOTUNE_BLOCK_M", "");
  set("TILEPIPE_AUTOTUNE_OTHER", "x");
  CHECK_FALSE(must(filter_configs_by_block_sizes(kFour)).has_value());
  CHECK(must(autotune_configs(kFour)) == Configs{kFour[2]});
  set("TILEPIPE_AUTOTUNE_BLOCK_M", "128");
  CHECK(must(filter_configs_by_block_sizes(kFour)) == kFour[0]);
  CHECK(must(autotune_configs(kFour)) == Configs{kFour[0]});
  expect_warning("TILEPIPE_CACHE_AUTOTUNING=1");
  set("TILEPIPE_AUTOTUNE_BLOCK_K", "64");
  CHECK(must(autotune_configs(kFour)) == Configs{kFour[2]});
  expect_warning("matches BLOCK_K=64 BLOCK_M=128");
  set("TILEPIPE_AUTOTUNE_BLOCK_K", nullptr);
  set("TILEPIPE_AUTOTUNE_BLOCK_M", "32");
  CHECK(must(autotune_configs(kFour)) == Configs{kFour[2]});
  expect_warning("matches BLOCK_M=32");
}

TEST_CASE_FIXTURE(Tuning, "processes that share a table lose nothing and adopt the first choice") {
  constexpr int kProcesses = 8;
  std::vector<pid_t> children;
  for (int i = 0; i < kProcesses; ++i) {
    children.push_back(fork());
    REQUIRE_GE(children.back(), 0);
    if (children.back() != 0) continue;
    const TuningTable table(path);
    const auto shared = table.publish(key_of("shared"), {std::to_string(i)});
    const auto own = table.publish(key_of(std::to_string(i)), {"own \"é\"\n", 0.1 * i});
    _exit(shared.ok() && own.ok() ? std::stoi(shared->config) : kProcesses);
  }
  std::set<int> adopted;
  for (const pid_t child : children) {
    int status = 0;
    waitpid(child, &status, 0);
    adopted.insert(WIFEXITED(status) ? WEXITSTATUS(status) : kProcesses);
  }
  const TuningEntries entries = must(TuningTable(path).entries());
  REQUIRE_EQ(entries.size(), kProcesses + 1);
  CHECK(adopted == std::set{std::stoi(entries.at(key_of("shared")).config)});
  CHECK(entries.at(key_of("3")) == TuningEntry{"own \"é\"\n", 0.1 * 3});
  CHECK_REFUSED(TuningTable(path).publish(key_of("\xff"), {}), "not UTF-8");
}

TEST_CASE_FIXTURE(Tuning, "a damaged table is set aside, and a newer or pinned one is left alone") {
  CHECK_REFUSED(TuningTable(path, {.pinned = true}).entries(), "no such file");
  CHECK_REFUSED(TuningTable(folder).entries(), "not a regular file");
  REQUIRE_OK(TuningTable(path).publish(key_of("p"), {"c"}).status());
  const std::string sound = must(read_file(path));
  const auto with = [&](const std::string& from, const std::string& to) {
    return std::string(sound).replace(sound.find(from), from.size(), to);
  };
  const TuningTable pinned(path, {.pinned = true});
  CHECK_EQ(must(pinned.entries()).size(), 1);
  CHECK_REFUSED(pinned.publish(key_of("q"), {"c"}), "is pinned");

  const std::vector<std::string> damaged{sound.substr(0, sound.size() / 2),
                                         sound + std::string(100000, '['), with("\"card\"", "7"),
                                         with("null", "\"fast\""), with(": 1,", ": -1,")};
  for (size_t i = 0; i < damaged.size(); ++i) {
    std::ofstream(path) << damaged[i];
    CHECK_REFUSED(pinned.reload(), "table.json");
    CHECK(must(TuningTable(path).entries()).empty());
    const std::string aside = path + ".damaged" + (i == 0 ? "" : "-" + std::to_string(i + 1));
    expect_warning("set aside");
    CHECK_EQ(must(read_file(aside)), damaged[i]);
    CHECK_FALSE(fs::exists(path));
  }

  const std::string newer = with(": 1,", ": 2,");
  std::ofstream(path) << newer;
  CHECK_REFUSED(TuningTable(path).find(key_of("p")), "has version 2");
  CHECK_REFUSED(TuningTable(path).publish(key_of("q"), {"c"}), "has version 2");
  CHECK_EQ(must(read_file(path)), newer);
}

TEST_CASE_FIXTURE(Tuning, "a file that is no table is refused, and nothing happens to it") {
  for (const std::string& text :
       {std::string(R"({"hidden_size": 4096})"), std::string("[1]"),
        std::string(R"({"note": "tilepipe tuning table"})"), std::string(R"({"format": "oth)"),
        std::string("It says \"tilepipe tuning table\"."), std::string(100000, '[')}) {
    REQUIRE_OK(write_file(path, text));
    CHECK_REFUSED(TuningTable(path).entries(), "it is no table");
    CHECK_REFUSED(TuningTable(path).publish(key_of("p"), {"c"}), "it is no table");
    CHECK_EQ(must(read_file(path)), text);
    CHECK_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
  }
  // As mktemp leaves it.
  REQUIRE_OK(write_file(path, ""));
  CHECK_REFUSED(TuningTable(path, {.pinned = true}).entries(), "is empty");
  REQUIRE_OK(TuningTable(path).publish(key_of("p"), {"c"}).status());
  CHECK(warnings.empty());
  // The cache's own table mends itself, whatever became of it.
  REQUIRE_OK(write_file(folder / "tuning-v1.json", std::string(100, '\0')));
  CHECK(must(TuningTable(folder / "tuning-v1.json").entries()).empty());
  expect_warning("set aside");
}

TEST_CASE_FIXTURE(Tuning, "a batch is merged with other writers' entries, even if its work fails") {
  const TuningTable other(path);
  for (const char* name : {"1", "2", "3", "4", "5", "6"})
    must(other.publish(key_of(name), {"old"}));
  const TuningTable table(path);
  const absl::Status status = table.batch([&] {
    CHECK_EQ(must(table.publish(key_of("1"), {"ours"})).config, "old");
    must(table.publish(key_of("2"), {"ours"}, true));
    must(table.publish(key_of("both"), {"ours"}));
    must(table.publish(key_of("new"), {"ours"}));
    CHECK_REFUSED(table.publish(key_of("\xff"), {}), "not UTF-8");
    CHECK_EQ(must(other.publish(key_of("both"), {"theirs"})).config, "theirs");
    REQUIRE_OK(table.reload());
    CHECK(must(table.find(key_of("new"))).has_value());
    return absl::CancelledError("stop");
  });
  CHECK_REFUSED(status, "stop");
  const TuningEntries entries = must(TuningTable(path).entries());
  CHECK(entries == must(table.entries()));
  CHECK_EQ(entries.size(), 8);
  for (const auto& [name, config] :
       {std::pair{"1", "old"}, {"2", "ours"}, {"both", "theirs"}, {"new", "ours"}})
    CHECK_EQ(entries.at(key_of(name)).config, config);
}

TEST_CASE_FIXTURE(Tuning, "a tuning in which every candidate has a report keeps one") {
  const Autotuner tuner({"racy", "hash", kFour, false, TuningTable()});
  const Report race{.kind = ReportKind::kSharedRace, .headline = "a race", .lines = {}};
  const TuningWork work{
      .launch = [&](const TuningConfig&, const Stream&) { return race.to_status(); },
      .outputs = {}};
  const absl::Status status =
      tuner.tune("p", work, simulator().stream(), {.progress = nullptr}).status();
  CHECK_REFUSED(status, "none of the 4 configurations works");
  REQUIRE(Report::from(status).has_value());
  CHECK_EQ(Report::from(status)->headline, "a race");
}

// D += A * B. A config's parameters say how it behaves: BLOCK_K is its slice, TICKS its time, and
// MISTAKE what it adds in error. With FAILS it does not launch.
struct Product {
  Product(const DeviceContext& on, int rows, const Values& values)
      : device(on),
        size(rows),
        a(upload(on, DType::kF32, values)),
        d(upload(on, DType::kF32, values)),
        clock(upload(on, DType::kU32, {0})),
        kernel(must(test_module().kernel(on, "AddProduct"))) {}

  TuningWork work() {
    const auto launch = [this](const TuningConfig& config, const Stream& stream) {
      ++launches;
      if (config.integer("FAILS")) return absl::ResourceExhaustedError("too large");
      const AddProduct::Params params{pointer_to<const float>(a),
                                      pointer_to<const float>(a),
                                      pointer_to<float>(d),
                                      size,
                                      static_cast<int>(*config.integer("BLOCK_K")),
                                      static_cast<float>(config.integer("MISTAKE").value_or(0)),
                                      pointer_to<u32>(clock),
                                      static_cast<u32>(config.integer("TICKS").value_or(0))};
      return kernel.launch_items(stream, size * size, params);
    };
    return {.launch = launch, .outputs = {d}};
  }

  TuningOptions timed() {
    const auto stopwatch = [this](const Stream&, absl::FunctionRef<absl::Status()> run) {
      const double start = read_values(clock)[0];
      REQUIRE_OK(run());
      return 1e-6 * (read_values(clock)[0] - start);
    };
    return {.progress = nullptr, .rounds = 1, .sample_seconds = 0, .stopwatch = stopwatch};
  }

  DeviceContext device;
  int size;
  DeviceTensor a;
  DeviceTensor d;
  DeviceTensor clock;
  Kernel kernel;
  int launches = 0;
};

TuningConfig slice(i64 length, i64 ticks, const char* flaw = nullptr) {
  TuningConfig config{{{"BLOCK_K", length}, {"TICKS", ticks}}};
  if (flaw != nullptr) config.parameters[flaw] = 1;
  return config;
}

// The cheapest two are the quickest, and of no use.
const Configs kCandidates{slice(64, 30), slice(32, 20),          slice(16, 40),
                          slice(8, 50),  slice(2, 1, "MISTAKE"), slice(1, 1, "FAILS")};
const TuningOptions kQuiet{.progress = nullptr};

DEVICE_TEST("a tuned update in place happens once, and a table changes no deterministic bit") {
  Tuning tuning;
  const Configs configs{slice(64, 1), slice(8, 2)};
  const Autotuner tuner({.name = "add", .configs = configs, .table = TuningTable(tuning.path)});
  Product ones(device, 64, Values(4096, 1));
  REQUIRE_OK(tuner.run("64", ones.work(), device.stream(), kQuiet));
  CHECK(read_values(ones.d) == Values(4096, 65));
  CHECK_GT(ones.launches, 2);

  const auto result_with = [&](const TuningTable& table) {
    Product random(device, 16, normal_values(DType::kF32, 256, 1));
    const Autotuner fresh({.name = "add", .configs = configs, .table = table});
    REQUIRE_OK(fresh.run("16", random.work(), device.stream(), random.timed()));
    return read_values(random.d);
  };
  const Values tuned = result_with(TuningTable(tuning.path));
  set_deterministic_mode(true);
  const Values by_cost = result_with(TuningTable());
  CHECK(result_with(TuningTable(tuning.path)) == by_cost);
  CHECK(tuned != by_cost);
  tuning.set("TILEPIPE_CACHE_AUTOTUNING", "1");
  CHECK(result_with(TuningTable(tuning.path)) == tuned);
}

TEST_CASE_FIXTURE(Tuning, "the fastest right candidate wins, and is remembered for its key alone") {
  Product product(simulator(), 2, {1, 2, 3, 4});
  const DeviceContext& device = product.device;
  const TuningSpace space{"add", hash_of(test_module()), kCandidates, false, TuningTable(path)};
  const Autotuner tuner(space);
  CHECK(must(tuner.choose("p", device)).reason == Reason::kCost);
  const u64 generation = tuning_generation();

  TuningOptions options = product.timed();
  std::string shown;
  options.progress = [&](const TuningProgress& progress) { shown += progress.text + "\n"; };
  TuningWork work = product.work();
  std::atomic<int> prepared = 0;
  work.prepare = [&](const TuningConfig&) { return ++prepared, absl::OkStatus(); };
  const TuningChoice choice = must(tuner.tune("p", work, device.stream(), options));
  CHECK_EQ(choice.index, 1);
  CHECK_EQ(*choice.microseconds, doctest::Approx(20));
  CHECK_EQ(prepared, 6);
  CHECK_REFUSED(choice.trials[0].status, "too large");
  CHECK_REFUSED(choice.trials[1].status, "element 0 is 9, not 8");
  CHECK_REFUSED(absl::UnknownError(shown), "chose BLOCK_K=32 TICKS=20 (20.00 us)");
  CHECK(read_values(product.d) == Values{1, 2, 3, 4});
  CHECK_GT(tuning_generation(), generation);

  const auto reason_of = [&](TuningSpace other, const std::string& problem, int sms) {
    other.table = TuningTable(path);
    return must(Autotuner(other).choose(problem, simulator({.sms = sms}))).reason;
  };
  CHECK(reason_of(space, "p", 4) == Reason::kTable);
  CHECK(reason_of(space, "q", 4) == Reason::kCost);
  CHECK(reason_of(space, "p", 5) == Reason::kCost);
  CHECK(reason_of({"add", hash_of(Module("other", "")), kCandidates}, "p", 4) == Reason::kCost);
  CHECK(reason_of({"add", space.kernel_hash, {kCandidates[1]}}, "p", 4) == Reason::kCost);
  CHECK_EQ(must(space.table->entries()).begin()->first.target, "sim:sm90, sm_90a, 4 SMs");

  // Once warm it needs no file.
  fs::remove_all(folder);
  product.launches = 0;
  REQUIRE_OK(tuner.run("p", product.work(), device.stream(), kQuiet));
  CHECK_EQ(product.launches, 1);
  CHECK_EQ(must(tuner.choose("p", device)).index, 1);
  CHECK(read_values(product.d) == Values{8, 12, 18, 26});
}

TEST_CASE_FIXTURE(Tuning, "without real time the cheapest right candidate is chosen") {
  Product product(simulator(), 2, {1, 2, 3, 4});
  const auto tune = [&](const TuningWork& work, const Configs& configs = kCandidates,
                        bool ranked = false, const TuningOptions& options = kQuiet) {
    product.launches = 0;
    return Autotuner({"add", "", configs, ranked, TuningTable()})
        .tune("p", work, product.device.stream(), options);
  };
  TuningWork work = product.work();
  CHECK_EQ(must(tune(work)).index, 3);
  CHECK_FALSE(must(tune(work)).microseconds.has_value());
  CHECK_EQ(must(tune(work, kCandidates, true)).index, 0);
  CHECK_EQ(
      must(tune(work, kCandidates, false, {.progress = nullptr, .run_on_simulator = false})).index,
      5);
  CHECK_EQ(product.launches, 0);
  const Configs split{kCandidates[0], kCandidates[4]};
  CHECK_REFUSED(tune(work, split), "give a check or a reference");
  CHECK_REFUSED(tune(work, {kCandidates[5]}), "BLOCK_K=1 FAILS=1 TICKS=1: too large");
  CHECK_REFUSED(tune(work, {}), "has no configs");
  CHECK_REFUSED(tune({}), "work.launch is null");
  CHECK_REFUSED(tune(work, split, false, {.rounds = 0}), "rounds is 0");

  work.reference = [&](const Stream& on) { return product.work().launch(kCandidates[2], on); };
  CHECK_EQ(must(tune(work, split)).index, 0);
  work.tolerance = 0.5;
  CHECK_EQ(must(tune(work, split)).index, 1);
  work.check = [&] {
    return read_values(product.d)[0] == 8 ? absl::OkStatus() : absl::DataLossError("not 8");
  };
  CHECK_EQ(must(tune(work)).index, 3);
  CHECK_EQ(product.launches, 3);
  work.check = []() -> absl::Status { throw std::runtime_error("the user's own"); };
  CHECK_THROWS(tune(work).IgnoreError());
  CHECK(read_values(product.d) == Values{1, 2, 3, 4});
}

TEST_CASE_FIXTURE(Tuning,
                  "an idle candidate is caught, and a strided output's gaps are not touched") {
  const DeviceContext device = simulator();
  const DeviceTensor whole = upload(device, DType::kU8, {7, 1, 7, 2, 7, 3}, {3, 2});
  auto* bytes = static_cast<u8*>(whole.view().data);
  const auto launch = [&](const TuningConfig& config, const Stream& stream) {
    CHECK_EQ(read_values(whole)[1], 1);
    REQUIRE_OK(stream.fill(bytes + 3, 9, 1));  // As if by another stream.
    for (i64 row = 0; row < *config.integer("BLOCK_ROWS"); ++row)
      REQUIRE_OK(stream.fill(bytes + 2 * row, 7, 1));
    return absl::OkStatus();
  };
  Configs configs;
  for (int rows : {2, 3, 3}) configs.push_back({{{"BLOCK_ROWS", rows}}, std::max(1, rows * rows)});
  const TuningWork work{launch, {{bytes + 4, DType::kU8, {3}, {-2}}}, true};
  const Autotuner tuner({.name = "fill", .configs = configs, .table = TuningTable()});
  const auto instant = [](const Stream&, absl::FunctionRef<absl::Status()>) { return 1.0; };
  CHECK_EQ(must(tuner.tune("p", work, device.stream(), {.progress = nullptr, .stopwatch = instant}))
               .index,
           1);
  CHECK(read_values(whole) == Values{7, 1, 7, 9, 7, 3});
}

TEST_CASE_FIXTURE(Tuning,
                  "a capture, a pinned table and one that cannot be written stop no launch") {
  Product product(simulator(), 1, {1});
  const Stream stream = must(product.device.create_stream());
  const Configs configs{slice(1, 9), slice(2, 1)};
  const Autotuner tuner({.name = "add", .configs = configs});
  const TuningTable before = default_tuning_table();
  const auto run = [&] { return tuner.run("p", product.work(), stream, product.timed()); };
  const auto chosen = [&] { return must(tuner.choose("p", product.device)).index; };

  set_default_tuning_table(TuningTable(path));
  CHECK_REFUSED(stream.capture(run), "being captured");
  REQUIRE_OK(run());
  REQUIRE_OK(stream.launch(must(stream.capture(run))));
  CHECK(read_values(product.d) == Values{3});
  CHECK_EQ(chosen(), 1);

  set_default_tuning_table(TuningTable(path, {.pinned = true}));
  product.launches = 0;
  REQUIRE_OK(tuner.run("q", product.work(), stream));
  CHECK_EQ(product.launches, 1);
  CHECK_REFUSED(tuner.tune("q", product.work(), stream), "is pinned");

  const TuningTable edited(path);
  const TuningKey key = must(edited.entries()).begin()->first;
  REQUIRE_OK(edited.publish(key, {"BLOCK_K=3"}, true).status());
  set_default_tuning_table(edited);
  CHECK_EQ(chosen(), 0);
  expect_warning("names 'BLOCK_K=3'");
  REQUIRE_OK(run());
  CHECK_EQ(must(TuningTable(path).find(key))->config, to_string(configs[1]));

  set_default_tuning_table(TuningTable(path + "/under a file"));
  CHECK_REFUSED(tuner.tune("p", product.work(), stream, kQuiet), "cannot write");
  REQUIRE_OK(run());
  expect_warning("lasts only for this process");
  CHECK_EQ(chosen(), 1);

  set_deterministic_mode(true);
  CHECK_EQ(chosen(), 0);
  set("TILEPIPE_AUTOTUNE_BLOCK_K", "2");
  CHECK(must(tuner.choose("p", product.device)).reason == Reason::kFilter);
  set_default_tuning_table(before);
}

}  // namespace
}  // namespace tilepipe::testing
