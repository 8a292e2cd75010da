#include <set>

#include <tilepipe/ops/default_kernels.h>
#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/experts/expert_layer.h>
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/formats/detail/parts.h>
#include <tilepipe/ops/gemm/detail/blackwell_family.h>
#include <tilepipe/ops/gemm/padding.h>
#include <tilepipe/ops/gemm/pairing.h>
#include <tilepipe/ops/gemm/planning.h>
#include <tilepipe/ops/reduce/column_sum.h>
#include <tilepipe/ops/scatter/scatter_add.h>

namespace tilepipe {
namespace {

constexpr Format kPlainBf16 = Format::plain(DType::kBf16);

// Lists the products of typical layers, and gathers the kernels that `gemm_kernels` gives them.
class DefaultKernels {
 public:
  DefaultKernels(std::string arch, const DefaultKernelOptions& options)
      : arch_(std::move(arch)), options_(options), all_(options.all_types) {}

  void add(KernelFamily family) {
    switch (family) {
      case KernelFamily::kDense:
        add_layers(kPlainBf16, DType::kBf16);
        if (all_) add_layers(Format::plain(DType::kF16), DType::kF16);
        break;
      case KernelFamily::kFp8Block:
        add_layers(Format::fp8(Fp8Block::k128x128), DType::kBf16);
        break;
      case KernelFamily::kMicroscaled:
        for (const MicroFormat format : kMicroFormats) add_microscaled(Format::microscaled(format));
        break;
      case KernelFamily::kSparse:
        add_sparse(DType::kBf16);
        if (!all_) break;
        for (const DType type : {DType::kF16, DType::kE4m3}) add_sparse(type);
        if (can_multiply(kPlainBf16, Format::sparse(DType::kBf16), arch_))
          add_kernels(conversion_kernels(Format::sparse(DType::kF32)));
        break;
      case KernelFamily::kReductions:
        add_kernels(column_sum_kernels(all_));
        add_kernels(scatter_kernels(all_));
        break;
      case KernelFamily::kExperts:
        status_.Update(add_expert_layers(kPlainBf16, false));
        status_.Update(add_expert_layers(Format::fp8(Fp8Block::k128x128), false));
        status_.Update(add_expert_layers(Format::microscaled(MicroFormat::kMxFp4), true));
        break;
    }
  }

  absl::StatusOr<std::vector<KernelSpec>> take() {
    TILEPIPE_RETURN_IF_ERROR(status_);
    return std::move(kernels_);
  }

 private:
  void add_kernels(const absl::StatusOr<std::vector<KernelSpec>>& kernels) {
    status_.Update(kernels.status());
    if (!kernels.ok()) return;
    for (const KernelSpec& kernel : *kernels) {
      if (types_.insert(kernel.type).second) kernels_.push_back(kernel);
    }
  }

  void add_product(
      const GemmShape& shape, bool all_candidates = false, GemmEpilogue epilogue = {},
      absl::FunctionRef<void(GemmArguments&)> change = [](GemmArguments&) {},
      const GemmTiling& tiling = {}) {
    absl::StatusOr<GemmArguments> arguments = placeholders_for(shape);
    if (!arguments.ok()) return status_.Update(arguments.status());
    if (epilogue.gate != Gate::kNone) arguments->d.values.shape.back() /= 2;
    change(*arguments);
    // All the candidates include those of a batch-invariant call.
    const bool invariant = options_.batch_invariant && !all_candidates;
    GemmOptions options{
        .epilogue = std::move(epilogue), .batch_invariant = invariant, .tiling = tiling};
    add_kernels(gemm_kernels(*arguments, arch_, options_.sms, options, all_candidates));
    // With a workspace the choice can differ. Nothing is launched, so any address does.
    options.workspace = {bit_cast<void*>(u64{1} << 62), kMaxWorkspaceBytes};
    add_kernels(gemm_kernels(*arguments, arch_, options_.sms, options, all_candidates));
  }

