// The simulator against what real cards did, bit for bit.
#include <algorithm>
#include <sstream>

#include <absl/strings/str_format.h>

#include "tests/runtime/sim/hardware/replay.h"

namespace tilepipe::testing {
namespace {

namespace fs = std::filesystem;

u64 fnv1a(std::span<const u8> bytes) {
  u64 hash = 0xcbf29ce484222325;
  for (const u8 byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

absl::Status replay(const DeviceContext& device, const Record& record) {
  if (record.op == "wgmma") return replay_wgmma(device, record);
  if (record.op == "mma") return replay_mma(device, record);
  if (record.op == "cvt") return replay_cvt(device, record);
  if (record.op == "tma") return replay_tma(device, record);
  if (record.op == "encode") return replay_encode(device, record);
  if (record.op == "ldmatrix" || record.op == "stmatrix") return replay_matrix(device, record);
  if (record.op == "mbarrier") return replay_mbarrier(device, record);
  return absl::InvalidArgumentError("unknown operation " + record.op);
}

// No rule is known for what the card does with these.
bool is_unsupported(const Record& record) {
  return record.text("kind") == "any_metadata" ||
         (record.op == "tma" && record.number("element_strides") > 1);
}

void check_reported(const absl::Status& status, std::initializer_list<ReportKind> kinds) {
  const std::optional<Report> report = Report::from(status);
  CHECK_MESSAGE((report && std::ranges::count(kinds, report->kind) == 1), status.ToString());
}

void check_fault(const DeviceContext& device, const Record& record) {
  using enum ReportKind;
  const absl::Status status = replay(device, record);
  if (record.op == "mbarrier") return check_reported(status, {kSurplusArrival, kByteCount});
  if (record.text("error") == "cudaErrorMisalignedAddress")
    return check_reported(status, {kMisaligned});
  check_reported(status, {kMisaligned, kOutOfBounds, kMisuse});
}

void check_record_file(const fs::path& path) {
  const DeviceContext device = simulator();
  // What ends a launch on the card must end it here even with the checks off.
  const DeviceContext unchecked = simulator({.sms = 4, .checks = false});
  const std::vector<Record> records = read_records(path);
  int faults = 0;
  int unsupported = 0;
  for (const Record& record : records) {
    INFO(path.filename().string(), ": ", record.line);
    if (record.has("error")) {
      ++faults;
      check_fault(device, record);
      check_fault(unchecked, record);
    } else if (is_unsupported(record)) {
      ++unsupported;
      check_reported(replay(device, record), {ReportKind::kUnsupported});
    } else {
      CHECK_EQ(replay(device, record).ToString(), std::string("OK"));
    }
  }
  absl::PrintF("%s: %d records, of which %d fault and %d are unsupported\n",
               path.filename().string(), records.size(), faults, unsupported);
}

// Each line is `d c a... b...` in hexadecimal.
std::vector<DotProduct> read_dots(const fs::path& path) {
  std::ifstream file(path);
  std::vector<DotProduct> dots;
  for (std::string line; std::getline(file, line);) {
    std::istringstream text(line);
    std::vector<u32> words;
    for (u32 word = 0; text >> std::hex >> word;) words.push_back(word);
    if (text.eof() && words.empty()) continue;
    if (!text.eof() || words.size() < 4 || words.size() % 2 != 0) FAIL("a bad line: ", line);
    const auto a = words.begin() + 2;
    const auto b = a + (words.end() - a) / 2;
    dots.push_back({words[0], words[1], {a, b}, {b, words.end()}});
  }
  return dots;
}

// The file is named CARD_TYPE.txt.
void check_dot_file(const fs::path& path) {
  const std::string name = path.stem().string();
  INFO(name);
  const std::vector<DotProduct> dots = read_dots(path);
  const std::vector<u32> results =
      replay_dots(simulator(), type_named(name.substr(name.rfind('_') + 1)), dots);
  for (size_t i = 0; i < dots.size(); ++i) {
    INFO("line ", i + 1);
    CHECK_EQ(results.at(i), dots[i].d);
  }
  absl::PrintF("%s: %d dot products\n", path.filename().string(), dots.size());
}

std::vector<fs::path> files_in(const fs::path& folder, const std::string& extension) {
  std::vector<fs::path> files;
  if (!fs::is_directory(folder)) return files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().extension() == extension) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

std::vector<fs::path> own_files() {
  return files_in(TILEPIPE_SOURCE_DIR "/tests/runtime/sim/hardware/records", ".rec");
}

TEST_CASE("the simulator reproduces the project's H100 records") {
  REQUIRE_FALSE(own_files().empty());
  for (const fs::path& path : own_files()) check_record_file(path);
}

TEST_CASE("a replay notices one wrong bit in the card's output") {
  const DeviceContext device = simulator();
  for (const fs::path& path : own_files()) {
    for (Record& record : read_records(path)) {
      if (record.has("error") || is_unsupported(record)) continue;
      for (const std::string key : {"d", "out"}) {
        if (record.blobs.contains(key)) record.blobs[key].back() ^= 1;
      }
      for (const std::string key : {"result", "parity0"}) {
        if (record.has(key)) record.fields[key].front() ^= 1;
      }
      for (const std::string key : {"d_fnv", "out_fnv"}) {
        if (record.has(key)) record.fields[key] = std::to_string(record.number<u64>(key) ^ 1);
      }
      CHECK_MESSAGE(!replay(device, record).ok(), record.line);
    }
  }
}

GOLDEN_TEST("the simulator reproduces every golden record and dot product") {
  const std::vector<fs::path> records = files_in(golden_folder() / "hopper", ".rec");
  const std::vector<fs::path> dots = files_in(golden_folder() / "dot", ".txt");
  REQUIRE_GT(records.size() + dots.size(), 0);
  for (const fs::path& path : records) check_record_file(path);
  for (const fs::path& path : dots) check_dot_file(path);
}

}  // namespace

absl::Status compare(const Record& record, const std::string& key, std::span<const u8> simulated) {
  if (!record.has(key)) {
    return fnv1a(simulated) == record.number<u64>(key + "_fnv")
               ? absl::OkStatus()
               : absl::DataLossError("the hash of " + key + " is not the card's");
  }
  const Bytes& card = record.blobs.at(key);
  const auto [ours, theirs] = std::ranges::mismatch(simulated, card);
  if (ours == simulated.end() && theirs == card.end()) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrFormat("%s differs from the card's at byte %d", key, theirs - card.begin()));
}

}  // namespace tilepipe::testing
