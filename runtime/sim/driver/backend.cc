// A `ptx:` device: the GPU's own backend, over the simulated driver.
#include <tilepipe/runtime/device/detail/gpu_backend.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/sim/driver/card.h>

namespace tilepipe::sim::driver {
namespace {

// A base class, so that the card outlives all that the backend made on it.
struct CardOwner {
  std::shared_ptr<Card> card;
};

class PtxBackend final : private CardOwner, public detail::GpuBackend {
 public:
  PtxBackend(std::shared_ptr<Card> own, const DeviceOptions& options)
      : CardOwner{std::move(own)},
        GpuBackend(simulated_driver(), options,
                   {.name = {}, .arch = {}, .simulated = true, .ptx = true}) {}

  // An image with no PTX stands in for a library that has only machine code, as CUB's sort does.
  absl::StatusOr<detail::LoadedKernel> load(const detail::KernelImage& image) override {
    if (image.cubin.empty()) return load_host_kernel(image, card->gpu.architecture(), info().sms);
    TILEPIPE_ASSIGN_OR_RETURN(detail::LoadedKernel kernel, GpuBackend::load(image));
    const std::lock_guard lock(card->mutex);
    Function& function = *card->functions[static_cast<CUfunction>(kernel.code.get())];
    function.name = image.name;
    function.foreign = false;
    return kernel;
  }

  absl::Status launch(void* stream, const detail::LoadedKernel& kernel, detail::Grid grid,
                      std::span<const u8> params) override {
    if (kernel.simulated == nullptr) return GpuBackend::launch(stream, kernel, grid, params);
    TILEPIPE_ASSIGN_OR_RETURN(Launch launch, host_launch(kernel, grid, params));
    const Current current(*this);
    const CUresult result = in_context([&](Card& own) {
      require(
          own.gpu.launch(own.stream_for_work(static_cast<CUstream>(stream)), std::move(launch)));
    });
    return simulated_driver().status_of(result, "a launch");
  }

  std::vector<Timeline> take_timelines() override {
    if (info().probed) return GpuBackend::take_timelines();
    const std::lock_guard lock(card->mutex);
    return card->gpu.take_timelines();
  }

  std::vector<Profile> take_profiles() override {
    const std::lock_guard lock(card->mutex);
    return card->gpu.take_profiles();
  }

  ReportList take_reports() override {
    const std::lock_guard lock(card->mutex);
    return card->gpu.take_reports();
  }
};

}  // namespace
}  // namespace tilepipe::sim::driver

namespace tilepipe::detail {

absl::StatusOr<std::shared_ptr<Backend>> open_interpreter(const Architecture& architecture,
                                                          const DeviceOptions& options) {
  TILEPIPE_RETURN_IF_ERROR(sim::Gpu::check(options));
  // The machine traces a kernel as it is. Only in debug mode does the kernel trace itself.
  DeviceOptions of_machine = options;
  DeviceOptions of_backend = options;
  (options.debug ? of_machine : of_backend).trace = false;
  std::shared_ptr<sim::driver::Card> card = sim::driver::Card::install(architecture, of_machine);
  of_backend.ordinal = card->ordinal;
  const auto backend = std::make_shared<sim::driver::PtxBackend>(std::move(card), of_backend);
  TILEPIPE_RETURN_IF_ERROR(backend->open());
  return std::shared_ptr<Backend>(backend);
}

}  // namespace tilepipe::detail