  bool on_hopper() const { return arch_ == "sm_90a"; }

  void add_layers(Format format, DType output) {
    add_kernels(conversion_kernels(format, all_));
    add_kernels(clear_padding_kernels());
    add_layers(usual_format_of_a(kPlainBf16, format), format, output);
  }
  void add_layers(Format a, Format b, DType output) {
    for (i64 m = 1; m <= 8192; m *= 2) {
      for (const auto& [experts, n, k] :
           {std::array{0, 4096, 7168}, {0, 7168, 16384}, {32, 4096, 7168}})
        add_product({.m = m,
                     .n = n,
                     .k = k,
                     .experts = experts,
                     .output = output,
                     .format = b,
                     .a_format = a});
    }
    if (!on_hopper()) add_general(a, b, output);
  }

  // Blackwell's tiling for any shape: for experts too, or with `all_` for any output and strides.
  void add_general(Format a, Format b, DType usual_output) {
    const auto add = [&](GemmShape shape, int slow_inputs, bool slow_output) {
      shape.format = b;
      shape.a_format = a;
      const auto change = [&](GemmArguments& x) {
        if (slow_inputs == 1 && x.a.scales) ++x.a.scales->strides[x.a.micro_format ? 0 : 1];
        if (slow_inputs == 2) ++x.a.values.strides[0];
        if (slow_inputs == 2) ++x.b.values.strides[0];
        if (slow_output) x.d.values.strides = {1, shape.m};
      };
      // Whether fp4 beside fp8 is spread depends on K.
      for (const i64 k : {1024, 1056}) {
        shape.k = k;
        add_product(shape, false, {}, change, detail::kGeneralBlackwellTiling);
      }
    };
    for (const auto& [m, experts] : {std::pair{256, 0}, {256, 8}, {256, 32}})
      add({.m = m, .n = 256, .experts = experts, .output = usual_output}, 0, false);
    if (!all_) return;
    for (const DType output : {DType::kBf16, DType::kF16, DType::kF32}) {
      for (const int slow_inputs : {0, 1, 2}) {
        for (const bool slow_output : {false, true})
          add({.m = 256, .n = 256, .output = output}, slow_inputs, slow_output);
      }
    }
  }

  void add_microscaled(Format format) {
    add_kernels(clear_padding_kernels());
    add_kernels(conversion_kernels(format, all_));
    for (const MicroFormat of_a : kMicroFormats) {
      const Format a = Format::microscaled(of_a);
      if (on_hopper() || a.scale != format.scale) continue;
      // Nobody's weights have more bits than their tokens.
      a.packing() > format.packing() ? add_general(a, format, DType::kBf16)
                                     : add_layers(a, format, DType::kBf16);
    }

    const bool of_gpt_oss = format == Format::microscaled(MicroFormat::kMxFp4);
    const bool every_tiling = all_ && on_hopper();
    // Between them, the candidates of these shapes are all the tilings that there are.
    for (const i64 m : {8, 16, 32, 64, 128, 4096}) {
      for (const auto& [n, k] : {std::pair{4096, 4096}, {28672, 4096}}) {
        GemmShape shape{.m = m, .n = n, .k = k, .format = format};
        if (all_) add_product(shape, every_tiling);
        shape.prepared_for = arch_;
        if (all_ || of_gpt_oss) add_product(shape, every_tiling);
      }
      if (!of_gpt_oss) continue;
      // Its experts' two layers. An expert's tile has room for twice its tokens.
      GemmShape shape{
          .m = m / 2, .n = 2880, .k = 2880, .experts = 32, .format = format, .prepared_for = arch_};
      const auto bias = [&] {
        return TensorRef{bit_cast<void*>(u64{1} << 50), DType::kBf16, {shape.n}};
      };
      add_product(shape, every_tiling, {.bias = bias()});
      shape.n *= 2;
      add_product(
          shape, every_tiling,
          {.bias = bias(), .activation = Activation::kClampedSwiglu, .gate = Gate::kInterleaved});
    }
  }

