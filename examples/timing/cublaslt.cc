// cuBLASLt as a contender. It is column-major, so it computes D^T = B * A^T, and the operands and
// their scales trade places.
#include <array>
#include <bit>
#include <memory>

#include <cublasLt.h>

#include <tilepipe/runtime/device/shared_library.h>

#include "peers.h"

// clang-format off
#define TILEPIPE_CUBLASLT_FUNCTIONS(X)                                                             \
  X(cublasLtCreate) X(cublasLtMatmul) X(cublasLtMatmulAlgoGetHeuristic) X(cublasLtMatmulDescCreate) \
  X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute) X(cublasLtMatrixLayoutCreate)     \
  X(cublasLtMatrixLayoutDestroy) X(cublasLtMatmulPreferenceCreate)                                 \
  X(cublasLtMatmulPreferenceDestroy) X(cublasLtMatmulPreferenceSetAttribute)                       \
  X(cublasLtMatrixLayoutSetAttribute)
// clang-format on
#define LT(function, ...) status_of(lt_.function(__VA_ARGS__), #function)

namespace tilepipe::timing {
namespace {

constexpr size_t kWorkspaceBytes = size_t{64} << 20;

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

cudaDataType cuda_type_of(DType type) {
  switch (type) {
    case DType::kBf16: return CUDA_R_16BF;
    case DType::kE4m3: return CUDA_R_8F_E4M3;
    case DType::kE2m1: return CUDA_R_4F_E2M1;
    case DType::kI8: return CUDA_R_8I;
    case DType::kI32: return CUDA_R_32I;
    default: return CUDA_R_32F;
  }
}

cublasLtMatmulMatrixScale_t scale_mode_of(Format format) {
  if (format.is_microscaled()) {
    return format.scale == DType::kUe8m0 ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0
                                         : CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3;
  }
  return format.fp8_block() == Fp8Block::k1x128 ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                                                : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
}

// It calls a mix of types and scales that it lacks either unsupported or invalid.
bool is_refusal(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE ||
         status == CUBLAS_STATUS_ARCH_MISMATCH;
}

class Plan {
 public:
  Plan(const Library& library, const Problem& problem, DeviceBuffer workspace)
      : lt_(library),
        problem_(problem),
        shape_(problem.shape()),
        workspace_(std::move(workspace)) {}
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  ~Plan() {
    if (preference_ != nullptr) lt_.cublasLtMatmulPreferenceDestroy(preference_);
    if (op_ != nullptr) lt_.cublasLtMatmulDescDestroy(op_);
    for (cublasLtMatrixLayout_t layout : {a_, b_, d_}) {
      if (layout != nullptr) lt_.cublasLtMatrixLayoutDestroy(layout);
    }
  }

  absl::StatusOr<std::vector<cublasLtMatmulAlgo_t>> algorithms() {
    const cublasComputeType_t compute = integers() ? CUBLAS_COMPUTE_32I
                                        : size_of(shape_.input()) == 4
                                            ? CUBLAS_COMPUTE_32F_FAST_TF32
                                            : CUBLAS_COMPUTE_32F;
    const Storage& storage = shape_.storage;
    const Operands& x = problem_.copies()[0];
    TILEPIPE_RETURN_IF_ERROR(
        LT(cublasLtMatmulDescCreate, &op_, compute, integers() ? CUDA_R_32I : CUDA_R_32F));
    TILEPIPE_RETURN_IF_ERROR(
        set(CUBLASLT_MATMUL_DESC_TRANSA, storage.b_transposed ? CUBLAS_OP_N : CUBLAS_OP_T));
    TILEPIPE_RETURN_IF_ERROR(
        set(CUBLASLT_MATMUL_DESC_TRANSB, storage.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    if (shape_.addend == Addend::kBias)
      TILEPIPE_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
    if (shape_.called_by_expert()) {
      TILEPIPE_RETURN_IF_ERROR(
          set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scale_mode_of(shape_.format())));
      TILEPIPE_RETURN_IF_ERROR(
          set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scale_mode_of(shape_.a_format())));
    }
    TILEPIPE_RETURN_IF_ERROR(point_at_vectors(x, 0));
    const auto of_one_expert = [&](const TensorRef& t) { return t.slice(0, 0, shape_.padded_m()); };
    TILEPIPE_RETURN_IF_ERROR(describe(a_, of_one_expert(x.a.values), storage.a_transposed));
    TILEPIPE_RETURN_IF_ERROR(describe(b_, x.b.values, storage.b_transposed));
    TILEPIPE_RETURN_IF_ERROR(describe(d_, of_one_expert(x.d), false));
    TILEPIPE_RETURN_IF_ERROR(LT(cublasLtMatmulPreferenceCreate, &preference_));
    TILEPIPE_RETURN_IF_ERROR(LT(cublasLtMatmulPreferenceSetAttribute, preference_,
                                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &kWorkspaceBytes,
                                sizeof kWorkspaceBytes));
    std::array<cublasLtMatmulHeuristicResult_t, 8> results{};
    int count = 0;
    const cublasStatus_t status = lt_.cublasLtMatmulAlgoGetHeuristic(
        lt_.handle, op_, b_, a_, d_, d_, preference_, results.size(), results.data(), &count);
    if (is_refusal(status) || (status == CUBLAS_STATUS_SUCCESS && count == 0)) {
      return absl::UnimplementedError(absl::StrFormat(
          "it has no such product on this card (status %d)", static_cast<int>(status)));
    }
    TILEPIPE_RETURN_IF_ERROR(status_of(status, "cublasLtMatmulAlgoGetHeuristic"));
    std::vector<cublasLtMatmulAlgo_t> found;
    for (const auto& result : std::span(results).first(count)) {
      if (result.state == CUBLAS_STATUS_SUCCESS) found.push_back(result.algo);
    }
    return found;
  }

