// Run-time compilation and its cache.
#include <cstdlib>
#include <optional>
#include <thread>

#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/module.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSource = R"(#include <tilepipe/runtime/isa/memory.h>
#include "numbers/base.h"
template <int Offset> struct Put {
  using Params = tilepipe::GlobalPtr<int>;
  struct Smem {};
  static constexpr tilepipe::BlockShape kShape{.threads = 1};
  TILEPIPE_DEVICE static void run(const Params& out, Smem&) { out.store(kBase + Offset); }
};)";

Module module_with_base(int base) {
  return {
      "put.h", kSource, {{"numbers/base.h", absl::StrFormat("constexpr int kBase = %d;", base)}}};
}

double number_from(const DeviceContext& device, const Module& module,
                   const std::string& type = "Put<1>") {
  const DeviceTensor out = must(device.allocate(DType::kI32, {1}));
  REQUIRE_OK(must(module.kernel(device, type)).launch(device.stream(), 1, out.view().data));
  return must(out.download()).get(0);
}

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

// An empty cache, and a compiler that counts its runs.
class FreshCache {
 public:
  explicit FreshCache(const std::string& name) : folder_(scratch_folder() / name) {
    fs::create_directory(folder_);
    REQUIRE_OK(write_file(folder_ / "runs", ""));
    REQUIRE_OK(write_file(
        folder_ / "c++", absl::StrFormat("#!/bin/sh\necho >> \"${0%%/*}/runs\"\nexec '%s' \"$@\"\n",
                                         real_compiler_)));
    fs::permissions(folder_ / "c++", fs::perms::owner_all);
  }

  size_t compiles() const { return fs::file_size(folder_ / "runs"); }
  std::vector<fs::path> entries() const {
    return {fs::directory_iterator(folder_ / "cache" / "0.1.0"), {}};
  }

 private:
  fs::path folder_;
  std::string real_compiler_ = must(Toolchain::find().host_compiler);
  ScopedVariable cache_{"TILEPIPE_CACHE_PATH", folder_ / "cache"};
  ScopedVariable compiler_{"TILEPIPE_CXX", folder_ / "c++"};
};

DEVICE_TEST("a module's kernel runs, and a compile error names the user's file and line") {
  CHECK_EQ(number_from(device, module_with_base(40), "Put<(3 - 1)>"), 42);
  const Module broken("broken.h", "\xef\xbb\xbf// A byte-order mark.\n\nint x = misspelt;\n");
  const absl::Status status = broken.kernel(device, "K").status();
  CHECK_REFUSED(status, device.info().simulated ? "broken.h:3:" : "broken.h(3)");
  CHECK_REFUSED(status, "misspelt");
}

TEST_CASE("a kernel is compiled once, and again when anything that it is made from changes") {
  const FreshCache cache("changes");
  const DeviceContext device = simulator();
  const Module module = module_with_base(10);
  std::thread rival([&] { module.kernel(device, "Put<1>").IgnoreError(); });
  const absl::Status loaded = module.kernel(device, "Put<1>").status();
  rival.join();
  REQUIRE_OK(loaded);
  CHECK_EQ(number_from(simulator(), module_with_base(10)), 11);
  CHECK_EQ(cache.compiles(), 1);
  CHECK_EQ(number_from(device, module, "Put<2>"), 12);
  CHECK_EQ(number_from(device, module_with_base(20)), 21);
  CHECK_EQ(cache.compiles(), 3);
  CHECK_EQ(cache.entries().size(), 3);
}

TEST_CASE("a damaged entry is built again") {
  const FreshCache cache("damage");
  CHECK_EQ(number_from(simulator(), module_with_base(10)), 11);
  const fs::path entry = cache.entries().at(0);
  const std::string whole = must(read_file(entry));
  std::string flipped = whole;
  flipped[whole.size() / 2] ^= 1;
  for (const std::string& damaged : {flipped, whole.substr(0, whole.size() / 2), std::string()}) {
    REQUIRE_OK(write_file(entry, damaged));
    CHECK_EQ(number_from(simulator(), module_with_base(10)), 11);
  }
  CHECK_EQ(number_from(simulator(), module_with_base(10)), 11);
  CHECK_EQ(cache.compiles(), 4);
}

TEST_CASE("a cache that cannot be written only costs time") {
  const fs::path file = scratch_folder() / "no folder";
  REQUIRE_OK(write_file(file, ""));
  const ScopedVariable cache("TILEPIPE_CACHE_PATH", file / "cache");
  const DeviceContext device = simulator();
  CHECK_EQ(number_from(device, module_with_base(10)), 11);
  CHECK_EQ(number_from(device, module_with_base(20)), 21);
}

TEST_CASE("what is no type, no header's name or no compiler is refused before any compile") {
  const FreshCache cache("refusals");
  const DeviceContext device = simulator();
  for (const char* type :
       {"", "Put<1>; int x", "Put<1>) (", "Put<1>\n#error", "Put<1> // x", "(K"}) {
    CHECK_REFUSED(module_with_base(1).kernel(device, type), "must be the name of a type");
  }
  const std::string absolute = scratch_folder() / "a.h";
  for (const char* header : {absolute.c_str(), "../a.h", "a/", "tilepipe/a.h", "./tilepipe/a.h"}) {
    CHECK_REFUSED(Module("put.h", kSource, {{header, ""}}).kernel(device, "K"), "a relative path");
  }
  CHECK_REFUSED(Module::from_file(scratch_folder() / "absent.h"), "cannot open");
  const ScopedVariable compiler("TILEPIPE_CXX", scratch_folder() / "absent");
  CHECK_REFUSED(module_with_base(1).kernel(device, "Put<1>"), "which is no program");
  CHECK_EQ(cache.compiles(), 0);
}

}  // namespace
}  // namespace tilepipe::testing
