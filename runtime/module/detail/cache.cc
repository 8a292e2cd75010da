#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <fcntl.h>
#include <sys/stat.h>

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/detail/cache.h>

namespace tilepipe {
namespace {

constinit std::atomic<i64> precompiled_count = 0;
constinit std::atomic<i64> hit_count = 0;
constinit std::atomic<i64> miss_count = 0;

}  // namespace

CacheStatistics cache_statistics() { return {precompiled_count, hit_count, miss_count}; }

namespace detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "\ntilepipe-entry 1 ";
constexpr size_t kSizeDigits = 12;
constexpr size_t kDigestLength = 32;
constexpr size_t kFooterBytes = kFormat.size() + kSizeDigits + kDigestLength + 2;
constexpr u64 kMaxEntryBytes = u64{1} << 30;
// No writer that is alive takes this long.
constexpr std::chrono::minutes kDraftLifetime{10};

std::string footer_of(std::string_view binary, std::string_view metadata) {
  return absl::StrFormat("%s%0*d %s\n", kFormat.data(), kSizeDigits, binary.size(),
                         digest_of({binary, metadata}));
}

// It starts with a zero byte, where a reader of PTX stops.
std::string metadata_of(const CacheEntry& entry) {
  return absl::StrFormat("%c\n%s\n%s\n%s\n%s", 0, entry.key, entry.tools,
                         absl::StrJoin(entry.linked, "\t"), entry.log);
}

std::vector<fs::directory_entry> listing(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error))
    entries.push_back(*it);
  return entries;
}

bool is_release(const std::string& name) {
  return std::ranges::count(name, '.') == 2 &&
         name.find_first_not_of("0123456789.") == std::string::npos;
}

}  // namespace

absl::StatusOr<std::string> digest_of_library(const std::string& path) {
  TILEPIPE_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(path));
  TILEPIPE_ASSIGN_OR_RETURN(const std::string page, file.read(0, std::min<u64>(file.size(), 4096)));
  return digest_of({page, std::to_string(file.size())});
}

std::optional<CacheEntry> read_entry(const fs::path& path, const std::string& key) {
  const absl::StatusOr<InputFile> file = InputFile::open(path);
  if (!file.ok() || file->size() < kFooterBytes || file->size() > kMaxEntryBytes)
    return std::nullopt;
  absl::StatusOr<std::string> bytes = file->read(0, file->size());
  if (!bytes.ok()) return std::nullopt;
  const std::string_view body = std::string_view(*bytes).substr(0, bytes->size() - kFooterBytes);
  const std::string footer = bytes->substr(body.size());
  size_t size = 0;
  if (!absl::SimpleAtoi(footer.substr(kFormat.size(), kSizeDigits), &size) || size > body.size() ||
      footer != footer_of(body.substr(0, size), body.substr(size))) {
    return std::nullopt;
  }
  const std::vector<std::string> fields =
      absl::StrSplit(std::string(body.substr(size)), absl::MaxSplits('\n', 4));
  if (fields.size() != 5 || fields[1] != key) return std::nullopt;
  bytes->resize(size);
  return CacheEntry{.binary = *std::move(bytes),
                    .log = fields[4],
                    .linked = absl::StrSplit(fields[3], '\t', absl::SkipEmpty()),
                    .key = key,
                    .tools = fields[2],
                    .path = path};
}

absl::Status write_entry(const fs::path& path, CacheEntry& entry) {
  const std::string metadata = metadata_of(entry);
  const std::string footer = footer_of(entry.binary, metadata);
  // `write_file` would respect a read-only file, and write through a link.
  std::error_code ignored;
  if (!fs::is_regular_file(fs::symlink_status(path, ignored)) || !check_writable(path).ok())
    fs::remove(path, ignored);
  TILEPIPE_RETURN_IF_ERROR(
      write_file(path, std::array<std::string_view, 3>{entry.binary, metadata, footer}));
  entry.path = path;
  if (entry.trace.empty()) return absl::OkStatus();
  return write_file(fs::path(path).replace_extension(".trace.json"), entry.trace);
}

