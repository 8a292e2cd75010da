// What the command does to files, to its standard streams and to other processes.
#include <array>
#include <csignal>
#include <filesystem>
#include <sys/inotify.h>
#include <unistd.h>

#include <absl/strings/str_split.h>

#include <tilepipe/runtime/tuning/table.h>

#include "tests/examples/cli/command.h"

namespace tilepipe::testing {
namespace {

namespace fs = std::filesystem;

// A folder of its own, with two small operands and a model that holds both.
struct Desk {
  Desk() {
    fs::remove_all(folder);
    fs::create_directories(folder / "tmp");
    const HostTensor x = normal(DType::kBf16, 8, 128, 1);
    REQUIRE_OK(write_safetensors(folder / "a.safetensors", {{"x", &x}}));
    REQUIRE_OK(write_safetensors(folder / "b.safetensors", {{"x", &x}}));
    REQUIRE_OK(write_safetensors(folder / "model.safetensors", {{"a", &x}, {"b", &x}}));
  }

  // A line of the shell, in which "$0" is the command.
  Outcome shell(const std::string& line) const {
    return run_program({"/usr/bin/env", "--default-signal", "-C", folder,
                        "TMPDIR=" + (folder / "tmp").string(), "/bin/sh", "-c", line,
                        command_path()});
  }
  Outcome run(const std::string& words) const { return shell("exec \"$0\" " + words); }
  void expect(const std::string& words, int status, const std::string& message = "") const {
    const Outcome outcome = run(words);
    INFO(words, ": expected '", message, "' in: ", outcome.err);
    CHECK_EQ(outcome.status, status);
    CHECK(absl::StrContains(outcome.err, message));
  }
  std::string text_of(const char* name) const { return must(read_file(folder / name)); }
  void put(const char* name, const std::string& text) const {
    REQUIRE_OK(write_file(folder / name, text));
  }

  // Runs the command with a compiler that makes a temporary file and a process, and then
  // interrupts it.
  Outcome interrupted(const std::string& signal, const std::string& words) const {
    put("compiler",
        "#!/bin/sh\nmktemp\nsleep 60 &\necho $$ $! > pids\nkill -" + signal + " $COMMAND\nwait\n");
    fs::permissions(folder / "compiler", fs::perms::owner_all);
    return shell("COMMAND=$$ TILEPIPE_CXX=$PWD/compiler exec \"$0\" " + words);
  }

