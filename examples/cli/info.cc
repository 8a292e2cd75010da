// `tilepipe info`
#include <filesystem>

#include <absl/strings/str_join.h>

#include <tilepipe/runtime/module/mathdx.h>
#include <tilepipe/runtime/module/module.h>
#include <tilepipe/runtime/tuning/mode.h>
#include <tilepipe/runtime/tuning/table.h>

#include "commands.h"
#include "workbench.h"

namespace tilepipe::cli {
namespace {

absl::StatusOr<std::string> describe_cache(const absl::StatusOr<CacheConfig>& cache) {
  TILEPIPE_RETURN_IF_ERROR(cache.status());
  if (cache->path.empty()) return absl::NotFoundError("set TILEPIPE_CACHE_PATH");
  return absl::StrFormat("%s (at most %.6g MiB)", cache->path,
                         static_cast<double>(cache->max_bytes) / 0x1p20);
}

absl::StatusOr<std::string> describe_precompiled(const absl::StatusOr<CacheConfig>& cache) {
  TILEPIPE_RETURN_IF_ERROR(cache.status());
  std::vector<std::string> parts;
  for (const std::string& folder : cache->precompiled) {
    std::error_code ignored;
    parts.push_back(folder + (std::filesystem::is_directory(folder, ignored) ? "" : " (missing)"));
  }
  if (parts.empty()) parts.emplace_back("none: set TILEPIPE_PRECOMPILED");
  if (cache->miss_is_error) parts.emplace_back("a miss is an error");
  return absl::StrJoin(parts, "; ");
}

absl::StatusOr<std::string> describe_table(const TuningTable& table) {
  if (table.path().empty()) return absl::NotFoundError("set TILEPIPE_TUNING_TABLE");
  std::error_code ignored;
  if (!table.pinned() && !std::filesystem::exists(table.path(), ignored))
    return table.path() + " (not written yet)";
  TILEPIPE_ASSIGN_OR_RETURN(const TuningEntries entries, entries_as_found(table));
  return absl::StrFormat("%s (entries: %d%s)", table.path(), entries.size(),
                         table.pinned() ? "; pinned" : "");
}

}  // namespace

absl::Status run_info() {
  const auto show = [](const char* what, const absl::StatusOr<std::string>& value) {
    absl::PrintF("%-16s%s\n", what,
                 value.ok() ? *value : absl::StrFormat("none: %s", value.status().message()));
  };
  const auto described =
      [](const absl::StatusOr<DeviceContext>& device) -> absl::StatusOr<std::string> {
    TILEPIPE_RETURN_IF_ERROR(device.status());
    return describe(device->info());
  };
  const Toolchain toolchain = Toolchain::find();
  show("tilepipe", TILEPIPE_VERSION);
  show("default device", described(DeviceContext::gpu_or_simulator()));
  show("gpu", described(DeviceContext::open("gpu")));
  for (const char* name : {"sim:sm90", "sim:sm100", "sim:sm120"})
    show("simulator", described(DeviceContext::open(name)));
  for (const char* name : {"ptx:sm90", "ptx:sm100", "ptx:sm120"})
    show("PTX simulator", described(DeviceContext::open(name)));
  show("NVRTC", toolchain.nvrtc);
  show("host compiler", toolchain.host_compiler);
  show("libmathdx", mathdx_version());
  const absl::StatusOr<CacheConfig> cache = get_cache_config();
  show("kernel cache", describe_cache(cache));
  show("precompiled", describe_precompiled(cache));
  show("tuning table", describe_table(default_tuning_table()));
  show("deterministic", use_deterministic_mode() ? "run-to-run, by TILEPIPE_DETERMINISTIC" : "off");
  return absl::OkStatus();
}

}  // namespace tilepipe::cli
