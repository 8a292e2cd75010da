// `tilepipe precompile`
#include <algorithm>
#include <filesystem>
#include <set>

#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/gemm/padding.h>

#include "commands.h"
#include "outputs.h"
#include "stand_in.h"

namespace tilepipe::cli {
namespace {

// Each kernel once, in the order in which they are first added.
class KernelList {
 public:
  explicit KernelList(const PrecompileFlags& flags) : flags_(flags) {}

  // In all its types.
  absl::Status add(KernelFamily family) {
    return add(default_kernels(flags_.arch, {.families = {family},
                                             .sms = flags_.sms,
                                             .batch_invariant = flags_.batch_invariant,
                                             .all_types = true}));
  }

  absl::Status add(const ProductShape& shape) {
    TILEPIPE_ASSIGN_OR_RETURN(
        const auto forms, StandIn::of(shape, flags_.products, flags_.batch_invariant, flags_.arch));
    for (const StandIn& product : forms) {
      for (const GemmOptions& options : product.options())
        TILEPIPE_RETURN_IF_ERROR(add(gemm_kernels(product.arguments(), flags_.arch, flags_.sms,
                                                  options, flags_.candidates)));
    }
    if (shape.experts > 0) TILEPIPE_RETURN_IF_ERROR(add(clear_padding_kernels()));
    TILEPIPE_RETURN_IF_ERROR(add(conversion_kernels(forms[0].arguments().a.format())));
    return add(conversion_kernels(shape.format));
  }

  absl::Status add(absl::StatusOr<std::vector<KernelSpec>> kernels) {
    TILEPIPE_RETURN_IF_ERROR(kernels.status());
    for (const KernelSpec& kernel : *kernels) {
      if (types_.insert(kernel.type).second) kernels_.push_back(kernel);
    }
    return absl::OkStatus();
  }

  const std::vector<KernelSpec>& kernels() const { return kernels_; }

 private:
  const PrecompileFlags& flags_;
  std::set<std::string> types_;
  std::vector<KernelSpec> kernels_;
};

absl::Status build(const PrecompileFlags& flags, const std::vector<KernelSpec>& kernels) {
  const bool simulated = !flags.arch.starts_with("sm_");
  const auto show = [&](const PrecompiledKernel& kernel, int done, int total) {
    const std::string of_gpu =
        absl::StrFormat(", %d registers, %d bytes of spills", kernel.registers, kernel.spill_bytes);
    absl::PrintF("[%d/%d] %s: %d bytes of shared memory%s\n  %s\n", done, total,
                 std::filesystem::path(kernel.path).filename().string(), kernel.smem_bytes,
                 simulated ? "" : of_gpu, kernel.type);
    flush_text().IgnoreError();  // It comes again at the end.
  };
  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<PrecompiledKernel> built,
                            precompile(kernels, flags.arch, flags.out, flags.jobs, show));
  absl::PrintF("kernels: %d for %s, of which %d were there already\n", built.size(), flags.arch,
               std::ranges::count_if(built, &PrecompiledKernel::reused));
  absl::PrintF("To use them, set TILEPIPE_PRECOMPILED to %s\n", flags.out);
  return absl::OkStatus();
}

}  // namespace

absl::Status run_precompile(const PrecompileFlags& flags) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<ProductShape> shapes, read_shapes(flags.products));
  const EpilogueFlags& epilogue = flags.products.epilogue;
  if (shapes.empty() &&
      (flags.candidates || flags.products.bias_dtype || epilogue != EpilogueFlags{} ||
       flags.products.format != ShapeFlags{}.format)) {
    return bad_argument(
        "--format, --bias-dtype, --activation, --gate, --out-dtype and --candidates describe "
        "shapes, and none is given; --only chooses among the default kernels");
  }
  // With no family, this only checks the architecture and the SMs.
  TILEPIPE_RETURN_IF_ERROR(
      default_kernels(flags.arch, {.families = {}, .sms = flags.sms}).status());
  KernelList list(flags);
  if (shapes.empty() && flags.only.empty()) {
    TILEPIPE_RETURN_IF_ERROR(list.add(
        default_kernels(flags.arch, {.sms = flags.sms, .batch_invariant = flags.batch_invariant})));
  }
  for (const KernelFamily family : flags.only) TILEPIPE_RETURN_IF_ERROR(list.add(family));
  for (const ProductShape& shape : shapes)
    TILEPIPE_RETURN_IF_ERROR(in_context(to_string(shape), list.add(shape)));
  if (list.kernels().empty()) return bad_argument("%s has no kernel of those kinds", flags.arch);
  if (!flags.list) return build(flags, list.kernels());
  for (const KernelSpec& kernel : list.kernels()) absl::PrintF("%s\n", kernel.type);
  return absl::OkStatus();
}

}  // namespace tilepipe::cli
