#!/usr/bin/env bash
# The reference must list what is public in a planted tree, and its check must find a stale page and
# a function with no comment. Skipped until `./dev lint` or `./dev reference` has installed libclang.
set -euo pipefail
generator=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../../docs/reference/generate.py")
/usr/bin/python3 -c 'from clang.cindex import PrintingPolicy' 2>/dev/null || exit 77

tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
cd "$tree"
mkdir -p pipeline/fresh docs/reference
cat >pipeline/fresh/part.h <<'HEADER'
// A part, with `named_above`.
#pragma once
#define TILEPIPE_DEVICE inline

namespace tilepipe {
namespace detail {
struct Site { static constexpr Site here() { return {}; } };
struct Base { int inherited() const { return 0; } };
inline void hidden_function() {}
}  // namespace detail
using detail::Site;

inline void named_above() {}

// Covers both.
inline void first() {}
inline void second() {}

// Has a rule.
template <int N> class Part : public detail::Base {
 public:
  TILEPIPE_DEVICE void run(int steps, Site site = Site::here()) { hidden_member(); }

 private:
  void hidden_member() { static_assert(N > 0, "N starts " "at 1."); }
};
}  // namespace tilepipe
HEADER

fail() { echo "reference: $*" >&2 && exit 1; }
generate() { /usr/bin/python3 "$generator" --root . "$@"; }
refuses() {
  local said
  said=$(generate --check 2>&1) && fail "the check passes, but should say: $1"
  [[ $said == *"$1"* ]] || fail "expected '$1', not: $said"
}

generate
generate --check
page=docs/reference/pipeline-fresh.md
for line in '  void run(int steps);' '    // Compile error: N starts at 1.' '  int inherited() const;'; do
  grep -qxF "$line" "$page" || fail "the page lacks: $line"
done
! grep hidden_ "$page" || fail "the page shows a private name"

sed -i 's/int steps/long steps/' pipeline/fresh/part.h
refuses "$page is stale"
generate

touch docs/reference/gone.md
refuses "gone.md is stale"
generate

sed -i 's/^inline void second/\n&/' pipeline/fresh/part.h
refuses "pipeline/fresh/part.h:18: second has no comment"