absl::StatusOr<Cache> Cache::open() {
  TILEPIPE_ASSIGN_OR_RETURN(CacheConfig config, get_cache_config());
  return Cache(std::move(config));
}

fs::path Cache::folder() const {
  return config_.path.empty() ? fs::path() : fs::path(config_.path) / TILEPIPE_VERSION;
}

std::optional<CacheEntry> Cache::find_precompiled(const std::string& file,
                                                  const std::string& key) const {
  std::vector<std::string> folders = config_.precompiled;
  // A precompiled folder may just as well be given as the cache.
  if (!config_.path.empty()) folders.push_back(config_.path);
  for (const std::string& folder : folders) {
    if (std::optional<CacheEntry> entry = read_entry(fs::path(folder) / file, key)) {
      ++precompiled_count;
      return entry;
    }
  }
  return std::nullopt;
}

std::optional<CacheEntry> Cache::find(const std::string& file, const std::string& key,
                                      const std::string& tools) const {
  std::optional<CacheEntry> entry;
  if (!config_.path.empty()) entry = read_entry(folder() / file, key);
  if (!entry || entry->tools != tools) {
    ++miss_count;
    return std::nullopt;
  }
  ++hit_count;
  utimensat(AT_FDCWD, entry->path.c_str(), nullptr, 0);  // Marks it as recently used.
  return entry;
}

void Cache::store(const std::string& file, CacheEntry& entry) const {
  if (config_.path.empty()) return;
  const u64 bytes =
      entry.binary.size() + metadata_of(entry).size() + kFooterBytes + entry.trace.size();
  const bool fits = bytes <= config_.max_bytes;
  // Before, so that the new entry is not the one to go, and after, for other writers' entries.
  trim_to(config_.max_bytes - (fits ? bytes : 0));
  if (!fits) return;
  std::error_code ignored;
  fs::create_directories(folder(), ignored);
  if (write_entry(folder() / file, entry).ok()) trim_to(config_.max_bytes);
}

// Only the cache's own files count, or go, since the user may keep others in the same folder.
void Cache::trim_to(u64 bytes) const {
  struct File {
    fs::file_time_type used;
    u64 size;
    fs::path path;
  };
  std::vector<File> files;
  u64 total = 0;
  std::error_code gone;
  for (const fs::directory_entry& release : listing(config_.path)) {
    if (!is_release(release.path().filename())) continue;
    for (const fs::directory_entry& entry : listing(release)) {
      const std::string name = entry.path().filename();
      const fs::file_time_type used = entry.last_write_time(gone);
      if (gone) continue;
      const u64 size = entry.file_size(gone);
      if (gone) continue;
      if (name.starts_with("tp_")) {
        files.push_back({used, size, entry});
        total += size;
      } else if (name.starts_with(".tilepipe-") &&
                 used + kDraftLifetime < fs::file_time_type::clock::now()) {
        fs::remove(entry, gone);
      }
    }
  }
  std::ranges::sort(files, {}, &File::used);
  for (const File& file : files) {
    if (total <= bytes) return;
    fs::remove(file.path, gone);
    total -= file.size;
  }
}

fs::path cache_folder() { return get_cache_config().value_or(CacheConfig()).path; }

absl::StatusOr<CacheEntry> find_or_build(const std::string& key, const char* extension,
                                         absl::FunctionRef<absl::StatusOr<std::string>()> build) {
  TILEPIPE_ASSIGN_OR_RETURN(const Cache cache, Cache::open());
  const std::string file = "tp_" + key + extension;
  if (std::optional<CacheEntry> found = cache.find(file, key, "")) return *std::move(found);
  TILEPIPE_ASSIGN_OR_RETURN(std::string binary, build());
  CacheEntry entry{.binary = std::move(binary), .key = key};
  cache.store(file, entry);
  return entry;
}

}  // namespace detail
}  // namespace tilepipe
