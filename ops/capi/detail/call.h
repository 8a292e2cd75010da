// `Call`: gives an op views of a caller's DLPack tensors.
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

#include <tilepipe/ops/capi/detail/boundary.h>
#include <tilepipe/ops/gemm/gemm.h>

namespace tilepipe::capi {

enum class Use : u8 { kRead, kWrite };

// A `tilepipe_operand` with its parts bound.
struct Operand {
  tilepipe_operand given{};
  TensorRef values;
  TensorRef scales;
  TensorRef tensor_scale;
  TensorRef zero_points;

  // Call it within `Call::run`, which moves the parts.
  GemmOperand view() const;
};

// DLPack's name for a type that an op takes.
DLDataType dlpack_type(DType type);

// The bytes before and after a view's first element that it reaches.
absl::StatusOr<std::pair<u64, u64>> reach_of(const TensorRef& view);

// Calls `visit` with each tensor of an operand that has memory behind it.
absl::Status for_each_part(GemmOperand& operand, absl::FunctionRef<absl::Status(TensorRef&)> visit);

// What is bound must stay where it is until `run`, which also reports the first bad argument.
class Call {
 public:
  Call(const tilepipe_device* device, void* stream);
  // For a question that reads no tensor. They may be anywhere, and `status` takes `run`'s place.
  Call() = default;

  void bind(const char* name, const DLTensor* given, Use use, TensorRef& view);
  void bind(const char* name, const tilepipe_operand* given, Use use, Operand& operand);
  // An input that may be absent.
  void bind(const char* name, const DLTensor* given, std::optional<TensorRef>& view);
  void bind(Scratch& scratch) { scratch_ = &scratch; }

  // The op is a foreign kernel of this name. On the simulator, a change to any byte that is no
  // output's element is then an error, and a tensor aligned to 16 bytes starts its own buffer.
  void distrust(std::string kernel) { foreign_ = std::move(kernel); }

  const absl::Status& status() const { return status_; }
  absl::Status run(absl::FunctionRef<absl::Status(const Stream&)> op);

 private:
  struct Bound {
    const char* name;
    TensorRef* view;
    Use use;
    // The bytes from its lowest element to its highest.
    u64 begin;
    u64 end;
  };

  // The device's copy of some tensors whose bytes meet.
  struct Copy {
    std::span<const Bound> tensors;
    DeviceBuffer buffer;
    u64 origin;               // The host's address that the buffer's first byte stands for.
    std::vector<u8> bytes{};  // Of the whole buffer, as they were last read.

    // Of a tensor's first element, once its view has moved here.
    u64 offset_of(const Bound& tensor) const;
    absl::Status read();
  };

  absl::Status bind_part(const char* name, const char* part, const DLTensor* given, Use use,
                         TensorRef& view);
  absl::Status bind_parts(const char* name, const tilepipe_operand* given, Use use,
                          Operand& operand);
  absl::StatusOr<std::vector<Copy>> copy_in(const DeviceContext& device);
  absl::Status check_changes(const Copy& copy, std::vector<u8> before) const;
  absl::Status run_on_copies(const Stream& stream,
                             absl::FunctionRef<absl::Status(const Stream&)> op);

  const tilepipe_device* device_ = nullptr;
  void* stream_ = nullptr;
  absl::Status status_;
  absl::InlinedVector<Bound, 16> bound_;
  Scratch* scratch_ = nullptr;
  std::optional<std::string> foreign_;
};

}  // namespace tilepipe::capi
