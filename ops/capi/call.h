// `Call`: gives an op views of a caller's DLPack tensors. Not part of the public interface.
//
//   TensorRef x;
//   call.bind("x", given_x, Use::kRead, x);
//   return call.run([&](const Stream& stream) { return op(x, stream); });
//
// The simulator's kernels reach only its own memory, so there `run` moves the tensors in and the
// outputs back. Strides, alignment and overlap stay as they are, and so the op makes the same
// checks and chooses the same kernel as on a GPU.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/container/inlined_vector.h>

#include <tilepipe/ops/capi/boundary.h>
#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/ops/microscaled/tensor.h>
#include <tilepipe/ops/sparse/format.h>

namespace tilepipe::capi {

enum class Use : u8 { kRead, kWrite };

// A `tilepipe_operand`, and its forms for each op.
struct Operand {
  tilepipe_operand given{};
  TensorRef values;
  TensorRef scales;
  TensorRef tensor_scale;

  bool is_plain() const { return given.format == TILEPIPE_FORMAT_PLAIN; }
  bool is_fp8() const { return !is_plain() && given.format <= TILEPIPE_FORMAT_FP8_128X128; }
  bool is_sparse() const { return given.format == TILEPIPE_FORMAT_SPARSE; }
  bool is_micro() const { return !is_plain() && !is_fp8() && !is_sparse(); }
  const char* format_name() const;

  Fp8Ref fp8() const;
  MicroRef micro() const;
  SparseRef sparse() const { return {values, scales}; }
  GemmOperand dense() const { return is_fp8() ? GemmOperand(fp8()) : GemmOperand(values); }
};

// What is bound must stay where it is until `run`, which also reports the first bad argument.
class Call {
 public:
  Call(const tilepipe_device* device, void* stream);

  void bind(const char* name, const DLTensor* given, Use use, TensorRef& view);
  void bind(const char* name, const tilepipe_operand* given, Use use, Operand& operand);
  // An input that may be absent.
  void bind(const char* name, const DLTensor* given, std::optional<TensorRef>& view);
  void bind(Scratch& scratch) { scratch_ = &scratch; }

  absl::Status run(absl::FunctionRef<absl::Status(const Stream&)> op);

 private:
  struct Bound {
    TensorRef* view;
    Use use;
    // The bytes from its lowest element to its highest.
    u64 begin;
    u64 end;
  };

  absl::Status bind_part(const char* name, const char* part, const DLTensor* given, Use use,
                         TensorRef& view);
  absl::Status bind_parts(const char* name, const tilepipe_operand* given, Use use,
                          Operand& operand);
  absl::Status run_on_copies(const Stream& stream,
                             absl::FunctionRef<absl::Status(const Stream&)> op);

  const tilepipe_device* device_;
  void* stream_;
  absl::Status status_;
  absl::InlinedVector<Bound, 16> bound_;
  Scratch* scratch_ = nullptr;
};

}  // namespace tilepipe::capi
