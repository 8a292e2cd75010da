// The outside records of Blackwell's tables.
#pragma once

#include <fstream>
#include <functional>
#include <sstream>
#include <string>

#include "tests/support/testing.h"

namespace tilepipe::testing {

// The fields of one line, taken from left to right.
class Record {
 public:
  explicit Record(const std::string& line) : fields_(line) {}

  std::string word() {
    std::string field;
    fields_ >> field;
    return field;
  }
  int number() { return std::stoi(word()); }

 private:
  std::istringstream fields_;
};

inline void for_each_record(const std::string& table, const std::function<void(Record&)>& check) {
  std::ifstream file(golden_folder() / "blackwell" / (table + ".txt"));
  int records = 0;
  for (std::string line; std::getline(file, line);) {
    if (line.empty() || line[0] == '#') continue;
    INFO(table, ": ", line);
    Record record(line);
    check(record);
    CHECK_EQ(record.word(), "");
    ++records;
  }
  CHECK_GT(records, 0);
}

}  // namespace tilepipe::testing
