// A product in the C interface, and the questions about one.
#include <absl/strings/str_join.h>

#include <tilepipe/ops/capi/detail/call.h>
#include <tilepipe/ops/capi/detail/device.h>
#include <tilepipe/ops/default_kernels.h>
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/gemm/padding.h>
#include <tilepipe/ops/gemm/planning.h>

using namespace tilepipe;
using namespace tilepipe::capi;

namespace {

static_assert(TILEPIPE_GEMM_WORKSPACE_BYTES == kMaxWorkspaceBytes);
static_assert(TILEPIPE_GATE_HALVES == static_cast<int>(Gate::kHalves));
static_assert(TILEPIPE_GROUPS_ALONG_K == static_cast<int>(Groups::Layout::kAlongK));

absl::StatusOr<std::optional<CustomStep>> custom_step(const tilepipe_gemm_options& given) {
  if (!given.custom_source && !given.custom_type && given.custom_member_bytes == 0)
    return std::nullopt;
  TILEPIPE_RETURN_IF_ERROR(
      check_given({{"custom_source", given.custom_source}, {"custom_type", given.custom_type}}));
  if (given.custom_member_bytes > 0)
    TILEPIPE_RETURN_IF_ERROR(check_given({{"custom_members", given.custom_members}}));
  const auto* bytes = static_cast<const u8*>(given.custom_members);
  return CustomStep{
      given.custom_source, given.custom_type, {bytes, bytes + given.custom_member_bytes}};
}

// The arguments of one product, bound to a call.
class Product {
 public:
  GemmOptions options;
  bool clears_padding = false;

  absl::Status bind(Call& call, const tilepipe_operand* a, const tilepipe_operand* b,
                    const tilepipe_operand* d, const tilepipe_gemm_options* given_options) {
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("options", given_options));
    TILEPIPE_RETURN_IF_ERROR(read_options(given));
    TILEPIPE_RETURN_IF_ERROR(read_groups(given));
    GemmEpilogue& epilogue = options.epilogue;
    call.bind("a", a, Use::kRead, a_);
    call.bind("b", b, Use::kRead, b_);
    call.bind("d", d, Use::kWrite, d_);
    call.bind("a_scale", given.a_scale, epilogue.a_scale);
    call.bind("b_scale", given.b_scale, epilogue.b_scale);
    call.bind("c", given.c, epilogue.c);
    call.bind("bias", given.bias, epilogue.bias);
    call.bind("residual", given.residual, epilogue.residual);
    if (groups_) call.bind("counts", given.counts, Use::kRead, groups_->counts);
    call.bind(options.workspace);
    return call.status();
  }

  GemmArguments arguments() const { return {a_.view(), b_.view(), d_.view(), groups_}; }

  absl::Status run(const Stream& stream) const {
    if (!groups_) return gemm(a_.view(), b_.view(), d_.view(), stream, options);
    TILEPIPE_RETURN_IF_ERROR(
        grouped_gemm(a_.view(), b_.view(), d_.view(), *groups_, stream, options));
    return clears_padding ? clear_padding(d_.view(), *groups_, stream) : absl::OkStatus();
  }

 private:
  absl::Status read_options(const tilepipe_gemm_options& given) {
    options = {.epilogue = {.beta = given.beta},
               .batch_invariant = given.batch_invariant != 0,
               .constant_weights = given.constant_weights != 0,
               .fast_accumulation = given.fast_accumulation != 0,
               .max_sms = clamped(given.max_sms),
               .workspace = {given.workspace, given.workspace_bytes},
               .power_of_two_scales = given.power_of_two_scales != 0};
    GemmEpilogue& epilogue = options.epilogue;
    if (given.alpha != nullptr) epilogue.alpha = *given.alpha;
    epilogue.limit_gate = given.limit_gate != 0;
    if (given.gate_limit != 0) epilogue.gate_limit = given.gate_limit;
    TILEPIPE_ASSIGN_OR_RETURN(epilogue.activation, read_enum("activation", given.activation,
                                                             Activation{kActivationCount - 1}));
    TILEPIPE_ASSIGN_OR_RETURN(epilogue.gate, read_enum("gate", given.gate, Gate::kHalves));
    TILEPIPE_ASSIGN_OR_RETURN(epilogue.custom, custom_step(given));
    return absl::OkStatus();
  }

  absl::Status read_groups(const tilepipe_gemm_options& given) {
    Groups groups{.counts = {},
                  .alignment = given.group_alignment == 0 ? 1 : given.group_alignment,
                  .expected_count = given.expected_count};
    TILEPIPE_ASSIGN_OR_RETURN(
        groups.layout, read_enum("group_layout", given.group_layout, Groups::Layout::kAlongK));
    clears_padding = given.clear_padding != 0;
    if (given.counts != nullptr) {
      groups_ = std::move(groups);
    } else if (given.group_layout != 0 || groups.alignment != 1) {
      return bad_argument(
          "group_layout is %d and group_alignment %d, but counts is null; groups need counts",
          given.group_layout, given.group_alignment);
    } else if (clears_padding) {
      return bad_argument("clear_padding is set, but counts is null; only groups have padding");
    }
    return absl::OkStatus();
  }