  void add_sparse(DType type) {
    const Format format = Format::sparse(type);
    if (!can_multiply(Format::plain(type), format, arch_)) return;
    add_kernels(conversion_kernels(format));
    for (const auto& [n, k] : {std::pair{4096, 4096}, {14336, 4096}, {4096, 14336}, {8192, 8192}}) {
      for (i64 m = 16; m <= 8192; m *= 2) {
        GemmShape shape{.m = m,
                        .n = n,
                        .k = k,
                        .output = size_of(type) == 1 ? DType::kBf16 : type,
                        .format = format};
        if (all_) add_product(shape);
        shape.prepared_for = arch_;
        add_product(shape);
      }
    }
  }

  // gpt-oss-120b's, or else DeepSeek-V3's.
  absl::Status add_expert_layers(Format format, bool of_gpt_oss) {
    using Sizes = std::array<i64, 4>;
    const auto [count, top_k, hidden, inner] =
        of_gpt_oss ? Sizes{128, 4, 2880, 2880} : Sizes{256, 8, 7168, 2048};
    detail::Placeholders place;
    TILEPIPE_ASSIGN_OR_RETURN(const GemmOperand up,
                              place.operand(format, {count, 2 * inner, hidden}, arch_));
    TILEPIPE_ASSIGN_OR_RETURN(const GemmOperand down,
                              place.operand(format, {count, hidden, inner}, arch_));
    Experts experts{up, down};
    if (of_gpt_oss) {
      experts.up_bias = place.tensor(DType::kBf16, {count, 2 * inner});
      experts.down_bias = place.tensor(DType::kBf16, {count, hidden});
      experts.gate = Gate::kInterleaved;
      experts.activation = Activation::kClampedSwiglu;
    }
    for (i64 tokens = 1; tokens <= 8192; tokens *= 2) {
      const TensorRef x = place.tensor(DType::kBf16, {tokens, hidden});
      for (const DType ids : {DType::kI32, DType::kI64}) {
        TILEPIPE_ASSIGN_OR_RETURN(
            std::vector<KernelSpec> kernels,
            expert_layer_kernels(x, place.tensor(ids, {tokens, top_k}),
                                 place.tensor(DType::kF32, {tokens, top_k}), experts, x, arch_,
                                 options_.sms, {.batch_invariant = options_.batch_invariant}));
        // The products are many, and serve few other models.
        std::erase_if(kernels, [&](const KernelSpec& kernel) {
          return !all_ && !kernel.type.starts_with("detail::Expert");
        });
        add_kernels(kernels);
      }
    }
    return absl::OkStatus();
  }

  std::string arch_;
  const DefaultKernelOptions& options_;
  bool all_;
  absl::Status status_;
  std::set<std::string> types_;
  std::vector<KernelSpec> kernels_;
};

}  // namespace

std::string name_of(KernelFamily family) {
  constexpr std::array kNames{"dense",  "fp8-block",  "microscaled",
                              "sparse", "reductions", "experts"};
  const auto index = static_cast<size_t>(family);
  return index < kNames.size() ? kNames[index] : "unknown";
}

std::vector<KernelSpec> quantize_fp8_kernels() {
  return conversion_kernels(Format::fp8(Fp8Block::k1x128));
}

absl::StatusOr<std::vector<KernelSpec>> default_kernels(const std::string& arch,
                                                        const DefaultKernelOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(std::string target, detail::target_of(arch));
  if (options.sms < 1) return bad_argument("sms is %d; it must be positive", options.sms);
  DefaultKernels kernels(std::move(target), options);
  for (const KernelFamily family : options.families) kernels.add(family);
  return kernels.take();
}

}  // namespace tilepipe
