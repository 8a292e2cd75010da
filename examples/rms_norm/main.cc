#include <cmath>
#include <vector>

#include "../example.h"
#include "../timing/compare.h"
#include "kernel.h"

namespace {

constexpr float kEpsilon = 1e-6F;
constexpr i64 kMostCheckedRows = 1024;

absl::Status normalise(const Stream& stream, const TensorRef& x, const TensorRef& weight,
                       const TensorRef& y) {
  if (x.cols() > RmsNorm::kMaxCols)
    return bad_argument("x has %d columns; the limit is %d", x.cols(), RmsNorm::kMaxCols);
  const DeviceContext& device = stream.device();
  RmsNorm::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "x", x, p.x));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "y", y, p.y));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "weight", weight, p.weight));
  p.schedule = RmsNorm::Tiles::over(p.x.rows, p.x.cols);
  p.epsilon = kEpsilon;
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<RmsNorm>(device));
  return kernel.launch(stream, kernel.persistent_blocks(p.schedule.count()), p);
}

absl::Status run(const DeviceContext& device, i64 rows, i64 cols, bool timed) {
  TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device.create_stream());
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix x, random_matrix(device, DType::kBf16, {rows, cols}, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix weight, random_matrix(device, DType::kBf16, {cols}, 2));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor y, device.allocate(DType::kBf16, {rows, cols}));
  const auto work = [&] { return normalise(stream, x.device, weight.device, y); };
  TILEPIPE_RETURN_IF_ERROR(work());
  // A large result is checked in its last rows.
  const i64 first = std::max<i64>(rows - kMostCheckedRows, 0);
  std::vector<double> squares(rows);
  for (i64 i = first * cols; i < rows * cols; ++i)
    squares[i / cols] += x.host.get(i) * x.host.get(i);
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor last,
                            device.allocate(DType::kBf16, {rows - first, cols}));
  TILEPIPE_RETURN_IF_ERROR(
      stream.copy(last.view().data, y.view().slice(0, first, rows).data, last.buffer().size()));
  TILEPIPE_RETURN_IF_ERROR(check_each(last, 0x1p-8, [&](i64 index) {
    const i64 i = first * cols + index;
    return x.host.get(i) / std::sqrt(squares[i / cols] / static_cast<double>(cols) + kEpsilon) *
           weight.host.get(i % cols);
  }));
  if (!timed) return absl::OkStatus();
  return timing::compare(stream, absl::StrFormat("RMSNorm %dx%d", rows, cols), work, "a copy", [&] {
    return stream.copy(y.view().data, x.device.view().data, y.buffer().size());
  });
}

}  // namespace

int main(int argc, char** argv) {
  return run_example(argc, argv, [](const DeviceContext& device) -> absl::Status {
    TILEPIPE_RETURN_IF_ERROR(run(device, 7, 1000, false));
    return device.info().simulated ? run(device, 101, 4096, false) : run(device, 32768, 4096, true);
  });
}
