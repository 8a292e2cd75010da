#include <array>
#include <cerrno>
#include <chrono>
#include <fcntl.h>
#include <filesystem>
#include <sys/file.h>
#include <thread>
#include <unistd.h>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <nlohmann/json.hpp>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/tuning/detail/table_file.h>
#include <tilepipe/runtime/tuning/warning.h>

namespace tilepipe::detail {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr const char* kFormat = "tilepipe tuning table";
constexpr u64 kMaxBytes = u64{64} << 20;
constexpr std::chrono::seconds kLockPatience(30);
constexpr std::array<std::pair<const char*, std::string TuningKey::*>, 6> kKeyFields{{
    {"kernel", &TuningKey::kernel},
    {"problem", &TuningKey::problem},
    {"target", &TuningKey::target},
    {"compiler", &TuningKey::compiler},
    {"kernel_hash", &TuningKey::kernel_hash},
    {"configs_hash", &TuningKey::configs_hash},
}};

const Json& member(const Json& object, const char* name) {
  static const Json kMissing;
  const auto found = object.find(name);
  return found == object.end() ? kMissing : *found;
}

absl::Status read_text(const Json& object, const char* name, std::string& text) {
  const Json& value = member(object, name);
  if (!value.is_string())
    return absl::DataLossError(absl::StrFormat("an entry lacks the text '%s'", name));
  text = value.get<std::string>();
  return absl::OkStatus();
}

// What is no longer JSON is known by how it begins, and by the format's name.
bool states_format(const Json& file, const std::string& text) {
  if (!file.is_discarded()) return member(file, "format") == kFormat;
  return absl::StartsWith(absl::StripLeadingAsciiWhitespace(text), "{") &&
         absl::StrContains(text, Json(kFormat).dump());
}

absl::StatusOr<TuningEntries> parse(const std::string& text, bool named_as_table) {
  const Json file = Json::parse(text, nullptr, false);
  if (!named_as_table && !states_format(file, text)) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "it is no table, since it lacks \"format\": \"%s\"; name another file", kFormat));
  }
  if (file.is_discarded()) return absl::DataLossError("it is not JSON");
  const Json& version = member(file, "version");
  if (member(file, "format") != kFormat || !version.is_number_unsigned() || version == 0)
    return absl::DataLossError("it does not state the format and its version");
  if (version.get<u64>() > kTuningTableVersion) {
    return absl::FailedPreconditionError(
        absl::StrFormat("it has version %d, and this library reads up to %d; update tilepipe, or "
                        "name another file",
                        version.get<u64>(), kTuningTableVersion));
  }
  if (!member(file, "entries").is_array()) return absl::DataLossError("it has no list of entries");
  TuningEntries entries;
  for (const Json& item : member(file, "entries")) {
    TuningKey key;
    TuningEntry entry;
    for (const auto& [name, field] : kKeyFields)
      TILEPIPE_RETURN_IF_ERROR(read_text(item, name, key.*field));
    TILEPIPE_RETURN_IF_ERROR(read_text(item, "config", entry.config));
    if (const Json& time = member(item, "microseconds"); time.is_number() && time >= 0) {
      entry.microseconds = time.get<double>();
    } else if (!time.is_null()) {
      return absl::DataLossError("an entry's microseconds are not a number of 0 or more");
    }
    entries.emplace(std::move(key), std::move(entry));
  }
  return entries;
}

// In the order that a person would read it. Throws for text that is not UTF-8.
std::string spelled(const TuningEntries& entries) {
  std::string list;
  for (const auto& [key, entry] : entries) {
    list += list.empty() ? "\n    {\n" : ",\n    {\n";
    for (const auto& [name, field] : kKeyFields)
      absl::StrAppendFormat(&list, "      \"%s\": %s,\n", name, Json(key.*field).dump());
    absl::StrAppendFormat(&list, "      \"config\": %s,\n      \"microseconds\": %s\n    }",
                          Json(entry.config).dump(),
                          entry.microseconds ? Json(*entry.microseconds).dump() : "null");
  }
  return absl::StrFormat(
      "{\n  \"format\": \"%s\",\n  \"version\": %d,\n  \"entries\": [%s\n  ]\n}\n", kFormat,
      kTuningTableVersion, list);
}

