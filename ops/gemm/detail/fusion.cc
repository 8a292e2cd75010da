#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/detail/spelling.h>
#include <tilepipe/ops/detail/views.h>
#include <tilepipe/ops/gemm/detail/fusion.h>

namespace tilepipe::detail {
namespace {

constexpr std::initializer_list<DType> kAddends = {DType::kBf16, DType::kF16, DType::kF32};

class Binder {
 public:
  Binder(const ProductExtents& product, const TensorRef& d, const TensorRef* d_scales, Fusion& out)
      : product_(product), d_(d), d_scales_(d_scales), out_(out) {}

  absl::Status scales(const char* name, const std::optional<TensorRef>& tensor, Per per,
                      EpilogueConfig::Scales& kind, StepInput& input) {
    if (!tensor) return absl::OkStatus();
    TILEPIPE_RETURN_IF_ERROR(check_type({name, *tensor}, {DType::kF32}));
    TILEPIPE_RETURN_IF_ERROR(bind_vector(name, *tensor, per, input));
    const bool one = input.row_stride == 0 && input.col_stride == 0;
    kind = one ? EpilogueConfig::Scales::kOne : EpilogueConfig::Scales::kEachRow;
    if (!one && per == Per::kColumn) note_pairs(input, DType::kF32, product_.n);
    return absl::OkStatus();
  }

  absl::Status bias(const std::optional<TensorRef>& tensor) {
    if (!tensor) return absl::OkStatus();
    TILEPIPE_RETURN_IF_ERROR(check_type({"bias", *tensor}, kAddends));
    TILEPIPE_RETURN_IF_ERROR(bind_vector("bias", *tensor, Per::kColumn, out_.params.bias));
    out_.config.bias = {true, tensor->dtype};
    out_.params.bias_type = tensor->dtype;
    note_pairs(out_.params.bias, tensor->dtype, product_.n);
    return absl::OkStatus();
  }

  absl::Status matrix(const char* name, const TensorRef& tensor, i64 cols,
                      EpilogueConfig::Input& kind, StepInput& input) {
    TILEPIPE_RETURN_IF_ERROR(check_matrices({name, tensor}, kAddends));
    if (tensor.rank() == 3) {
      TILEPIPE_RETURN_IF_ERROR(
          check_shape({name, tensor}, shape_with(cols), "to match the product"));
    }
    TILEPIPE_RETURN_IF_ERROR(check_shape({name, tensor}, product_.m, cols, "to match the product"));
    // Each thread reads just the elements that it then writes.
    if (!is_same_view(tensor, d_)) TILEPIPE_RETURN_IF_ERROR(check_apart({name, tensor}));
    input = step_input(tensor);
    kind = {true, tensor.dtype};
    note_pairs(input, tensor.dtype, cols);
    return absl::OkStatus();
  }

  Extents shape_with(i64 cols) const {
    return product_.batched ? Extents{product_.groups, product_.m, cols}
                            : Extents{product_.m, cols};
  }

 private:
  absl::Status check_apart(Argument input) const {
    TILEPIPE_RETURN_IF_ERROR(check_output({"d", d_}, {input}));
    return d_scales_ == nullptr ? absl::OkStatus()
                                : check_output({"d.scales", *d_scales_}, {input});
  }

  absl::Status bind_vector(const char* name, TensorRef tensor, Per per, StepInput& input) const {
    const i64 length = per == Per::kRow ? product_.m : product_.n;
    // Contiguous groups share the rows of A, and with them its scales.
    const i64 groups = per == Per::kRow && !product_.batched ? 1 : product_.groups;
    const Extents given = tensor.shape;
    if (tensor.rank() == 0) tensor = {tensor.data, tensor.dtype, {1}};
    if (tensor.rank() == 2 && groups == 1 && tensor.cols() == 1) tensor = tensor.transposed();
    if (tensor.rank() > 2 || (tensor.cols() != 1 && tensor.cols() != length) ||
        (tensor.rows() != 1 && tensor.rows() != groups)) {
      return bad_argument(
          "%s has the shape %s; it must be [1] or [%d]%s", name, to_string(given), length,
          groups == 1 ? "" : absl::StrFormat(", [%d, 1] or [%d, %d]", groups, groups, length));
    }
    TILEPIPE_RETURN_IF_ERROR(check_matrix(name, tensor, tensor.dtype));
    const StepInput lines = step_input(tensor);
    input = {lines.address, lines.row_stride, per == Per::kRow ? lines.col_stride : 0,
             per == Per::kRow ? 0 : lines.col_stride};
    return check_apart({name, tensor});
  }

  void note_pairs(const StepInput& input, DType type, i64 cols) {
    const i64 period = out_.config.gate == Gate::kHalves ? 4 : 2;
    out_.config.paired &= input.col_stride == 1 && cols % period == 0 &&
                          input.address % static_cast<u64>(2 * size_of(type)) == 0 &&
                          input.row_stride % 2 == 0 && input.batch_stride % 2 == 0;
  }

