// What the comparisons of integers and of floats share.
#pragma once

#include <tilepipe/runtime/sim/ptx/decoder.h>

namespace tilepipe::sim::ptx {

// The `.and`, `.or` or `.xor` of a comparison with the predicate that is its last operand.
class Combination {
 public:
  explicit Combination(Decoder& in) : logic_(in.take_one_of({"and", "or", "xor"})) {}

  // After the other operands.
  void read(Decoder& in) {
    if (logic_ >= 0) std::tie(other_, negated_) = in.read_predicate();
  }
  bool operator()(const Context& thread, bool holds) const {
    const bool other = thread.get<bool>(other_) != negated_;
    return logic_ == 1 ? holds || other : logic_ == 2 ? holds != other : holds && other;
  }

 private:
  int logic_;
  Slot other_ = kTrue;
  bool negated_ = false;
};

// What `set` does with `holds(a, b, index)` for each of the `count` values of its operands.
template <class Compare>
void set_values(Decoder& in, const Type& result, int count, Compare holds) {
  const int bits = result.bits * result.count / count;
  if (bits != 16 && bits != 32) throw Unmodelled();
  const u64 yes = result.is_float() ? narrow(result, 1) : (u64{1} << bits) - 1;
  Combination combined(in);
  const Slot d = in.write();
  const Slot a = in.read();
  const Slot b = in.read();
  combined.read(in);
  in.execute([=](Context& thread) {
    u64 word = 0;
    for (int i = 0; i < count; ++i) {
      if (combined(thread, holds(thread.get<u64>(a), thread.get<u64>(b), i)))
        word |= yes << i * bits;
    }
    thread.set(d, word);
  });
}

}  // namespace tilepipe::sim::ptx
