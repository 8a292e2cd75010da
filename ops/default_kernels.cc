#include <algorithm>
#include <set>

#include <absl/strings/escaping.h>
#include <absl/strings/match.h>

#include <tilepipe/ops/blackwell/sm100_gemm.h>
#include <tilepipe/ops/blackwell/sm120_gemm.h>
#include <tilepipe/ops/default_kernels.h>
#include <tilepipe/ops/gemm/planning.h>
#include <tilepipe/ops/microscaled/kernels.h>
#include <tilepipe/ops/reduce/column_sum.h>
#include <tilepipe/ops/scatter/scatter_add.h>
#include <tilepipe/ops/sparse/gemm.h>
#include <tilepipe/runtime/device/architecture.h>

namespace tilepipe {
namespace {

using detail::Architecture;

class Gatherer {
 public:
  Gatherer(const Architecture& arch, const DefaultKernelOptions& options)
      : arch_(arch), options_(options) {}

  absl::Status add(KernelFamily family) {
    switch (family) {
      case KernelFamily::kDense: return add_dense();
      case KernelFamily::kFp8Block: return add_fp8_block();
      case KernelFamily::kMicroscaled: add_microscaled(); break;
      case KernelFamily::kSparse: add_sparse(); break;
      case KernelFamily::kReductions:
        add_usual(column_sum_kernels(), {"<f16", " f16"});
        add_usual(scatter_kernels(), {"<f16", "double", "32>", "64>", "kMin", "kMax"});
        break;
    }
    return absl::OkStatus();
  }

  std::vector<KernelSpec> take() { return std::move(kernels_); }

 private:
  using Words = std::initializer_list<const char*>;

  static bool mentions(const KernelSpec& kernel, Words words) {
    return std::ranges::any_of(
        words, [&](const char* word) { return absl::StrContains(kernel.type, word); });
  }

  void add_all(const std::vector<KernelSpec>& kernels) {
    for (const KernelSpec& kernel : kernels) {
      if (types_.insert(kernel.type).second) kernels_.push_back(kernel);
    }
  }

  // An op's own list is complete. A kernel's type spells out its config, and so tells a rare one.
  void add_usual(std::vector<KernelSpec> kernels, Words rare = {}) {
    if (!options_.all_types) {
      std::erase_if(kernels, [&](const KernelSpec& kernel) {
        return mentions(kernel, rare) || mentions(kernel, {"kF16", "kF32"});
      });
    }
    add_all(kernels);
  }

  absl::Status add_layers(GemmShape shape) {
    const auto add_product = [&](i64 experts, i64 m, i64 n, i64 k) -> absl::Status {
      shape = {m, n, k, experts, shape.input, shape.output, shape.block_scaled};
      TILEPIPE_ASSIGN_OR_RETURN(const GemmArguments arguments, placeholders_for(shape));
      TILEPIPE_ASSIGN_OR_RETURN(
          const std::vector<KernelSpec> kernels,
          gemm_kernels(arguments, options_.sms, {.batch_invariant = options_.batch_invariant}));
      add_all(kernels);
      return absl::OkStatus();
    };
    for (i64 m = 1; m <= 8192; m *= 2) {
      TILEPIPE_RETURN_IF_ERROR(add_product(0, m, 4096, 7168));
      TILEPIPE_RETURN_IF_ERROR(add_product(0, m, 7168, 16384));
      TILEPIPE_RETURN_IF_ERROR(add_product(32, m, 4096, 7168));
    }
    return absl::OkStatus();
  }

  void add_blackwell(bool block_scaled) {
    std::vector<KernelSpec> kernels =
        arch_.tensor_memory ? detail::sm100_kernels() : detail::sm120_kernels();
    std::erase_if(kernels, [&](const KernelSpec& kernel) {
      return mentions(kernel, {"kE4m3", "kE2m1"}) != block_scaled;
    });
    add_usual(std::move(kernels),
              {"tma_operands = false", "tma_scales = false", "tma_output = false"});
  }

  absl::Status add_dense() {
    if (!arch_.wgmma) {
      add_blackwell(false);
      return absl::OkStatus();
    }
    TILEPIPE_RETURN_IF_ERROR(add_layers({}));
    return options_.all_types ? add_layers({.input = DType::kF16, .output = DType::kF16})
                              : absl::OkStatus();
  }

  absl::Status add_fp8_block() {
    if (!arch_.wgmma) return absl::OkStatus();
    add_usual(quantize_fp8_kernels());
    return add_layers({.input = DType::kE4m3, .block_scaled = true});
  }

  void add_microscaled() {
    add_usual(detail::micro_quantize_kernels(), {"Dequantize"});
    if (!arch_.wgmma) return add_blackwell(true);
    add_usual(detail::micro_hopper_kernels(), {"kMxFp8", "kNvFp4", "kMxFp4}"});
  }

  void add_sparse() {
    if (!arch_.wgmma) return;
    add_usual(detail::default_sparse_kernels(options_.sms), {"kE4m3", "kNatural", "<1>", "<4>"});
  }

  const Architecture& arch_;
  const DefaultKernelOptions& options_;
  std::set<std::string> types_;
  std::vector<KernelSpec> kernels_;
};

}  // namespace

std::string name_of(KernelFamily family) {
  constexpr std::array kNames{"dense", "fp8-block", "microscaled", "sparse", "reductions"};
  const auto index = static_cast<size_t>(family);
  return index < kNames.size() ? kNames[index] : "unknown";
}

std::vector<KernelSpec> quantize_fp8_kernels() {
  const Module module = Module::built_in("quantize", detail::quantize_source());
  std::vector<KernelSpec> kernels;
  for (const DType input : {DType::kBf16, DType::kF16, DType::kF32}) {
    for (const Fp8Block block : {Fp8Block::k1x128, Fp8Block::k128x128})
      kernels.push_back({module, detail::quantize_kernel_type(input, block)});
  }
  return kernels;
}

absl::StatusOr<std::vector<KernelSpec>> default_kernels(const std::string& arch,
                                                        const DefaultKernelOptions& options) {
  const Architecture* found = detail::find_architecture(arch);
  if (found == nullptr) {
    return bad_argument(
        "the arch is '%s'; it must be sm_90a, sm_100a, sm_120a or a simulator, such as sim:sm90 or "
        "ptx:sm90",
        absl::CEscape(arch));
  }
  if (options.sms < 1) return bad_argument("sms is %d; it must be positive", options.sms);
  Gatherer gatherer(*found, options);
  for (const KernelFamily family : options.families) TILEPIPE_RETURN_IF_ERROR(gatherer.add(family));
  return gatherer.take();
}

}  // namespace tilepipe
