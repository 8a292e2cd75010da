// The named barriers (`bar.sync`) that the library uses. A kernel's own start at `kFirstFree`.
#pragma once

namespace tilepipe {

// The ids for `isa::bar_sync` and `isa::bar_arrive`.
struct NamedBarriers {
  static constexpr int kBlock = 0;
  static constexpr int kFirstTurn = 1;  // `Turns` has one for each of its two warpgroups.
  static constexpr int kSecondTurn = 2;
  static constexpr int kStageMask = 3;  // `keep_columns`
  static constexpr int kFirstFree = 4;
  static constexpr int kLast = 15;  // `Role::sync` takes its barriers from here downward.
};

}  // namespace tilepipe
