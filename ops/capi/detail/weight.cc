#include <algorithm>

#include <tilepipe/ops/capi/detail/call.h>
#include <tilepipe/ops/capi/detail/weight.h>

namespace tilepipe::capi {
namespace {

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

// What `tilepipe_operand::scales` holds. `Operand::view` reads the packed forms back.
std::optional<TensorRef> beside_values(const GemmOperand& view) {
  if (view.affine) return view.affine->scales;
  if (view.meta) return view.packed ? view.packed : view.meta;
  if (!view.packed) return view.scales;
  TensorRef rows_alone = view.values;
  rows_alone.shape.back() = 0;
  return rows_alone;
}

}  // namespace

const DLTensor* OwnedWeight::add(const std::optional<TensorRef>& part) {
  if (!part) return nullptr;
  TensorRef& view = views_.emplace_back(*part);
  return &tensors_.emplace_back(DLTensor{view.data,
                                         {kDLCPU, 0},
                                         view.rank(),
                                         dlpack_type(view.dtype),
                                         view.shape.data(),
                                         view.strides.data(),
                                         0});
}

absl::Status OwnedWeight::set_parts(const GemmOperand& view) {
  const i32 number = number_of(view.format());
  if (number == std::ssize(kFormats))
    return absl::UnimplementedError(name_of(view.format()) + " has no number in the C interface");
  const auto& affine = view.affine;
  // No more than it needs, since a program with an older header may copy it, size and all.
  parts_ = {.size = view.packed ? sizeof(tilepipe_operand) : offsetof(tilepipe_operand, packed),
            .values = add(view.packed && !view.meta ? view.packed : view.values),
            .scales = add(beside_values(view)),
            .tensor_scale = add(view.tensor_scale),
            .k = view.k,
            .format = number,
            .interleaved_scales = view.scales && view.scale_layout == ScaleLayout::kInterleaved,
            .zero_points = add(affine ? affine->zero_points : std::nullopt),
            .group_size = affine ? affine->block.col : 0,
            .packed = view.packed.has_value()};
  operand = &parts_;
  return absl::OkStatus();
}

const tilepipe_weight* OwnedWeight::release(std::unique_ptr<OwnedWeight> weight) {
  const WeightInfo& info = weight->info;
  weight->format_text_ = full_name_of(info.format);
  weight->size = sizeof(tilepipe_weight);
  weight->name = info.name.c_str();
  weight->format = weight->format_text_.c_str();
  weight->shape = info.shape.data();
  weight->ndim = std::ssize(info.shape);
  weight->warning = info.warning.empty() ? nullptr : info.warning.c_str();
  return weight.release();
}

}  // namespace tilepipe::capi

void tilepipe_weight_free(const tilepipe_weight* weight) {
  delete static_cast<const tilepipe::capi::OwnedWeight*>(weight);
}
