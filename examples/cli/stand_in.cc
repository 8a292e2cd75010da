#include "stand_in.h"

#include <algorithm>
#include <bit>

#include "../timing/problem.h"

namespace tilepipe::cli {
namespace {

// A prime, so that no two neighbouring rows are alike.
constexpr i64 kPatternLength = 262139;
// Bytes for the parts in which random bits would be NaN or illegal.
constexpr u8 kUe8m0Quarter = 125;
constexpr u8 kUe4m3Quarter = 0x28;
constexpr u8 kFirstTwoKept = 0x44;
constexpr u8 kLastTwoKeptPacked = 0;
constexpr u8 kModestPacked = 0x77;  // Packed weights hold their scales among their values.

size_t bytes_spanned(const TensorRef& tensor) {
  i64 elements = 0;
  for (int i = 0; i < tensor.rank(); ++i)
    elements = std::max(elements, tensor.shape[i] * tensor.strides[i]);
  return static_cast<size_t>(elements * size_of(tensor.dtype));
}

// Drawing every value on the host would take longer than the tuning.
absl::Status fill_with(const DeviceBuffer& buffer, std::span<const u8> pattern) {
  auto* start = static_cast<u8*>(buffer.data());
  size_t done = std::min(pattern.size(), buffer.size());
  TILEPIPE_RETURN_IF_ERROR(buffer.device().write(start, pattern.first(done)));
  for (; done < buffer.size(); done *= 2) {
    TILEPIPE_RETURN_IF_ERROR(
        buffer.device().stream().copy(start + done, start, std::min(done, buffer.size() - done)));
  }
  return absl::OkStatus();
}

// `byte` everywhere, or else normal values. Those of e4m3 also serve as pairs of e2m1.
absl::StatusOr<HostTensor> pattern_for(const TensorRef& tensor, i64 length, u64 seed,
                                       std::optional<u8> byte) {
  const bool bits = byte || tensor.dtype == DType::kU8;
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor pattern,
                            HostTensor::normal(bits ? DType::kE4m3 : tensor.dtype, {length}, seed));
  if (byte) std::ranges::fill(pattern.bytes(), *byte);
  return pattern;
}

absl::StatusOr<GemmArguments> placeholders_on(const std::string& arch, const ProductShape& shape,
                                              const EpilogueFlags& epilogue, bool prepared) {
  const Format b = shape.format;
  GemmShape product{.m = shape.m,
                    .n = shape.n,
                    .k = shape.k,
                    .experts = shape.experts,
                    .output = epilogue.out_dtype,
                    .format = b,
                    .a_format = shape.a_format,
                    .prepared_for = prepared ? arch : ""};
  // Blackwell's tensor cores multiply microscaled operands as they are.
  if (!shape.a_format && b.is_microscaled() && timing::is_blackwell(arch)) product.a_format = b;
  TILEPIPE_ASSIGN_OR_RETURN(GemmArguments arguments, placeholders_for(product));
  if (epilogue.gate != Gate::kNone) arguments.d.values.shape.back() /= 2;
  return arguments;
}

// Makes the plain and FP8 tensors row-major, with no padding. Returns whether a kernel could tell.
bool pack(GemmArguments& arguments) {
  bool changed = false;
  const auto pack_one = [&](TensorRef& tensor) {
    const Extents given = std::exchange(tensor.strides, row_major_strides(tensor.shape));
    changed |= (given.back() != 1 || tensor.cols() * size_of(tensor.dtype) % 16 != 0) &&
               given != tensor.strides;
  };
  for (GemmOperand* operand : {&arguments.a, &arguments.b, &arguments.d}) {
    const Format format = operand->format();
    if (format.is_plain() || format.is_block_fp8()) pack_one(operand->values);
    if (format.is_block_fp8()) pack_one(*operand->scales);
  }
  return changed;
}

}  // namespace

absl::StatusOr<std::vector<StandIn>> StandIn::of(const ProductShape& shape, const ShapeFlags& flags,
                                                 bool batch_invariant, const std::string& arch) {
  TILEPIPE_ASSIGN_OR_RETURN(const GemmArguments stored,
                            placeholders_on(arch, shape, flags.epilogue, false));
  TILEPIPE_ASSIGN_OR_RETURN(const GemmArguments prepared,
                            placeholders_on(arch, shape, flags.epilogue, true));
  std::vector<StandIn> forms;
  const auto add = [&](const GemmArguments& arguments) {
    forms.push_back({arguments, shape.m});
    forms.back().add_options(shape, flags, batch_invariant);
  };
  if (GemmArguments packed = prepared; shape.also_packed && pack(packed)) add(packed);
  add(stored);
  if (prepared.b.packed || prepared.b.constant) add(prepared);
  return forms;
}

