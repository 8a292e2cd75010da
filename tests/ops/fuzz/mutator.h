// Random edits that know a target's words, and the numbers at which sizes overflow.
//
//   std::string input = Mutator(target, seed).mutated(target.seeds[0]);
#pragma once

#include <algorithm>
#include <random>
#include <string>

#include "targets.h"

namespace tilepipe::fuzz {

class Mutator {
 public:
  Mutator(const Target& target, unsigned seed) : target_(target), engine_(seed) {}

  const std::string& pick(const std::vector<std::string>& all) { return all[below(all.size())]; }

  std::string mutated(std::string text) {
    do {
      edit(text);
    } while (below(3) == 0);
    return text;
  }

 private:
  size_t below(size_t end) { return engine_() % end; }

  std::string number() {
    if (below(2) == 0) return std::to_string(below(9));
    const unsigned long power = 1UL << below(below(2) == 0 ? 10 : 64);
    return (below(16) == 0 ? "-" : "") + std::to_string(power + below(3) - 1);
  }

  // Replaces the next run of these characters.
  static void replace_run(std::string& text, size_t from, const char* characters,
                          const std::string& with) {
    const size_t begin = std::min(text.find_first_of(characters, from), text.size());
    text.replace(begin, text.find_first_not_of(characters, begin) - begin, with);
  }

  void edit(std::string& text) {
    constexpr const char* kWord = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";
    const size_t at = below(text.size() + 1);
    const size_t length = 1 + below(below(4) == 0 ? 64 : 4);
    const std::string& other = pick(target_.seeds);
    switch (below(10)) {
      case 0: text.replace(at, 1, 1, static_cast<char>(below(256))); break;
      case 1: text.erase(at, length); break;
      case 2: text.insert(at, other, below(other.size()), length); break;
      case 3: text.insert(at, pick(target_.words)); break;
      case 4: text.resize(at); break;
      case 5:
      case 6:
        replace_run(text, text.find_first_not_of(kWord, at), kWord, pick(target_.words));
        break;
      default: replace_run(text, at, "0123456789", number());
    }
  }

  const Target& target_;
  std::mt19937 engine_;
};

}  // namespace tilepipe::fuzz
