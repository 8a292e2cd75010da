// `DeviceOperand::upload_weights` for a caller who owns the device's memory.
#include <tilepipe/ops/capi/detail/call.h>
#include <tilepipe/ops/capi/detail/weight.h>
#include <tilepipe/ops/formats/detail/parts.h>

using namespace tilepipe;
using namespace tilepipe::capi;

namespace {

// Moves each part to a new one of `buffers`, at the same strides.
absl::Status download_parts(GemmOperand& operand, std::deque<HostTensor>& buffers,
                            const Stream& stream) {
  return for_each_part(operand, [&](TensorRef& part) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const auto reach, reach_of(part));
    const auto [before, after] = reach;
    TILEPIPE_ASSIGN_OR_RETURN(HostTensor bytes,
                              HostTensor::zeros(DType::kU8, {static_cast<i64>(before + after)}));
    TILEPIPE_RETURN_IF_ERROR(stream.read(bytes.bytes(), static_cast<u8*>(part.data) - before));
    part.data = buffers.emplace_back(std::move(bytes)).bytes().data() + before;
    return absl::OkStatus();
  });
}

absl::StatusOr<HostOperand> download(GemmOperand operand, const Stream& stream) {
  std::optional<DeviceTensor> row_major;
  if (operand.scale_layout == ScaleLayout::kInterleaved) {
    const MicroRef micro = operand.as_micro();
    operand.scale_layout = ScaleLayout::kRowMajor;
    const Extents shape = scale_shape(micro.format, micro.shape(), operand.scale_layout);
    TILEPIPE_ASSIGN_OR_RETURN(row_major, stream.device().allocate(micro.scales.dtype, shape));
    operand.scales = row_major->view();
    TILEPIPE_RETURN_IF_ERROR(convert_scales(micro, *operand.scales, operand.scale_layout, stream));
  }
  std::deque<HostTensor> buffers;
  TILEPIPE_RETURN_IF_ERROR(download_parts(operand, buffers, stream));
  return detail::copy_of(operand);
}

absl::Status prepare_into(OwnedWeight& weight, const GemmOperand& stored, const Stream& stream) {
  if (stored.packed) return bad_argument("weight is prepared already; give its stored form");
  TILEPIPE_RETURN_IF_ERROR(detail::check_parts("weight", stored));
  TILEPIPE_ASSIGN_OR_RETURN(const HostOperand host, download(stored, stream));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceOperand prepared,
                            DeviceOperand::upload_weights(stream.device(), host));
  GemmOperand view = prepared.view();
  weight.info = {"", view.shape(), view.format(), {}, ""};
  TILEPIPE_RETURN_IF_ERROR(download_parts(view, weight.buffers, stream.device().stream()));
  return weight.set_parts(view);
}

}  // namespace

tilepipe_code tilepipe_prepare(tilepipe_device* device, void* stream,
                               const tilepipe_operand* stored, const tilepipe_weight** weight) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_RETURN_IF_ERROR(check_given({{"weight", weight}}));
    *weight = nullptr;
    Call call(device, stream);
    Operand given;
    call.bind("stored", stored, Use::kRead, given);
    auto owned = std::make_unique<OwnedWeight>();
    TILEPIPE_RETURN_IF_ERROR(
        call.run([&](const Stream& in) { return prepare_into(*owned, given.view(), in); }));
    *weight = OwnedWeight::release(std::move(owned));
    return absl::OkStatus();
  });
}
