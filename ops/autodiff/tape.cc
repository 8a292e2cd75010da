#include <algorithm>
#include <cstdio>

#include <tilepipe/ops/autodiff/gemm_adjoint.h>
#include <tilepipe/ops/autodiff/tape.h>
#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/gemm/gemm.h>

namespace tilepipe {
namespace {

using detail::with_a_dimension;

// `written` is known not to overlap itself.
bool overlap(const TensorRef& written, const TensorRef& other) {
  return !detail::check_output({"", with_a_dimension(written)}, {{"", with_a_dimension(other)}})
              .ok();
}

template <class F> bool any_operand(const Operands& operands, F f) {
  return std::ranges::any_of(operands.inputs, f) || std::ranges::any_of(operands.outputs, f);
}

absl::Status clear_gradients(std::span<const Variable> variables, const Stream& stream) {
  for (const Variable& variable : variables) {
    if (variable.gradient)
      TILEPIPE_RETURN_IF_ERROR(detail::fill_floats(*variable.gradient, 0, stream));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Variable> Tape::track(const TensorRef& value) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_variable("the value", {value}));
  if (!is_float(value.dtype))
    return bad_argument("the value is %s; only a float has a gradient", name_of(value.dtype));
  const DType type = value.dtype == DType::kF64 ? DType::kF64 : DType::kF32;
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor gradient, stream_.device().allocate(type, value.shape));
  TILEPIPE_RETURN_IF_ERROR(detail::fill_floats(gradient, 0, stream_));
  return Variable{value, gradients_.emplace_back(std::move(gradient)).view()};
}

absl::Status Tape::check_step(const Step& step) const {
  const auto& [inputs, outputs] = step.operands;
  for (size_t i = 0; i < inputs.size(); ++i)
    TILEPIPE_RETURN_IF_ERROR(detail::check_variable(absl::StrFormat("input %d", i), inputs[i]));
  for (size_t i = 0; i < outputs.size(); ++i)
    TILEPIPE_RETURN_IF_ERROR(detail::check_variable(absl::StrFormat("output %d", i), outputs[i]));
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Variable& output = outputs[i];
    if (!output.gradient) return bad_argument("output %d has no gradient; it needs one", i);
    const std::string name = absl::StrFormat("output %d", i);
    TILEPIPE_RETURN_IF_ERROR(
        detail::check_output({name.c_str(), with_a_dimension(output.value)}, {}));
    const auto meets = [&](const Variable& other) {
      const auto meets_tensor = [&](const TensorRef& tensor) {
        return overlap(output.value, tensor) || overlap(*output.gradient, tensor);
      };
      return &other != &output &&
             (meets_tensor(other.value) || (other.gradient && meets_tensor(*other.gradient)));
    };
    const auto refuse = [&](const std::string& whose) {
      return bad_argument(
          "%s or its gradient overlaps an operand of %s, which the backward pass needs; give it "
          "memory of its own, or reset the tape",
          name, whose);
    };
    if (any_operand(step.operands, meets)) return refuse("the same launch");
    for (const Step& earlier : steps_) {
      if (any_operand(earlier.operands, meets))
        return refuse("an earlier launch of " + earlier.name);
    }
  }
  return absl::OkStatus();
}

absl::Status Tape::record(Step step, const Work& forward) {
  TILEPIPE_RETURN_IF_ERROR(in_context(step.name, check_step(step)));
  TILEPIPE_RETURN_IF_ERROR(forward(stream_));
  steps_.push_back(std::move(step));
  return absl::OkStatus();
}

absl::Status Tape::launch_with(const DifferentiableKernel& kernel, Operands operands,
                               const Launcher& forward, Launcher backward) {
  Step step{kernel.forward().name(), std::move(operands), nullptr};
  if (!forward || !backward) return bad_argument("%s needs a launcher for each way", step.name);
  if (kernel.forward().backward_enabled()) {
    step.adjoint = [kernel, start = std::move(backward)]() -> absl::StatusOr<Work> {
      TILEPIPE_ASSIGN_OR_RETURN(const Kernel adjoint, kernel.adjoint());
      return [adjoint, start](const Stream& stream) { return start(adjoint, stream); };
    };
  }
  return record(std::move(step),
                [&](const Stream& stream) { return forward(kernel.forward(), stream); });
}

// With rows of a multiple of 16 bytes, for TMA.
absl::StatusOr<TensorRef> Tape::scratch_tensor(DType type, const Extents& shape) {
  Extents padded = shape;
  padded.back() = round_up<i64>(shape.back(), 16 / size_of(type));
  TILEPIPE_ASSIGN_OR_RETURN(const size_t bytes, byte_size(type, padded));
  if (scratch_.empty() || scratch_.back().size() < bytes) {
    TILEPIPE_ASSIGN_OR_RETURN(DeviceBuffer buffer, stream_.device().allocate(bytes));
    scratch_.push_back(std::move(buffer));
  }
  return TensorRef{scratch_.back().data(), type, shape, row_major_strides(padded)};
}

