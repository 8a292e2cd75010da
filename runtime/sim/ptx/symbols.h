// Gives the names in a kernel's PTX their slots and addresses, as they are first met.
#pragma once

#include <deque>
#include <map>
#include <string>

#include <tilepipe/runtime/sim/ptx/program.h>

namespace tilepipe::sim::ptx {

// Thrown for a statement that may be valid PTX, but is not modelled.
struct Unmodelled {
  std::string detail = {};  // What of it, if its opcode does not say.
};

class Symbols;

// What the functions of one program share.
class ProgramLayout {
 public:
  explicit ProgramLayout(Program& program) : program_(program) {}

  Program& program() const { return program_; }
  // The first call for a function adds its routine, still with no code, to the program.
  Symbols& symbols_of(const Function& function);
  // In that order.
  std::deque<Symbols>& functions() { return functions_; }
  u32 shared_offset(const Variable& variable);
  // Once all functions are decoded.
  void finish() const;

 private:
  Program& program_;
  std::deque<Symbols> functions_;
  std::map<const Variable*, u32> shared_offsets_;
  u32 dynamic_alignment_ = 1;
};

// Of one function. A name that is not declared throws `Malformed`.
class Symbols {
 public:
  Symbols(ProgramLayout& layout, const Function& function, Routine& routine);

  const Function& function() const { return function_; }
  Routine& routine() const { return routine_; }
  ProgramLayout& layout() const { return layout_; }

  // Nothing for a name that is no register.
  std::optional<Slot> find_register(const Statement& at, std::string_view name);
  std::array<Slot, 2> wide_register(const Statement& at, std::string_view name);  // Low half first.
  bool is_predicate(const Statement& at, std::string_view name) const;
  Slot constant(u64 value);
  // The value of a special register, or the address of a variable in its own space.
  Slot value_of(const Statement& at, std::string_view name, i64 offset);
  Space space_of(const Statement& at, std::string_view name) const;
  // A `.param` variable that is passed to a call.
  Extent argument(const Statement& at, std::string_view name);
  size_t label(const Statement& at, std::string_view name) const;
  const std::vector<Operand>& branch_targets(const Statement& at, std::string_view name) const;

 private:
  const Variable* find(const Statement& at, std::string_view name) const;
  // Its declaration, or null, and its number in a range.
  std::pair<const Variable*, u32> declared_register(const Statement& at,
                                                    std::string_view name) const;
  template <class Map>
  const typename Map::mapped_type* find_in(const Statement& at, Map Scope::* map,
                                           std::string_view name) const;
  Slot add_slot(u64 initial);
  Slot relative(Base base, u64 offset);
  Extent place_in_frame(const Variable& variable);

  ProgramLayout& layout_;
  const Function& function_;
  Routine& routine_;
  std::map<std::pair<const Variable*, u32>, Slot> registers_;
  std::map<u64, Slot> constants_;
  std::map<std::pair<Base, u64>, Slot> relatives_;
  std::map<const Variable*, Extent> frame_;
  std::map<const Variable*, u32> kernel_params_;
};

}  // namespace tilepipe::sim::ptx
