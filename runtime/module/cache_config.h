// Where compiled kernels are kept and looked for.
//
//   TILEPIPE_ASSIGN_OR_RETURN(CacheConfig config, get_cache_config());
//   config.precompiled = {"/opt/model/kernels"};
//   config.miss_is_error = true;
//   set_cache_config(config);
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include <tilepipe/layout/base.h>

namespace tilepipe {

// Until one is set, the environment gives each member.
struct CacheConfig {
  // $TILEPIPE_CACHE_PATH, or tilepipe in the user's cache folder. Empty keeps nothing.
  std::string path = {};
  // $TILEPIPE_CACHE_MAX_BYTES, which may end in K, M or G. The least recently used entries go.
  u64 max_bytes = u64{2} << 30;
  // $TILEPIPE_PRECOMPILED, with colons between folders. They are searched first, and never written.
  std::vector<std::string> precompiled = {};
  // $TILEPIPE_MISS_IS_ERROR, 0 or 1. A kernel that would have to be compiled is kNotFound.
  bool miss_is_error = false;
};

absl::StatusOr<CacheConfig> get_cache_config();
// For the whole process. None goes back to the environment.
void set_cache_config(std::optional<CacheConfig> config);

// Where this process's kernels have come from. One that a device has loaded counts once.
struct CacheStatistics {
  i64 precompiled = 0;
  i64 hits = 0;
  i64 misses = 0;
};

CacheStatistics cache_statistics();

}  // namespace tilepipe
