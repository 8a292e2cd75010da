#include <cstring>
#include <map>
#include <vector>

#include <tilepipe/ops/experts/detail/layer.h>
#include <tilepipe/ops/experts/reference.h>
#include <tilepipe/ops/formats/fp8/reference.h>
#include <tilepipe/ops/gemm/fused_reference.h>

namespace tilepipe {
namespace {

std::optional<TensorRef> plain_view(const std::optional<HostOperand>& operand) {
  return operand ? std::optional(operand->view().values) : std::nullopt;
}

// `HostTensor::get` would round a large one.
i64 exact_id(const HostTensor& ids, i64 index) {
  if (ids.dtype() == DType::kI32) return static_cast<i64>(ids.get(index));
  i64 id = 0;
  std::memcpy(&id, &ids.bytes()[index * sizeof id], sizeof id);
  return id;
}

// One expert, for tokens of the type `wide`.
struct ReferenceExpert {
  const HostExperts& all;
  i64 index;
  DType wide;
  ScaleRule rule;

  absl::StatusOr<HostTensor> operator()(const HostTensor& rows) const {
    TILEPIPE_ASSIGN_OR_RETURN(HostProduct up, product(rows, all.up, all.up_bias));
    if (all.value_tensor_scale) {
      TILEPIPE_ASSIGN_OR_RETURN(up.b, with_two_scales(*up.b.as<HostMicro>()));
    }
    up.activation = all.activation;
    up.gate = all.gate;
    up.gate_limit = all.gate_limit;
    up.limit_gate = all.limit_gate;
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor activated, result_of(up));
    TILEPIPE_ASSIGN_OR_RETURN(const HostProduct down, product(activated, all.down, all.down_bias));
    return result_of(down);
  }

 private:
  absl::StatusOr<HostProduct> product(const HostTensor& rows, const HostOperand& weights,
                                      const std::optional<HostOperand>& bias) const {
    TILEPIPE_ASSIGN_OR_RETURN(const HostOperand a, weights.format().is_block_fp8()
                                                       ? HostOperand::of(reference_quantize_fp8(
                                                             rows, Fp8Block::k1x128, rule))
                                                       : HostOperand::of(rows.converted(wide)));
    TILEPIPE_ASSIGN_OR_RETURN(const HostOperand b, weights.matrix(index));
    HostProduct made{a, b};
    if (bias) {
      const TensorRef own = bias->view().values.slice(0, index, index + 1);
      TILEPIPE_ASSIGN_OR_RETURN(
          made.bias, HostOperand::of(HostTensor::copy_of({own.data, own.dtype, {own.cols()}})));
    }
    return made;
  }

  // The numbers that the gates and the values stand for.
  absl::StatusOr<HostOperand> with_two_scales(const HostMicro& up) const {
    HostMicro unscaled{up.format, {}, {}, up.k};
    TILEPIPE_ASSIGN_OR_RETURN(unscaled.values, HostTensor::copy_of(up.values.view()));
    TILEPIPE_ASSIGN_OR_RETURN(unscaled.scales, HostTensor::copy_of(up.scales.view()));
    TILEPIPE_ASSIGN_OR_RETURN(unscaled.tensor_scale, HostTensor::zeros(DType::kF32, {1}));
    unscaled.tensor_scale.set(0, 1);
    TILEPIPE_ASSIGN_OR_RETURN(HostTensor numbers, HostOperand(std::move(unscaled)).dequantized());
    const double of_gates = up.tensor_scale.get(0);
    const double of_values = all.value_tensor_scale->as<HostTensor>()->get(index);
    for (i64 i = 0; i < numbers.size(); ++i)
      numbers.set(i, numbers.get(i) * (i < numbers.size() / 2 ? of_gates : of_values));
    return HostOperand(std::move(numbers));
  }

  static absl::StatusOr<HostTensor> result_of(const HostProduct& product) {
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor any,
                              HostTensor::zeros(DType::kF32, product.output_shape()));
    TILEPIPE_ASSIGN_OR_RETURN(GemmCheck check, check_gemm(product, any));
    return std::move(check.expected);
  }
};

}  // namespace

Experts HostExperts::view() const {
  return {up.view(),
          down.view(),
          plain_view(up_bias),
          plain_view(down_bias),
          plain_view(value_tensor_scale),
          gate,
          activation,
          gate_limit,
          limit_gate,
          first_expert};
}

absl::StatusOr<HostTensor> reference_expert_layer(const HostTensor& tokens, const HostTensor& ids,
                                                  const HostTensor& weights,
                                                  const HostExperts& experts,
                                                  const ExpertLayerOptions& options) {
  for (const auto* plain : {&experts.up_bias, &experts.down_bias, &experts.value_tensor_scale}) {
    if (*plain && (*plain)->as<HostTensor>() == nullptr)
      return bad_argument("a bias or a tensor scale is %s; it must be plain", to_string(**plain));
  }
  TILEPIPE_ASSIGN_OR_RETURN(
      const detail::LayerSizes sizes,
      detail::check_layer(
          {tokens.view(), ids.view(), weights.view(), experts.view(), tokens.view(), options}, ""));
  std::map<i64, std::vector<i64>> choices_of;
  for (i64 choice = 0; choice < sizes.choices(); ++choice) {
    const i64 id = exact_id(ids, choice);
    if (id >= experts.first_expert && id - experts.first_expert < sizes.experts)
      choices_of[id - experts.first_expert].push_back(choice);
  }

  const i64 hidden = sizes.hidden;
  const ScaleRule rule = options.power_of_two_scales ? ScaleRule::kRoundUp : ScaleRule::kFloor;
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor out, HostTensor::zeros(DType::kF64, tokens.shape()));
  for (const auto& each : choices_of) {
    const std::vector<i64>& choices = each.second;
    const auto place = [&](i64 i) {
      return choices[i / hidden] / sizes.top_k * hidden + i % hidden;
    };
    TILEPIPE_ASSIGN_OR_RETURN(HostTensor rows,
                              HostTensor::zeros(DType::kF64, {std::ssize(choices), hidden}));
    for (i64 i = 0; i < rows.size(); ++i) rows.set(i, tokens.get(place(i)));
    const ReferenceExpert expert{experts, each.first, tokens.dtype(), rule};
    TILEPIPE_ASSIGN_OR_RETURN(rows, expert(rows));
    for (i64 i = 0; i < rows.size(); ++i)
      out.set(place(i), out.get(place(i)) + weights.get(choices[i / hidden]) * rows.get(i));
  }
  return out;
}

}  // namespace tilepipe
