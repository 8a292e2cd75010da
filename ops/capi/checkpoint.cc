// Checkpoints in the C interface.
#include <tilepipe/ops/capi/detail/weight.h>
#include <tilepipe/ops/formats/stored/checkpoint.h>
#include <tilepipe/ops/formats/stored/detail/model_writer.h>

using namespace tilepipe;
using namespace tilepipe::capi;

struct tilepipe_checkpoint {
  Checkpoint weights;
  std::vector<std::string> names;
};

namespace {

absl::Status add_parts(OwnedWeight& weight, HostOperand stored) {
  // DLPack has no unpacked e2m1, and its bool is newer than the oldest header that we take.
  if (const Format format = stored.format();
      format.is_plain() && (format.element == DType::kE2m1 || format.element == DType::kBool)) {
    const DType wider = format.element == DType::kBool ? DType::kU8 : DType::kF32;
    TILEPIPE_ASSIGN_OR_RETURN(stored, HostOperand::of(stored.as<HostTensor>()->converted(wider)));
  }
  return weight.set_parts(weight.data.emplace(std::move(stored)).view());
}

absl::Status read_into(OwnedWeight& weight, const Checkpoint& checkpoint, const std::string& name,
                       const tilepipe_read_options& options) {
  if (options.raw && options.describe_only)
    return bad_argument("raw and describe_only are both set; choose one");
  if (options.dequantize && (options.raw || options.describe_only))
    return bad_argument("dequantize is set with raw or describe_only; choose one");
  if (options.raw) {
    TILEPIPE_ASSIGN_OR_RETURN(HostOperand stored, checkpoint.read(name, {.raw = true}));
    weight.info = {name, stored.shape(), stored.format(), {}, ""};
    return add_parts(weight, std::move(stored));
  }
  TILEPIPE_ASSIGN_OR_RETURN(weight.info, checkpoint.describe(name));
  // A scale for each expert, say, is no reason to refuse the weight.
  if (const auto scale = checkpoint.input_scale(name); scale.ok() && *scale)
    weight.input_scale = &(weight.calibrated = **scale);
  if (options.describe_only) return absl::OkStatus();
  const ReadOptions quietly{.on_warning = [](const std::string& /*text*/) {}};
  if (options.dequantize) {
    TILEPIPE_ASSIGN_OR_RETURN(
        std::vector<HostTensor> plain,
        detail::stored::as_plain(checkpoint, weight.info, DType::kF32, true, quietly).make());
    weight.info.shape = plain[0].shape();
    weight.info.format = Format::plain(plain[0].dtype());
    return add_parts(weight, HostOperand(std::move(plain[0])));
  }
  TILEPIPE_ASSIGN_OR_RETURN(HostOperand stored, checkpoint.read(name, quietly));
  return add_parts(weight, std::move(stored));
}

}  // namespace

tilepipe_code tilepipe_checkpoint_open(const char* path, tilepipe_checkpoint** checkpoint) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_RETURN_IF_ERROR(check_given({{"path", path}, {"checkpoint", checkpoint}}));
    *checkpoint = nullptr;
    TILEPIPE_ASSIGN_OR_RETURN(const Checkpoint weights, Checkpoint::open(path));
    *checkpoint = new tilepipe_checkpoint{weights, weights.names()};
    return absl::OkStatus();
  });
}

void tilepipe_checkpoint_close(tilepipe_checkpoint* checkpoint) { delete checkpoint; }

tilepipe_code tilepipe_checkpoint_check(const tilepipe_checkpoint* checkpoint) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_RETURN_IF_ERROR(check_given({{"checkpoint", checkpoint}}));
    return detail::stored::weights_to_rewrite(checkpoint->weights).status();
  });
}

const char* tilepipe_checkpoint_name(const tilepipe_checkpoint* checkpoint, int64_t index) {
  const bool exists = checkpoint != nullptr && index >= 0 && index < std::ssize(checkpoint->names);
  return exists ? checkpoint->names[index].c_str() : nullptr;
}

tilepipe_code tilepipe_checkpoint_read(const tilepipe_checkpoint* checkpoint, const char* name,
                                       const tilepipe_read_options* options,
                                       const tilepipe_weight** weight) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_RETURN_IF_ERROR(
        check_given({{"checkpoint", checkpoint}, {"name", name}, {"weight", weight}}));
    *weight = nullptr;
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("options", options));
    auto owned = std::make_unique<OwnedWeight>();
    TILEPIPE_RETURN_IF_ERROR(read_into(*owned, checkpoint->weights, name, given));
    *weight = OwnedWeight::release(std::move(owned));
    return absl::OkStatus();
  });
}
