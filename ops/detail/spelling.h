// Writes a config as a kernel's source would.
#pragma once

#include <span>
#include <string>

#include <absl/strings/str_cat.h>

namespace tilepipe::detail {

// Designated initialisers, of which those with their default value are left out.
class Members {
 public:
  // An empty value is the default.
  void add(const char* name, const std::string& value) {
    if (!value.empty()) absl::StrAppend(&text_, text_.empty() ? "." : ", .", name, " = ", value);
  }
  void add_number(const char* name, int value, int usual = 0) {
    if (value != usual) add(name, std::to_string(value));
  }
  void add_flag(const char* name, bool value, bool usual = false) {
    if (value != usual) add(name, value ? "true" : "false");
  }
  template <class Enum>
  void add_enum(const char* name, const char* type, std::span<const char* const> names,
                Enum value) {
    if (const char* text = names[static_cast<size_t>(value)]; *text != '\0')
      add(name, absl::StrCat(type, "::", text));
  }

  std::string text() const { return absl::StrCat("{", text_, "}"); }

 private:
  std::string text_;
};

}  // namespace tilepipe::detail