absl::Status Tape::gemm(const Variable& a, const Variable& b, const Variable& d, float alpha) {
  Step step{"gemm", {{a, b}, {d}}, nullptr};
  if (*get_global_config().enable_backward && d.gradient) {
    TILEPIPE_RETURN_IF_ERROR(detail::check_gemm_adjoint(a, b, *d.gradient));
    TensorRef rounded = *d.gradient;
    if (const DType type = detail::d_gradient_type(a);
        rounded.dtype != type && (a.gradient || b.gradient)) {
      TILEPIPE_ASSIGN_OR_RETURN(rounded, scratch_tensor(type, rounded.shape));
    }
    step.adjoint = [=]() -> absl::StatusOr<Work> {
      return [=](const Stream& stream) {
        if (rounded.data != d.gradient->data)
          TILEPIPE_RETURN_IF_ERROR(detail::copy_floats(*d.gradient, rounded, stream));
        return detail::add_gemm_gradients(a, b, rounded, stream, alpha);
      };
    };
  }
  return record(std::move(step), [&](const Stream& stream) {
    return tilepipe::gemm(a.value, b.value, d.value, stream, {.epilogue = {.alpha = alpha}});
  });
}

absl::Status Tape::check_seeded(const Variable& output) const {
  TILEPIPE_RETURN_IF_ERROR(detail::check_variable("the output", output));
  if (!output.gradient) return bad_argument("the output has no gradient; it needs one");
  TILEPIPE_ASSIGN_OR_RETURN(const i64 bytes, byte_size(output.value.dtype, output.value.shape));
  const auto writes_it = [&](const Step& step) {
    return std::ranges::any_of(step.operands.outputs, [&](const Variable& written) {
      return overlap(*output.gradient, *written.gradient);
    });
  };
  if (bytes == 0 || std::ranges::any_of(steps_, writes_it)) return absl::OkStatus();
  return bad_argument("none of the tape's %d launches wrote the output", steps_.size());
}

absl::Status Tape::replay(absl::FunctionRef<absl::Status()> set_seeds) {
  std::vector<std::pair<const Step*, Work>> adjoints;
  std::vector<std::string> warnings;
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    if (step->adjoint) {
      TILEPIPE_ASSIGN_OR_RETURN(Work work, step->adjoint());
      adjoints.emplace_back(&*step, std::move(work));
      continue;
    }
    const std::string warning =
        step->name + " has enable_backward off, so no gradient passes through it";
    if (std::ranges::count(warnings, warning) > 0) continue;
    if (std::ranges::count(warnings_, warning) == 0)
      absl::FPrintF(stderr, "tilepipe: %s\n", warning);
    warnings.push_back(warning);
  }
  warnings_ = std::move(warnings);
  for (const Step& step : steps_)
    TILEPIPE_RETURN_IF_ERROR(clear_gradients(step.operands.outputs, stream_));
  TILEPIPE_RETURN_IF_ERROR(set_seeds());
  for (const auto& [step, work] : adjoints)
    TILEPIPE_RETURN_IF_ERROR(in_context("the adjoint of " + step->name, work(stream_)));
  return absl::OkStatus();
}

absl::Status Tape::backward(std::span<const Seed> seeds) {
  for (const Seed& seed : seeds) {
    TILEPIPE_RETURN_IF_ERROR(check_seeded(seed.output));
    TILEPIPE_RETURN_IF_ERROR(detail::check_float_type("the seed", seed.gradient.dtype));
    TILEPIPE_RETURN_IF_ERROR(detail::check_variable("the seed", {seed.gradient}));
    if (with_a_dimension(seed.gradient).shape != with_a_dimension(seed.output.value).shape) {
      return bad_argument("the seed has the shape %s; it must be %s to match its output",
                          to_string(seed.gradient.shape), to_string(seed.output.value.shape));
    }
    const auto holds_it = [&](const Variable& v) { return overlap(*v.gradient, seed.gradient); };
    for (const Step& step : steps_) {
      if (std::ranges::any_of(step.operands.outputs, holds_it)) {
        return bad_argument(
            "the seed overlaps a gradient that the pass clears first; give it memory of its own");
      }
    }
    for (const Seed& other : seeds.first(&seed - seeds.data())) {
      if (overlap(*seed.output.gradient, *other.output.gradient))
        return bad_argument("two seeds are for the same output; give it their sum");
    }
  }
  return replay([&] {
    for (const Seed& seed : seeds)
      TILEPIPE_RETURN_IF_ERROR(detail::copy_floats(seed.gradient, *seed.output.gradient, stream_));
    return absl::OkStatus();
  });
}

absl::Status Tape::backward(const Variable& output, const TensorRef& gradient) {
  const Seed seed{output, gradient};
  return backward(std::span(&seed, 1));
}

absl::Status Tape::backward(const Variable& loss) {
  TILEPIPE_RETURN_IF_ERROR(check_seeded(loss));
  if (std::ranges::any_of(loss.value.shape, [](i64 extent) { return extent != 1; })) {
    return bad_argument("the loss has the shape %s; without a seed it must have one element",
                        to_string(loss.value.shape));
  }
  return replay([&] { return detail::fill_floats(*loss.gradient, 1, stream_); });
}

absl::Status Tape::zero() const {
  for (const DeviceTensor& gradient : gradients_)
    TILEPIPE_RETURN_IF_ERROR(detail::fill_floats(gradient, 0, stream_));
  for (const Step& step : steps_) {
    TILEPIPE_RETURN_IF_ERROR(clear_gradients(step.operands.inputs, stream_));
    TILEPIPE_RETURN_IF_ERROR(clear_gradients(step.operands.outputs, stream_));
  }
  return absl::OkStatus();
}

}  // namespace tilepipe
