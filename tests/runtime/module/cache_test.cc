// Run-time compilation and its cache.
#include <array>
#include <chrono>
#include <thread>

#include "tests/runtime/module/support.h"

namespace tilepipe::testing {
namespace {

using namespace std::chrono_literals;

void put_file(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  REQUIRE_OK(write_file(path, text));
}

// A compiler that runs `first`, and then the real one.
fs::path compiler_that(const fs::path& folder, const std::string& first) {
  put_file(folder / "c++", absl::StrFormat("#!/bin/sh\n%s\nexec '%s' \"$@\"\n", first,
                                           must(Toolchain::find().host_compiler)));
  fs::permissions(folder / "c++", fs::perms::owner_all);
  return folder / "c++";
}

void make_older(const fs::path& file, std::chrono::hours age) {
  fs::last_write_time(file, fs::file_time_type::clock::now() - age);
}

DEVICE_TEST("a module's kernel runs, and a compile error names the user's file and line") {
  const auto place = [&](const char* file, int line) {
    return device.info().runs_host_code() ? absl::StrFormat("%s:%d:", file, line)
                                          : absl::StrFormat("%s(%d)", file, line);
  };
  CHECK_EQ(number_from(device, module_with_base(40), "Put<(3 - 1)>"), 42);
  const Module broken("b\u00fc \"x\".h",
                      "\xef\xbb\xbf// A byte-order mark.\r\n\r\nint x = misspelt;");
  const absl::Status status = broken.kernel(device, "K").status();
  CHECK_REFUSED(status, place("b\u00fc \"x\".h", 3));
  CHECK_REFUSED(status, "misspelt");
  const Module deep("top.h", "#include <a/b.h>",
                    {{"a/b.h", "\n#include \"c.h\""}, {"a/c.h", "\n\n\n?"}});
  CHECK_REFUSED(deep.kernel(device, "K"), place("a/c.h", 4));
  CHECK_REFUSED(Module("k.h", "struct K {};").kernel(device, "K"), "A kernel needs");
}

DEVICE_TEST("a module from a file takes its headers from the disk, whatever their names") {
  const fs::path folder = scratch_folder() / "a b;$(c) 'd' `e`" / device.info().arch;
  put_file(folder / "src/put.h", std::string("#pragma once\n") + kPutSource);
  put_file(folder / "src/numbers/base.h", "#include \"../put.h\"\n  #  include \"../../deep.h\"");
  for (const int base : {10, 20}) {
    put_file(folder / "deep.h", absl::StrFormat("constexpr int kBase = %d;", base));
    CHECK_EQ(number_from(device, must(Module::from_file(folder / "src/put.h"))), base + 1);
    const Module absolute("top.h", "#include \"" + (folder / "src/put.h").string() + "\"");
    CHECK_EQ(number_from(device, absolute), base + 1);
  }
  put_file(folder / "deep.h", "\nconstexpr int kBase = misspelt;");
  CHECK_REFUSED(must(Module::from_file(folder / "src/put.h")).kernel(device, "Put<1>"),
                device.info().runs_host_code() ? "deep.h:2:" : "deep.h(2)");
}

TEST_CASE("a kernel is compiled once, and again when anything that it is made from changes") {
  const FreshCache cache("changes");
  const DeviceContext device = simulator();
  const DeviceContext other = simulator();
  Module module = module_with_base(10);
  std::thread rival([&] { module.kernel(other, "Put<1>").IgnoreError(); });
  const absl::StatusOr<Kernel> first = module.kernel(device, "Put<1>");
  rival.join();
  CHECK_EQ(number_from(simulator(), module_with_base(10)), 11);
  CHECK_EQ(cache.misses(), 1);
  CHECK_EQ(cache.hits(), 2);
  CHECK_EQ(number_from(device, module, "Put<2>"), 12);
  CHECK_EQ(number_from(device, module_with_base(20)), 21);
  REQUIRE_OK(set_module_options({.fast_math = true}, module));
  CHECK_NE(must(module.kernel(device, "Put<1>")).hash(), must(first).hash());
  CHECK_EQ(cache.misses(), 4);
  // The device still has this one.
  REQUIRE_OK(set_module_options({.fast_math = false}, module));
  CHECK_EQ(must(module.kernel(device, "Put<1>")).hash(), must(first).hash());
  CHECK_EQ(cache.hits(), 2);
  const ScopedVariable compiler("TILEPIPE_CXX", compiler_that(cache.folder(), ""));
  CHECK_NE(must(module.kernel(simulator(), "Put<1>")).hash(), must(first).hash());
  CHECK_EQ(cache.misses(), 5);
  CHECK_EQ(cache.entries().size(), 5);
}

TEST_CASE("a header that a flag brings in is never stale") {
  const FreshCache cache("flags");
  Module module("put.h", kPutSource);
  REQUIRE_OK(set_module_options({.cpu_compiler_flags = "-I" + cache.folder().string()}, module));
  for (const int base : {10, 20}) {
    put_file(cache.folder() / "numbers/base.h", absl::StrFormat("constexpr int kBase = %d;", base));
    CHECK_EQ(number_from(simulator(), module), base + 1);
  }
}

TEST_CASE("a failed build is remembered until the module changes, and a missing compiler is not") {
  const FreshCache cache("failures");
  Module broken("broken.h", "?");
  for (int i = 0; i < 2; ++i) CHECK_REFUSED(broken.kernel(simulator(), "K"), "broken.h:1");
  CHECK_EQ(cache.misses(), 1);
  REQUIRE_OK(set_module_options({.max_unroll = 2}, broken));
  CHECK_REFUSED(broken.kernel(simulator(), "K"), "broken.h:1");
  CHECK_EQ(cache.misses(), 2);

  const Module module = module_with_base(10);
  {
    const ScopedVariable compiler("TILEPIPE_CXX", cache.folder() / "absent");
    CHECK_REFUSED(module.kernel(simulator(), "Put<1>"), "which is no program");
  }
  CHECK_EQ(number_from(simulator(), module), 11);
}

TEST_CASE("a damaged entry is built again, and does not harm a kernel that was loaded from it") {
  const FreshCache cache("damage");
  const DeviceContext device = simulator();
  CHECK_EQ(number_from(device, module_with_base(20)), 21);
  const std::string of_another_key = must(read_file(cache.entries().at(0)));
  fs::remove_all(cache.root());
  CHECK_EQ(number_from(device, module_with_base(10)), 11);
  const fs::path entry = cache.entries().at(0);
  const std::string whole = must(read_file(entry));
  fs::resize_file(entry, 10);
  CHECK_EQ(number_from(device, module_with_base(10)), 11);

  std::string flipped = whole;
  flipped[whole.size() / 2] ^= 1;
  std::string newer = whole;
  newer.replace(newer.rfind("entry 1"), 7, "entry 2");
  for (const std::string& damaged : {flipped, newer, of_another_key, std::string()}) {
    REQUIRE_OK(write_file(entry, damaged));
    CHECK_EQ(number_from(simulator(), module_with_base(10)), 11);
  }
  CHECK_EQ(number_from(simulator(), module_with_base(10)), 11);
  CHECK_EQ(cache.misses(), 6);
  CHECK_EQ(cache.hits(), 1);
}

CHILD_CASE("four threads want one kernel") {
  std::array<double, 4> numbers{};
  {
    std::vector<std::jthread> threads;
    threads.reserve(numbers.size());
    for (double& number : numbers)
      threads.emplace_back([&] { number = number_from(simulator(), module_with_base(10)); });
  }
  for (const double number : numbers) CHECK_EQ(number, 11);
}

TEST_CASE("eight processes share an empty cache, though one is killed as it compiles") {
  const FreshCache cache("processes");
  // The others' compiles wait for its death, so that it cannot find their entry instead.
  constexpr const char* kScript = R"(
    [ -z "$DOOMED" ] || { kill -9 $PPID; : > "$0.died"; exit 1; }
    for try in $(seq 300); do [ -e "$0.died" ] && break; sleep 0.2; done)";
  const ScopedVariable compiler("TILEPIPE_CXX", compiler_that(cache.folder(), kScript));
  const auto run = [&](int index, bool doomed) {
    const fs::path log = cache.folder() / std::to_string(index);
    return run_child("four threads want one kernel", log,
                     {"TMPDIR=" + cache.folder().string(), doomed ? "DOOMED=1" : "DOOMED="});
  };
  std::array<Outcome, 8> outcomes;
  {
    std::vector<std::jthread> threads;
    threads.reserve(outcomes.size());
    for (int i = 0; i < 8; ++i) threads.emplace_back([&, i] { outcomes.at(i) = run(i, i == 0); });
  }
  CHECK_EQ(outcomes[0].status, -1);
  for (int i = 1; i < 8; ++i) CHECK_MESSAGE(outcomes.at(i).status == 0, outcomes.at(i).out);
  REQUIRE_EQ(cache.entries().size(), 1);
  // A hit needs no compiler, so this one lives.
  CHECK_EQ(run(0, true).status, 0);

