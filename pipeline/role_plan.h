// Where a block's roles lie among its warps, and the registers and named barriers that each gets.
#pragma once

#include <tilepipe/pipeline/role.h>

namespace tilepipe {

template <int Blocks> struct BlocksPerSm;

namespace detail {

// Roles that change their registers together: one, or small neighbours in one warpgroup.
struct RolePlace {
  int first_warp = 0;
  int next_group = 0;  // The first role after this one's group.
  int registers = 0;   // Of the group's threads; 0 if no role moves any.
  int barrier = 0;
};

template <int Count> struct RolePlan {
  RolePlace places[Count + 1];  // The last is where the block ends.
  // Both are sums over the warpgroups of one thread's registers.
  int asked = 0;
  int budget = 0;

  constexpr int warps() const { return places[Count].first_warp; }
};

template <int Count>
constexpr void place_warps(RolePlan<Count>& plan, const RoleShape (&shapes)[Count], bool moves) {
  int warp = 0;
  int first = 0;  // Of the group.
  for (int i = 0; i < Count; ++i) {
    const int warps = ceil_div(shapes[i].threads, kWarpThreads);
    // Registers move between whole warpgroups, and wgmma needs its four warps aligned.
    if (!moves || warp + warps > plan.places[first].first_warp + 4) {
      if (moves || shapes[i].threads % kWarpgroupThreads == 0) warp = round_up(warp, 4);
      first = i;
    }
    plan.places[i].first_warp = warp;
    for (int member = first; member <= i; ++member) plan.places[member].next_group = i + 1;
    warp += warps;
  }
  plan.places[Count].first_warp = moves ? round_up(warp, 4) : warp;
}

template <int Count>
constexpr void share_registers(RolePlan<Count>& plan, const RoleShape (&shapes)[Count]) {
  const auto warpgroups = [&](int first) {
    const RolePlace& place = plan.places[first];
    return (plan.places[place.next_group].first_warp - place.first_warp) / 4;
  };
  int open = 0;  // Warpgroups with a role that names no count.
  bool is_open[Count] = {};
  for (int first = 0; first < Count; first = plan.places[first].next_group) {
    RolePlace& place = plan.places[first];
    for (int i = first; i < place.next_group; ++i) {
      place.registers = max_of(place.registers, shapes[i].registers);
      is_open[first] = is_open[first] || shapes[i].registers == 0;
    }
    if (is_open[first]) open += warpgroups(first);
    if (!is_open[first]) plan.asked += warpgroups(first) * place.registers;
  }
  const int share = min_of(max_of((plan.budget - plan.asked) / max_of(open, 1) / 8 * 8, 24), 256);
  for (int first = 0; first < Count; first = plan.places[first].next_group) {
    RolePlace& place = plan.places[first];
    if (is_open[first]) {
      place.registers = max_of(place.registers, share);
      plan.asked += warpgroups(first) * place.registers;
    }
    for (int i = first; i < place.next_group; ++i) plan.places[i].registers = place.registers;
  }
}

template <int Blocks, class... Members> struct PlannedRoles {
  static_assert(Blocks >= 1 && Blocks <= 32, "An SM holds 1 to 32 blocks.");
  static constexpr int kBlocksPerSm = Blocks;
  static constexpr int kCount = sizeof...(Members);
  template <int I> using At = TypeAt<I, Members...>;

  static constexpr RolePlan<kCount> plan() {
    const RoleShape shapes[] = {Members::kShape...};
    const int barriers[] = {Members::kBarriers...};
    const bool moves = ((Members::kShape.registers != 0) || ...);
    RolePlan<kCount> result;
    place_warps(result, shapes, moves);
    const BlockShape block{.threads = result.warps() * kWarpThreads, .blocks_per_sm = Blocks};
    result.budget = result.warps() / 4 * block.launch_registers();
    if (moves) share_registers(result, shapes);
    for (int i = 0, next = NamedBarriers::kLast; i < kCount; next -= barriers[i++])
      result.places[i].barrier = next;
    return result;
  }
  template <class R> static constexpr int index_of() {
    static_assert((static_cast<int>(kSame<R, Members>) + ...) == 1,
                  "List this role once among the kernel's Roles.");
    const bool matches[] = {kSame<R, Members>...};
    int index = 0;
    while (index + 1 < kCount && !matches[index]) ++index;
    return index;
  }
};

template <class... Members> struct RoleList : PlannedRoles<1, Members...> {};
template <int Blocks, class... Members>
struct RoleList<BlocksPerSm<Blocks>, Members...> : PlannedRoles<Blocks, Members...> {};

// A sentence cannot hold numbers, so they are these arguments, which every compiler prints.
template <int Threads, int BlocksToAnSm, int RegistersAsked, int RegisterBudget>
struct RolesMustFit {
  static_assert(Threads <= kMaxBlockThreads, "The roles exceed 1024 threads: use fewer.");
  static_assert(Threads * BlocksToAnSm <= 2 * kMaxBlockThreads,
                "The blocks exceed an SM's 2048 threads: use fewer threads or blocks.");
  static_assert(RegistersAsked <= RegisterBudget,
                "The roles exceed the block's registers: lower a role's registers. RegistersAsked "
                "and RegisterBudget count one thread of each warpgroup.");
  static constexpr bool kFit = true;
};

}  // namespace detail
}  // namespace tilepipe