absl::Status lock_error(const std::string& path) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "cannot lock the tuning table '%s': %s", path, std::generic_category().message(errno)));
}

}  // namespace

std::string cached_tuning_table_name() {
  return absl::StrFormat("tuning-v%d.json", kTuningTableVersion);
}

absl::Status check_storable(const TuningKey& key, const TuningEntry& entry) {
  try {
    spelled({{key, entry}});
    return absl::OkStatus();
  } catch (const Json::type_error&) {
    return bad_argument("a name for the tuning table is not UTF-8");
  }
}

absl::StatusOr<TuningEntries> read_tuning_table(const std::string& path) {
  const auto read = [&]() -> absl::StatusOr<TuningEntries> {
    if (std::error_code ignored; !fs::exists(path, ignored))
      return absl::NotFoundError("there is no such file");
    TILEPIPE_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(path));
    if (file.size() == 0) return absl::NotFoundError("the file is empty");
    if (file.size() > kMaxBytes)
      return bad_argument("it has %d bytes; the limit is %d", file.size(), kMaxBytes);
    TILEPIPE_ASSIGN_OR_RETURN(const std::string text, file.read(0, file.size()));
    return parse(text, fs::path(path).filename() == cached_tuning_table_name());
  };
  absl::StatusOr<TuningEntries> entries = read();
  TILEPIPE_RETURN_IF_ERROR(in_context("the tuning table '" + path + "'", entries.status()));
  return entries;
}

absl::StatusOr<LockedTuningTable> LockedTuningTable::lock(const std::string& path) {
  // Every name of one file must lead to one lock.
  std::error_code error;
  fs::path real = fs::weakly_canonical(path, error);
  if (error) real = path;
  fs::create_directories(real.parent_path(), error);
  TILEPIPE_RETURN_IF_ERROR(check_writable(real));
  const std::string lock_path = real.string() + ".lock";
  int opened = open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  // Another user may have made it. Only a network file system needs it writable.
  if (opened < 0 && errno == EACCES) opened = open(lock_path.c_str(), O_RDONLY | O_CLOEXEC);
  if (opened < 0) return lock_error(path);
  std::shared_ptr<const int> descriptor(new int(opened), [](const int* owned) {
    // Closing alone would leave it locked by a child that was forked meanwhile.
    flock(*owned, LOCK_UN);
    close(*owned);
    delete owned;
  });
  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  while (flock(opened, LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) return lock_error(path);
    if (std::chrono::steady_clock::now() > deadline) {
      return absl::UnavailableError(absl::StrFormat("another process has held '%s' for %d seconds",
                                                    lock_path, kLockPatience.count()));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return LockedTuningTable(real, std::move(descriptor));
}

absl::StatusOr<TuningEntries> LockedTuningTable::read() const {
  absl::StatusOr<TuningEntries> entries = read_tuning_table(path_);
  if (absl::IsNotFound(entries.status())) return TuningEntries();
  if (!absl::IsDataLoss(entries.status())) return entries;
  std::error_code error;
  std::string aside = path_ + ".damaged";
  for (int copy = 2; fs::exists(aside, error); ++copy)
    aside = absl::StrFormat("%s.damaged-%d", path_, copy);
  fs::rename(path_, aside, error);
  if (error) return entries;
  tuning_warning(absl::StrFormat("%s; the damaged file is set aside as '%s'",
                                 entries.status().message(), aside));
  return TuningEntries();
}

absl::Status LockedTuningTable::write(const TuningEntries& entries) const {
  const std::string text = spelled(entries);
  if (text.size() > kMaxBytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the tuning table '%s' would pass its limit of %d bytes", path_, kMaxBytes));
  }
  return write_file(path_, text);
}

}  // namespace tilepipe::detail
