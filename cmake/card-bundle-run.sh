#!/usr/bin/env bash
# The card bundle's one command.
set -uo pipefail

usage() {
  cat <<'USAGE'
usage: run RESULTS_FOLDER [STEP...] [--peers FILE.csv]... [--seconds N] [--tool NAME]
                          [--device NAME] [--only REGEX]

  first      The demo, and the tests that compare instructions and products with the simulator
  bench      The whole benchmark, with the headline suites first
  tests      Every GPU test
  python     The Python package's GPU tests, if python3 has PyTorch, ml_dtypes, apache-tvm-ffi and pytest
  examples   Every example, one at a time, since some time themselves
  deepgemm   DeepGEMM beside tilepipe, on Hopper, if python3 has it and PyTorch
  tune       Fill RESULTS_FOLDER/tuning.json, which bench and deepgemm then use
  sanitize   Every GPU test under compute-sanitizer; --tool is its tool (default: memcheck)

The default is: first bench tests python examples deepgemm.
All is stopped after --seconds (default: 460).
--device ptx:sm90, ptx:sm100 or ptx:sm120 rehearses on the simulator, at small sizes. --only keeps the
tests, the examples and the benchmark's suites whose names match.
The exit status is 0 if all passed, 1 if something failed or was cut short, and 77 without a GPU.
USAGE
}

refuse() { echo "run: $*" >&2 && exit 2; }

case ${1:-} in -h | --help) usage && exit 0 ;; "" | -*) usage >&2 && exit 2 ;; esac
results=$(realpath -m -- "$1")
shift
steps=() peers=() seconds=460 tool=memcheck device=gpu only= timed=0
while (($#)); do
  case $1 in
    first | tests | python | examples | deepgemm | tune | bench | sanitize) steps+=("$1") ;;
    --peers) [[ -f ${2:-} ]] || refuse "--peers needs a file"; peers+=(--peers "$2"); shift ;;
    --seconds) [[ ${2:-} =~ ^[1-9][0-9]{0,5}$ ]] || refuse "--seconds needs a number"; seconds=$2; shift ;;
    --tool) [[ ${2:-} ]] || refuse "--tool needs a name"; tool=$2; shift ;;
    --device) [[ ${2:-} =~ ^(gpu|ptx:sm(90|100|120))$ ]] || refuse "--device needs gpu, ptx:sm90, ptx:sm100 or ptx:sm120"; device=$2; shift ;;
    --only) [[ ${2:-} ]] && { [[ '' =~ $2 ]]; (($? != 2)); } || refuse "--only needs a regular expression"; only=$2; shift ;;
    *) refuse "'$1' is no step or option; see --help" ;;
  esac
  shift
done
((${#steps[@]})) || steps=(first bench tests python examples deepgemm)

mkdir -p -- "$results" && : >"$results/summary.txt" && : >"$results/log.txt" || refuse "cannot write to $results"
work=$(mktemp -d) || exit 2
trap 'rm -rf -- "$work"' EXIT
tar -xJf "$(dirname "${BASH_SOURCE[0]}")/programs.tar.xz" --no-same-owner -C "$work" || exit 2
tilepipe=$work/bin/tilepipe
# A machine with PyTorch and no Toolkit has NVRTC, cuBLASLt and the other peers among pip's packages.
from_pip=$(timeout 10 python3 -c 'import glob, sys
print("".join(":" + f for p in sys.path if p for f in glob.glob(p + "/nvidia/*/lib")))' 2>/dev/null)
export LD_LIBRARY_PATH=$work/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}$from_pip
export TILEPIPE_CACHE_PATH=${TILEPIPE_CACHE_PATH:-$work/cache}
export TILEPIPE_TEST_SOURCES=$work/sources TILEPIPE_TEST_COMMAND=$tilepipe TILEPIPE_TEST_DEVICE=$device

say() { printf '%s\n' "$*" | tee -a "$results/summary.txt"; }

# within SECONDS COMMAND...: also stops at the end of the current step.
within() {
  local limit=$((step_end - SECONDS < $1 ? step_end - SECONDS : $1))
  ((limit > 0)) || return 124
  timeout --kill-after=2 "$limit" "${@:2}" </dev/null
}

# verdict NAME STATUS
verdict() {
  case $2 in
    0) say "passed   $1" ;;
    77) say "skipped  $1" ;;
    124 | 137) say "TIMEOUT  $1" ;;
    *) say "FAILED   $1 (exit status $2)" ;;
  esac
}

# logged NAME SECONDS COMMAND...: the output is appended whole, so that jobs do not mix.
logged() {
  local output status
  [[ $1 =~ $only ]] || return 0
  output=$(within "${@:2}" 2>&1)
  status=$?
  printf '== %s\n%s\n' "$1" "$output" >>"$results/log.txt"
  verdict "$1" "$status"
}

# each_test REGEX SECONDS [WRAPPER...]: a process for each case and a case for each core, so that the
# kernels compile side by side, and a fault takes no other case with it.
each_test() {
  local program names index
  for program in "$work"/tests/*; do
    names=$(within 20 "$program" --test-suite=gpu --list-test-cases --no-colors 2>&1) ||
      { logged "${program##*/}" 20 "$program" --test-suite=gpu --count; continue; }
    mapfile -t names < <(grep -v '^\[doctest\]\|^=====' <<<"$names")
    for index in "${!names[@]}"; do
      [[ ${names[index]} =~ $1 ]] || continue
      while (($(jobs -rp | wc -l) >= $(nproc))); do wait -n; done
      logged "${program##*/}: ${names[index]}" "$2" "${@:3}" "$program" --test-suite=gpu \
        --first=$((index + 1)) --last=$((index + 1)) --no-colors &
    done
  done
  wait
}

