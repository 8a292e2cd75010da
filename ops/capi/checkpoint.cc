// Checkpoints in the C interface.
#include <algorithm>
#include <deque>

#include <tilepipe/ops/capi/detail/call.h>
#include <tilepipe/ops/formats/stored/checkpoint.h>

using namespace tilepipe;
using namespace tilepipe::capi;

struct tilepipe_checkpoint {
  Checkpoint weights;
  std::vector<std::string> names;
};

namespace {

// What a `tilepipe_weight` points to.
struct OwnedWeight : tilepipe_weight {
  WeightInfo info;
  std::string format_text;
  std::optional<HostOperand> data;
  float calibrated = 0;
  tilepipe_operand parts{};
  std::deque<TensorRef> views;
  std::deque<DLTensor> tensors;

  const DLTensor* add(const std::optional<TensorRef>& part) {
    if (!part) return nullptr;
    TensorRef& view = views.emplace_back(*part);
    return &tensors.emplace_back(DLTensor{view.data,
                                          {kDLCPU, 0},
                                          view.rank(),
                                          dlpack_type(view.dtype),
                                          view.shape.data(),
                                          view.strides.data(),
                                          0});
  }
};

// The row of `kFormats` that stands for it.
i32 number_of(Format format) {
  const auto kind = [](Format of) {
    if (!of.scale) return of.two_of_four ? Format::sparse(DType::kBf16) : Format{};
    if (!of.is_affine()) return of;
    return Format::affine(is_float(of.element) ? DType::kE4m3 : of.element,
                          {of.scale_block.row, std::min(of.scale_block.col, 1)});
  };
  return static_cast<i32>(
      std::ranges::find(kFormats, kind(format),
                        [&](const NamedFormat& known) { return kind(known.format); }) -
      kFormats.begin());
}

absl::Status add_parts(OwnedWeight& weight, HostOperand stored) {
  // DLPack has no unpacked e2m1, and its bool is newer than the oldest header that we take.
  if (const Format format = stored.format();
      format.is_plain() && (format.element == DType::kE2m1 || format.element == DType::kBool)) {
    const DType wider = format.element == DType::kBool ? DType::kU8 : DType::kF32;
    TILEPIPE_ASSIGN_OR_RETURN(stored, HostOperand::of(stored.as<HostTensor>()->converted(wider)));
  }
  const GemmOperand view = weight.data.emplace(std::move(stored)).view();
  const i32 number = number_of(view.format());
  if (number == std::ssize(kFormats))
    return absl::UnimplementedError(name_of(view.format()) + " has no number in the C interface");
  const auto& affine = view.affine;
  weight.parts = {.size = sizeof(tilepipe_operand),
                  .values = weight.add(view.values),
                  .scales = weight.add(affine      ? affine->scales
                                       : view.meta ? view.meta
                                                   : view.scales),
                  .tensor_scale = weight.add(view.tensor_scale),
                  .k = view.k,
                  .format = number,
                  .interleaved_scales = 0,
                  .zero_points = weight.add(affine ? affine->zero_points : std::nullopt),
                  .group_size = affine ? affine->block.col : 0};
  weight.operand = &weight.parts;
  return absl::OkStatus();
}

absl::Status read_into(OwnedWeight& weight, const Checkpoint& checkpoint, const std::string& name,
                       const tilepipe_read_options& options) {
  if (options.raw) {
    if (options.describe_only)
      return bad_argument("raw and describe_only are both set; choose one");
    TILEPIPE_ASSIGN_OR_RETURN(HostOperand stored, checkpoint.read(name, {.raw = true}));
    weight.info = {name, stored.shape(), stored.format(), {}, ""};
    return add_parts(weight, std::move(stored));
  }
  TILEPIPE_ASSIGN_OR_RETURN(weight.info, checkpoint.describe(name));
  // A scale for each expert, say, is no reason to refuse the weight.
  if (const auto scale = checkpoint.input_scale(name); scale.ok() && *scale)
    weight.input_scale = &(weight.calibrated = **scale);
  if (options.describe_only) return absl::OkStatus();
  TILEPIPE_ASSIGN_OR_RETURN(
      HostOperand stored,
      checkpoint.read(name, {.on_warning = [](const std::string& /*text*/) {}}));
  return add_parts(weight, std::move(stored));
}

absl::Status check_given(std::initializer_list<std::pair<const char*, const void*>> pointers) {
  for (const auto& [name, pointer] : pointers) {
    if (pointer == nullptr) return bad_argument("%s is null; it must not be", name);
  }
  return absl::OkStatus();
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
    owned->format_text = full_name_of(owned->info.format);
    owned->size = sizeof(tilepipe_weight);
    owned->name = owned->info.name.c_str();
    owned->format = owned->format_text.c_str();
    owned->shape = owned->info.shape.data();
    owned->ndim = std::ssize(owned->info.shape);
    owned->warning = owned->info.warning.empty() ? nullptr : owned->info.warning.c_str();
    *weight = owned.release();
    return absl::OkStatus();
  });
}

void tilepipe_weight_free(const tilepipe_weight* weight) {
  delete static_cast<const OwnedWeight*>(weight);
}
