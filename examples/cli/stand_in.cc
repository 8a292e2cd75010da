#include "stand_in.h"

#include <algorithm>
#include <bit>

namespace tilepipe::cli {
namespace {

// A prime, so that no two neighbouring rows are alike.
constexpr i64 kPatternLength = 262139;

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

}  // namespace

bool is_for_gemm(Format format) {
  return format.kind == Format::Kind::kPlain || format.kind == Format::Kind::kFp8Block;
}

absl::StatusOr<StandIn> StandIn::of(const ProductShape& shape, const ShapeFlags& flags,
                                    bool batch_invariant) {
  const bool block_scaled = shape.format == Format::fp8_block();
  TILEPIPE_ASSIGN_OR_RETURN(GemmArguments arguments,
                            placeholders_for({shape.m, shape.n, shape.k, shape.experts,
                                              block_scaled ? DType::kE4m3 : shape.format.element,
                                              flags.epilogue.out_dtype, block_scaled}));
  StandIn result(std::move(arguments), shape.m);
  result.options_ = {
      .epilogue = {.activation = flags.epilogue.activation, .gate = flags.epilogue.gate},
      .batch_invariant = batch_invariant};
  if (flags.epilogue.gate != Gate::kNone) result.arguments_.d.values.shape.back() /= 2;

  u64 address = u64{1} << 60;  // Past those of the operands.
  const auto place = [&](DType type, const Extents& extents) {
    address += u64{1} << 50;
    return TensorRef{std::bit_cast<void*>(address), type, extents};
  };
  GemmEpilogue& epilogue = result.options_.epilogue;
  if (shape.format == kPerTensorFp8) {
    epilogue.a_scale = place(DType::kF32, {1});
    epilogue.b_scale = place(DType::kF32, {1});
  }
  if (flags.bias_dtype) epilogue.bias = place(*flags.bias_dtype, {shape.n});
  result.workspace_ = place(DType::kU8, {kMaxWorkspaceBytes});
  return result;
}

absl::Status StandIn::allocate(const DeviceContext& device) {
  const auto give_memory = [&](TensorRef& tensor) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(DeviceBuffer buffer, device.allocate(bytes_spanned(tensor)));
    tensor.data = memory_.emplace_back(std::move(buffer)).data();
    return absl::OkStatus();
  };
  std::vector<TensorRef*> tensors{&arguments_.a.values, &arguments_.b.values, &arguments_.d.values};
  GemmEpilogue& epilogue = options_.epilogue;
  for (std::optional<TensorRef>* part : {&arguments_.a.scales, &arguments_.b.scales,
                                         &epilogue.a_scale, &epilogue.b_scale, &epilogue.bias}) {
    if (*part) tensors.push_back(&**part);
  }
  for (TensorRef* tensor : tensors) {
    TILEPIPE_RETURN_IF_ERROR(give_memory(*tensor));
    const i64 length = std::min(kPatternLength, static_cast<i64>(memory_.back().size()));
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor pattern,
                              HostTensor::normal(tensor->dtype, {length}, memory_.size()));
    TILEPIPE_RETURN_IF_ERROR(fill_with(memory_.back(), pattern.bytes()));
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
