// cuDNN's fused attention, through its backend interface.
#include <array>
#include <cmath>
#include <cudnn.h>
#include <memory>

#include <tilepipe/runtime/device/shared_library.h>

#include "compare.h"

// clang-format off
#define TILEPIPE_CUDNN_FUNCTIONS(X)                                                      \
  X(cudnnCreate) X(cudnnDestroy) X(cudnnSetStream) X(cudnnGetErrorString)                \
  X(cudnnBackendCreateDescriptor) X(cudnnBackendDestroyDescriptor) X(cudnnBackendExecute) \
  X(cudnnBackendSetAttribute) X(cudnnBackendGetAttribute) X(cudnnBackendFinalize)
// clang-format on

namespace tilepipe::timing {
namespace {

using Descriptor = cudnnBackendDescriptor_t;

// The first failure is kept, and the steps after it do nothing.
class AttentionPlan {
 public:
  AttentionPlan(const Stream& stream, const AttentionOperands& x)
      : scale_(1 / std::sqrt(static_cast<float>(x.q.cols()))) {
    status_ = load();
    call(cudnnCreate, &handle_);
    call(cudnnSetStream, handle_, static_cast<cudaStream_t>(stream.native()));
    const Descriptor op = create(CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR);
    link(op, CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, tensor(x.q));
    link(op, CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, tensor(x.k));
    link(op, CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, tensor(x.v));
    link(op, CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, tensor(x.o));
    link(op, CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, tensor({&scale_, DType::kF32, {1, 1, 1}}));
    const Descriptor graph = create(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    link(graph, CUDNN_ATTR_OPERATIONGRAPH_OPS, finalized(op));
    set(graph, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle_);
    plan(finalized(graph));
    pack(stream.device());
  }
  AttentionPlan(const AttentionPlan&) = delete;
  AttentionPlan& operator=(const AttentionPlan&) = delete;
  ~AttentionPlan() {
    for (const Descriptor descriptor : descriptors_) cudnnBackendDestroyDescriptor(descriptor);
    if (handle_ != nullptr) cudnnDestroy(handle_);
  }

  absl::Status run() {
    call(cudnnBackendExecute, handle_, plan_, pack_);
    return status_;
  }

 private:
  absl::Status load() {
    TILEPIPE_ASSIGN_OR_RETURN(
        const SharedLibrary library,
        SharedLibrary::open_from_toolkit("libcudnn.so." TILEPIPE_QUOTE(CUDNN_MAJOR)));
    absl::Status found;
#define TILEPIPE_FIND_CUDNN(function) found.Update(library.find(#function, function));
    TILEPIPE_CUDNN_FUNCTIONS(TILEPIPE_FIND_CUDNN)
    return found;
  }

  template <class F, class... Args> void call(F function, Args... args) {
    if (!status_.ok()) return;
    if (const cudnnStatus_t result = function(args...); result != CUDNN_STATUS_SUCCESS) {
      status_ = absl::InternalError(cudnnGetErrorString(result));
    }
  }
  Descriptor create(cudnnBackendDescriptorType_t type) {
    Descriptor descriptor = nullptr;
    call(cudnnBackendCreateDescriptor, type, &descriptor);
    return descriptor == nullptr ? nullptr : descriptors_.emplace_back(descriptor);
  }
  Descriptor finalized(Descriptor descriptor) {
    call(cudnnBackendFinalize, descriptor);
    return descriptor;
  }
  template <class T>
  void set_all(Descriptor of, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
               const T& values) {
    call(cudnnBackendSetAttribute, of, name, type, std::ssize(values),
         static_cast<const void*>(values.data()));
  }
  template <class T>
  void set(Descriptor of, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
           T value) {
    set_all(of, name, type, std::array{value});
  }
  void link(Descriptor of, cudnnBackendAttributeName_t name, Descriptor to) {
    set(of, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, to);
  }

  // As a batch of one. The f32 tensor is the scale, which is passed by value.
  Descriptor tensor(const TensorRef& x) {
    const Descriptor descriptor = create(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    const bool is_scale = x.dtype == DType::kF32;
    set(descriptor, CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE,
        is_scale ? CUDNN_DATA_FLOAT : CUDNN_DATA_BFLOAT16);
    set_all(descriptor, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64,
            Extents{1, x.shape[0], x.shape[1], x.shape[2]});
    set_all(descriptor, CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64,
            Extents{x.shape[0] * x.strides[0], x.strides[0], x.strides[1], x.strides[2]});
    set(descriptor, CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64,
        ids_.emplace_back(std::ssize(ids_) + 1));
    set(descriptor, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, i64{16});
    set(descriptor, CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, is_scale);
    pointers_.push_back(x.data);
    return finalized(descriptor);
  }

  void plan(Descriptor graph) {
    const Descriptor heuristics = create(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    link(heuristics, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
    set(heuristics, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, CUDNN_HEUR_MODE_A);
    Descriptor best = create(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    i64 count = 0;
    call(cudnnBackendGetAttribute, finalized(heuristics), CUDNN_ATTR_ENGINEHEUR_RESULTS,
         CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count, static_cast<void*>(&best));
    if (count == 0) status_.Update(absl::NotFoundError("cuDNN has no engine for this attention"));
    plan_ = create(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    set(plan_, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle_);
    link(plan_, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, best);
    finalized(plan_);
  }

  void pack(const DeviceContext& device) {
    i64 count = 0;
    i64 bytes = 0;
    call(cudnnBackendGetAttribute, plan_, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
         CUDNN_TYPE_INT64, 1, &count, &bytes);
    workspace_ = device.allocate(bytes);
    status_.Update(workspace_.status());
    pack_ = create(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    set_all(pack_, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, ids_);
    set_all(pack_, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers_);
    set(pack_, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
        workspace_.ok() ? workspace_->data() : nullptr);
    finalized(pack_);
  }

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TILEPIPE_DECLARE(function) decltype(&::function) function = nullptr;
  TILEPIPE_CUDNN_FUNCTIONS(TILEPIPE_DECLARE)

  absl::Status status_;
  float scale_;
  cudnnHandle_t handle_ = nullptr;
  Descriptor plan_ = nullptr;
  Descriptor pack_ = nullptr;
  std::vector<Descriptor> descriptors_;
  std::vector<i64> ids_;
  std::vector<void*> pointers_;
  absl::StatusOr<DeviceBuffer> workspace_;
};

}  // namespace

Work cudnn_attention(const Stream& stream, const AttentionOperands& operands, bool causal) {
  if (causal)
    return [] {
      return absl::UnimplementedError("cuDNN's single attention operation has no causal mask");
    };
  return [plan = std::make_shared<AttentionPlan>(stream, operands)] { return plan->run(); };
}

}  // namespace tilepipe::timing
