#include <cmath>

#include <tilepipe/ops/formats/stored/detail/model_writer.h>
#include <tilepipe/runtime/device/detail/float_environment.h>

namespace tilepipe {
namespace {

absl::Status check_wide(DType type) {
  if (type == DType::kBf16 || type == DType::kF16 || type == DType::kF32) return absl::OkStatus();
  return bad_argument("the type is %s; it must be bf16, f16 or f32", name_of(type));
}

}  // namespace

absl::StatusOr<HostTensor> dequantized_as(const HostOperand& operand, DType type) {
  TILEPIPE_RETURN_IF_ERROR(check_wide(type));
  const detail::DefaultFloatEnvironment environment;
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor result, HostTensor::zeros(type, operand.shape()));
  i64 next = 0;
  const auto append = [&](const HostOperand& slab) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor exact, slab.dequantized());
    for (i64 i = 0; i < exact.size(); ++i, ++next) {
      const double x = exact.get(i);
      result.set(next, x);
      // No type overflows sooner than f16.
      if (std::abs(x) > 65504 && std::isfinite(x) && !std::isfinite(result.get(next)))
        return bad_argument("element %d is %g, which %s cannot hold", next, x, name_of(type));
    }
    return absl::OkStatus();
  };
  const size_t rank = operand.shape().size();
  TILEPIPE_RETURN_IF_ERROR(rank == 2 || rank == 3 ? detail::stored::for_each_slab(operand, append)
                                                  : append(operand));
  return result;
}

absl::StatusOr<ModelSummary> dequantize_model(const Checkpoint& model, const std::string& out,
                                              const ModelDequantizeOptions& options) {
  using namespace detail::stored;
  TILEPIPE_ASSIGN_OR_RETURN(Json config, plain_config(model));
  const DType type = options.dtype.value_or(dtype_in(config));
  TILEPIPE_RETURN_IF_ERROR(check_wide(type));
  if (options.dtype) set_dtype(config, type);
  const bool one_file = out.ends_with(".safetensors") || is_written_directly(out);
  for (const std::string& input : model.file().paths()) {
    if (same_file(out, input))
      return bad_argument("the output '%s' is the model's own '%s'; name another", out, input);
  }

  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<WeightInfo> weights, weights_to_rewrite(model));
  ModelSummary summary;
  std::vector<Rewrite> rewrites;
  for (const WeightInfo& weight : weights) {
    // To be read as f32 is what was asked for here, and needs no warning.
    const ReadOptions quiet{.on_warning = [](const std::string& /*text*/) {}};
    rewrites.push_back(
        as_plain(model, weight, type, !one_file,
                 weight.format.is_plain() ? quiet : ReadOptions{.on_warning = options.on_warning}));
    if (!is_copied(model, weight)) {
      ++summary.converted;
    } else if (weight.shape.size() >= 2) {
      summary.left_alone.push_back(weight.name);
    }
  }
  TILEPIPE_ASSIGN_OR_RETURN(
      summary.bytes, one_file
                         ? write_model_file(out, rewrites, options.on_progress)
                         : write_model_folder(model, out, rewrites, config, options.on_progress));
  return summary;
}

}  // namespace tilepipe
