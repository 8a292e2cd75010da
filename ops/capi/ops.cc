// The conversions and sums of the C interface. Each reads its arguments, and calls the C++ op.
#include <algorithm>

#include <tilepipe/ops/capi/detail/call.h>
#include <tilepipe/ops/capi/detail/device.h>
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/reduce/column_sum.h>
#include <tilepipe/ops/scatter/scatter_add.h>
#include <tilepipe/runtime/tuning/mode.h>

using namespace tilepipe;
using namespace tilepipe::capi;

namespace {

static_assert(TILEPIPE_ACTIVATION_CLAMPED_SWIGLU == static_cast<int>(Activation::kClampedSwiglu));
static_assert(kFormats[TILEPIPE_FORMAT_SPARSE].format.two_of_four);
static_assert(TILEPIPE_FORMAT_INT4_GROUP + 1 == kFormats.size());
static_assert(TILEPIPE_DETERMINISTIC_GPU_TO_GPU == static_cast<int>(DeterministicMode::kGpuToGpu));

// Only a 2:4 conversion has a verdict to wait for.
absl::Status convert(tilepipe_device& device, const Stream& stream, const GemmOperand& operand,
                     absl::FunctionRef<absl::Status(const SparseErrorWord*)> op) {
  if (!operand.format().two_of_four) return op(nullptr);
  return device.convert(stream, [&](const SparseErrorWord& errors) { return op(&errors); });
}

absl::StatusOr<DeterministicMode> read_level(i64 value) {
  return read_enum("deterministic", value, DeterministicMode::kGpuToGpu);
}

}  // namespace

const char* tilepipe_activation_name(int32_t activation) {
  return activation >= 0 && activation < kActivationCount ? kActivationNames[activation] : nullptr;
}

const tilepipe_format_info* tilepipe_describe_format(int32_t format) {
  static const auto kInfos = [] {
    std::array<tilepipe_format_info, kFormats.size()> infos{};
    std::ranges::transform(kFormats, infos.begin(), [](const NamedFormat& known) {
      const Format& of = known.format;
      return tilepipe_format_info{sizeof(tilepipe_format_info),
                                  known.name,
                                  of.scale ? dlpack_type(of.stored_type()) : DLDataType{},
                                  of.scale ? dlpack_type(*of.scale) : DLDataType{},
                                  of.packing(),
                                  of.scale_block.row,
                                  of.scale_block.col,
                                  of.is_microscaled(),
                                  of.tensor_scale,
                                  of.two_of_four};
    });
    return infos;
  }();
  return format >= 0 && format < std::ssize(kInfos) ? &kInfos[format] : nullptr;
}

tilepipe_code tilepipe_quantize(tilepipe_device* device, void* stream, const DLTensor* x,
                                const tilepipe_operand* out,
                                const tilepipe_quantize_options* options) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("options", options));
    Call call(device, stream);
    TensorRef plain;
    Operand result;
    call.bind("x", x, Use::kRead, plain);
    call.bind("out", out, Use::kWrite, result);
    return call.run([&](const Stream& in) {
      const MicroQuantizeOptions chosen{
          given.round_scales_up ? ScaleRule::kRoundUp : ScaleRule::kFloor,
          given.given_tensor_scale != 0};
      return convert(*device, in, result.view(), [&](const SparseErrorWord* errors) {
        return quantize(plain, result.view(), in, chosen, errors);
      });
    });
  });
}

tilepipe_code tilepipe_dequantize(tilepipe_device* device, void* stream, const tilepipe_operand* x,
                                  const DLTensor* out) {
  return guarded([&] {
    Call call(device, stream);
    Operand stored;
    TensorRef plain;
    call.bind("x", x, Use::kRead, stored);
    call.bind("out", out, Use::kWrite, plain);
    return call.run([&](const Stream& in) {
      return convert(*device, in, stored.view(), [&](const SparseErrorWord* errors) {
        return dequantize(stored.view(), plain, in, errors);
      });
    });
  });
}

tilepipe_code tilepipe_prune(tilepipe_device* device, void* stream, const DLTensor* x,
                             const DLTensor* out) {
  return guarded([&] {
    Call call(device, stream);
    TensorRef dense;
    TensorRef pruned;
    call.bind("x", x, Use::kRead, dense);
    call.bind("out", out, Use::kWrite, pruned);
    return call.run([&](const Stream& in) { return prune(dense, pruned, in); });
  });
}

tilepipe_code tilepipe_scatter_add(tilepipe_device* device, void* stream, const DLTensor* out,
                                   const DLTensor* index, const DLTensor* source,
                                   const tilepipe_scatter_add_options* options) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("options", options));
    TILEPIPE_ASSIGN_OR_RETURN(const DeterministicMode asked, read_level(given.deterministic));
    Call call(device, stream);
    TensorRef sums;
    TensorRef places;
    TensorRef rows;
    call.bind("out", out, Use::kWrite, sums);
    call.bind("index", index, Use::kRead, places);
    call.bind("source", source, Use::kRead, rows);
    return call.run([&](const Stream& in) -> absl::Status {
      ScatterAddOptions chosen{.deterministic = deterministic_level(asked)};
      if (given.alpha != nullptr) chosen.alpha = *given.alpha;
      // Without a workspace it reports stray indices at once, which costs the simulator nothing.
      if (!in.device().info().simulated) {
        TILEPIPE_ASSIGN_OR_RETURN(
            chosen.workspace,
            device->workspace(in, chosen.deterministic != DeterministicMode::kNotGuaranteed));
      }
      return scatter_add(sums, places, rows, in, chosen);
    });
  });
}

tilepipe_code tilepipe_column_sum(tilepipe_device* device, void* stream, const DLTensor* x,
                                  const DLTensor* out, const tilepipe_column_sum_options* options) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("options", options));
    ColumnSumOptions chosen{.scratch = {given.workspace, given.workspace_bytes}};
    TILEPIPE_ASSIGN_OR_RETURN(chosen.deterministic, read_level(given.deterministic));
    Call call(device, stream);
    TensorRef matrix;
    TensorRef sums;
    call.bind("x", x, Use::kRead, matrix);
    call.bind("out", out, Use::kWrite, sums);
    call.bind(chosen.scratch);
    return call.run([&](const Stream& in) { return column_sum(matrix, sums, in, chosen); });
  });
}
