#include <cmath>

#include "../example.h"
#include "kernel.h"
#include "unfused.h"

namespace {

// `weights` has the gate's rows, and then as many of the other product.
absl::Status fused(const Stream& stream, const TensorRef& x, const TensorRef& weights,
                   const TensorRef& h) {
  const DeviceContext& device = stream.device();
  GatedMlp::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "x", x, p.x));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "gate", weights.slice(0, 0, h.cols()), p.gate));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "up", weights.slice(0, h.cols(), weights.rows()), p.up));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "h", h, p.h));
  p.schedule = GatedMlp::Tiles::over(p.h.rows, p.h.cols);
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<GatedMlp>(device));
  return kernel.launch(stream, kernel.persistent_blocks(p.schedule.count()), p);
}

absl::Status check_both(const DeviceContext& device, i64 m, i64 n, i64 k) {
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix x, random_matrix(device, DType::kBf16, {m, k}, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix weights,
                            random_matrix(device, DType::kBf16, {2 * n, k}, 2));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor h, device.allocate(DType::kBf16, {m, n}));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor products, reference_gemm(x.host, weights.host));
  const auto expected = [&](i64 i) {
    const double gate = products.get(i / n * 2 * n + i % n);
    return gate / (1 + std::exp(-gate)) * products.get(i / n * 2 * n + n + i % n);
  };
  TILEPIPE_RETURN_IF_ERROR(fused(device.stream(), x.device, weights.device, h));
  TILEPIPE_RETURN_IF_ERROR(check_each(h, 0x1p-8, expected));

  TILEPIPE_ASSIGN_OR_RETURN(products, products.converted(DType::kBf16));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor stored, device.upload(products));
  TILEPIPE_RETURN_IF_ERROR(activate(device.stream(), stored, h));
  return check_each(h, 0x1p-8, expected);
}

}  // namespace

int main(int argc, char** argv) {
  return run_example(argc, argv, [](const DeviceContext& device) -> absl::Status {
    TILEPIPE_RETURN_IF_ERROR(check_both(device, 300, 392, 200));
    return device.info().simulated ? absl::OkStatus()
                                   : time_beside_unfused(device, fused, 4096, 14336, 4096);
  });
}
