#include <absl/container/flat_hash_map.h>
#include <absl/hash/hash.h>

#include <tilepipe/ops/gemm/detail/launch_cache.h>
#include <tilepipe/runtime/tuning/mode.h>
#include <tilepipe/runtime/tuning/table.h>

namespace tilepipe::detail {
namespace {

constexpr size_t kMaxLaunches = 1024;  // Of calls, most of which take about 2 KiB.
constexpr size_t kMostOfACall = 128;

using LaunchCache = absl::flat_hash_map<std::string, std::unique_ptr<const CachedLaunch>>;

LaunchCache& launch_cache() {
  thread_local LaunchCache kept;
  return kept;
}

absl::string_view bytes_of(absl::Span<const u64> words) {
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(u64)};
}

}  // namespace

template <class... Values> void CallKey::add(Values... values) {
  (words_.push_back(static_cast<u64>(values)), ...);
}

void CallKey::add_tensor(const TensorRef& tensor) {
  add(reinterpret_cast<u64>(tensor.data), 1 + static_cast<u64>(tensor.dtype) +
                                              (tensor.shape.size() << 8) +
                                              (tensor.strides.size() << 32));
  for (const i64 size : tensor.shape) add(size);
  for (const i64 stride : tensor.strides) add(stride);
}

void CallKey::add_tensor(const std::optional<TensorRef>& tensor) {
  add(tensor.has_value());
  if (tensor) add_tensor(*tensor);
}

CallKey::CallKey(const GemmCall& call, const DeviceInfo& device) {
  // The bindings name every member, so a new one cannot be left out of the key.
  const auto& [epilogue, invariant, constant_weights, fast, max_sms, workspace, tiling,
               powers_of_two] = call.options;
  const auto& [a_scale, b_scale, alpha, beta, c, bias, activation, gate, gate_limit, residual,
               custom, limit_gate] = epilogue;
  // The simulator checks the counts themselves, and deterministic mode reads the environment.
  if (custom || tiling != GemmTiling{} || (call.groups != nullptr && device.simulated) ||
      use_deterministic_mode())
    return;
  add(absl::Hash<std::string>()(device.name), device.sms, tuning_generation(), invariant,
      constant_weights, fast, max_sms, reinterpret_cast<u64>(workspace.data), workspace.bytes,
      bit_cast<u32>(alpha), bit_cast<u32>(beta), activation, gate, bit_cast<u32>(gate_limit),
      limit_gate, powers_of_two);
  for (const GemmOperand* operand : {&call.a, &call.b, &call.d}) {
    const auto& [values, scales, block, micro_format, scale_layout, k, tensor_scale, meta, packed,
                 constant, affine] = *operand;
    add_tensor(values);
    add_tensor(scales);
    const bool has_more = micro_format || tensor_scale || meta || packed || constant || affine;
    add(static_cast<u64>(block) << 1 | (has_more ? 1 : 0));
    if (!has_more) continue;
    add(micro_format.has_value(), micro_format.value_or(MicroFormat{}), scale_layout, k, constant);
    for (const std::optional<TensorRef>* part : {&tensor_scale, &meta, &packed}) add_tensor(*part);
    add(affine.has_value());
    if (!affine) continue;
    add(affine->element, affine->block.row, affine->block.col);
    add_tensor(affine->scales);
    add_tensor(affine->zero_points);
  }
  for (const std::optional<TensorRef>* input : {&a_scale, &b_scale, &c, &bias, &residual})
    add_tensor(*input);
  if (call.groups == nullptr) return;
  const auto& [counts, layout, alignment, expected_count] = *call.groups;
  add_tensor(counts);
  add(layout, alignment, expected_count);
}

const CachedLaunch* CallKey::find() const {
  const auto found = launch_cache().find(bytes_of(words_));
  return found == launch_cache().end() ? nullptr : found->second.get();
}

void CallKey::keep(CachedLaunch launch) const {
  if (words_.empty() || launch.call.launches.size() > kMostOfACall) return;
  if (launch_cache().size() >= kMaxLaunches) launch_cache().clear();
  launch_cache()[bytes_of(words_)] = std::make_unique<const CachedLaunch>(std::move(launch));
}

}  // namespace tilepipe::detail
