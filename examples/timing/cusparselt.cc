// cuSPARSELt as a contender. Its first operand is the sparse one, so it computes D^T = B * A^T.
//
// It is no part of the CUDA Toolkit, so what is used of its C interface is declared here, and a
// build needs no header of it. These declarations hold from version 0.7 to before 1.0.
#include <array>
#include <cstdlib>

#include <tilepipe/runtime/device/shared_library.h>

#include "peers.h"

#define SPARSELT(function, ...) \
  status_of(lt_.function(&lt_.handle, __VA_ARGS__), "cusparseLt" #function)

namespace tilepipe::timing {
namespace {

// A handle or a descriptor, which the caller allocates. Their size differs between versions.
struct alignas(16) Opaque {
  std::array<u8, 16384> bytes{};
};

// The values of its enumerations.
constexpr int kMajorVersion = 0;
constexpr int kMinorVersion = 1;
constexpr int kTypeBf16 = 14;
constexpr int kTypeE4m3 = 28;
constexpr int kColumnMajor = 1;
constexpr int kRowMajor = 2;
constexpr int kAsStored = 0;
constexpr int kTransposed = 1;
constexpr int kHalfSparse = 0;
constexpr int kComputeF32 = 2;
constexpr int kDefaultAlgorithm = 0;

constexpr int kOldestMinor = 7;
constexpr u32 kAlignment = 16;
constexpr float kAlpha = 1;
constexpr float kBeta = 0;

// Each function's name follows "cusparseLt".
struct SparseLtLibrary {
  using In = const Opaque*;
  using Multiply = int (*)(In, Opaque* plan, const void* alpha, const void* a, const void* b,
                           const void* beta, const void* c, void* d, void* workspace,
                           void** streams, i32 count);

  int (*GetProperty)(int property, int* value) = nullptr;
  int (*Init)(Opaque*) = nullptr;
  int (*DenseDescriptorInit)(In, Opaque*, i64 rows, i64 cols, i64 stride, u32 alignment, int type,
                             int order) = nullptr;
  int (*StructuredDescriptorInit)(In, Opaque*, i64 rows, i64 cols, i64 stride, u32 alignment,
                                  int type, int order, int sparsity) = nullptr;
  int (*MatmulDescriptorInit)(In, Opaque*, int op_a, int op_b, In a, In b, In c, In d,
                              int compute) = nullptr;
  int (*MatmulAlgSelectionInit)(In, Opaque*, In product, int algorithm) = nullptr;
  int (*MatmulPlanInit)(In, Opaque*, In product, In selection) = nullptr;
  int (*MatmulGetWorkspace)(In, In plan, size_t* bytes) = nullptr;
  int (*SpMMACompressedSize)(In, In plan, size_t* bytes, size_t* buffer_bytes) = nullptr;
  int (*SpMMACompress)(In, In plan, const void* dense, void* compressed, void* buffer,
                       void* stream) = nullptr;
  Multiply Matmul = nullptr;
  Multiply MatmulSearch = nullptr;
  int (*MatDescriptorDestroy)(In) = nullptr;
  int (*MatmulPlanDestroy)(In) = nullptr;
  Opaque handle;
};

absl::StatusOr<SharedLibrary> open_file() {
  const char* chosen = std::getenv("TILEPIPE_CUSPARSELT");
  if (chosen != nullptr && *chosen != '\0')
    return SharedLibrary::open(std::array{std::string(chosen)});
  return SharedLibrary::open_from_toolkit("libcusparseLt.so.0");
}

absl::Status load(SparseLtLibrary& library) {
  static const absl::StatusOr<SharedLibrary> kFile = open_file();
  TILEPIPE_RETURN_IF_ERROR(kFile.status());
  absl::Status found;
#define FIND(function) found.Update(kFile->find("cusparseLt" #function, library.function))
  FIND(GetProperty);
  FIND(Init);
  FIND(DenseDescriptorInit);
  FIND(StructuredDescriptorInit);
  FIND(MatmulDescriptorInit);
  FIND(MatmulAlgSelectionInit);
  FIND(MatmulPlanInit);
  FIND(MatmulGetWorkspace);
  FIND(SpMMACompressedSize);
  FIND(SpMMACompress);
  FIND(Matmul);
  FIND(MatmulSearch);
  FIND(MatDescriptorDestroy);
  FIND(MatmulPlanDestroy);
  TILEPIPE_RETURN_IF_ERROR(found);
  int major = -1;
  int minor = -1;
  library.GetProperty(kMajorVersion, &major);
  library.GetProperty(kMinorVersion, &minor);
  if (major != 0 || minor < kOldestMinor) {
    return absl::NotFoundError(absl::StrFormat(
        "its version is %d.%d; it must be 0.%d or later, before 1.0", major, minor, kOldestMinor));
  }
  return status_of(library.Init(&library.handle), "cusparseLtInit");
}

// Its descriptors point at each other, so it stays in its place.
class SparseLtPlan {
 public:
  SparseLtPlan(const SparseLtLibrary& library, const Problem& problem)
      : lt_(library), problem_(problem), arena_(problem.stream()) {}
  SparseLtPlan(const SparseLtPlan&) = delete;
  SparseLtPlan& operator=(const SparseLtPlan&) = delete;
  ~SparseLtPlan() {
    if (!planned_) return;
    lt_.MatmulPlanDestroy(&plan_);
    for (const Opaque* matrix : {&weights_, &tokens_, &result_}) lt_.MatDescriptorDestroy(matrix);
  }

  absl::Status prepare(bool transposed) {
    TILEPIPE_RETURN_IF_ERROR(describe(transposed));
    size_t bytes = 0;
    size_t buffer_bytes = 0;
    TILEPIPE_RETURN_IF_ERROR(SPARSELT(SpMMACompressedSize, &plan_, &bytes, &buffer_bytes));
    TILEPIPE_ASSIGN_OR_RETURN(void* buffer, allocate(buffer_bytes));
    for (const Operands& x : problem_.copies()) {
      TILEPIPE_ASSIGN_OR_RETURN(compressed_.emplace_back(), allocate(bytes));
      TILEPIPE_RETURN_IF_ERROR(SPARSELT(SpMMACompress, &plan_, x.b.values.data, compressed_.back(),
                                        buffer, problem_.stream().native()));
    }
    TILEPIPE_RETURN_IF_ERROR(allocate_workspace());
    TILEPIPE_RETURN_IF_ERROR(status_of(multiply(lt_.MatmulSearch, 0), "cusparseLtMatmulSearch"));
    // The search puts its winner in the plan, which may need more.
    return allocate_workspace();
  }

  absl::Status run(size_t copy) {
    return status_of(multiply(lt_.Matmul, copy), "cusparseLtMatmul");
  }

 private:
  absl::Status describe(bool transposed) {
    const Shape& s = problem_.shape();
    const int input = s.fp8 ? kTypeE4m3 : kTypeBf16;
    TILEPIPE_RETURN_IF_ERROR(SPARSELT(StructuredDescriptorInit, &weights_, s.n, s.k, s.k,
                                      kAlignment, input, kRowMajor, kHalfSparse));
    TILEPIPE_RETURN_IF_ERROR(
        SPARSELT(DenseDescriptorInit, &tokens_, s.m, s.k, s.k, kAlignment, input, kRowMajor));
    TILEPIPE_RETURN_IF_ERROR(SPARSELT(DenseDescriptorInit, &result_, s.n, s.m,
                                      transposed ? s.m : s.n, kAlignment, kTypeBf16,
                                      transposed ? kRowMajor : kColumnMajor));
    TILEPIPE_RETURN_IF_ERROR(SPARSELT(MatmulDescriptorInit, &product_, kAsStored, kTransposed,
                                      &weights_, &tokens_, &result_, &result_, kComputeF32));
    TILEPIPE_RETURN_IF_ERROR(
        SPARSELT(MatmulAlgSelectionInit, &selection_, &product_, kDefaultAlgorithm));
    TILEPIPE_RETURN_IF_ERROR(SPARSELT(MatmulPlanInit, &plan_, &product_, &selection_));
    planned_ = true;
    return absl::OkStatus();
  }

  absl::StatusOr<void*> allocate(size_t bytes) {
    TILEPIPE_ASSIGN_OR_RETURN(
        const TensorRef memory,
        arena_.allocate(DType::kU8, {std::max<i64>(static_cast<i64>(bytes), kAlignment)}));
    return memory.data;
  }

  absl::Status allocate_workspace() {
    size_t bytes = 0;
    TILEPIPE_RETURN_IF_ERROR(SPARSELT(MatmulGetWorkspace, &plan_, &bytes));
    TILEPIPE_ASSIGN_OR_RETURN(workspace_, allocate(bytes));
    return problem_.stream().fill(workspace_, 0, bytes);
  }

  int multiply(SparseLtLibrary::Multiply function, size_t copy) {
    const Operands& x = problem_.copies()[copy];
    void* stream = problem_.stream().native();
    return function(&lt_.handle, &plan_, &kAlpha, compressed_[copy], x.a.values.data, &kBeta,
                    x.d.data, x.d.data, workspace_, &stream, 1);
  }

  const SparseLtLibrary& lt_;
  const Problem& problem_;
  Arena arena_;
  Opaque weights_;
  Opaque tokens_;
  Opaque result_;
  Opaque product_;
  Opaque selection_;
  Opaque plan_;
  bool planned_ = false;
  std::vector<void*> compressed_;
  void* workspace_ = nullptr;
};

}  // namespace

Candidates cusparselt_product(const Problem& problem) {
  static SparseLtLibrary library;
  static const absl::Status kLoaded = load(library);
  TILEPIPE_RETURN_IF_ERROR(kLoaded);
  std::vector<Contender> contenders;
  absl::Status refusal;
  for (const bool transposed : {true, false}) {
    const auto plan = std::make_shared<SparseLtPlan>(library, problem);
    refusal = plan->prepare(transposed);
    if (!refusal.ok()) continue;
    contenders.push_back(
        problem.contender([plan](size_t copy) { return plan->run(copy); }, transposed));
  }
  if (contenders.empty()) return refusal;
  return contenders;
}

}  // namespace tilepipe::timing
