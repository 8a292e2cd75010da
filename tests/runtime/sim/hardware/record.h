// What a card did with one instruction. records/README.md has the file format.
#pragma once

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include <absl/strings/str_split.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {

using Bytes = std::vector<u8>;

struct Record {
  std::string line;
  std::string op;
  std::map<std::string, std::string> fields;
  std::map<std::string, Bytes> blobs;

  bool has(const std::string& key) const { return fields.contains(key) || blobs.contains(key); }
  std::string text(const std::string& key) const {
    return fields.contains(key) ? fields.at(key) : "";
  }
  std::vector<std::string> texts(const std::string& key) const {
    return absl::StrSplit(text(key), ',', absl::SkipEmpty());
  }
  std::vector<i64> numbers(const std::string& key) const {
    std::vector<i64> values;
    // Unsigned, since descriptors and hashes use the top bit. A minus sign wraps and comes back.
    for (const std::string& item : texts(key))
      values.push_back(static_cast<i64>(std::stoull(item, nullptr, 0)));
    return values;
  }
  template <class T = int> T number(const std::string& key) const {
    return static_cast<T>(has(key) ? numbers(key).at(0) : 0);
  }
  bool flag(const std::string& key) const { return number(key) != 0; }

  Bytes bytes(const std::string& key) const { return has(key) ? blobs.at(key) : Bytes(); }
  std::vector<u32> words(const std::string& key) const {
    const Bytes blob = bytes(key);
    std::vector<u32> values(blob.size() / 4);
    if (!values.empty()) std::memcpy(values.data(), blob.data(), 4 * values.size());
    return values;
  }
};

inline std::vector<Record> read_records(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::vector<Record> records;
  std::map<std::string, Bytes> latest;
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    Record& record = records.emplace_back(Record{line, words.at(0), {}, {}});
    for (const std::string& word : std::span(words).subspan(1)) {
      const size_t mark = word.find_first_of("=:");
      const std::string key = word.substr(0, mark);
      const std::string value = word.substr(mark + 1);
      if (word.at(mark) == '=') {
        record.fields[key] = value;
        continue;
      }
      if (value != "^") {
        Bytes& blob = latest[key] = Bytes(std::stoul(value));
        file.read(reinterpret_cast<char*>(blob.data()), std::ssize(blob));
      }
      record.blobs[key] = latest.at(key);
    }
    if (file.get() != '\n') FAIL(path.string(), " is cut short at: ", line);
  }
  return records;
}

inline DType type_named(const std::string& name) {
  using enum DType;
  static const std::map<std::string, DType> kTypes = {
      {"f64", kF64},       {"f32", kF32}, {"f32_ftz", kF32}, {"tf32", kTf32},
      {"tf32_ftz", kTf32}, {"f16", kF16}, {"bf16", kBf16},   {"e4m3", kE4m3},
      {"e5m2", kE5m2},     {"s8", kI8},   {"u8", kU8},       {"u16", kU16},
      {"s32", kI32},       {"u32", kU32}, {"s64", kI64},     {"u64", kU64}};
  if (!kTypes.contains(name)) FAIL("unknown type '", name, "'");
  return kTypes.at(name);
}

}  // namespace tilepipe::testing