  Operand a_;
  Operand b_;
  Operand d_;
  std::optional<Groups> groups_;
};

// For a plan, which reads only the workspace's size and alignment.
void place_anywhere(Scratch& workspace) {
  if (workspace.data == nullptr && workspace.bytes > 0)
    workspace.data = bit_cast<void*>(u64{1} << 60);
}

// Gives `text` what `answer` returns.
tilepipe_code answer_in(const char** text,
                        absl::FunctionRef<absl::StatusOr<std::string>()> answer) {
  return guarded([&]() -> absl::Status {
    thread_local std::string kept;
    TILEPIPE_RETURN_IF_ERROR(check_given({{"text", text}}));
    TILEPIPE_ASSIGN_OR_RETURN(kept, answer());
    *text = kept.c_str();
    return absl::OkStatus();
  });
}

}  // namespace

tilepipe_code tilepipe_gemm(tilepipe_device* device, void* stream, const tilepipe_operand* a,
                            const tilepipe_operand* b, const tilepipe_operand* d,
                            const tilepipe_gemm_options* options) {
  return guarded([&]() -> absl::Status {
    Call call(device, stream);
    Product product;
    TILEPIPE_RETURN_IF_ERROR(product.bind(call, a, b, d, options));
    return call.run([&](const Stream& in) { return product.run(in); });
  });
}

tilepipe_code tilepipe_gemm_explain(tilepipe_device* device, const tilepipe_operand* a,
                                    const tilepipe_operand* b, const tilepipe_operand* d,
                                    const tilepipe_gemm_options* options, const char** text) {
  return answer_in(text, [&]() -> absl::StatusOr<std::string> {
    Call call(device, nullptr);
    Product product;
    TILEPIPE_RETURN_IF_ERROR(product.bind(call, a, b, d, options));
    if (device->context.info().simulated) place_anywhere(product.options.workspace);
    TILEPIPE_ASSIGN_OR_RETURN(const GemmChoice choice,
                              explain_gemm(product.arguments(), device->context, product.options));
    return to_string(choice);
  });
}

tilepipe_code tilepipe_gemm_tune(tilepipe_device* device, void* stream, const tilepipe_operand* a,
                                 const tilepipe_operand* b, const tilepipe_operand* d,
                                 const tilepipe_gemm_options* options, int32_t retune,
                                 const char** text) {
  return answer_in(text, [&]() -> absl::StatusOr<std::string> {
    Call call(device, stream);
    Product product;
    TILEPIPE_RETURN_IF_ERROR(product.bind(call, a, b, d, options));
    GemmChoice choice;
    TILEPIPE_RETURN_IF_ERROR(call.run([&](const Stream& in) -> absl::Status {
      const GemmArguments arguments = product.arguments();
      const Extents& experts = arguments.b.values.shape;
      const i64 rows =
          arguments.a.values.rows() / (experts.size() == 3 ? std::max<i64>(experts[0], 1) : 1);
      const TuningOptions tuning{.retune = retune != 0,
                                 .flush_bytes = tuning_flush_bytes(rows, in.device())};
      TILEPIPE_ASSIGN_OR_RETURN(choice, tune_gemm(arguments, in, product.options, tuning));
      return absl::OkStatus();
    }));
    return to_string(choice);
  });
}

tilepipe_code tilepipe_gemm_precompile(const tilepipe_operand* a, const tilepipe_operand* b,
                                       const tilepipe_operand* d,
                                       const tilepipe_gemm_options* options,
                                       const tilepipe_precompile_options* target,
                                       const char** text) {
  return answer_in(text, [&]() -> absl::StatusOr<std::string> {
    TILEPIPE_ASSIGN_OR_RETURN(const auto to, read_struct("target", target));
    TILEPIPE_RETURN_IF_ERROR(check_given({{"arch", to.arch}, {"folder", to.folder}}));
    Call call;
    Product product;
    TILEPIPE_RETURN_IF_ERROR(product.bind(call, a, b, d, options));
    place_anywhere(product.options.workspace);
    const GemmArguments arguments = product.arguments();
    TILEPIPE_ASSIGN_OR_RETURN(
        std::vector<KernelSpec> kernels,
        gemm_kernels(arguments, to.arch, to.sms == 0 ? DefaultKernelOptions{}.sms : to.sms,
                     product.options, to.candidates != 0));
    std::ranges::copy(conversion_kernels(arguments.a.format()), std::back_inserter(kernels));
    if (product.clears_padding)
      std::ranges::copy(clear_padding_kernels(), std::back_inserter(kernels));
    TILEPIPE_ASSIGN_OR_RETURN(const auto built, precompile(kernels, to.arch, to.folder));
    return absl::StrJoin(built, "\n", [](std::string* out, const PrecompiledKernel& kernel) {
      out->append(kernel.path);
    });
  });
}
