// Turns one statement into an instruction. A function for each mnemonic takes the modifiers that it
// knows and the operands in their order, and ends with `compute` or `execute`:
//
//   void decode_popc(Decoder& in) {
//     in.require("b32");
//     in.compute([](u32 a) { return std::popcount(a); });
//   }
//
// A statement with anything left over is not modelled, so no modifier is ever ignored by accident.
#pragma once

#include <initializer_list>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tilepipe/runtime/sim/ptx/context.h>
#include <tilepipe/runtime/sim/ptx/symbols.h>

namespace tilepipe::sim::ptx {

using Slots = std::vector<Slot>;
using Names = std::initializer_list<std::string_view>;

class Decoder {
 public:
  Decoder(Symbols& symbols, size_t index, Instruction& instruction, Details& details);

  std::string_view mnemonic() const { return mnemonic_; }
  Symbols& symbols() const { return symbols_; }
  const Statement& statement() const { return *details_.statement; }
  size_t index() const { return index_; }  // In its function.
  Details& details() const { return details_; }

  // Modifiers, in any order. A `require` throws `Unmodelled` for one that is missing.
  bool take(std::string_view modifier);
  void require(std::string_view modifier) { require_one_of({modifier}); }
  void require_all(Names modifiers) {
    for (const std::string_view modifier : modifiers) require(modifier);
  }
  int take_one_of(Names modifiers);  // Its index, or -1.
  int require_one_of(Names modifiers);
  // The rest of the first modifier that starts so; empty if there is none.
  std::string_view take_prefixed(std::string_view prefix);
  const Type& take_type();
  const Type* last_type() const;
  Space take_space();

  // Operands, in their order. A single register may stand in braces, or for a vector of one.
  bool has_operand() const { return next_ < statement().operands.size(); }
  const Operand& peek() const;
  const Operand& next();
  Slot read() { return read(next()); }
  Slot read(const Operand& operand);
  Slot write() { return write(next()); }
  Slot write(const Operand& operand);
  std::pair<Slot, Slot> write_pair();      // `a|b`, or only `a`.
  std::pair<Slot, bool> read_predicate();  // And whether it is negated.
  Slots read_vector(size_t count) { return read_vector(next(), count); }
  Slots read_vector(const Operand& operand, size_t count);
  Slots write_vector(size_t count);
  // The halves of a register of 128 bits, or a pair in braces.
  Slots read_wide();
  Slots write_wide();
  int immediate();
  Address address(Space space);
  Address address_in(const Operand& inside_brackets, Space space);

  // The first operand is the result of `function` on the others, which must not reach the machine.
  template <class F> void compute(F function) { compute(std::move(function), &F::operator()); }
  // `action(thread)` returns nothing, or the next instruction.
  template <class F> void execute(F action) {
    set(std::move(action), [](Context& thread, const Instruction* at) -> const Instruction* {
      const F& run = *static_cast<const F*>(at->closure);
      thread.enter(*at);
      if constexpr (std::is_void_v<decltype(run(thread))>) {
        run(thread);
        return at + 1;
      } else {
        return run(thread);
      }
    });
  }
  // Throws `Unmodelled` unless all of the statement has been taken.
  void finish() const;

 private:
  template <class F, class Result, class... Sources>
  void compute(F function, Result (F::* /*signature*/)(Sources...) const) {
    instruction_.slots = {write(), (void(sizeof(Sources)), read())...};
    set(std::move(function), [](Context& thread, const Instruction* at) {
      [&]<size_t... I>(std::index_sequence<I...>) {
        const F& run = *static_cast<const F*>(at->closure);
        thread.set(at->slots[0], run(thread.get<Sources>(at->slots[I + 1])...));
      }(std::index_sequence_for<Sources...>());
      return at + 1;
    });
  }
  template <class F> void set(F closure, Handler run) {
    // With make_shared, each of the thousand closure types would get a class of its own to compile.
    void (*destroy)(const void*) = [](const void* kept) { delete static_cast<const F*>(kept); };
    details_.closure.reset(static_cast<const void*>(new F(std::move(closure))), destroy);
    instruction_.closure = details_.closure.get();
    instruction_.run = run;
  }
  std::span<const Operand> items_of(const Operand& operand, size_t count) const;
  [[noreturn]] void malformed(const char* reason) const;

  Symbols& symbols_;
  size_t index_;
  Instruction& instruction_;
  Details& details_;
  std::string_view mnemonic_;
  std::vector<std::string_view> modifiers_;  // Those that are left.
  size_t next_ = 0;
  int literal_bits_ = 32;  // Of the type that was taken last.
};

struct Mnemonic {
  std::string_view name;
  void (*decode)(Decoder& in);
};

// Each group has its file in instructions/.
std::span<const Mnemonic> integer_instructions();
std::span<const Mnemonic> float_instructions();  // Which share mnemonics with the integer ones.
std::span<const Mnemonic> conversion_instructions();
std::span<const Mnemonic> control_instructions();
std::span<const Mnemonic> warp_instructions();
std::span<const Mnemonic> memory_instructions();
std::span<const Mnemonic> atomic_instructions();
std::span<const Mnemonic> tensor_map_instructions();
std::span<const Mnemonic> launch_control_instructions();
std::span<const Mnemonic> barrier_instructions();
std::span<const Mnemonic> copy_instructions();
std::span<const Mnemonic> mma_instructions();
std::span<const Mnemonic> tensor_memory_instructions();

// `mov.b128`, which the scalar instructions do not know.
void decode_wide_move(Decoder& in);
// `bar.warp.sync`
void decode_sync_warp(Decoder& in);

// Nothing if the statement names none.
std::optional<sim::Scope> take_scope(Decoder& in);
// Takes the modifiers that only advise the caches. True if an operand for them comes last.
bool take_cache_hints(Decoder& in);

// What `setp` does with the result of its comparison, `holds`.
template <class T, class Compare> void set_predicates(Decoder& in, Compare holds) {
  const int logic = in.take_one_of({"and", "or", "xor"});
  if (logic < 0 && in.peek().kind != Operand::Kind::kPair)
    return in.compute([holds](T a, T b) { return holds(a, b); });
  const auto [result, opposite] = in.write_pair();
  const Slot a = in.read();
  const Slot b = in.read();
  const auto [c, negated] = logic < 0 ? std::pair(kTrue, false) : in.read_predicate();
  in.execute([=, p = result, q = opposite, c = c, negated = negated](Context& thread) {
    const bool x = holds(thread.get<T>(a), thread.get<T>(b));
    const bool y = thread.get<bool>(c) != negated;
    const auto combined = [&](bool z) {
      return logic == 1 ? z || y : logic == 2 ? z != y : z && y;
    };
    thread.set(p, combined(x));
    thread.set(q, combined(!x));
  });
}

}  // namespace tilepipe::sim::ptx