step_first() {
  ((has_gpu)) && logged demo 60 "$tilepipe" demo --device "$device" &
  each_test "the simulator's bits|bits of the simulator|work on an H100" 120
}

step_tests() { each_test "" 120; }

# Prints why the Python package cannot run here, if it cannot.
python_lacks() {
  if [[ ! -f $work/lib/libtilepipe_c.so ]]; then
    echo "the build has no C library"
  elif [[ ! -f $work/python/src/tilepipe/lib/libtilepipe_binding.so ]]; then
    echo "the bundle has no binding; run python/check.sh before packing it"
  elif ! within 60 python3 -c "import ml_dtypes, torch, tvm_ffi${1:+, $1}" 2>/dev/null; then
    echo "python3 lacks PyTorch, ml_dtypes, apache-tvm-ffi${1:+ or $1}"
  fi
}

step_python() {
  local skip
  skip=$(python_lacks pytest)
  [[ ! $skip ]] || { say "skipped  python ($skip)"; return; }
  local file
  for file in "$work"/python/tests/test_*.py; do
    # pytest exits with 5 for a file that has no such test.
    logged "python ${file##*/}" 240 env TILEPIPE_LIBRARY="$work/lib/libtilepipe_c.so" \
      PYTHONPATH="$work/python/src" bash -c '"$@" || (($? == 5))' - python3 -m pytest --quiet \
      -p no:cacheprovider -m "${device%:*} and not exhaustive" "$file" &
  done
  wait
}

step_sanitize() {
  local sanitizer
  sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer) ||
    { say "FAILED   sanitize (there is no compute-sanitizer)"; return; }
  # Some tests make a driver call fail on purpose.
  each_test "" 240 "$sanitizer" --tool "$tool" --report-api-errors no --error-exitcode 1
}

step_examples() {
  local program
  for program in "$work"/examples/*; do
    logged "example ${program##*/}" 20 "$program" "$device"
  done
}

step_tune() {
  ((has_gpu)) || { verdict tune 77; return; }
  logged tune "$seconds" "$tilepipe" tune --device "$device" --table "$results/tuning.json"
}

# beside_peer SCRIPT SECONDS: one of python/benchmarks, which writes SCRIPT.csv.
beside_peer() {
  local table=() skip="it needs a GPU"
  [[ "bench $1" =~ $only ]] || return 0
  [[ $device == gpu ]] && ((has_gpu)) && skip=$(python_lacks)
  [[ ! $skip ]] || { say "skipped  bench $1 ($skip)"; return; }
  [[ -f $results/tuning.json ]] && table=(TILEPIPE_TUNING_TABLE="$results/tuning.json")
  timed=1
  logged "bench $1" "$2" env TILEPIPE_LIBRARY="$work/lib/libtilepipe_c.so" "${table[@]}" \
    PYTHONPATH="$work/python/src${PYTHONPATH:+:$PYTHONPATH}" \
    python3 "$work/python/benchmarks/$1.py" --csv "$results/$1.csv"
}

step_deepgemm() { beside_peer deepgemm "$seconds"; }

step_bench() {
  ((has_gpu)) || { verdict bench 77; return; }
  local options=() suite
  [[ $device == gpu ]] || options+=(--small)
  if [[ $only ]]; then
    for suite in $("$tilepipe" bench --help | sed -n 's/.*--suite.*{all,\(.*\)}.*/\1/p' | tr , ' '); do
      [[ "bench $suite" =~ $only ]] && options+=(--suite "$suite")
    done
    [[ ${options[*]} == *--suite* ]] || return 0
  fi
  [[ -f $results/tuning.json ]] && options+=(--table "$results/tuning.json")
  within "$seconds" "$tilepipe" bench --device "$device" --csv "$results/bench.csv" "${peers[@]}" \
    "${options[@]}" >"$results/bench.log" 2>&1
  verdict bench $?
  [[ $device == gpu ]] && timed=1
  beside_peer index_add 60
}

# From the CSVs, which have the rows so far even if a run was stopped.
conclude() {
  local name from=()
  for name in bench index_add deepgemm; do
    [[ -s $results/$name.csv ]] && from+=(--from "$results/$name.csv")
  done
  ((timed && ${#from[@]})) || return 0
  timeout 5 "$tilepipe" bench "${from[@]}" --chart "$results/bench.svg" 2>&1 |
    grep -E '^(goal |rows: |tilepipe: )|geometric mean' | tee -a "$results/summary.txt"
}

step_end=$seconds
say "$(within 20 "$tilepipe" info 2>&1)"
# This runs nothing, but says whether there is a GPU.
within 20 "$work/tests/bench_test" --test-suite=gpu --count >/dev/null 2>&1
has_gpu=$(($? != 77))
for index in "${!steps[@]}"; do
  # A step that hangs leaves the later ones half of the remaining time.
  step_end=$((index + 1 == ${#steps[@]} ? seconds : SECONDS + (seconds - SECONDS) / 2))
  "step_${steps[index]}"
  say "-- ${steps[index]} ended at $SECONDS s"
done
conclude

grep -qE '^(FAILED|TIMEOUT)' "$results/summary.txt" && exit 1
((has_gpu)) || exit 77
