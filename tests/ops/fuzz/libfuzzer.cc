// The targets under libFuzzer, which leaves arguments that start with two dashes alone.
//
//   fuzzer --target=npy CORPUS_FOLDER -max_total_time=60
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "mutator.h"

namespace {

tilepipe::fuzz::Target target;

}  // namespace

extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t max_size);

// That check gives each fiber a second stack, which is never freed when the simulator drops one.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): ASan's own name.
extern "C" const char* __asan_default_options() { return "detect_stack_use_after_return=0"; }

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  std::string names;
  for (const tilepipe::fuzz::Target& candidate : tilepipe::fuzz::all_targets()) {
    names += " " + candidate.name;
    if (std::count(*argv, *argv + *argc, "--target=" + candidate.name) > 0) target = candidate;
  }
  if (!target.name.empty()) return 0;
  std::fprintf(stderr, "give --target=NAME, with one of:%s\n", names.c_str());
  std::exit(2);
}

// The seeds enter here too, so a corpus may start empty.
extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t max_size, unsigned seed) {
  if (seed % 2 == 0) return LLVMFuzzerMutate(data, size, max_size);
  tilepipe::fuzz::Mutator mutator(target, seed);
  return mutator.mutated(seed % 16 == 1 ? mutator.pick(target.seeds) : std::string(data, size))
      .copy(data, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
  target.run({data, data + size});
  return 0;
}