  absl::Status run(const cublasLtMatmulAlgo_t& algorithm, size_t copy) {
    const bool has_c = shape_.addend != Addend::kNone && shape_.addend != Addend::kBias;
    // Alpha and beta have the type of the sums.
    const float scale = shape_.a_format().tensor_scale ? kTensorScale * kTensorScale : 1;
    const u32 alpha = integers() ? 1 : std::bit_cast<u32>(scale * shape_.alpha());
    const u32 beta = has_c ? std::bit_cast<u32>(shape_.beta()) : 0;
    // Our kernel's problem may be another, with more copies.
    const Operands& x = problem_.copies()[copy % problem_.copies().size()];
    const i64 m = shape_.padded_m();
    for (i64 g = 0; g < shape_.groups() / batch(); ++g) {
      TILEPIPE_RETURN_IF_ERROR(point_at_vectors(x, g));
      void* d = element(x.d, g * m * shape_.n);
      TILEPIPE_RETURN_IF_ERROR(LT(cublasLtMatmul, lt_.handle, op_, &alpha,
                                  element(x.b.values, g * shape_.n * x.b.values.cols()), b_,
                                  element(x.a.values, g * m * x.a.values.cols()), a_, &beta,
                                  has_c ? x.addend.data : d, d_, d, d_, &algorithm,
                                  workspace_.data(), workspace_.size(),
                                  static_cast<cudaStream_t>(problem_.stream().native())));
    }
    return absl::OkStatus();
  }

 private:
  static void* element(const TensorRef& tensor, i64 index) {
    return static_cast<u8*>(tensor.data) + index * size_of(tensor.dtype);
  }
  bool integers() const { return !is_float(shape_.input()); }
  // The experts that one call covers.
  i32 batch() const { return shape_.called_by_expert() ? 1 : static_cast<i32>(shape_.groups()); }

  absl::Status describe(cublasLtMatrixLayout_t& layout, const TensorRef& matrix, bool transposed) {
    const TensorRef stored = transposed ? matrix.transposed() : matrix;
    // Bytes are pairs of e2m1, whose sizes it takes in elements.
    const Format format = Format::plain(stored.dtype == DType::kU8 ? DType::kE2m1 : stored.dtype);
    const i64 pitch = stored.strides.end()[-2] * format.packing();
    TILEPIPE_RETURN_IF_ERROR(LT(cublasLtMatrixLayoutCreate, &layout, cuda_type_of(format.element),
                                stored.cols() * format.packing(), stored.rows(), pitch));
    const i32 count = batch();
    const i64 stride = stored.rows() * pitch;
    if (count == 1) return absl::OkStatus();
    TILEPIPE_RETURN_IF_ERROR(LT(cublasLtMatrixLayoutSetAttribute, layout,
                                CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count));
    return LT(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
              &stride, sizeof stride);
  }
  template <class T> absl::Status set(cublasLtMatmulDescAttributes_t attribute, T value) {
    return LT(cublasLtMatmulDescSetAttribute, op_, attribute, static_cast<const void*>(&value),
              sizeof(T));
  }
  absl::Status point_at_vectors(const Operands& x, i64 expert) {
    if (shape_.addend == Addend::kBias)
      TILEPIPE_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, x.addend.data));
    if (x.a.scales.data == nullptr) return absl::OkStatus();
    const bool by_expert = shape_.experts > 0 && shape_.called_by_expert();
    const TensorRef& a = by_expert ? problem_.scales_by_expert() : x.a.scales;
    TILEPIPE_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                                 element(x.b.scales, expert * x.b.scales.strides[0])));
    return set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, element(a, expert * a.strides[0]));
  }

  const Library& lt_;
  const Problem& problem_;
  Shape shape_;
  DeviceBuffer workspace_;
  cublasLtMatmulDesc_t op_ = nullptr;
  cublasLtMatrixLayout_t a_ = nullptr;
  cublasLtMatrixLayout_t b_ = nullptr;
  cublasLtMatrixLayout_t d_ = nullptr;
  cublasLtMatmulPreference_t preference_ = nullptr;
};

}  // namespace

Candidates cublaslt_product(const Problem& problem) {
  // This also makes the device's context current, which cuBLASLt needs.
  TILEPIPE_ASSIGN_OR_RETURN(DeviceBuffer workspace,
                            problem.stream().device().allocate(kWorkspaceBytes));
  static const absl::StatusOr<Library> kLibrary = load_library();
  TILEPIPE_RETURN_IF_ERROR(kLibrary.status());
  const auto plan = std::make_shared<Plan>(*kLibrary, problem, std::move(workspace));
  TILEPIPE_ASSIGN_OR_RETURN(const auto algorithms, plan->algorithms());
  std::vector<Contender> contenders;
  contenders.reserve(algorithms.size());
  for (const cublasLtMatmulAlgo_t& algorithm : algorithms) {
    contenders.push_back(
        problem.contender([plan, algorithm](size_t copy) { return plan->run(algorithm, copy); }));
  }
  return contenders;
}

}  // namespace tilepipe::timing