  fs::path folder = scratch_folder() / "desk";
  std::string product = "matmul --device sim:sm90 --a a.safetensors --b b.safetensors ";
  std::string tuning = "tune --device sim:sm90 --table table.json ";
};

TEST_CASE_FIXTURE(Desk, "a signal ends the command, and leaves no scratch folder and no compiler") {
  for (const auto& [signal, words] :
       {std::pair{"INT", product + "--out d.npy"},
        {"HUP", "precompile --arch sim:sm90 --out kernels --jobs 1 8x8x128"},
        {"TERM", "bench --device sim:sm90 --suite sim --small"}}) {
    INFO(words);
    fs::remove(folder / "pids");
    CHECK_EQ(interrupted(signal, words).status, -1);
    CHECK(fs::is_empty(folder / "tmp"));
    for (const std::string& id : Words(absl::StrSplit(text_of("pids"), ' ')))
      CHECK_NE(kill(std::stoi(id), 0), 0);
  }
}

TEST_CASE_FIXTURE(Desk, "text that cannot be written is an error") {
  for (const std::string& words :
       Words{"--help", "--version", "matmul --help", "layout size 4:1", tuning + "4096x4096x4096",
             product + "--out d.npy", "precompile --arch sim:sm90 --out k --list"}) {
    expect(words + " > /dev/full", 2, "cannot write to standard output");
  }
  expect(product + "--out d.npy >&-", 2, "cannot write to standard output");
  // A pipe whose only reader has gone.
  const Outcome piped = shell("mkfifo pipe; exec 3<>pipe 4>pipe 3<&-; exec \"$0\" --version >&4");
  CHECK_EQ(piped.status, 2);
  expect("layout draw 4:1 --svg /dev/stdout > /dev/full", 2, "No space left");
}

TEST_CASE_FIXTURE(Desk, "an output goes through standard output, and the text to standard error") {
  expect(product + "--out d.safetensors", 0);
  const std::string d = text_of("d.safetensors");
  for (const char* name : {"/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"}) {
    const Outcome outcome = run(product + "--out " + name);
    CHECK(outcome.out == d);
    CHECK(absl::StrContains(outcome.err, "device: sim:sm90"));
  }
  CHECK(run(product + "--out /dev/stdout | cat").out == d);
  put("log", "before");
  expect(product + "--out /dev/stdout >> log", 0);
  CHECK(text_of("log") == "before" + d);
  CHECK(run(product + "--out d.safetensors --trace /dev/stdout").out.starts_with('{'));
  CHECK_EQ(run(product + "--out /dev/null --trace /dev/null > /dev/null").err, "");

  const std::string csv =
      run("bench --device sim:sm90 --suite sim,sim --small --csv /dev/stdout").out;
  CHECK(csv.starts_with("op,"));
  CHECK_EQ(std::ranges::count(csv, '\n'), 2);
}

TEST_CASE_FIXTURE(Desk, "an extension that promises another format gets a warning") {
  expect(product + "--out d.csv", 0,
         "warning: --out is 'd.csv', but it is written as .safetensors");
  expect(product + "--out d.NPY", 0, "warning: --out");
  expect(product + "--out d.npy --trace t.npy", 0, "warning: --trace");
  expect("layout draw 4:1 --svg x.png", 0, "warning: --svg");
  CHECK_FALSE(absl::StrContains(run(product + "--out d.bin --trace t.json").err, "warning"));
}

TEST_CASE_FIXTURE(Desk, "no output replaces other data or another output, by any path") {
  const std::string model = text_of("model.safetensors");
  fs::create_symlink("model.safetensors", folder / "soft");
  fs::create_hard_link(folder / "model.safetensors", folder / "hard");
  fs::create_symlink("new.json", folder / "dangling");
  const std::string quantize = "quantize --device sim:sm90 --format fp8-block --in ";
  for (const char* out :
       {"model.safetensors", "./tmp/../model.safetensors", "soft", "hard", "/dev/stdout >> hard"})
    expect(quantize + "model.safetensors:a --out " + out, 2, "(--in) that holds other data");
  expect("compress --prune --in soft:a --out hard", 2, "(--in)");
  expect("matmul --a soft:a --b b.safetensors --out hard", 2, "(--a)");
  expect("matmul --a a.safetensors --b soft:b --out hard", 2, "(--b)");
  expect(product + "--bias soft:a --out hard", 2, "(--bias)");
  expect(product + "--groups soft:a --out hard", 2, "(--groups)");
  CHECK(text_of("model.safetensors") == model);

  for (const std::string& flag : Words{"--trace", "--report-json", "--profile"}) {
    expect(product + "--out d.npy " + flag + " a.safetensors", 2, "(--a)");
    expect(product + "--out new.json " + flag + " dangling", 2, "the same file");
  }
  expect("demo --trace new.json --report-json ./new.json", 2, "the same file");
  put("shapes", "4096x4096x4096\n");
  expect(tuning + "--shapes shapes --report-json shapes", 2, "(--shapes)");
  expect(tuning + "--shapes shapes --report-json table.json", 2, "the same file");
  expect(tuning + "--shapes shapes", 0);
  expect(product + "--table table.json --out table.json", 2, "(--table)");
  CHECK_EQ(shell("TILEPIPE_TUNING_TABLE=table.json \"$0\" " + product + "--out table.json").status,
           2);

  const std::string a = text_of("a.safetensors");
  expect(quantize + "a.safetensors --out /dev/stdout >> a.safetensors", 2, "(--in)");
  // The second time it has scales.
  for (int i = 0; i < 2; ++i) expect(quantize + "a.safetensors --out a.safetensors", 0);
  CHECK(text_of("a.safetensors") != a);
}

TEST_CASE_FIXTURE(Desk, "bench writes over its results only if none is lost") {
  const std::string header = "op,shape,us,peer,peer_us,suite";
  put("run.csv", header + "\ngemm,1x1x1,2,cuBLAS,3,dense\n");
  put("again.csv", header + "\ngemm,1x1x1,5,cuBLAS,6,dense\n");
  put("noted.csv", header + ",owner\ngemm,1x1x1,2,cuBLAS,3,dense,me\n");
  put("peers.csv", "op,shape,us,peer\ngemm,1x1x1,4,other\n");
  expect("bench --from run.csv --chart run.csv", 2, "(--from)");
  expect("bench --from run.csv --peers peers.csv --csv peers.csv", 2, "(--peers)");
  expect("bench --from run.csv --csv x --chart ./x", 2, "the same file");
  expect("bench --from noted.csv --csv noted.csv", 2, "(--from)");
  expect("bench --from run.csv again.csv --csv again.csv", 2, "(--from)");
  for (int i = 0; i < 2; ++i) expect("bench --from run.csv --csv run.csv", 0);
}

TEST_CASE_FIXTURE(Desk, "a file that is no table stays, and --list moves not even a damaged one") {
  const std::string config = R"({"hidden_size": 4096})";
  put("table.json", config);
  for (const std::string& words :
       {tuning + "8x8x8", tuning + "--list", product + "--out d.npy --table table.json",
        std::string("compress --in a.safetensors --out w --table table.json")}) {
    expect(words, 2, "it is no table");
  }
  CHECK_EQ(shell("TILEPIPE_TUNING_TABLE=table.json \"$0\" " + product + "--out d.npy").status, 2);
  CHECK_EQ(text_of("table.json"), config);
  const std::string damaged = R"({"format": "tilepipe tuning table", "vers)";
  put("table.json", damaged);
  expect(tuning + "--list", 2, "it is not JSON");
  CHECK_EQ(text_of("table.json"), damaged);
  expect(tuning + "4096x4096x4096", 0, "set aside");
}

TEST_CASE_FIXTURE(Desk, "tune seldom opens its table, and keeps its choices whatever ends it") {
  const std::string shapes = "1..100x4096x4096";
  const int events = inotify_init1(IN_NONBLOCK);
  REQUIRE_GE(inotify_add_watch(events, folder.c_str(), IN_OPEN | IN_CLOSE | IN_MOVED_TO), 0);
  expect(tuning + shapes, 0);
  int writes = 0;
  int reads = 0;
  alignas(inotify_event) std::array<char, 4096> buffer{};
  for (ssize_t size = 0; (size = read(events, buffer.data(), buffer.size())) > 0;) {
    for (const char* at = buffer.data(); at < buffer.data() + size;) {
      const auto* event = reinterpret_cast<const inotify_event*>(at);
      const bool of_table = event->len > 0 && std::string_view(event->name) == "table.json";
      writes += of_table && event->mask == IN_MOVED_TO ? 1 : 0;
      reads += of_table && event->mask == IN_OPEN ? 1 : 0;
      at += sizeof(inotify_event) + event->len;
    }
  }
  close(events);
  CHECK_GE(writes, 1);
  CHECK_LE(writes, 20);
  CHECK_LE(reads, 20);

  const std::string whole = text_of("table.json");
  // Only the last shape is small enough to be launched, and so compiled.
  fs::remove(folder / "table.json");
  CHECK_EQ(interrupted("INT", tuning + shapes + " 8x8x128").status, -1);
  CHECK(text_of("table.json") == whole);
  fs::remove(folder / "table.json");
  CHECK_GT(shell("TILEPIPE_CXX=false \"$0\" " + tuning + shapes + " 8x8x128").status, 0);
  CHECK(text_of("table.json") == whole);
}

TEST_CASE_FIXTURE(Desk, "an input that its conversion makes infinite fails the check") {
  REQUIRE_OK(write_npy(folder / "large.npy", filled(DType::kF32, {8, 128}, 1e6)));
  expect(
      "matmul --device sim:sm90 --a large.npy --b b.safetensors --out d.npy --format f16 --check",
      1, "the check failed: a has 1e+06 at row 0, column 0, which as f16 became inf");
}

TEST_CASE_FIXTURE(Desk, "a product that is too large to check is a report, which names the flag") {
  REQUIRE_OK(write_npy(folder / "tall.npy", filled(DType::kF16, {16384, 8}, 1)));
  expect(
      "matmul --device sim:sm90 --a tall.npy --b tall.npy --out d.npy --out-dtype f32 "
      "--report-json r.json",
      1, "run this one with --no-checks");
  CHECK(absl::StrContains(text_of("r.json"), "it would touch at least"));
  CHECK(absl::StrContains(text_of("r.json"), "--no-checks"));
}

}  // namespace
}  // namespace tilepipe::testing
