#include "../example.h"
#include "kernel.h"
#include "sm100.h"
#include "sm120.h"

namespace {

template <class K> absl::Status run(const DeviceContext& device) {
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix a, random_matrix(device, DType::kBf16, {300, 200}, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix b, random_matrix(device, DType::kBf16, {520, 200}, 2));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor d, device.allocate(DType::kBf16, {300, 520}));
  typename K::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "a", a.device, p.a));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "b", b.device, p.b));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "d", d, p.d));
  p.schedule = K::Tiles::over(p.d.rows, p.d.cols);
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<K>(device));
  const int blocks = kernel.persistent_blocks(p.schedule.count());
  TILEPIPE_RETURN_IF_ERROR(kernel.launch(device.stream(), blocks, p));
  return check(d, 0x1p-8, reference_gemm(a.host, b.host));
}

}  // namespace

int main(int argc, char** argv) {
  return run_example(argc, argv, [](const DeviceContext& device) {
    if (device.info().arch == "sm_100a") return run<SmallGemmSm100>(device);
    if (device.info().arch == "sm_120a") return run<SmallGemmSm120>(device);
    return run<SmallGemm>(device);
  });
}
