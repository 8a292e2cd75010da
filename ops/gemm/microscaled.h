// `gemm` and `grouped_gemm`, for callers who want microscaled weights in the signature.
//
//   TILEPIPE_RETURN_IF_ERROR(microscaled_gemm(qa, qb, d, stream));  // Two `MicroTensor`s
//   TILEPIPE_RETURN_IF_ERROR(microscaled_grouped_gemm(x, experts, y, {counts}, stream));
#pragma once

#include <tilepipe/ops/formats/microscaled/prepared.h>
#include <tilepipe/ops/gemm/planning.h>

namespace tilepipe {

// NOLINTBEGIN(google-explicit-constructor): callers pass their tensors as they are.

// A: bf16, or microscaled.
struct MicroActivations {
  std::variant<TensorRef, MicroRef> form;

  MicroActivations(const TensorRef& plain) : form(plain) {}
  MicroActivations(const DeviceTensor& plain) : form(plain.view()) {}
  MicroActivations(const MicroRef& scaled) : form(scaled) {}
  MicroActivations(const MicroTensor& scaled) : form(scaled.view()) {}
};

// B: as it is stored, or prepared.
struct MicroWeights {
  std::variant<MicroRef, const PreparedWeights*> form;

  MicroWeights(const MicroRef& stored) : form(stored) {}
  MicroWeights(const MicroTensor& stored) : form(stored.view()) {}
  MicroWeights(const PreparedWeights& prepared) : form(&prepared) {}
};

// NOLINTEND(google-explicit-constructor)

namespace detail {
inline GemmOperand operand_of(const MicroActivations& a) {
  return std::visit([](const auto& form) { return GemmOperand(form); }, a.form);
}
inline GemmOperand operand_of(const MicroWeights& b) {
  if (const auto* stored = std::get_if<MicroRef>(&b.form)) return *stored;
  return *std::get<const PreparedWeights*>(b.form);
}
}  // namespace detail

inline absl::Status microscaled_gemm(const MicroActivations& a, const MicroWeights& b,
                                     const TensorRef& d, const Stream& stream,
                                     const GemmOptions& options = {}) {
  return gemm(detail::operand_of(a), detail::operand_of(b), d, stream, options);
}

inline absl::Status microscaled_grouped_gemm(const MicroActivations& a, const MicroWeights& b,
                                             const TensorRef& d, const Groups& groups,
                                             const Stream& stream,
                                             const GemmOptions& options = {}) {
  return grouped_gemm(detail::operand_of(a), detail::operand_of(b), d, groups, stream, options);
}

// `explain_gemm`, as text.
inline absl::StatusOr<std::string> explain_microscaled_gemm(
    const MicroActivations& a, const MicroWeights& b, const TensorRef& d,
    const DeviceContext& device, const GemmOptions& options = {},
    const std::optional<Groups>& groups = std::nullopt) {
  TILEPIPE_ASSIGN_OR_RETURN(
      const GemmChoice choice,
      explain_gemm({detail::operand_of(a), detail::operand_of(b), d, groups}, device, options));
  return to_string(choice);
}

}  // namespace tilepipe
