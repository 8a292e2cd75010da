// cuDNN's fused attention and its convolution, through its backend interface.
#include <array>
#include <cmath>
#include <cudnn.h>
#include <memory>

#include <absl/functional/function_ref.h>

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
class CudnnPlan {
 public:
  // `operation` describes what the plan runs, through the members below.
  CudnnPlan(const Stream& stream, absl::FunctionRef<Descriptor(CudnnPlan&)> operation) {
    status_ = load();
    call(cudnnCreate, &handle_);
    call(cudnnSetStream, handle_, static_cast<cudaStream_t>(stream.native()));
    const Descriptor op = operation(*this);
    const Descriptor graph = create(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    link(graph, CUDNN_ATTR_OPERATIONGRAPH_OPS, finalized(op));
    set(graph, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle_);
    plan(finalized(graph));
    pack(stream.device());
  }
  CudnnPlan(const CudnnPlan&) = delete;
  CudnnPlan& operator=(const CudnnPlan&) = delete;
  ~CudnnPlan() {
    for (const Descriptor descriptor : descriptors_) cudnnBackendDestroyDescriptor(descriptor);
    if (handle_ != nullptr) cudnnDestroy(handle_);
  }

  absl::Status run() {
    call(cudnnBackendExecute, handle_, plan_, pack_);
    return status_;
  }

  Descriptor attention(const AttentionOperands& x) {
    const Descriptor op = create(CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR);
    link(op, CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, heads(x.q));
    link(op, CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, heads(x.k));
    link(op, CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, heads(x.v));
    link(op, CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, heads(x.o));
    link(op, CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, scale(x.q));
    return op;
  }

  Descriptor attention_backward([[maybe_unused]] const AttentionGradients& x) {
#ifdef TILEPIPE_CUDNN_HAS_BACKWARD
    const Descriptor op = create(CUDNN_BACKEND_OPERATION_SDPA_BWD_DESCRIPTOR);
    link(op, CUDNN_ATTR_OPERATION_SDPA_BWD_QDESC, heads(x.forward.q));
    link(op, CUDNN_ATTR_OPERATION_SDPA_BWD_KDESC, heads(x.forward.k));
    link(op, CUDNN_ATTR_OPERATION_SDPA_BWD_VDESC, heads(x.forward.v));
    link(op, CUDNN_ATTR_OPERATION_SDPA_BWD_ODESC, heads(x.forward.o));
    link(op, CUDNN_ATTR_OPERATION_SDPA_BWD_STATSDESC,
         heads({x.log_sum.data, DType::kF32, {x.log_sum.rows(), x.log_sum.cols(), 1}}));
    link(op, CUDNN_ATTR_OPERATION_SDPA_BWD_SCALEDESC, scale(x.forward.q));
    link(op, CUDNN_ATTR_OPERATION_SDPA_BWD_DQDESC, heads(x.gradients.q));
    link(op, CUDNN_ATTR_OPERATION_SDPA_BWD_DKDESC, heads(x.gradients.k));
    link(op, CUDNN_ATTR_OPERATION_SDPA_BWD_DVDESC, heads(x.gradients.v));
    link(op, CUDNN_ATTR_OPERATION_SDPA_BWD_DODDESC, heads(x.gradients.o));
    return op;
#else
    status_.Update(absl::NotFoundError("this cuDNN has no single operation for the backward pass"));
    return nullptr;
#endif
  }

  Descriptor convolution(const TensorRef& x, const TensorRef& filters, const TensorRef& y) {
    const Descriptor how = create(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    set(how, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, i64{2});
    set(how, CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT);
    set(how, CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
        CUDNN_CROSS_CORRELATION);
    for (const auto ones :
         {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS,
          CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES})
      set_all(how, ones, CUDNN_TYPE_INT64, Extents{1, 1});
    const Descriptor op = create(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
    link(op, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, finalized(how));
    link(op, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, images(x));
    link(op, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
         images({filters.data, filters.dtype, {filters.shape[0], 3, 3, filters.cols()}}));
    link(op, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, images(y));
    set(op, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1.0F);
    set(op, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 0.0F);
    return op;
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

  // As a batch of one.
  Descriptor heads(const TensorRef& x) {
    return tensor(x, {1, x.shape[0], x.shape[1], x.shape[2]},
                  {x.shape[0] * x.strides[0], x.strides[0], x.strides[1], x.strides[2]});
  }
  // cuDNN lists the channels second, wherever they lie.
  Descriptor images(const TensorRef& x) {
    return tensor(x, {x.shape[0], x.shape[3], x.shape[1], x.shape[2]},
                  {x.strides[0], x.strides[3], x.strides[1], x.strides[2]});
  }
  Descriptor scale(const TensorRef& q) {
    scale_ = 1 / std::sqrt(static_cast<float>(q.cols()));
    return heads({&scale_, DType::kF32, {1, 1, 1}});
  }

  Descriptor tensor(const TensorRef& x, const Extents& shape, const Extents& strides) {
    const Descriptor descriptor = create(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    set(descriptor, CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE,
        x.dtype == DType::kF32 ? CUDNN_DATA_FLOAT : CUDNN_DATA_BFLOAT16);
    set_all(descriptor, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, shape);
    set_all(descriptor, CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides);
    set(descriptor, CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64,
        ids_.emplace_back(std::ssize(ids_) + 1));
    set(descriptor, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, i64{16});
    set(descriptor, CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, x.data == &scale_);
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
    if (count == 0) status_.Update(absl::NotFoundError("cuDNN has no engine for this operation"));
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
  float scale_ = 1;
  cudnnHandle_t handle_ = nullptr;
  Descriptor plan_ = nullptr;
  Descriptor pack_ = nullptr;
  std::vector<Descriptor> descriptors_;
  std::vector<i64> ids_;
  std::vector<void*> pointers_;
  absl::StatusOr<DeviceBuffer> workspace_;
};

Work planned(const Stream& stream, absl::FunctionRef<Descriptor(CudnnPlan&)> operation) {
  return [plan = std::make_shared<CudnnPlan>(stream, operation)] { return plan->run(); };
}

absl::Status no_causal_mask() {
  return absl::UnimplementedError("cuDNN's single attention operation has no causal mask");
}

}  // namespace

Work cudnn_attention(const Stream& stream, const AttentionOperands& operands, bool causal) {
  if (causal) return no_causal_mask;
  return planned(stream, [&](CudnnPlan& plan) { return plan.attention(operands); });
}

Work cudnn_attention_backward(const Stream& stream, const AttentionGradients& operands,
                              bool causal) {
  if (causal) return no_causal_mask;
  return planned(stream, [&](CudnnPlan& plan) { return plan.attention_backward(operands); });
}

Work cudnn_convolution(const Stream& stream, const TensorRef& x, const TensorRef& filters,
                       const TensorRef& y) {
  return planned(stream, [&](CudnnPlan& plan) { return plan.convolution(x, filters, y); });
}

}  // namespace tilepipe::timing
