#include "../example.h"
#include "kernel.h"

int main(int argc, char** argv) {
  return run_example(argc, argv, [](const DeviceContext& device) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const Matrix x, random_matrix(device, DType::kF32, {100, 300}, 1));
    TILEPIPE_ASSIGN_OR_RETURN(const Matrix b, random_matrix(device, DType::kF32, {100, 300}, 2));
    TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor y, device.allocate(DType::kF32, {100, 300}));
    Add::Params p{};
    TILEPIPE_RETURN_IF_ERROR(bind(device, "x", x.device, p.x));
    TILEPIPE_RETURN_IF_ERROR(bind(device, "b", b.device, p.b));
    TILEPIPE_RETURN_IF_ERROR(bind(device, "y", y, p.y));
    TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<Add>(device));
    TILEPIPE_RETURN_IF_ERROR(kernel.launch(device.stream(), ceil_div(300, Add::Tile::kCols), p));
    return check_each(y, 0x1p-24, [&](i64 i) { return x.host.get(i) + b.host.get(i); });
  });
}
