// Where the tuner's warnings go: to standard error, unless a handler takes them.
//
//   set_tuning_warning_handler([](const std::string& text) { my_log(text); });
#pragma once

#include <functional>
#include <string>

namespace tilepipe {

using TuningWarningHandler = std::function<void(const std::string&)>;

// Returns the handler before. Null is standard error. Any thread may call the handler, which must
// not use a tuner or a table.
TuningWarningHandler set_tuning_warning_handler(TuningWarningHandler handler);

namespace detail {
void tuning_warning(const std::string& text);
}  // namespace detail

}  // namespace tilepipe
