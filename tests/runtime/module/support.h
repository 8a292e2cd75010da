// What the tests of modules share.
#pragma once

#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include <absl/strings/match.h>

#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/precompile.h>

#include "tests/support/program.h"

namespace tilepipe::testing {

namespace fs = std::filesystem;

inline constexpr const char* kPutSource = R"(#include <tilepipe/runtime/isa/memory.h>
#include "numbers/base.h"
template <int Offset> struct Put {
  using Params = tilepipe::GlobalPtr<int>;
  struct Smem { char bytes[1000 + Offset]; };
  static constexpr tilepipe::BlockShape kShape{.threads = 1};
  TILEPIPE_DEVICE static void run(const Params& out, Smem&) { out.store(kBase + Offset); }
};)";

// The base is two includes deep.
inline Module module_with_base(int base) {
  return {"put.h",
          kPutSource,
          {{"numbers/base.h", "#include \"../deep.h\""},
           {"deep.h", absl::StrFormat("constexpr int kBase = %d;", base)}}};
}

inline double number_from(const DeviceContext& device, const Module& module,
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

inline std::vector<fs::path> files_under(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder, missing)) {
    if (entry.is_regular_file()) files.push_back(entry);
  }
  return files;
}

// An empty cache, in a folder with room for more.
class FreshCache {
 public:
  explicit FreshCache(const std::string& name) : folder_(scratch_folder() / name) {
    fs::create_directory(folder_);
  }

  const fs::path& folder() const { return folder_; }
  fs::path root() const { return folder_ / "cache"; }
  std::vector<fs::path> entries() const { return files_under(root()); }
  i64 misses() const { return cache_statistics().misses - start_.misses; }
  i64 hits() const { return cache_statistics().hits - start_.hits; }
  i64 precompiled() const { return cache_statistics().precompiled - start_.precompiled; }

 private:
  fs::path folder_;
  CacheStatistics start_ = cache_statistics();
  ScopedVariable variable_{"TILEPIPE_CACHE_PATH", root()};
};

// A test case that only `run_child` runs.
// NOLINTNEXTLINE(bugprone-macro-parentheses): doctest takes the name as a literal.
#define CHILD_CASE(name) TEST_CASE(name* doctest::skip())

// In a process of its own, with these variables. Returns its exit status and its output.
inline Outcome run_child(const std::string& name, const fs::path& log,
                         std::vector<std::string> variables = {}) {
  variables.insert(variables.begin(), "/usr/bin/env");
  variables.insert(variables.end(),
                   {fs::read_symlink("/proc/self/exe"), "--no-skip", "--test-case=" + name});
  const int status = detail::run_process(variables, log, log).value_or(-2);
  const std::string output = read_file(log).value_or("");
  // doctest is content with a name that matches nothing.
  return {status == 0 && !absl::StrContains(output, " 1 passed") ? -3 : status, output, ""};
}

}  // namespace tilepipe::testing
