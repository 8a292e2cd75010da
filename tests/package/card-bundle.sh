#!/usr/bin/env bash
# Packs the card bundle, and runs each of its default steps on ptx:sm90 from outside the source tree.
# `./dev build` and python/check.sh come first.
set -euo pipefail
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
if ! "$root/build/default/bin/tilepipe" info | grep -q '^PTX simulator *ptx:'; then
  echo "card bundle: skipped, since this build has no ptx: device"
  exit 0
fi
cmake --build "$root/build/default" --target card-bundle
results=$(mktemp -d)
trap 'rm -rf "$results"' EXIT
cd "$results"

wanted=(demo 'every instruction' 'bench$' 'runtime_test' 'python test_linear' 'example rms_norm')
PATH=$root/build/python/env/bin:$PATH TILEPIPE_CACHE_PATH=$root/build/default/kernel-cache \
  "$root/build/default/card-bundle/run" . --device ptx:sm90 --seconds 900 \
  --only "$(IFS='|' && echo "${wanted[*]}")|bench (fp8|decode)" || { cat log.txt bench.log && exit 1; }
for name in "${wanted[@]}"; do
  grep -q "^passed .*$name" summary.txt || { echo "card bundle: '$name' did not run" >&2 && exit 1; }
done
files=(*)
((${#files[@]} <= 8)) || { echo "card bundle: more than 8 results: ${files[*]}" >&2 && exit 1; }
