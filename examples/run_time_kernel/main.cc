// A kernel that is compiled at run time: a polynomial whose degree the program chooses as it runs,
// with options for its module and for one build of it.
#include <tilepipe/runtime/module/module.h>

#include "../example.h"

using namespace tilepipe;

namespace {

constexpr const char* kSource = R"(
#include <tilepipe/runtime/isa/memory.h>
using namespace tilepipe;

// y = 1 + x + x^2 / 2! + ... + x^Degree / Degree!
template <int Degree> struct Taylor {
  struct Params {
    GlobalPtr<const float> x;
    GlobalPtr<float> y;
  };

  TILEPIPE_DEVICE static void item(const Params& p, i64 i) {
    const float x = (p.x + i).load();
    float sum = 1;
    for_range<Degree>([&](int step) { sum = 1 + sum * x / float(Degree - step); });
    (p.y + i).store(sum);
  }
};)";

struct Params {
  const void* x;
  void* y;
};

double taylor(int degree, double x) {
  double sum = 1;
  for (int n = degree; n > 0; --n) sum = 1 + sum * x / n;
  return sum;
}

absl::Status run(const DeviceContext& device) {
  constexpr i64 kCount = 1000;
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix x, random_matrix(device, DType::kF32, {1, kCount}, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor y, device.allocate(DType::kF32, {1, kCount}));
  const Params params{x.device.view().data, y.view().data};

  Module module("taylor.h", kSource);
  TILEPIPE_RETURN_IF_ERROR(set_module_options({.fast_math = true, .block_dim = 128}, module));
  // As a command line or a file would give them.
  TILEPIPE_RETURN_IF_ERROR(set_module_options({{"max_unroll", "8"}, {"lineinfo", "true"}}, module));
  absl::PrintF("refused: %s\n", set_module_options({{"block_dim", "2000"}}, module).message());

  for (const int degree : {4, 12}) {
    // The short one is lean, with a thread to an item. The long one loops, in two blocks.
    const bool loops = degree > 8;
    const std::string type = absl::StrFormat("Taylor<%d>", degree);
    TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                              module.kernel(device, type, {.default_grid_stride = loops}));
    TILEPIPE_RETURN_IF_ERROR(kernel.launch_items(device.stream(), kCount, params, loops ? 2 : 0));
    absl::PrintF("%s, ", kernel.name());
    TILEPIPE_RETURN_IF_ERROR(
        check_each(y, 0x1p-20, [&](i64 i) { return taylor(degree, x.host.get(i)); }));
  }
  const CacheStatistics cache = cache_statistics();
  absl::PrintF("%d kernels compiled, %d found in the cache\n", cache.misses, cache.hits);
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) { return run_example(argc, argv, run); }
