#!/usr/bin/env bash
# usage: python/check.sh [PYTEST_ARGUMENT...]
# Lints and tests the package against the library and command that `./dev build` has made. The tools
# go into build/python; with PYTHON set, that interpreter's own are used and nothing is installed.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"
root=$(realpath ..)
work=$root/build/python

export TILEPIPE_LIBRARY=${TILEPIPE_LIBRARY:-$root/build/default/lib/libtilepipe_c.so}
export TILEPIPE_COMMAND=${TILEPIPE_COMMAND:-$root/build/default/bin/tilepipe}
export TILEPIPE_CACHE_PATH=${TILEPIPE_CACHE_PATH:-$root/build/default/kernel-cache}
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$root/build/default/triton-cache}
export PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH}
for built in "$TILEPIPE_LIBRARY" "$TILEPIPE_COMMAND"; do
  [[ -f $built ]] && continue
  echo "python: there is no $built; run ./dev build first" >&2
  exit 2
done

from_pypi=('apache-tvm-ffi==0.1.16' 'ml_dtypes==0.5.*' 'mypy==2.3.*' 'pytest==9.*' 'ruff==0.16.*' 'transformers==5.27.*')
# These write the checkpoints that the tests read. Their dependencies could bring another PyTorch,
# so those are named here.
writers=('accelerate==1.16.*' 'compressed-tensors==0.21.*' 'torchao==0.18.*')
from_pypi+=('loguru==0.8.*' 'psutil==7.*' 'pydantic==2.*' 'triton==3.9.*')

install() {
  rm -rf "$work"
  if command -v micromamba >/dev/null; then
    # This PyTorch is 190 MB with all that it needs. PyPI's brings several GB of CUDA.
    micromamba create --yes --quiet --no-pyc --prefix "$work/env" --channel conda-forge \
      python=3.11 'pytorch=2.13.*=cpu_generic*' numpy pip
  else
    python3 -m venv "$work/env"
    from_pypi+=('torch==2.13.*')
  fi
  local pip=("$work/env/bin/python" -m pip install --quiet --no-compile --root-user-action=ignore)
  "${pip[@]}" "${from_pypi[@]}"
  "${pip[@]}" --no-deps "${writers[@]}"
}

if [[ ! ${PYTHON:-} ]]; then
  PYTHON=$work/env/bin/python
  wanted=$(declare -p from_pypi writers; declare -f install)
  if [[ ! -f $work/installed || $(<"$work/installed") != "$wanted" ]]; then
    install
    echo "$wanted" >"$work/installed"
    echo "python: installed the tools in $SECONDS s"
  fi
fi

# Into src/tilepipe/lib, where a wheel has it too.
cmake -G Ninja -S binding -B "$work/binding" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  "-DPython_EXECUTABLE=$(command -v "$PYTHON")" "-DCMAKE_INSTALL_PREFIX=$PWD/src" \
  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON "-DTILEPIPE_WERROR=${TILEPIPE_WERROR:-OFF}" >/dev/null
cmake --build "$work/binding" --target install >"$work/binding.log" || { cat "$work/binding.log"; exit 1; }

pytest=("$PYTHON" -m pytest --quiet -p no:cacheprovider)
(($# == 0)) || exec "${pytest[@]}" "$@"

reference=$root/docs/reference/generate.py
"$PYTHON" -m ruff check --no-cache --config pyproject.toml . "$reference"
"$PYTHON" -m ruff format --no-cache --check --config pyproject.toml . "$reference"
"$PYTHON" -m mypy --cache-dir "$work/mypy" "$reference"

# Two halves side by side, of about the same length.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
export OMP_NUM_THREADS=1
models=(tests/test_{any_linear,checkpoints,examples,model_calls,model_experts,models,training}.py)
{ "$PYTHON" -m mypy --cache-dir "$work/mypy" && "${pytest[@]}" "${models[@]}"; } >"$log" 2>&1 &
status=0
"${pytest[@]}" "${models[@]/#/--ignore=}" || status=$?
wait $! || status=$?
cat "$log"
echo "python: $SECONDS s"
exit $status
