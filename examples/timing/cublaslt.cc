// cuBLASLt as a contender. It is column-major, so it computes D^T = B * A^T, and the operands and
// their scales trade places.
#include <array>
#include <memory>

#include <cublasLt.h>

#include <tilepipe/runtime/device/shared_library.h>

#include "race.h"

// clang-format off
#define TILEPIPE_CUBLASLT_FUNCTIONS(X)                                                             \
  X(cublasLtCreate) X(cublasLtMatmul) X(cublasLtMatmulAlgoGetHeuristic) X(cublasLtMatmulDescCreate) \
  X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute) X(cublasLtMatrixLayoutCreate)     \
  X(cublasLtMatrixLayoutDestroy) X(cublasLtMatmulPreferenceCreate)                                 \
  X(cublasLtMatmulPreferenceDestroy) X(cublasLtMatmulPreferenceSetAttribute)
// clang-format on
#define LT(function, ...) status_of(lt_.function(__VA_ARGS__), #function)

namespace tilepipe::timing {
namespace {

constexpr size_t kWorkspaceBytes = size_t{64} << 20;

absl::Status status_of(cublasStatus_t result, const char* function) {
  if (result == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(
      absl::StrFormat("%s failed with status %d", function, static_cast<int>(result)));
}

struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TILEPIPE_DECLARE(function) decltype(&::function) function = nullptr;
  TILEPIPE_CUBLASLT_FUNCTIONS(TILEPIPE_DECLARE)
  cublasLtHandle_t handle = nullptr;
};

absl::StatusOr<Library> load_library() {
  TILEPIPE_ASSIGN_OR_RETURN(
      const SharedLibrary file,
      SharedLibrary::open_from_toolkit("libcublasLt.so." TILEPIPE_QUOTE(CUBLAS_VER_MAJOR)));
  Library library;
  absl::Status found;
#define TILEPIPE_FIND(function) found.Update(file.find(#function, library.function));
  TILEPIPE_CUBLASLT_FUNCTIONS(TILEPIPE_FIND)
  TILEPIPE_RETURN_IF_ERROR(found);
  TILEPIPE_RETURN_IF_ERROR(status_of(library.cublasLtCreate(&library.handle), "cublasLtCreate"));
  return library;
}

class Plan {
 public:
  Plan(const Library& library, const Shape& shape, DeviceBuffer workspace)
      : lt_(library), shape_(shape), workspace_(std::move(workspace)) {}
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  ~Plan() {
    if (preference_ != nullptr) lt_.cublasLtMatmulPreferenceDestroy(preference_);
    if (op_ != nullptr) lt_.cublasLtMatmulDescDestroy(op_);
    for (cublasLtMatrixLayout_t layout : {a_, b_, d_}) {
      if (layout != nullptr) lt_.cublasLtMatrixLayoutDestroy(layout);
    }
  }

  absl::StatusOr<std::vector<cublasLtMatmulAlgo_t>> algorithms(const Operands& sample) {
    const cudaDataType input = shape_.fp8 ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
    TILEPIPE_RETURN_IF_ERROR(LT(cublasLtMatmulDescCreate, &op_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    TILEPIPE_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
    if (shape_.fp8) {
      TILEPIPE_RETURN_IF_ERROR(
          set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F));
      TILEPIPE_RETURN_IF_ERROR(
          set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F));
    }
    TILEPIPE_RETURN_IF_ERROR(point_at_scales(sample));
    TILEPIPE_RETURN_IF_ERROR(LT(cublasLtMatrixLayoutCreate, &a_, input, shape_.k, shape_.padded_m(),
                                sample.a.values.strides[0]));
    TILEPIPE_RETURN_IF_ERROR(
        LT(cublasLtMatrixLayoutCreate, &b_, input, shape_.k, shape_.n, sample.b.values.strides[0]));
    TILEPIPE_RETURN_IF_ERROR(
        LT(cublasLtMatrixLayoutCreate, &d_, CUDA_R_16BF, shape_.n, shape_.padded_m(), shape_.n));
    TILEPIPE_RETURN_IF_ERROR(LT(cublasLtMatmulPreferenceCreate, &preference_));
    TILEPIPE_RETURN_IF_ERROR(LT(cublasLtMatmulPreferenceSetAttribute, preference_,
                                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &kWorkspaceBytes,
                                sizeof kWorkspaceBytes));
    std::array<cublasLtMatmulHeuristicResult_t, 8> results{};
    int count = 0;
    TILEPIPE_RETURN_IF_ERROR(LT(cublasLtMatmulAlgoGetHeuristic, lt_.handle, op_, b_, a_, d_, d_,
                                preference_, results.size(), results.data(), &count));
    std::vector<cublasLtMatmulAlgo_t> found;
    for (const auto& result : std::span(results).first(count)) found.push_back(result.algo);
    return found;
  }

  absl::Status run(const cublasLtMatmulAlgo_t& algorithm, const Operands& x, const Stream& stream) {
    const float alpha = 1;
    const float beta = 0;
    TILEPIPE_RETURN_IF_ERROR(point_at_scales(x));
    return LT(cublasLtMatmul, lt_.handle, op_, &alpha, x.b.values.data, b_, x.a.values.data, a_,
              &beta, x.d.data, d_, x.d.data, d_, &algorithm, workspace_.data(), workspace_.size(),
              static_cast<cudaStream_t>(stream.native()));
  }

 private:
  template <class T> absl::Status set(cublasLtMatmulDescAttributes_t attribute, T value) {
    return LT(cublasLtMatmulDescSetAttribute, op_, attribute, static_cast<const void*>(&value),
              sizeof(T));
  }
  // `Fp8Tensor` lays its scales out as cuBLASLt does.
  absl::Status point_at_scales(const Operands& x) {
    if (!shape_.fp8) return absl::OkStatus();
    TILEPIPE_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, x.b.scales.data));
    return set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, x.a.scales.data);
  }

  const Library& lt_;
  Shape shape_;
  DeviceBuffer workspace_;
  cublasLtMatmulDesc_t op_ = nullptr;
  cublasLtMatrixLayout_t a_ = nullptr;
  cublasLtMatrixLayout_t b_ = nullptr;
  cublasLtMatrixLayout_t d_ = nullptr;
  cublasLtMatmulPreference_t preference_ = nullptr;
};

}  // namespace

absl::StatusOr<std::vector<Contender>> cublaslt_contenders(const Problem& problem,
                                                           const DeviceContext& device) {
  // This also makes the device's context current, which cuBLASLt needs.
  TILEPIPE_ASSIGN_OR_RETURN(DeviceBuffer workspace, device.allocate(kWorkspaceBytes));
  static const absl::StatusOr<Library> kLibrary = load_library();
  TILEPIPE_RETURN_IF_ERROR(kLibrary.status());
  const auto plan = std::make_shared<Plan>(*kLibrary, problem.shape(), std::move(workspace));
  TILEPIPE_ASSIGN_OR_RETURN(const auto algorithms, plan->algorithms(problem.copies()[0]));
  std::vector<Contender> contenders;
  contenders.reserve(algorithms.size());
  for (const cublasLtMatmulAlgo_t& algorithm : algorithms) {
    contenders.push_back({"cuBLASLt", [plan, algorithm](const Operands& x, const Stream& stream) {
                            return plan->run(algorithm, x, stream);
                          }});
  }
  return contenders;
}

}  // namespace tilepipe::timing
