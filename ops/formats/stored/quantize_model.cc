#include <algorithm>
#include <cmath>
#include <set>

#include <absl/strings/match.h>

#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/formats/stored/detail/layer_names.h>
#include <tilepipe/ops/formats/stored/detail/model_writer.h>
#include <tilepipe/ops/formats/stored/detail/stored_weight.h>
#include <tilepipe/ops/formats/stored/detail/target_scheme.h>

namespace tilepipe {
namespace {

using namespace detail::stored;

class ModelQuantizer {
 public:
  ModelQuantizer(const Checkpoint& model, Format format, TargetScheme scheme,
                 const DeviceContext& device, const ModelQuantizeOptions& options)
      : model_(model),
        format_(format),
        scheme_(scheme),
        device_(device),
        options_(options),
        reading_{.on_warning = options.on_warning} {}

  absl::StatusOr<ModelSummary> write(const std::string& folder) && {
    TILEPIPE_ASSIGN_OR_RETURN(Json config, plain_config(model_));
    TILEPIPE_RETURN_IF_ERROR(check_config(config));
    TILEPIPE_ASSIGN_OR_RETURN(const std::vector<WeightInfo> weights, weights_to_rewrite(model_));
    TILEPIPE_RETURN_IF_ERROR(choose(weights));

    ModelSummary summary{
        .converted = std::ssize(chosen_), .left_alone = {}, .method = scheme_.method()};
    std::vector<Rewrite> rewrites;
    for (const WeightInfo& weight : weights) {
      if (chosen_.contains(weight.name)) {
        rewrites.push_back({weight, scheme_.headers(weight.name, weight.shape),
                            [this, &weight] { return quantized(weight); }});
        continue;
      }
      rewrites.push_back(as_plain(model_, weight, dtype_in(config), true, reading_));
      if (weight.shape.size() >= 2) summary.left_alone.push_back(weight.name);
    }
    if (format_.is_microscaled() && dtype_in(config) != DType::kBf16) {
      warn(absl::StrFormat("the config's dtype was %s and is now bf16, the only type in which "
                           "Transformers runs %s",
                           name_of(dtype_in(config)), name_of(format_)),
           options_.on_warning);
      set_dtype(config, DType::kBf16);
    }
    config["quantization_config"] =
        scheme_.config(modules_left_alone(summary.left_alone, summary.method, config));
    TILEPIPE_ASSIGN_OR_RETURN(
        summary.bytes, write_model_folder(model_, folder, rewrites, config, options_.on_progress));
    return summary;
  }

 private:
  absl::Status check_config(const Json& config) const {
    const std::string& path = model_.file().path();
    if (config.empty())
      return absl::NotFoundError("'" + path +
                                 "' has no config.json, which a quantised model needs");
    if (!has_conv1d_layers(config)) return absl::OkStatus();
    return absl::UnimplementedError(absl::StrFormat(
        "'%s' is a %s, whose layers are Conv1D; Transformers loads only Linear ones quantised",
        path, config["model_type"].get<std::string>()));
  }

  absl::Status choose(const std::vector<WeightInfo>& weights) {
    const auto list_names = [&](const std::string& near) { return model_.file().list_names(near); };
    TILEPIPE_ASSIGN_OR_RETURN(const std::set<std::string> ignored,
                              ignored_by(options_.ignore, weights, list_names));
    std::vector<std::string> unfit;
    for (const WeightInfo& weight : weights) {
      if (ignored.contains(weight.name)) continue;
      const bool of_experts = is_stack_of_experts(weight);
      if (!is_inner_linear(weight) && !of_experts) continue;
      if (of_experts || !scheme_.takes(weight.shape)) {
        unfit.push_back(weight.name);
        continue;
      }
      chosen_.insert(weight.name);
      scheme_.note(weight.shape);
      fused_[fused_name(weight.name)].members.push_back(weight.name);
    }
    const std::string why = absl::StrFormat(
        "%s: as %s Transformers loads only matrices%s", quoted(unfit), name_of(format_),
        format_.is_block_fp8() || format_.scale_block.col == 0
            ? ""
            : absl::StrCat(" whose K is a multiple of ", format_.scale_block.col));
    if (chosen_.empty()) {
      return bad_argument("'%s' has no linear layer left to quantise%s", model_.file().path(),
                          unfit.empty() ? "" : "; not " + why);
    }
    if (!unfit.empty()) warn("these are not quantised, " + why, options_.on_warning);
    warn_of_loading(weights);
    return absl::OkStatus();
  }

