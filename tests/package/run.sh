#!/usr/bin/env bash
# usage: tests/package/run.sh [NEW_FOLDER]
# Builds and runs the outside project of this folder against a snapshot of the work tree: first from
# a git URL, then from the CPack archive, after the trees that made it are gone. The library is
# compiled once, without optimisation. NEW_FOLDER is used in place of a temporary one, and is kept.
set -euo pipefail
# A git hook's variables would point the snapshot's commands at the real repository.
mapfile -t git_variables < <(git rev-parse --local-env-vars)
unset "${git_variables[@]}" CMAKE_BUILD_TYPE
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
keep=${1:-}
if [[ $keep ]]; then
  mkdir "$keep"
  work=$(realpath "$keep")
else
  work=$(mktemp -d)
fi
repository="$work/repository"
project="$work/outside project"
fetched="$work/fetched build"
prefix="$work/unpacked package"
installed="$work/installed build"
log="$work/log"
release=562e4cf
passed=0
running=""
exec 3>&1

finish() {
  if [[ $running ]]; then
    tail -n 60 "$log"
    echo "FAILED  $running"
    echo "package: $passed passed, 1 failed"
  fi >&3
  [[ $keep ]] || rm -rf "$work"
}
trap finish EXIT

# The checks build on each other, so the first failure ends the script.
check() {
  running=$1
  local start=$SECONDS
  "${@:2}" >"$log" 2>&1
  echo "ok      $running ($((SECONDS - start)) s)"
  running=""
  passed=$((passed + 1))
}

fail() {
  echo "$*"
  exit 1
}

snapshot() {
  git init --quiet --initial-branch=main "$repository"
  git -C "$root" ls-files --cached --others --exclude-standard -z |
    while IFS= read -r -d '' file; do
      [[ ! -e $root/$file ]] || printf '%s\0' "$file"
    done | tar -C "$root" --null --files-from=- -c | tar -C "$repository" -x
  git -C "$repository" add --all --force
  git -C "$repository" -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false \
    commit --quiet --no-verify --message Snapshot
  cp -r "$repository/tests/package" "$project"
}

# configure BUILD [OPTION...]
configure() { cmake -G Ninja -S "$project" -B "$@"; }

with_empty_cache() { TILEPIPE_CACHE_PATH=$(mktemp -d "$work/cache.XXXXXX") "$@"; }

has_gpu_code() { grep -qF .text.tilepipe_kernel "$1"; }

build_and_run() {
  local build=$1 devices=(sim:sm90) device status=0
  cmake --build "$build"
  if [[ -e $build/cuda_application ]]; then
    has_gpu_code "$build/own_kernel" || fail "there is a CUDA Toolkit, but own_kernel has no GPU code"
    with_empty_cache "$build/cuda_application" || status=$?
    case $status in
      0) devices+=(gpu) ;;
      77) echo "skipped the runs on a GPU, as there is none; their programs were built" >&3 ;;
      *) fail "cuda_application exited with $status" ;;
    esac
  else
    echo "skipped the programs for a GPU, as there is no CUDA Toolkit" >&3
  fi
  for device in "${devices[@]}"; do
    with_empty_cache "$build/main_job" "$device"
    with_empty_cache "$build/own_kernel" "$device"
  done
}

fetch_with_defaults() {
  snapshot
  configure "$fetched" "-DTILEPIPE_URL=file://$repository" -DCMAKE_DISABLE_FIND_PACKAGE_{CLI11,doctest}=ON
  cmake --install "$fetched" --prefix "$work/parent"
  [[ ! -e $work/parent ]] || fail "tilepipe added files to its parent's install"
  [[ ! -e $fetched/_deps/tilepipe-build/examples ]] || fail "tilepipe added its examples"
}

fetch_and_run() {
  configure "$fetched" -DCMAKE_DISABLE_FIND_PACKAGE_CLI11=OFF -DTILEPIPE_{COMMAND,INSTALL}=ON
  [[ ! -e $fetched/CPackConfig.cmake ]] || fail "tilepipe took over its parent's CPack settings"
  build_and_run "$fetched"
}

pack_and_move() {
  cpack --config "$fetched/_deps/tilepipe-build/CPackConfig.cmake" -B "$fetched/archive"
  mkdir "$prefix"
  tar -C "$prefix" --strip-components=1 -xf "$fetched"/archive/tilepipe-*.tar.gz
  rm -rf "$repository" "$fetched"
  cmp "$root/LICENSE" "$prefix/share/doc/tilepipe/LICENSE"
  if grep -rlF "$work" "$prefix"; then fail "these files name the source or the build tree"; fi
}

headers_are_complete() {
  local header
  while read -r header; do
    [[ -f $prefix/include/$header ]] || fail "<$header> is included, but not installed"
  done < <(grep -rhoP '^#include <\Ktilepipe/[^>]+' "$prefix/include")
  if grep -rP '^#include <(?!tilepipe/|absl/|dlpack/)[^>]*(/|xxhash|cuda)' "$prefix/include"; then
    fail "these headers need a library other than Abseil"
  fi
}

# find_installed BUILD [OPTION...]
find_installed() {
  configure "$@" "-DCMAKE_PREFIX_PATH=$prefix" \
    -DCMAKE_DISABLE_FIND_PACKAGE_{range-v3,nlohmann_json,CLI11,doctest}=ON
}

install_and_run() {
  find_installed "$installed"
  build_and_run "$installed"
  cmake --build "$installed" --target command_version
}

# The lists of dependencies that nvcc writes have to survive the spaces in these paths.
rebuilds_only_after_a_change() {
  [[ $(ninja -C "$installed" -n) == *"no work to do"* ]] || fail "a second build has work to do"
  has_gpu_code "$installed/own_kernel" || return 0
  touch "$project/kernel/square.h"
  [[ $(ninja -C "$installed" -n) == *"Compiling Square"* ]] || fail "a changed kernel is not rebuilt"
}

run_without_toolkit() {
  local build="$work/simulator build"
  find_installed "$build" -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON
  cmake --build "$build" --target own_kernel
  if has_gpu_code "$build/own_kernel"; then fail "own_kernel has GPU code"; fi
  with_empty_cache "$build/own_kernel"
}

run_released_project() {
  local project="$work/released project"
  mkdir "$project"
  git -C "$root" archive "$release:tests/package" | tar -C "$project" -x
  find_installed "$work/released build"
  build_and_run "$work/released build"
}

check "FetchContent adds only the libraries by default" fetch_with_defaults
check "FetchContent: the outside project runs" fetch_and_run
check "the archive names neither the source nor the build tree" pack_and_move
check "the installed headers need only each other and Abseil" headers_are_complete
check "find_package: the outside project runs" install_and_run
check "find_package: only a change causes a rebuild" rebuilds_only_after_a_change
check "find_package: a kernel runs without the CUDA Toolkit" run_without_toolkit
if git -C "$root" cat-file -e "$release" 2>/dev/null; then
  check "find_package: the outside project of $release runs unchanged" run_released_project
else
  echo "skipped the outside project of $release, as this checkout lacks that commit"
fi
check "the installed command runs its demo" with_empty_cache "$prefix/bin/tilepipe" demo
if [[ -n $(find "$prefix" -name libtilepipe_cuda.so) ]]; then
  check "the installed command finds its stand-ins" "$prefix/bin/tilepipe" run -- \
    grep -qF "$(realpath "$prefix")/" /proc/self/maps
fi
echo "package: $passed passed, 0 failed"
