#!/usr/bin/env bash
# The card bundle's one command.
set -uo pipefail

usage() {
  cat <<'USAGE'
usage: run RESULTS_FOLDER [STEP...] [--peers FILE.csv]... [--seconds N] [--tool NAME]

  tests      Every GPU test, the comparison with the simulator among them
  examples   Every example, one at a time, since some time themselves
  tune       Fill RESULTS_FOLDER/tuning.json, which bench then uses
  bench      The whole benchmark
  sanitize   Every GPU test under compute-sanitizer; --tool is its tool (default: memcheck)

The default is: tests examples bench. All is stopped after --seconds (default: 460).
The exit status is 0 if all passed, 1 if something failed or was cut short, and 77 without a GPU.
USAGE
}

refuse() { echo "run: $*" >&2 && exit 2; }

case ${1:-} in -h | --help) usage && exit 0 ;; "" | -*) usage >&2 && exit 2 ;; esac
results=$(realpath -m -- "$1")
shift
steps=() peers=() seconds=460 tool=memcheck
while (($#)); do
  case $1 in
    tests | examples | tune | bench | sanitize) steps+=("$1") ;;
    --peers) [[ -f ${2:-} ]] || refuse "--peers needs a file"; peers+=(--peers "$2"); shift ;;
    --seconds) [[ ${2:-} =~ ^[1-9][0-9]{0,5}$ ]] || refuse "--seconds needs a number"; seconds=$2; shift ;;
    --tool) [[ ${2:-} ]] || refuse "--tool needs a name"; tool=$2; shift ;;
    *) refuse "'$1' is no step or option; see --help" ;;
  esac
  shift
done
((${#steps[@]})) || steps=(tests examples bench)

mkdir -p -- "$results" && : >"$results/summary.txt" || refuse "cannot write to $results"
work=$(mktemp -d) || exit 2
trap 'rm -rf -- "$work"' EXIT
tar -xzf "$(dirname "${BASH_SOURCE[0]}")/programs.tar.gz" --no-same-owner -C "$work" || exit 2
tilepipe=$work/bin/tilepipe
export LD_LIBRARY_PATH=$work/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export TILEPIPE_CACHE_PATH=${TILEPIPE_CACHE_PATH:-$work/cache}
export TILEPIPE_TEST_SOURCES=$work/sources TILEPIPE_TEST_COMMAND=$tilepipe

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

# logged LOG NAME SECONDS COMMAND...: the output is appended whole, so that jobs do not mix.
logged() {
  local output status
  output=$(within "${@:3}" 2>&1)
  status=$?
  printf '== %s\n%s\n' "$2" "$output" >>"$results/$1"
  verdict "$2" "$status"
}

# each_test LOG SECONDS [WRAPPER...]: a process for each case and a case for each core, so that the
# kernels compile side by side, and a fault takes no other case with it.
each_test() {
  local program names index
  : >"$results/$1"
  for program in "$work"/tests/*; do
    names=$(within 20 "$program" --test-suite=gpu --list-test-cases --no-colors 2>&1) ||
      { logged "$1" "${program##*/}" 20 "$program" --test-suite=gpu --count; continue; }
    mapfile -t names < <(grep -v '^\[doctest\]\|^=====' <<<"$names")
    for index in "${!names[@]}"; do
      while (($(jobs -rp | wc -l) >= $(nproc))); do wait -n; done
      logged "$1" "${program##*/}: ${names[index]}" "$2" "${@:3}" "$program" --test-suite=gpu \
        --first=$((index + 1)) --last=$((index + 1)) --no-colors &
    done
  done
  wait
}

step_tests() { each_test tests.log 120; }

step_sanitize() {
  local sanitizer
  sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer) ||
    { say "FAILED   sanitize (there is no compute-sanitizer)"; return; }
  # Some tests make a driver call fail on purpose.
  each_test sanitize.log 240 "$sanitizer" --tool "$tool" --report-api-errors no --error-exitcode 1
}

step_examples() {
  local program
  : >"$results/examples.log"
  for program in "$work"/examples/*; do
    logged examples.log "example ${program##*/}" 20 "$program" gpu
  done
}

step_tune() {
  ((has_gpu)) || { verdict tune 77; return; }
  logged tune.log tune "$seconds" "$tilepipe" tune --device gpu --table "$results/tuning.json"
}

step_bench() {
  ((has_gpu)) || { verdict bench 77; return; }
  # cuSPARSELt comes among PyTorch's packages.
  local find='import glob, sys
print(next(f for p in sys.path for f in glob.glob(p + "/nvidia/*/lib/libcusparseLt.so.0")))'
  [[ ${TILEPIPE_CUSPARSELT:-} ]] || TILEPIPE_CUSPARSELT=$(within 5 python3 -c "$find" 2>/dev/null)
  export TILEPIPE_CUSPARSELT
  if within 30 python3 "$work/index_add.py" --csv "$results/index_add.csv" >"$results/bench.log" 2>&1; then
    peers+=(--peers "$results/index_add.csv")
  else
    say "skipped  PyTorch's index_add_ (see bench.log)"
  fi
  local table=()
  [[ -f $results/tuning.json ]] && table=(--table "$results/tuning.json")
  within "$seconds" "$tilepipe" bench --device gpu --csv "$results/bench.csv" "${peers[@]}" \
    "${table[@]}" >>"$results/bench.log" 2>&1
  verdict bench $?
  # From the CSV, which has the rows so far even if the run was stopped.
  timeout 5 "$tilepipe" bench --from "$results/bench.csv" --chart "$results/bench.svg" 2>&1 |
    grep -E '^(goal |rows: |tilepipe: )|geometric mean' | tee -a "$results/summary.txt"
}

step_end=$seconds
say "$(within 20 "$tilepipe" info 2>&1)"
# This runs nothing, but says whether there is a GPU.
within 20 "$work/tests/bench_test" --test-suite=gpu --count >/dev/null 2>&1
has_gpu=$(($? != 77))
for index in "${!steps[@]}"; do
  # A step that hangs leaves the later ones more than half of the remaining time.
  step_end=$((index + 1 == ${#steps[@]} ? seconds : SECONDS + (seconds - SECONDS) * 2 / 5))
  "step_${steps[index]}"
  say "-- ${steps[index]} ended at $SECONDS s"
done

grep -qE '^(FAILED|TIMEOUT)' "$results/summary.txt" && exit 1
((has_gpu)) || exit 77
