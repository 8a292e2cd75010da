// `launch_with_atomics`: starts a kernel whose params hold the arrays of device/atomics.h, and does
// all that the promised `DeterministicMode` needs before and after it.
//
//   Histogram::Params params{.x = {x_address}};
//   TILEPIPE_RETURN_IF_ERROR(launch_with_atomics(kernel, stream, n, params,
//                                                {{"sums", sums, params.sums}}));
//
// The promise is the strongest of the kernel's module, the options and `deterministic_level()`.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include <tilepipe/ops/scatter/device/atomics.h>
#include <tilepipe/ops/scatter/workspace.h>
#include <tilepipe/runtime/device/kernel.h>

namespace tilepipe {

// A packed tensor for a member of the params. No two may overlap.
struct AtomicArgument {
  template <class Array>
  AtomicArgument(std::string array_name, TensorRef array, const Array& member)
      : name(std::move(array_name)),
        tensor(std::move(array)),
        facts(Array::kFacts),
        handle(&member.handle) {}

  std::string name;  // For messages.
  TensorRef tensor;
  detail::ArrayFacts facts;
  const detail::AtomicHandle* handle;
};

struct AtomicLaunchOptions {
  // These two add to the module's options, and stand in for them where a kernel has no module.
  DeterministicMode deterministic = DeterministicMode::kNotGuaranteed;
  int deterministic_max_records = 0;

  // A per-item kernel gets an item for each logical thread, unless `items` says otherwise.
  std::optional<i64> items = {};
  i64 max_blocks = 0;
  // For a kernel with a `run` function instead.
  std::optional<i64> blocks = {};

  // With one, overflows and stray indices are reported by its `check`. Without, the call allocates,
  // waits for the device and reports them itself.
  const AtomicsWorkspace* workspace = nullptr;
};

namespace detail {

// `launch` starts the kernel with `copy`, whose handles are filled in.
absl::Status launch_with_atomics(const Kernel& kernel, const Stream& stream, i64 threads,
                                 const void* params, std::span<u8> copy,
                                 std::span<const AtomicArgument> arguments,
                                 const AtomicLaunchOptions& options,
                                 absl::FunctionRef<absl::Status()> launch);

}  // namespace detail

// Every logical thread that the kernel names is below `threads`.
//
// With R the larger of an array's declared count and `deterministic_max_records`, an accumulator
// has room for max(threads * R, 1024) records from all threads together, and a counter for R calls
// from each. After an overflow no float accumulator and no counter has changed.
template <class Params>
absl::Status launch_with_atomics(const Kernel& kernel, const Stream& stream, i64 threads,
                                 const Params& params, const std::vector<AtomicArgument>& arguments,
                                 const AtomicLaunchOptions& options = {}) {
  Params copy = params;
  const auto launch = [&] {
    if (options.blocks) return kernel.launch(stream, *options.blocks, copy);
    return kernel.launch_items(stream, options.items.value_or(threads), copy, options.max_blocks);
  };
  return detail::launch_with_atomics(kernel, stream, threads, &params,
                                     {reinterpret_cast<u8*>(&copy), sizeof copy}, arguments,
                                     options, launch);
}

}  // namespace tilepipe
