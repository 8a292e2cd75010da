#include <algorithm>
#include <limits>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/ptx/decoder.h>
#include <tilepipe/runtime/sim/ptx/lexer.h>

namespace tilepipe::sim::ptx {

using enum Operand::Kind;

Decoder::Decoder(Symbols& symbols, size_t index, Instruction& instruction, Details& details)
    : symbols_(symbols), index_(index), instruction_(instruction), details_(details) {
  std::string_view rest = statement().opcode;
  mnemonic_ = rest.substr(0, rest.find('.'));
  for (rest.remove_prefix(mnemonic_.size()); !rest.empty();
       rest.remove_prefix(modifiers_.back().size() + 1))
    modifiers_.push_back(rest.substr(1, rest.find('.', 1) - 1));
  if (const std::optional<Operand>& guard = statement().guard) {
    const std::optional<Slot> slot = symbols.find_register(statement(), guard->name);
    if (!slot) malformed("has a guard that is no register");
    instruction.guard = *slot;
    instruction.guard_negated = guard->negated;
  }
}

void Decoder::malformed(const char* reason) const {
  throw Malformed{statement().line,
                  absl::StrFormat("%s %s", std::string(statement().opcode), reason)};
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Decoder::take_one_of(Names modifiers) {
  for (const std::string_view& modifier : modifiers) {
    if (take(modifier)) return static_cast<int>(&modifier - modifiers.begin());
  }
  return -1;
}

int Decoder::require_one_of(Names modifiers) {
  const int index = take_one_of(modifiers);
  if (index < 0) throw Unmodelled();
  return index;
}

std::string_view Decoder::take_prefixed(std::string_view prefix) {
  for (const std::string_view modifier : modifiers_) {
    if (modifier.starts_with(prefix) && take(modifier)) return modifier.substr(prefix.size());
  }
  return {};
}

const Type& Decoder::take_type() {
  for (const std::string_view modifier : modifiers_) {
    const Type* type = find_type(modifier);
    if (type == nullptr) continue;
    take(modifier);
    literal_bits_ = type->bits;
    return *type;
  }
  throw Unmodelled();
}

const Type* Decoder::last_type() const {
  return modifiers_.empty() ? nullptr : find_type(modifiers_.back());
}

Space Decoder::take_space() {
  using enum Space;
  constexpr std::array kSpaces{kGeneric, kGlobal, kConstant, kShared, kShared,
                               kCluster, kLocal,  kParam,    kParam,  kParam};
  return kSpaces[1 + take_one_of({"global", "const", "shared", "shared::cta", "shared::cluster",
                                  "local", "param", "param::entry", "param::func"})];
}

const Operand& Decoder::peek() const {
  if (!has_operand()) malformed("has too few operands");
  return statement().operands[next_];
}

const Operand& Decoder::next() {
  const Operand& operand = peek();
  ++next_;
  return operand;
}

std::span<const Operand> Decoder::items_of(const Operand& operand, size_t count) const {
  const auto items = operand.kind == kVector ? std::span(operand.items) : std::span(&operand, 1);
  if (items.size() != count) malformed("has a vector of the wrong length");
  return items;
}

Slot Decoder::read(const Operand& operand) {
  const Operand& one = items_of(operand, 1)[0];
  if (one.kind == kInteger || one.kind == kFloat)
    return symbols_.constant(bits_of(one, literal_bits_));
  if (one.kind != kName || one.negated) throw Unmodelled{"an operand of this form"};
  const std::optional<Slot> slot = symbols_.find_register(statement(), one.name);
  if (!slot) return symbols_.value_of(statement(), one.name, one.integer);
  if (one.integer != 0) malformed("adds to a register outside an address");
  return details_.reads.emplace_back(*slot);
}

Slot Decoder::write(const Operand& operand) {
  const Operand& one = items_of(operand, 1)[0];
  if (one.name == "_") return kSink;
  if (one.kind != kName) throw Unmodelled{"a result of this form"};
  const std::optional<Slot> slot = symbols_.find_register(statement(), one.name);
  if (!slot) malformed("writes to what is no register");
  return details_.writes.emplace_back(*slot);
}

std::pair<Slot, Slot> Decoder::write_pair() {
  const Operand& operand = next();
  if (operand.kind != kPair) return {write(operand), kSink};
  return {write(operand.items[0]), write(operand.items[1])};
}

std::pair<Slot, bool> Decoder::read_predicate() {
  Operand operand = next();
  const bool negated = std::exchange(operand.negated, false);
  return {read(operand), negated};
}

Slots Decoder::read_vector(const Operand& operand, size_t count) {
  Slots slots;
  for (const Operand& item : items_of(operand, count)) slots.push_back(read(item));
  return slots;
}

Slots Decoder::write_vector(size_t count) {
  Slots slots;
  for (const Operand& item : items_of(next(), count)) slots.push_back(write(item));
  return slots;
}

Slots Decoder::read_wide() {
  if (peek().kind == kVector) return read_vector(2);
  const auto [low, high] = symbols_.wide_register(statement(), next().name);
  return {low, high};
}

Slots Decoder::write_wide() { return peek().kind == kVector ? write_vector(2) : read_wide(); }

std::optional<sim::Scope> take_scope(Decoder& in) {
  const int scope = in.take_one_of({"cta", "cluster", "gpu", "sys", "gl"});
  if (scope < 0) return std::nullopt;
  return static_cast<sim::Scope>(std::min(scope, 2));
}

bool take_cache_hints(Decoder& in) {
  const bool has_policy = in.take("L2::cache_hint");
  in.take_one_of({"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last",
                  "L1::no_allocate"});
  in.take_one_of({"L2::evict_normal", "L2::evict_first", "L2::evict_last"});
  in.take_one_of({"L2::64B", "L2::128B", "L2::256B"});
  return has_policy;
}

int Decoder::immediate() {
  const Operand& operand = next();
  if (operand.kind != kInteger || !std::in_range<int>(operand.integer))
    malformed("needs a small integer where it has none");
  return static_cast<int>(operand.integer);
}

Address Decoder::address(Space space) {
  const Operand& operand = next();
  if (operand.kind != kAddress || operand.items.size() != 1) malformed("lacks an address");
  return address_in(operand.items[0], space);
}

Address Decoder::address_in(const Operand& inside_brackets, Space space) {
  Operand base = inside_brackets;
  const i64 offset = std::exchange(base.integer, 0);
  // A variable's name gives the address in its own space.
  if (const Space own = symbols_.space_of(statement(), base.name);
      space == Space::kGeneric && own != Space::kRegister)
    space = own;
  return {space, read(base), offset};
}

void Decoder::finish() const {
  if (!modifiers_.empty()) throw Unmodelled{"its modifier ." + std::string(modifiers_[0])};
  if (has_operand() || instruction_.run == nullptr) throw Unmodelled{"with these operands"};
}

}  // namespace tilepipe::sim::ptx
