#!/usr/bin/env bash
# usage: tests/package/wheel.sh [git]
# Builds an sdist of the last commit and a wheel from that, or with `git` installs from the
# repository's URL. Then it uses the package and its command in a new environment with no PyTorch.
# It compiles the whole library, and so is not part of CI.
set -euo pipefail
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH TILEPIPE_LIBRARY
export TILEPIPE_CACHE_PATH=$work/cache

python3 -m venv env
if [[ ${1:-} == git ]]; then
  env/bin/pip install --quiet "git+file://$root#subdirectory=python"
else
  git clone --quiet "$root" source
  env/bin/pip install --quiet build
  env/bin/python -m build --outdir dist source/python >build.log 2>&1 || { tail -n 40 build.log; exit 1; }
  rm -rf source
  env/bin/pip install --quiet dist/tilepipe-*-py3-none-*.whl
  du -h dist/*
fi

env/bin/python - <<'PYTHON'
import numpy, tilepipe

tilepipe.use_simulator(sms=4)
a = numpy.ones((4, 64), numpy.float16)
assert (tilepipe.gemm(a, a) == 64).all()
numpy.save("a.npy", a)
PYTHON
env/bin/tilepipe matmul --a a.npy --b a.npy --out d.npy --device sim:sm90 --sms 4 --check

package=$(echo env/lib/python*/site-packages/tilepipe)
if [[ -d $package/lib/tilepipe/cuda ]]; then
  env/bin/tilepipe run -- grep -qF site-packages/tilepipe/lib/tilepipe/cuda /proc/self/maps
fi
for binary in "$package"/{bin/tilepipe,lib/libtilepipe_c.so,lib/tilepipe/cuda/libtilepipe_cuda.so}; do
  if [[ -e $binary ]] && ldd "$binary" | grep -E 'lib(absl_|boost_|csv)' | grep -v site-packages; then
    echo "wheel: $binary takes these from the system" >&2
    exit 1
  fi
done
echo "wheel: the package and the command work"
