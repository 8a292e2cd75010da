// Fits w to x * w = targets by gradient descent, with the gradients from a tape.
#include <tilepipe/ops/autodiff/tape.h>

#include "../example.h"
#include "kernel.h"

namespace {

constexpr int kSteps = 30;

// At the best fit, x^T * x * w = x^T * targets.
absl::Status check_fit(const HostTensor& x, const HostTensor& targets, const HostTensor& w) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor left, HostTensor::zeros(DType::kF64, {kFeatures}));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor right, HostTensor::zeros(DType::kF64, {kFeatures}));
  for (i64 i = 0; i < x.size(); ++i) {
    const i64 sample = i / kFeatures;
    const i64 feature = i % kFeatures;
    for (i64 j = 0; j < kFeatures; ++j)
      left.set(feature, left.get(feature) + x.get(i) * x.get(sample * kFeatures + j) * w.get(j));
    right.set(feature, right.get(feature) + x.get(i) * targets.get(sample));
  }
  constexpr double kBound = 1e-5;
  const double error = relative_error(left, right);
  absl::PrintF("error in the normal equations: %.2e (bound %.2e)\n", error, kBound);
  return error <= kBound ? absl::OkStatus() : absl::AbortedError("the fit is wrong");
}

absl::Status run(const DeviceContext& device) {
  const Stream stream = device.stream();
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix x,
                            random_matrix(device, DType::kF32, {kSamples, kFeatures}, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix targets,
                            random_matrix(device, DType::kF32, {kSamples, 1}, 2));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix weights,
                            random_matrix(device, DType::kF32, {kFeatures, 1}, 3));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor outputs,
                            device.allocate(DType::kF32, {kSamples, 1}));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor mean, device.allocate(DType::kF32, {1}));

  Tape tape(stream);
  const Variable inputs{x.device};  // A constant.
  TILEPIPE_ASSIGN_OR_RETURN(const Variable w, tape.track(weights.device));
  TILEPIPE_ASSIGN_OR_RETURN(const Variable y, tape.track(outputs));
  TILEPIPE_ASSIGN_OR_RETURN(const Variable loss, tape.track(mean));
  Predict::Params predicting{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "x", inputs, predicting.x));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "w", w, predicting.w));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "y", y, predicting.y));
  MeanSquare::Params scoring{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "y", y, scoring.y));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "targets", targets.device, scoring.targets));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "loss", loss, scoring.loss));
  Descend::Params descending{.w = {}, .rate = 0.4F};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "w", w, descending.w));

  TILEPIPE_ASSIGN_OR_RETURN(Module module, Module::from_file(kernel_file(KERNEL_FILE)));
  // Products this small are not worth the seconds that libmathdx takes to generate each.
  TILEPIPE_RETURN_IF_ERROR(
      set_module_options({.enable_mathdx_gemm = false, .block_dim = 64}, module));
  TILEPIPE_ASSIGN_OR_RETURN(
      const auto predict, DifferentiableKernel::load(module, device, "Predict", "PredictAdjoint"));
  TILEPIPE_ASSIGN_OR_RETURN(
      const auto score,
      DifferentiableKernel::load(module, device, "MeanSquare", "MeanSquareAdjoint"));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel descend, module.kernel(device, "Descend"));

  for (int step = 0; step <= kSteps; ++step) {
    TILEPIPE_RETURN_IF_ERROR(
        tape.launch(predict, 1, predicting, {.inputs = {inputs, w}, .outputs = {y}}));
    TILEPIPE_RETURN_IF_ERROR(tape.launch(score, 1, scoring, {.inputs = {y}, .outputs = {loss}}));
    TILEPIPE_RETURN_IF_ERROR(tape.backward(loss));
    TILEPIPE_RETURN_IF_ERROR(descend.launch_items(stream, kFeatures, descending));
    TILEPIPE_RETURN_IF_ERROR(tape.zero());
    tape.reset();
    if (step % 10 != 0) continue;
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor now, mean.download());
    absl::PrintF("step %2d: loss %.6f\n", step, now.get(0));
  }
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor fitted, weights.device.download());
  return check_fit(x.host, targets.host, fitted);
}

}  // namespace

int main(int argc, char** argv) { return run_example(argc, argv, run); }
