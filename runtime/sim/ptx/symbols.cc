#include <algorithm>
#include <charconv>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/ptx/context.h>
#include <tilepipe/runtime/sim/ptx/lexer.h>
#include <tilepipe/runtime/sim/ptx/symbols.h>

namespace tilepipe::sim::ptx {
namespace {

// A register that is read before it is written is NaN in every float type.
constexpr u64 kUnwrittenRegister = ~u64{0};
// Past any limit that a launch checks, and far from overflow.
constexpr u64 kMaxLayoutBytes = u64{1} << 30;

// Appends a variable to `bytes` of memory, and gives its offset.
u32 append(const Variable& variable, u32& bytes) {
  const u32 offset = round_up(bytes, variable.alignment);
  bytes = static_cast<u32>(std::min(offset + variable.bytes, kMaxLayoutBytes));
  return offset;
}

std::optional<Base> special_register(std::string_view name) {
  using enum Base;
  const auto mask = [](int which) {
    return static_cast<Base>(static_cast<int>(kLaneMasks) + which);
  };
  static const std::map<std::string_view, Base> kScalars{
      {"%laneid", kLane},
      {"%lanemask_eq", mask(0)},
      {"%lanemask_lt", mask(1)},
      {"%lanemask_le", mask(2)},
      {"%lanemask_gt", mask(3)},
      {"%lanemask_ge", mask(4)},
      {"%envreg1", kWorkspaceHigh},
      {"%envreg2", kWorkspaceLow},
      {"%smid", kSm},
      {"%nsmid", kSms},
      {"%warpid", kWarp},
      {"%cluster_ctarank", kClusterRank},
      {"%cluster_nctarank", kClusterSize},
      {"%dynamic_smem_size", kDynamicSharedBytes}};
  static const std::map<std::string_view, Base> kVectors{{"%tid", kThread},
                                                         {"%ntid", kThreads},
                                                         {"%ctaid", kBlock},
                                                         {"%nctaid", kBlocks},
                                                         {"%cluster_ctaid", kBlockInCluster},
                                                         {"%cluster_nctaid", kBlocksInCluster},
                                                         {"%clusterid", kCluster},
                                                         {"%nclusterid", kClusters}};
  if (const auto found = kScalars.find(name); found != kScalars.end()) return found->second;
  const auto found = kVectors.find(name.substr(0, name.size() - 2));
  if (found == kVectors.end() || name[name.size() - 2] != '.' || name.back() < 'x' ||
      name.back() > 'z')
    return std::nullopt;
  return static_cast<Base>(static_cast<int>(found->second) + name.back() - 'x');
}

[[noreturn]] void undeclared(const Statement& at, std::string_view name) {
  throw Malformed{at.line, absl::StrFormat("%s is not declared", std::string(name))};
}

}  // namespace

Symbols& ProgramLayout::symbols_of(const Function& function) {
  for (Symbols& symbols : functions_) {
    if (&symbols.function() == &function) return symbols;
  }
  return functions_.emplace_back(*this, function, program_.routines.emplace_back());
}

u32 ProgramLayout::shared_offset(const Variable& variable) {
  if (variable.external) {
    dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
    return 0;
  }
  const auto [entry, added] = shared_offsets_.try_emplace(&variable);
  if (added) entry->second = append(variable, program_.static_shared_bytes);
  return entry->second;
}

void ProgramLayout::finish() const {
  program_.static_shared_bytes = round_up(program_.static_shared_bytes, dynamic_alignment_);
}

Symbols::Symbols(ProgramLayout& layout, const Function& function, Routine& routine)
    : layout_(layout), function_(function), routine_(routine) {
  for (const Variable& param : function.params) {
    if (function.is_entry) {
      kernel_params_[&param] = append(param, layout.program().params_bytes);
      routine.params.push_back({kernel_params_[&param], static_cast<u32>(param.bytes)});
    } else {
      routine.params.push_back(place_in_frame(param));
    }
  }
  for (const Variable& result : function.results) routine.results.push_back(place_in_frame(result));
}

template <class Map>
const typename Map::mapped_type* Symbols::find_in(const Statement& at, Map Scope::* map,
                                                  std::string_view name) const {
  for (int scope = at.scope; scope >= 0; scope = function_.scopes[scope].parent) {
    const Map& names = function_.scopes[scope].*map;
    if (const auto found = names.find(name); found != names.end()) return &found->second;
  }
  return nullptr;
}

const Variable* Symbols::find(const Statement& at, std::string_view name) const {
  if (const Variable* variable = find_in(at, &Scope::variables, name)) return variable;
  for (const std::vector<Variable>* list : {&function_.params, &function_.results}) {
    if (const auto found = std::ranges::find(*list, name, &Variable::name); found != list->end())
      return &*found;
  }
  const auto& variables = layout_.program().syntax->variables;
  const auto found = variables.find(name);
  return found == variables.end() ? nullptr : &found->second;
}

Slot Symbols::add_slot(u64 initial) {
  routine_.slots.push_back(initial);
  return static_cast<Slot>(routine_.slots.size() - 1);
}

std::pair<const Variable*, u32> Symbols::declared_register(const Statement& at,
                                                           std::string_view name) const {
  const size_t stem = name.find_last_not_of("0123456789") + 1;
  u32 index = 0;
  const bool numbered = std::from_chars(name.begin() + stem, name.end(), index).ec == std::errc();
  const Variable* variable = numbered ? find(at, name.substr(0, stem)) : nullptr;
  if (variable == nullptr || index >= variable->range) {
    variable = find(at, name);
    index = 0;
  }
  return {variable != nullptr && variable->space == Space::kRegister ? variable : nullptr, index};
}

bool Symbols::is_predicate(const Statement& at, std::string_view name) const {
  const Variable* variable = declared_register(at, name).first;
  return variable != nullptr && variable->type->kind == Type::Kind::kPredicate;
}

std::optional<Slot> Symbols::find_register(const Statement& at, std::string_view name) {
  const auto [variable, index] = declared_register(at, name);
  if (variable == nullptr) return std::nullopt;
  if (variable->bytes > sizeof(u64) || variable->bytes != variable->type->bytes())
    throw Unmodelled{"a register that is a vector, or has 128 bits"};
  const auto [entry, added] = registers_.try_emplace({variable, index});
  if (added)
    entry->second =
        add_slot(variable->type->kind == Type::Kind::kPredicate ? 0 : kUnwrittenRegister);
  return entry->second;
}

std::array<Slot, 2> Symbols::wide_register(const Statement& at, std::string_view name) {
  const auto [variable, index] = declared_register(at, name);
  if (variable == nullptr || variable->bytes != 2 * sizeof(u64))
    throw Malformed{at.line, absl::StrFormat("%s is no register of 128 bits", std::string(name))};
  const auto [entry, added] = registers_.try_emplace({variable, index});
  if (added) {
    entry->second = add_slot(kUnwrittenRegister);
    add_slot(kUnwrittenRegister);
  }
  return {entry->second, entry->second + 1};
}

Slot Symbols::constant(u64 value) {
  const auto [entry, added] = constants_.try_emplace(value);
  if (added) entry->second = add_slot(value);
  return entry->second;
}

Slot Symbols::relative(Base base, u64 offset) {
  const auto [entry, added] = relatives_.try_emplace({base, offset});
  if (added) routine_.relatives.push_back({entry->second = add_slot(0), base, offset});
  return entry->second;
}

Extent Symbols::place_in_frame(const Variable& variable) {
  const auto [entry, added] = frame_.try_emplace(&variable);
  if (added)
    entry->second = {append(variable, routine_.frame_bytes), static_cast<u32>(variable.bytes)};
  return entry->second;
}

Slot Symbols::value_of(const Statement& at, std::string_view name, i64 offset) {
  const Program& program = layout_.program();
  const Variable* variable = find(at, name);
  if (variable == nullptr) {
    if (name == "WARP_SZ") return constant(kWarpThreads);
    if (const std::optional<Base> base = special_register(name)) return relative(*base, offset);
    if (name.starts_with('%') || program.syntax->functions.contains(name))
      throw Unmodelled{"the value of " + std::string(name)};
    undeclared(at, name);
  }
  if (variable->space == Space::kShared) {
    return relative(variable->external ? Base::kDynamicShared : Base::kStaticShared,
                    layout_.shared_offset(*variable) + offset);
  }
  if (const auto found = kernel_params_.find(variable); found != kernel_params_.end())
    return constant(kParamsStart + found->second + offset);
  if (variable->space == Space::kLocal || variable->space == Space::kParam)
    return relative(Base::kFrame, place_in_frame(*variable).offset + offset);
  const auto found = program.globals->addresses.find(name);
  if (found == program.globals->addresses.end())
    throw Unmodelled{"the address of " + std::string(name)};
  return constant(found->second + offset);
}

Space Symbols::space_of(const Statement& at, std::string_view name) const {
  const Variable* variable = find(at, name);
  return variable == nullptr ? Space::kRegister : variable->space;
}

Extent Symbols::argument(const Statement& at, std::string_view name) {
  const Variable* variable = find(at, name);
  if (variable == nullptr || variable->space != Space::kParam || kernel_params_.contains(variable))
    throw Unmodelled{"an argument that is no .param variable"};
  return place_in_frame(*variable);
}

size_t Symbols::label(const Statement& at, std::string_view name) const {
  const size_t* index = find_in(at, &Scope::labels, name);
  if (index == nullptr) undeclared(at, name);
  return *index;
}

const std::vector<Operand>& Symbols::branch_targets(const Statement& at,
                                                    std::string_view name) const {
  const std::vector<Operand>* targets = find_in(at, &Scope::branch_targets, name);
  if (targets == nullptr) undeclared(at, name);
  return *targets;
}

}  // namespace tilepipe::sim::ptx
