#include "../example.h"
#include "../timing/compare.h"
#include "kernel.h"

namespace {

absl::Status convolve(const Stream& stream, const TensorRef& x, const TensorRef& filters,
                      const TensorRef& y) {
  const DeviceContext& device = stream.device();
  Convolution::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "x", x, p.x));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "filters", filters, p.filters));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "y", y, p.y));
  p.down = ceil_div(p.x.shape[1], Convolution::kSide);
  p.across = ceil_div(p.x.shape[2], Convolution::kSide);
  p.schedule = Convolution::Tiles::over(p.x.shape[0] * p.down * p.across, p.filters.shape[0]);
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<Convolution>(device));
  return kernel.launch(stream, kernel.persistent_blocks(p.schedule.count()), p);
}

absl::Status run(const DeviceContext& device, const Extents& shape, i64 count, bool timed) {
  const i64 height = shape[1];
  const i64 width = shape[2];
  const i64 channels = shape[3];
  TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device.create_stream());
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix x, random_matrix(device, DType::kBf16, shape, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix filters,
                            random_matrix(device, DType::kBf16, {count, 9, channels}, 2));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor y,
                            device.allocate(DType::kBf16, {shape[0], height, width, count}));
  const auto work = [&] { return convolve(stream, x.device, filters.device, y); };
  const std::string title =
      absl::StrFormat("convolution %s by %d filters", to_string(shape), count);
  if (timed)
    return timing::compare(stream, title, work, "cuDNN",
                           timing::cudnn_convolution(stream, x.device, filters.device, y));

  absl::PrintF("%s: ", title);
  TILEPIPE_RETURN_IF_ERROR(work());
  const std::vector<double> pixels = doubles_of(x.host);
  const std::vector<double> weights = doubles_of(filters.host);
  return check_each(y, 0x1p-8, [&](i64 index) {
    const i64 pixel = index / count;
    double sum = 0;
    for (i64 tap = 0; tap < 9; ++tap) {
      const i64 row = pixel / width % height + tap / 3 - 1;
      const i64 col = pixel % width + tap % 3 - 1;
      if (row < 0 || row >= height || col < 0 || col >= width) continue;
      const i64 from = (pixel / width / height * height + row) * width + col;
      sum +=
          dot(&pixels[from * channels], &weights[(index % count * 9 + tap) * channels], channels);
    }
    return sum;
  });
}

}  // namespace

int main(int argc, char** argv) {
  return run_example(argc, argv, [](const DeviceContext& device) -> absl::Status {
    TILEPIPE_RETURN_IF_ERROR(run(device, {1, 1, 1, 8}, 8, false));
    TILEPIPE_RETURN_IF_ERROR(run(device, {2, 19, 13, 72}, 136, false));
    return device.info().simulated ? absl::OkStatus() : run(device, {64, 64, 64, 256}, 256, true);
  });
}
