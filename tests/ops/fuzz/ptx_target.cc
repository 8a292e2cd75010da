// PTX text is parsed, decoded and run. It needs no driver, and so is also built without CUDA.
#include <algorithm>
#include <set>

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <tilepipe/runtime/sim/gpu.h>
#include <tilepipe/runtime/sim/ptx/body.h>
#include <tilepipe/runtime/sim/units/encoded_map.h>

#include "ptx_seeds.h"
#include "targets.h"

namespace tilepipe::fuzz {
namespace {

namespace ptx = sim::ptx;

constexpr u32 kDataBytes = 4096;
constexpr u32 kSharedBytes = 8192;
// Larger variables are legal, and would only make a run slow.
constexpr u64 kMaxVariableBytes = 1 << 16;

struct PtxParams {
  TensorMap map;  // Of `data`, as 32 x 32 words in boxes of 4 x 8.
  void* data;
  void* host;  // Which no kernel may reach.
};

void* buffer_with(sim::Gpu& gpu, std::span<const u8> bytes) {
  void* const buffer = value_of(gpu.allocate(std::max<size_t>(bytes.size(), 1)));
  if (!bytes.empty()) require_ok(gpu.initialise(buffer, bytes));
  return buffer;
}

std::shared_ptr<const ptx::Globals> place_variables(sim::Gpu& gpu, const ptx::Syntax& syntax) {
  const auto globals = std::make_shared<ptx::Globals>();
  for (const auto& [name, variable] : syntax.variables) {
    if (variable.bytes > kMaxVariableBytes ||
        (variable.space != ptx::Space::kGlobal && variable.space != ptx::Space::kConstant))
      continue;
    const absl::StatusOr<std::vector<u8>> bytes = ptx::initial_bytes(variable, globals->addresses);
    if (accepted(bytes)) globals->addresses[name] = bit_cast<u64>(buffer_with(gpu, *bytes));
  }
  return globals;
}

// One cluster of two blocks, each a warpgroup unless the entry asks for fewer threads.
absl::Status launch(sim::Gpu& gpu, const std::shared_ptr<const ptx::Program>& program, void* host) {
  const auto& directives = program->entry->directives;
  const auto asked = directives.find("reqntid");
  const auto threads =
      static_cast<u32>(asked == directives.end() || asked->second.empty()
                           ? kWarpgroupThreads
                           : std::clamp<i64>(asked->second[0], 1, kWarpgroupThreads));
  const ptx::LaunchShape shape{{2, 1, 1}, {threads, 1, 1}, {2, 1, 1}, kSharedBytes};
  sim::Launch launch{.name = "f",
                     .shape = {.threads = static_cast<int>(threads), .cluster = 2},
                     .smem_bytes = static_cast<int>(program->static_shared_bytes + kSharedBytes),
                     .blocks = 2,
                     .make_body = [=] { return ptx::make_body(program, shape); },
                     .foreign = true};
  void* const data = buffer_with(gpu, std::vector<u8>(kDataBytes));
  const PtxParams params{sim::encode_map({.address = data,
                                          .dtype = DType::kU32,
                                          .dims = {32, 32},
                                          .stride_bytes = {128},
                                          .box = {8, 4}}),
                         data, host};
  std::vector<u8> bytes(program->params_bytes);
  std::copy_n(reinterpret_cast<const u8*>(&params),
              std::min(bytes.size(), offsetof(PtxParams, host) + sizeof host), bytes.begin());
  launch.set_params(bytes);
  return gpu.launch(gpu.default_stream(), std::move(launch));
}

bool run_ptx(const std::string& input) {
  const absl::StatusOr<std::shared_ptr<const ptx::Syntax>> syntax = ptx::parse(input);
  const auto names_a_line = [](const absl::Status& status) {
    require(absl::StartsWith(status.message(), "line "), "a fault in the text names its line");
    return false;
  };
  if (!accepted(syntax)) return names_a_line(syntax.status());
  const auto entry = (*syntax)->functions.find("f");
  const detail::Architecture* architecture = detail::find_architecture((*syntax)->target);
  if (entry == (*syntax)->functions.end() || !entry->second.is_entry ||
      entry->second.scopes.empty() || architecture == nullptr)
    return false;

  const bool profiles = input.size() % 2 == 0;
  sim::Gpu gpu(*architecture, {.trace = profiles,
                               .sms = 2,
                               .seed = input.size(),
                               .checks = input.size() % 5 != 0,
                               .host_threads = 1,
                               .profile = profiles,
                               .loop_limit = 40});
  const auto program = ptx::decode(*syntax, place_variables(gpu, **syntax), entry->second);
  if (!accepted(program)) return names_a_line(program.status());
  if ((*program)->static_shared_bytes > 48 * 1024 || (*program)->params_bytes > kMaxVariableBytes)
    return false;

  alignas(1024) std::array<u8, kDataBytes> host{};
  const absl::Status ran = launch(gpu, *program, host.data());
  require(std::ranges::count(host, 0) == kDataBytes, "the host's memory does not change");
  require(ran.ok() || Report::from(ran), "a launch fails only with a report");
  const ReportList reports = gpu.take_reports();
  require(ran.ok() == (reports.count(ReportLevel::kError) == 0), "it fails for errors alone");
  accepted<int>(absl::AbortedError(absl::StrReplaceAll(reports.to_text() + ".", {{"\n", " "}})));
  // Otherwise the mutator would never get past their first fault.
  if (std::ranges::count(ptx_seeds(), input) > 0) require_ok(ran);
  return true;
}

}  // namespace

Target ptx_target() {
  std::set<std::string> words{"host", "_", "%tid.x", "%laneid", "!p",   "@p ",        "-",
                              "+",    "|", "{",      "}",       "[",    "]",          "(",
                              ")",    ",", ";",      "exit;",   "ret;", "0f7fc00000", "\"\\033\""};
  for (const std::string& seed : ptx_seeds()) {
    const std::vector<std::string> own =
        absl::StrSplit(seed, absl::ByAnyChar(" \n.,;[]{}()+|@!"), absl::SkipEmpty());
    words.insert(own.begin(), own.end());
  }
  return {"ptx", run_ptx, ptx_seeds(), {words.begin(), words.end()}};
}

}  // namespace tilepipe::fuzz