  const fs::path entry = cache.entries().at(0);
  const u64 size = fs::file_size(entry);
  fs::resize_file(entry, size / 2);
  CHECK_EQ(number_from(simulator(), module_with_base(10)), 11);
  CHECK_EQ(cache.misses(), 1);
  CHECK_EQ(fs::file_size(entry), size);
}

TEST_CASE("a cache can be moved, and one that is read-only or cannot be made only costs time") {
  const FreshCache cache("moved");
  CHECK_EQ(number_from(simulator(), module_with_base(10)), 11);
  const fs::path moved = cache.folder() / "else where";
  fs::rename(cache.root(), moved);
  const ScopedVariable path("TILEPIPE_CACHE_PATH", moved);
  const fs::path folder = files_under(moved).at(0).parent_path();
  fs::permissions(folder, fs::perms::owner_read | fs::perms::owner_exec);
  CHECK_EQ(number_from(simulator(), module_with_base(10)), 11);
  CHECK_EQ(cache.hits(), 1);
  CHECK_EQ(number_from(simulator(), module_with_base(20)), 21);
  fs::permissions(folder, fs::perms::owner_all);
  {
    const ScopedVariable no_scratch("TMPDIR", cache.folder() / "absent");
    CHECK_EQ(number_from(simulator(), module_with_base(10)), 11);
    CHECK_REFUSED(module_with_base(30).kernel(simulator(), "Put<1>"), "set TMPDIR");
  }

  const ScopedVariable under_file("TILEPIPE_CACHE_PATH", files_under(moved).at(0) / "cache");
  CHECK_EQ(number_from(simulator(), module_with_base(10)), 11);
}

TEST_CASE("at its limit the cache drops its least recently used entries, and nothing else") {
  const FreshCache cache("limit");
  const Module module = module_with_base(10);
  CHECK_EQ(number_from(simulator(), module, "Put<1>"), 11);
  const fs::path first = cache.entries().at(0);
  CHECK_EQ(number_from(simulator(), module, "Put<2>"), 12);
  const fs::path second = cache.entries().at(cache.entries().at(0) == first ? 1 : 0);
  const fs::path own = first.parent_path() / "notes";
  const fs::path abandoned = first.parent_path() / ".tilepipe-1";
  const fs::path in_progress = first.parent_path() / ".tilepipe-2";
  for (const fs::path& file : {own, abandoned, in_progress}) put_file(file, "text");
  for (const fs::path& file : {first, own, abandoned}) make_older(file, 2h);
  make_older(second, 1h);
  CHECK_EQ(number_from(simulator(), module, "Put<1>"), 11);

  const ScopedVariable limit("TILEPIPE_CACHE_MAX_BYTES",
                             std::to_string(fs::file_size(first) * 5 / 2));
  CHECK_EQ(number_from(simulator(), module, "Put<3>"), 13);
  for (const fs::path& file : {first, own, in_progress}) CHECK(fs::exists(file));
  for (const fs::path& file : {second, abandoned}) CHECK_FALSE(fs::exists(file));
  CHECK_EQ(cache.entries().size(), 4);

  set_cache_config(CacheConfig{.path = cache.root(), .max_bytes = 100});
  CHECK_EQ(number_from(simulator(), module, "Put<4>"), 14);
  set_cache_config(std::nullopt);
  CHECK_EQ(cache.entries().size(), 2);
}

TEST_CASE("the environment gives the cache's config, and a bad value is refused") {
  const ScopedVariable folders("TILEPIPE_PRECOMPILED", "a b::c");
  const ScopedVariable limit("TILEPIPE_CACHE_MAX_BYTES", "3g");
  CHECK(must(get_cache_config()).precompiled == std::vector<std::string>{"a b", "c"});
  CHECK_EQ(must(get_cache_config()).max_bytes, u64{3} << 30);
  for (const char* value : {"-1", "G", "1.5G", "2T", "99999999999G"}) {
    const ScopedVariable bad("TILEPIPE_CACHE_MAX_BYTES", value);
    CHECK_REFUSED(module_with_base(1).kernel(simulator(), "Put<1>"), "TILEPIPE_CACHE_MAX_BYTES is");
  }
  const ScopedVariable bad("TILEPIPE_MISS_IS_ERROR", "perhaps");
  CHECK_REFUSED(get_cache_config(), "must be 0 or 1");
}

TEST_CASE("with strip_hash a file has a plain name, and edited source still replaces it") {
  const FreshCache cache("stripped");
  const DeviceContext device = simulator();
  for (const int base : {10, 20}) {
    Module module = module_with_base(base);
    REQUIRE_OK(set_module_options({.strip_hash = true}, module));
    CHECK_EQ(number_from(device, module), base + 1);
    CHECK_EQ(number_from(simulator(), module), base + 1);
    REQUIRE_EQ(cache.entries().size(), 1);
    CHECK_EQ(cache.entries().at(0).filename().string(), "tp_put_Put_1_.b256.sm90a.so");
  }
  CHECK_EQ(cache.hits(), 2);
}

TEST_CASE("a precompiled folder needs no compiler, and a miss can be an error") {
  const FreshCache cache("precompiled");
  const fs::path folder = cache.folder() / "ship" / "it";
  const Module module = module_with_base(10);
  const std::vector<KernelSpec> kernels{{module, "Put<1>"}, {module, "Put<2>"}, {module, "Put<1>"}};
  std::vector<int> told;
  const auto built = must(precompile(kernels, "sim:sm90", folder, 2,
                                     [&](const PrecompiledKernel& /*kernel*/, int done, int total) {
                                       told.push_back(10 * done + total);
                                     }));
  CHECK(told == std::vector{12, 22});
  REQUIRE_EQ(built.size(), 2);
  CHECK_EQ(built[1].smem_bytes, 1002);
  CHECK_FALSE(built[1].reused);
  CHECK(must(precompile(kernels, "sim:sm90", folder)).at(1).reused);

  const ScopedVariable strict("TILEPIPE_MISS_IS_ERROR", "1");
  CHECK(absl::IsNotFound(module.kernel(simulator(), "Put<1>").status()));
  const ScopedVariable compiler("TILEPIPE_CXX", cache.folder() / "absent");
  {
    const ScopedVariable as_cache("TILEPIPE_CACHE_PATH", folder);
    CHECK_EQ(number_from(simulator(), module), 11);
  }
  const ScopedVariable given("TILEPIPE_PRECOMPILED", "nowhere:" + folder.string());
  CHECK_EQ(number_from(simulator(), module, "Put<2>"), 12);
  CHECK_EQ(cache.precompiled(), 2);
  CHECK_REFUSED(module.kernel(simulator(), "Put<3>"), "Put<3> of 'put.h' is neither cached nor");
  CHECK_REFUSED(module_with_base(20).kernel(simulator(), "Put<1>"), "a miss is set to be an error");
  fs::resize_file(built[0].path, 1000);
  CHECK_REFUSED(module.kernel(simulator(), "Put<1>"), fs::path(built[0].path).filename());
  CHECK(cache.entries().empty());
}

TEST_CASE("precompile refuses bad arguments and reports a kernel that does not compile") {
  const fs::path folder = scratch_folder() / "refused";
  std::vector<KernelSpec> kernels{{module_with_base(1), "Put<1>", {.strip_hash = true}}};
  CHECK_REFUSED(precompile(kernels, "sm_90", folder), "the arch is 'sm_90'");
  CHECK_REFUSED(precompile(kernels, "sim:sm90", folder, -1), "jobs is -1");
  CHECK_REFUSED(precompile(kernels, "sim:sm90", ""), "is empty");
  CHECK_REFUSED(precompile(kernels, "sim:sm90", TILEPIPE_SOURCE_DIR "/LICENSE/x"), "cannot make");
  kernels.push_back({module_with_base(2), "Put<1>", {.strip_hash = true}});
  CHECK_REFUSED(precompile(kernels, "sim:sm90", folder), "turn strip_hash off");
  CHECK_FALSE(fs::exists(folder));
  kernels = {{module_with_base(1), "Absent"}};
  CHECK_REFUSED(precompile(kernels, "sim:sm90", folder), "compiling Absent");
  CHECK(fs::is_empty(folder));
}

TEST_CASE("what is no type, no header's name or no text is refused before any compile") {
  const FreshCache cache("refusals");
  const DeviceContext device = simulator();
  for (const char* type :
       {"", "Put<1>; int x", "Put<1>) (", "Put<1>\n#error", "Put<1> // x", "(K"}) {
    CHECK_REFUSED(module_with_base(1).kernel(device, type), "must be the name of a type");
  }
  const std::string absolute = scratch_folder() / "a.h";
  for (const char* header :
       {absolute.c_str(), "../a.h", "a/", "", ".", "a>b", "tilepipe/a.h", "./tilepipe/a.h"}) {
    CHECK_REFUSED(Module("put.h", kPutSource, {{header, ""}}).kernel(device, "K"),
                  "a relative path");
  }
  CHECK_REFUSED(Module("a", "", {{"a.h", ""}, {"./a.h", ""}}).kernel(device, "K"), "two headers");
  CHECK_REFUSED(Module("a", std::string("a\0b", 3)).kernel(device, "K"), "no zero byte");
  CHECK_REFUSED(Module::from_file(scratch_folder() / "absent.h"), "cannot open");
  CHECK_REFUSED(Module::from_file(scratch_folder()), "not a regular file");
  for (const char* arch : {"", "a", "sm_", "90", "sm_9a", "sm_90a --x"})
    CHECK_REFUSED(module_with_base(1).compile_for_gpu("Put<1>", {arch}), "such as sm_90a");
  CHECK_EQ(cache.misses(), 0);
}

}  // namespace
}  // namespace tilepipe::testing
