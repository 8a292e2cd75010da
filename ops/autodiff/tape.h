// `Tape`: runs launches, remembers them, and replays their adjoints in reverse.
//
//   Tape tape(stream);
//   TILEPIPE_ASSIGN_OR_RETURN(const Variable w, tape.track(weights));
//   TILEPIPE_RETURN_IF_ERROR(tape.gemm({inputs}, w, y));
//   TILEPIPE_RETURN_IF_ERROR(tape.launch(error, 1, params, {.inputs = {y}, .outputs = {loss}}));
//   TILEPIPE_RETURN_IF_ERROR(tape.backward(loss));  // Adds to *w.gradient
//
// Adjoints need the values as they were, so those must outlive the recording unchanged, and a
// launch that would overwrite one is refused. A tape is for one thread at a time. Its work goes to
// its stream; it never synchronises, and allocates only in `track` and to grow `gemm`'s scratch.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include <tilepipe/ops/autodiff/differentiable.h>
#include <tilepipe/ops/autodiff/variable.h>

namespace tilepipe {

// What a launch reads and writes. Each output has a gradient, and memory of its own.
struct Operands {
  std::vector<Variable> inputs = {};
  std::vector<Variable> outputs = {};
};

// The gradient that a backward pass starts from, for one output.
struct Seed {
  Variable output;
  TensorRef gradient;
};

class Tape {
 public:
  using Launcher = std::function<absl::Status(const Kernel&, const Stream&)>;

  explicit Tape(Stream stream) : stream_(std::move(stream)) {}

  // `value` with a gradient of zeros that lives as long as the tape: f64 for f64, and otherwise
  // f32.
  absl::StatusOr<Variable> track(const TensorRef& value);

  // `count` is the items of a per-item kernel, or else the blocks.
  template <class Params>
  absl::Status launch(const DifferentiableKernel& kernel, i64 count, const Params& params,
                      Operands operands) {
    const bool items = kernel.forward().per_item();
    const Launcher start = [=](const Kernel& one, const Stream& stream) {
      return items ? one.launch_items(stream, count, params) : one.launch(stream, count, params);
    };
    return launch_with(kernel, std::move(operands), start, start);
  }

  // For kernels that are started in another way, such as `launch_with_atomics`, or whose params
  // differ. `backward` is kept, so it must capture by value.
  absl::Status launch_with(const DifferentiableKernel& kernel, Operands operands,
                           const Launcher& forward, Launcher backward);

  // d = alpha * a * b^T, by the dense GEMM, with the adjoint of gemm_adjoint.h. The gradient of d
  // is rounded to the operands' type on its way in.
  absl::Status gemm(const Variable& a, const Variable& b, const Variable& d, float alpha = 1);

  // Clears the gradients of all that the tape's launches wrote, sets the seeds, and runs the
  // adjoints, which add to the other gradients. A launch with `enable_backward` off is skipped with
  // a warning. One whose adjoint is missing or does not compile is an error, before anything runs.
  absl::Status backward(std::span<const Seed> seeds);
  absl::Status backward(const Variable& output, const TensorRef& gradient);
  // From a gradient of 1, for an output of one element.
  absl::Status backward(const Variable& loss);

  // Clears the gradients of the launches' operands, and those from `track`.
  absl::Status zero() const;
  // Forgets the launches, and leaves the gradients.
  void reset() { steps_.clear(); }

  size_t size() const { return steps_.size(); }
  // Of the last backward pass. Each is also printed to standard error when it is new.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  using Work = std::function<absl::Status(const Stream&)>;
  struct Step {
    std::string name;
    Operands operands;
    // Gives the backward work, or why there is none. Null where `enable_backward` is off.
    std::function<absl::StatusOr<Work>()> adjoint;
  };

  absl::Status record(Step step, const Work& forward);
  absl::Status check_step(const Step& step) const;
  absl::Status check_seeded(const Variable& output) const;
  absl::Status replay(absl::FunctionRef<absl::Status()> set_seeds);
  absl::StatusOr<TensorRef> scratch_tensor(DType type, const Extents& shape);

  Stream stream_;
  std::vector<Step> steps_;
  std::vector<std::string> warnings_;
  std::vector<DeviceTensor> gradients_;
  std::vector<DeviceBuffer> scratch_;  // Outgrown ones stay, for steps and graphs that use them.
};

}  // namespace tilepipe
