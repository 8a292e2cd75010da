#include <algorithm>
#include <array>
#include <cstdio>
#include <string>
#include <string_view>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/ptx/printf.h>

namespace tilepipe::sim::ptx {
namespace {

constexpr int kMaxValues = 32;

class Printer {
 public:
  Printer(Context& thread, u64 values, std::string& line)
      : thread_(thread), next_(values), line_(line) {}

  int print(u64 format) {
    for (std::string_view rest = text_at(format); !rest.empty();) {
      const size_t start = std::min(rest.find('%'), rest.size());
      line_ += rest.substr(0, start);
      if (start == rest.size()) break;
      const size_t last = rest.find_first_not_of("-+ #0123456789.*hl", start + 1);
      if (last == rest.npos) refuse();
      convert(rest.substr(start, last + 1 - start));
      rest.remove_prefix(last + 1);
    }
    std::fwrite(line_.data(), 1, line_.size(), stdout);
    return taken_;
  }

 private:
  [[noreturn]] void refuse() {
    thread_.fail(ReportKind::kMisuse, "a format has a conversion that a GPU's printf lacks");
  }

  std::string_view text_at(u64 address) {
    const char* text = thread_.text_at(address, nullptr);
    if (text == nullptr)
      thread_.fail(ReportKind::kUnsupported, "printf of a text that is no literal");
    return text;
  }

  template <class T> T take() {
    if (++taken_ > kMaxValues)
      thread_.fail(ReportKind::kMisuse, "a GPU's printf takes at most 32 values");
    next_ = round_up<u64>(next_, sizeof(T)) + sizeof(T);
    T value{};
    thread_.load_generic(next_ - sizeof(T), reinterpret_cast<u8*>(&value), sizeof value);
    return value;
  }

  // `conversion` runs from its % to its letter.
  void convert(std::string_view conversion) {
    if (conversion == "%%") return line_.push_back('%');
    std::array<int, 2> stars{};
    const auto count = static_cast<size_t>(std::ranges::count(conversion, '*'));
    if (count > stars.size()) refuse();
    for (size_t i = 0; i < count; ++i) stars[i] = take<int>();
    const auto append = [&](auto value) {
      const std::array<absl::FormatArg, 3> all{absl::FormatArg(stars[0]), absl::FormatArg(stars[1]),
                                               absl::FormatArg(value)};
      const std::array<absl::FormatArg, 3> given{all[count > 0 ? 0 : 2], all[count > 1 ? 1 : 2],
                                                 all[2]};
      if (!absl::FormatUntyped(&line_,
                               absl::UntypedFormatSpec({conversion.data(), conversion.size()}),
                               {given.data(), count + 1}))
        refuse();
    };
    const char letter = conversion.back();
    const auto is_one_of = [&](std::string_view letters) {
      return letters.find(letter) != letters.npos;
    };
    const bool wide = conversion.find('l') != conversion.npos;
    const int spare_bits = wide ? 0 : conversion.find('h') != conversion.npos ? 48 : 32;
    if (is_one_of("eEfFgGaA")) return append(take<double>());
    if (letter == 's') return append(text_at(take<u64>()).data());
    if (letter == 'p') return append(bit_cast<const void*>(take<u64>()));
    if (!is_one_of("cdiouxX")) refuse();
    const u64 high = (wide ? take<u64>() : take<u32>()) << spare_bits;
    is_one_of("di") ? append(static_cast<i64>(high) >> spare_bits) : append(high >> spare_bits);
  }

  Context& thread_;
  u64 next_;
  std::string& line_;
  int taken_ = 0;
};

}  // namespace

int print_formatted(Context& thread, u64 format, u64 values) {
  thread.printed.clear();
  return Printer(thread, values, thread.printed).print(format);
}

}  // namespace tilepipe::sim::ptx