  // The files are right all the same, and other engines have loaders of their own.
  void warn_of_loading(const std::vector<WeightInfo>& weights) const {
    const auto misread = std::ranges::find_if(weights, [&](const WeightInfo& weight) {
      return absl::StrContains(weight.name, ".experts.") && is_inner_linear(weight) &&
             !(chosen_.contains(weight.name) ? scheme_.suits_experts()
                                             : scheme_.suits_plain_experts());
    });
    if (misread != weights.end()) {
      warn(
          absl::StrFormat(
              "Transformers 5.27 misreads or refuses experts such as %s %s %s%s; it loads them "
              "rightly with the format fp8-row",
              quoted({misread->name}), chosen_.contains(misread->name) ? "in" : "left plain beside",
              name_of(format_), format_.is_block_fp8() ? " if any layer has ragged blocks" : ""),
          options_.on_warning);
    }
    // T5's code asks for its layers' `weight`, which packed ones lack.
    const auto of_t5 = [](const std::string& name) {
      return absl::StrContains(name, "DenseReluDense");
    };
    if (format_.packing() == 2 && std::ranges::any_of(weights, of_t5, &WeightInfo::name)) {
      warn(absl::StrFormat("Transformers loads a T5 in %s only with "
                           "quantization_config=CompressedTensorsConfig(dequantize=True)",
                           name_of(format_)),
           options_.on_warning);
    }
  }

  // As compressed-tensors stores it: what the blocks' scales are divided by.
  absl::StatusOr<float> global_scale(const std::string& name) {
    Fused& fused = fused_.at(fused_name(name));
    if (fused.global_scale) return *fused.global_scale;
    double largest = 0;
    for (const std::string& member : fused.members) {
      TILEPIPE_ASSIGN_OR_RETURN(
          const HostOperand stored,
          model_.read(member, {.on_warning = [](const std::string& /*text*/) {}}));
      TILEPIPE_RETURN_IF_ERROR(for_each_slab(stored, [&](const HostOperand& slab) -> absl::Status {
        TILEPIPE_ASSIGN_OR_RETURN(const HostTensor values, slab.dequantized());
        for (i64 i = 0; i < values.size(); ++i) {
          if (const double size = std::abs(values.get(i)); std::isfinite(size))
            largest = std::max(largest, size);
        }
        return absl::OkStatus();
      }));
    }
    fused.global_scale =
        largest == 0 ? 1 : static_cast<float>(std::clamp(6 * 448 / largest, 0x1p-125, 0x1p125));
    return *fused.global_scale;
  }

  absl::StatusOr<std::vector<HostTensor>> quantized(const WeightInfo& weight) {
    std::vector<HostTensor> parts;
    for (const auto& [name, header] : scheme_.headers(weight.name, weight.shape)) {
      TILEPIPE_ASSIGN_OR_RETURN(parts.emplace_back(),
                                HostTensor::zeros(header.dtype, header.shape));
    }
    ConversionOptions conversion{options_.rule};
    if (format_.tensor_scale) {
      TILEPIPE_ASSIGN_OR_RETURN(const float global, global_scale(weight.name));
      parts[2].set(0, global);
      conversion.tensor_scale = static_cast<float>(1 / double{global});
    } else if (parts.size() > 2) {
      for (const int i : {0, 1}) parts[2].set(i, static_cast<double>(weight.shape[i]));
    }

    TILEPIPE_ASSIGN_OR_RETURN(const HostOperand stored, model_.read(weight.name, reading_));
    std::array next{parts[0].bytes().data(), parts[1].bytes().data()};
    const auto append = [&](int part, const TensorRef& rows) {
      next[part] = std::copy_n(static_cast<const u8*>(rows.data),
                               byte_size(rows.dtype, rows.shape).value_or(0), next[part]);
    };
    const absl::Status status = for_each_slab(stored, [&](HostOperand slab) -> absl::Status {
      // What has the format already would keep its own scales.
      if (!slab.format().is_plain()) {
        TILEPIPE_ASSIGN_OR_RETURN(slab, convert(slab, Format::plain(DType::kF32), device_));
      }
      TILEPIPE_ASSIGN_OR_RETURN(const HostOperand result,
                                convert(slab, format_, device_, conversion));
      const GemmOperand view = result.view();
      append(0, view.values);
      append(1, view.affine ? view.affine->scales : *view.scales);
      return absl::OkStatus();
    });
    TILEPIPE_RETURN_IF_ERROR(in_context(model_.file().describe(weight.name), status));
    return parts;
  }

  struct Fused {
    std::vector<std::string> members;
    std::optional<float> global_scale;
  };

  const Checkpoint& model_;
  Format format_;
  TargetScheme scheme_;
  const DeviceContext& device_;
  const ModelQuantizeOptions& options_;
  ReadOptions reading_;
  std::set<std::string> chosen_;
  std::map<std::string, Fused> fused_;
};

}  // namespace

absl::StatusOr<ModelSummary> quantize_model(const Checkpoint& model, const std::string& folder,
                                            Format format, const DeviceContext& device,
                                            const ModelQuantizeOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(const TargetScheme scheme, TargetScheme::of(format, options.rule));
  return ModelQuantizer(model, format, scheme, device, options).write(folder);
}

}  // namespace tilepipe
