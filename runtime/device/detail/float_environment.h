// Keeps the program's floating-point modes and the library's apart.
#pragma once

#include <cfenv>

namespace tilepipe::detail {

// While it lives, this thread and those that it starts round to nearest, keep subnormals and trap
// nothing. The thread then gets its own modes and flags back, whatever changed them meanwhile.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&outer_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;
  ~DefaultFloatEnvironment() { std::fesetenv(&outer_); }

 private:
  std::fenv_t outer_{};
};

}  // namespace tilepipe::detail