  const ProductExtents& product_;
  const TensorRef& d_;
  const TensorRef* d_scales_;
  Fusion& out_;
};

// "gelu_tanh" is `Activation::kGeluTanh`.
std::string enumerator_of(Activation activation) {
  std::string text = "Activation::k";
  for (std::string word : std::vector<std::string>(
           absl::StrSplit(kActivationNames[static_cast<int>(activation)], '_'))) {
    word[0] = absl::ascii_toupper(word[0]);
    text += word;
  }
  return text;
}

absl::Status check_steps(const GemmEpilogue& epilogue, i64 n) {
  if (static_cast<int>(epilogue.activation) >= kActivationCount || epilogue.gate > Gate::kHalves) {
    return bad_argument(
        "the activation is %d and the gate %d; each must be one of its enum's names",
        static_cast<int>(epilogue.activation), static_cast<int>(epilogue.gate));
  }
  if (epilogue.gate != Gate::kNone && n % 2 != 0)
    return bad_argument("b has %d rows; a gate needs an even number", n);
  if (epilogue.activation == Activation::kClampedSwiglu && epilogue.gate == Gate::kNone)
    return bad_argument("the activation is kClampedSwiglu, but there is no gate; it needs one");
  if (epilogue.custom && epilogue.custom->members.size() > EpilogueParams::kCustomBytes) {
    return bad_argument("the custom step has %d bytes of members; the limit is %d",
                        epilogue.custom->members.size(), EpilogueParams::kCustomBytes);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> is_gate_limited(const GemmEpilogue& epilogue) {
  const float limit = epilogue.gate_limit;
  const bool given = epilogue.limit_gate || limit != GemmEpilogue{}.gate_limit;
  if (given && epilogue.gate == Gate::kNone)
    return bad_argument("gate_limit is %g, but there is no gate; it needs one", limit);
  if (!(limit > 0)) return bad_argument("gate_limit is %g; it must be positive", limit);
  return given || epilogue.activation == Activation::kClampedSwiglu;
}

absl::StatusOr<Fusion> fuse(const GemmEpilogue& epilogue, const ProductExtents& product,
                            const TensorRef& d, const TensorRef* d_scales) {
  TILEPIPE_RETURN_IF_ERROR(check_steps(epilogue, product.n));
  TILEPIPE_ASSIGN_OR_RETURN(const bool limited, is_gate_limited(epilogue));
  Fusion out{.config = {.alpha = epilogue.alpha != 1,
                        .activation = epilogue.activation,
                        .gate = epilogue.gate,
                        .custom = epilogue.custom.has_value(),
                        .requantize = d_scales != nullptr},
             .params = {}};
  auto& [config, params] = out;
  params.alpha = epilogue.alpha;
  params.beta = epilogue.beta;
  params.gate_limit = epilogue.gate_limit;
  config.limit_gate = limited && epilogue.activation != Activation::kClampedSwiglu;
  if (epilogue.custom) std::ranges::copy(epilogue.custom->members, std::begin(params.custom));
  if (d_scales != nullptr) params.d_scales = step_input(*d_scales);

  Binder bind(product, d, d_scales, out);
  const bool gated = epilogue.gate != Gate::kNone;
  const i64 cols = gated ? product.n / 2 : product.n;
  TILEPIPE_RETURN_IF_ERROR(check_shape({"d", d}, bind.shape_with(cols),
                                       gated ? "to match a and half of b" : "to match a and b"));
  TILEPIPE_RETURN_IF_ERROR(
      bind.scales("a_scale", epilogue.a_scale, Per::kRow, config.a_scale, params.a_scale));
  TILEPIPE_RETURN_IF_ERROR(
      bind.scales("b_scale", epilogue.b_scale, Per::kColumn, config.b_scale, params.b_scale));
  if (epilogue.beta != 0) {
    TILEPIPE_RETURN_IF_ERROR(bind.matrix(epilogue.c ? "c" : "d, which is also c,",
                                         epilogue.c ? *epilogue.c : d, product.n, config.c,
                                         params.c));
  }
  TILEPIPE_RETURN_IF_ERROR(bind.bias(epilogue.bias));
  if (epilogue.residual) {
    TILEPIPE_RETURN_IF_ERROR(
        bind.matrix("residual", *epilogue.residual, cols, config.residual, params.residual));
  }
  if (d.dtype == DType::kI32 && config.has_steps())
    return bad_argument("d is i32; with an epilogue, which works in f32, it must be a float");
  return out;
}

std::string spelling_of(const EpilogueConfig& config) {
  constexpr std::array kScales{"", "kOne", "kEachRow"};
  constexpr std::array kGates{"", "kInterleaved", "kHalves"};
  const auto input = [](EpilogueConfig::Input kind) {
    return kind.present ? absl::StrFormat("{true, %s}", spelling_of(kind.type)) : "";
  };
  Members members;
  members.add_enum("a_scale", "EpilogueConfig::Scales", kScales, config.a_scale);
  members.add_enum("b_scale", "EpilogueConfig::Scales", kScales, config.b_scale);
  members.add_flag("alpha", config.alpha);
  members.add("c", input(config.c));
  members.add("bias", input(config.bias));
  if (config.activation != Activation::kNone)
    members.add("activation", enumerator_of(config.activation));
  members.add_enum("gate", "Gate", kGates, config.gate);
  members.add("residual", input(config.residual));
  members.add_flag("custom", config.custom);
  members.add_flag("requantize", config.requantize);
  members.add_flag("paired", config.paired, true);
  members.add_flag("any_bias", config.any_bias);
  members.add_flag("limit_gate", config.limit_gate);
  return members.text();
}

Module fused_module(const std::string& header, const std::optional<CustomStep>& custom) {
  const std::string start =
      absl::StrFormat("#include <tilepipe/%s>\nusing namespace tilepipe;\n", header);
  if (!custom) {
    // Copies share the work of hashing a module's headers.
    static std::mutex mutex;
    static std::map<std::string, Module> modules;
    const std::lock_guard lock(mutex);
    if (!modules.contains(header)) modules.emplace(header, Module::built_in("gemm", start));
    return modules.at(header);
  }
  return Module::built_in("gemm", start + "#include \"custom_step.h\"\n",
                          {{"custom_step.h", custom->source}});
}

}  // namespace tilepipe::detail
