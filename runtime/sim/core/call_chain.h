// Libraries wrap each instruction in a small function, whose line alone tells little. So the `Site`
// of a foreign instruction carries the calls that it was inlined through: after its file's name, a
// line of "LINE FILE" for each, the innermost first.
#pragma once

#include <charconv>
#include <string>
#include <string_view>
#include <vector>

#include <tilepipe/runtime/diagnostics/report.h>

namespace tilepipe::sim {

inline void append_caller(std::string& chain, std::string_view file, int line) {
  chain += "\n" + std::to_string(line) + " " + std::string(file.substr(0, file.find('\n')));
}

inline std::string_view file_of(Site site) {
  const std::string_view chain = site.file;
  return chain.substr(0, chain.find('\n'));
}

inline std::vector<Report::Caller> callers_of(Site site) {
  std::vector<Report::Caller> callers;
  for (std::string_view rest = site.file + file_of(site).size(); !rest.empty();) {
    const std::string_view entry = rest.substr(1, rest.find('\n', 1) - 1);
    Report::Caller& caller =
        callers.emplace_back(Report::Caller{std::string(entry.substr(entry.find(' ') + 1))});
    std::from_chars(entry.begin(), entry.end(), caller.line);
    rest.remove_prefix(entry.size() + 1);
  }
  return callers;
}

}  // namespace tilepipe::sim