void StandIn::add_options(const ProductShape& shape, const ShapeFlags& flags,
                          bool batch_invariant) {
  options_ = {
      .epilogue = {.activation = flags.epilogue.activation,
                   .gate = flags.epilogue.gate,
                   .gate_limit = flags.epilogue.gate_limit.value_or(GemmEpilogue{}.gate_limit),
                   .limit_gate = flags.epilogue.gate_limit.has_value()},
      .batch_invariant = batch_invariant,
      .power_of_two_scales = shape.power_of_two_scales};

  u64 address = u64{1} << 60;  // Past those of the operands.
  const auto place = [&](DType type, const Extents& extents) {
    address += u64{1} << 50;
    return TensorRef{std::bit_cast<void*>(address), type, extents};
  };
  GemmEpilogue& epilogue = options_.epilogue;
  if (shape.format == kPerTensorFp8) {
    epilogue.a_scale = place(DType::kF32, {1});
    epilogue.b_scale = place(DType::kF32, {1});
  }
  if (flags.bias_dtype) epilogue.bias = place(*flags.bias_dtype, {shape.n});
  workspace_ = place(DType::kU8, {kMaxWorkspaceBytes});
}

absl::Status StandIn::allocate(const DeviceContext& device) {
  const auto give_memory = [&](TensorRef& tensor) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(DeviceBuffer buffer, device.allocate(bytes_spanned(tensor)));
    tensor.data = memory_.emplace_back(std::move(buffer)).data();
    return absl::OkStatus();
  };
  const auto fill = [&](TensorRef& tensor, std::optional<u8> byte = {}) -> absl::Status {
    TILEPIPE_RETURN_IF_ERROR(give_memory(tensor));
    const i64 length = std::min(kPatternLength, static_cast<i64>(memory_.back().size()));
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor pattern,
                              pattern_for(tensor, length, memory_.size(), byte));
    return fill_with(memory_.back(), pattern.bytes());
  };
  for (GemmOperand* operand : {&arguments_.a, &arguments_.b, &arguments_.d}) {
    const Format format = operand->format();
    const std::optional<u8> of_scales = format.scale == DType::kUe8m0 ? std::optional(kUe8m0Quarter)
                                        : format.is_microscaled()     ? std::optional(kUe4m3Quarter)
                                                                      : std::nullopt;
    TILEPIPE_RETURN_IF_ERROR(fill(operand->values));
    if (operand->scales && options_.power_of_two_scales) {
      TILEPIPE_RETURN_IF_ERROR(give_memory(*operand->scales));
      TILEPIPE_RETURN_IF_ERROR(
          fill_with(memory_.back(), std::bit_cast<std::array<u8, sizeof(float)>>(0.25F)));
    } else if (operand->scales) {
      TILEPIPE_RETURN_IF_ERROR(fill(*operand->scales, of_scales));
    }
    if (auto& affine = operand->affine) {
      TILEPIPE_RETURN_IF_ERROR(fill(affine->scales));
      if (affine->zero_points) TILEPIPE_RETURN_IF_ERROR(fill(*affine->zero_points));
    }
    if (operand->tensor_scale) TILEPIPE_RETURN_IF_ERROR(fill(*operand->tensor_scale));
    if (operand->meta) TILEPIPE_RETURN_IF_ERROR(fill(*operand->meta, kFirstTwoKept));
    if (operand->packed)
      TILEPIPE_RETURN_IF_ERROR(
          fill(*operand->packed, operand->meta ? kLastTwoKeptPacked : kModestPacked));
  }
  GemmEpilogue& epilogue = options_.epilogue;
  for (std::optional<TensorRef>* input : {&epilogue.a_scale, &epilogue.b_scale, &epilogue.bias}) {
    if (*input) TILEPIPE_RETURN_IF_ERROR(fill(**input));
  }
  if (arguments_.groups) {
    TILEPIPE_RETURN_IF_ERROR(give_memory(arguments_.groups->counts));
    const auto count =
        std::bit_cast<std::array<u8, sizeof(i32)>>(static_cast<i32>(rows_of_expert_));
    TILEPIPE_RETURN_IF_ERROR(fill_with(memory_.back(), count));
  }
  return give_memory(workspace_);
}

std::array<GemmOptions, 2> StandIn::options() const {
  std::array<GemmOptions, 2> both{options_, options_};
  both[1].workspace = {workspace_.data, kMaxWorkspaceBytes};
  return both;
}

}  // namespace tilepipe::cli
