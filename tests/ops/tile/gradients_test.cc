// The adjoints against finite differences, and the rules of the tape.
#include <absl/cleanup/cleanup.h>

#include <tilepipe/ops/autodiff/gemm_adjoint.h>
#include <tilepipe/ops/autodiff/tape.h>
#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/ops/scatter/launch.h>

#include "cases.h"
#include "references.h"

namespace tilepipe::testing {
namespace {

// A variable that owns its memory.
struct Owned {
  DeviceTensor value;
  DeviceTensor gradient;

  Owned(const DeviceContext& device, const HostTensor& host, double start = 0,
        DType gradient_type = DType::kF64)
      : value(on(device, host)), gradient(on(device, filled(gradient_type, host.shape(), start))) {}
  operator Variable() const { return {value, gradient}; }  // NOLINT(google-explicit-constructor)
};

double dot(const HostTensor& a, const HostTensor& b) {
  double sum = 0;
  for (i64 i = 0; i < a.size(); ++i) sum += a.get(i) * b.get(i);
  return sum;
}

HostTensor zeros(const Extents& shape, DType type = DType::kF64) { return filled(type, shape, 0); }

const Module& steps() {
  static const Module kModule = test_module("gradients_kernel.h");
  return kModule;
}

DifferentiableKernel load_steps(const DeviceContext& device) {
  return must(DifferentiableKernel::load(steps(), device, "tilepipe::testing::Apply",
                                         "tilepipe::testing::ApplyAdjoint", {.block_dim = 4}));
}

absl::Status apply(Tape& tape, const DeviceContext& device, const DifferentiableKernel& kernel,
                   Step step, const Variable& a, const Variable& b, const Variable& out) {
  StepParams params{};
  params.step = step;
  TILEPIPE_RETURN_IF_ERROR(bind(device, "a", a, params.a));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "b", b, params.b));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "out", out, params.out));
  return tape.launch(kernel, 1, params, {.inputs = {a, b}, .outputs = {out}});
}

// Runs the steps in a chain, each on the result of the last, with the same b.
void check_by_differences(const DeviceContext& device, const std::vector<Step>& chain) {
  const DifferentiableKernel kernel = load_steps(device);
  // Not symmetric, so that a gradient in the wrong triangle shows.
  HostTensor a = normal(DType::kF64, {5, 8}, 1);
  for (i64 i = 0; i < 5; ++i) a.set(i * 9, 5 + a.get(i * 9));
  HostTensor b = normal(DType::kF64, {5, 3}, 2);
  const HostTensor seed = normal(DType::kF64, {5, 8}, 3);
  constexpr double kBefore = 2;

  std::vector<double> got;
  const auto loss = [&](bool with_gradients) {
    Tape tape(device.stream());
    const Owned side(device, b, kBefore);
    std::vector<Owned> links;
    links.emplace_back(device, a, kBefore);
    for (const Step step : chain) {
      links.emplace_back(device, zeros(a.shape()), kBefore);
      REQUIRE_OK(apply(tape, device, kernel, step, links.end()[-2], side, links.back()));
    }
    if (with_gradients) {
      REQUIRE_OK(tape.backward(links.back(), on(device, seed)));
      got = values_in(links[0].gradient);
      for (const double value : values_in(side.gradient)) got.push_back(value);
    }
    return dot(must(links.back().value.download()), seed);
  };
  loss(true);
  size_t next = 0;
  double largest = 0;
  for (HostTensor* input : {&a, &b}) {
    for (i64 i = 0; i < input->size(); ++i, ++next) {
      constexpr double kStep = 1e-5;
      const double at = input->get(i);
      input->set(i, at + kStep);
      const double above = loss(false);
      input->set(i, at - kStep);
      const double slope = (above - loss(false)) / (2 * kStep);
      input->set(i, at);
      largest = std::max(largest, std::abs(slope));
      CHECK_MESSAGE(std::abs(got[next] - kBefore - slope) <= 1e-7 * (1 + std::abs(slope)), "input ",
                    next, " has ", got[next] - kBefore, " for ", slope);
    }
  }
  CHECK_GT(largest, 1e-2);
}

DEVICE_TEST("each tile operation's adjoint adds what finite differences give") {
  for (int step = 0; step <= static_cast<int>(Step::kByUpperFactor); ++step) {
    INFO("step ", step);
    check_by_differences(device, {static_cast<Step>(step)});
  }
}

DEVICE_TEST("a tape replays a chain in reverse, and sums where an input is used twice") {
  check_by_differences(device, {Step::kFactorLower, Step::kByLowerFactor, Step::kMatmul});
}

DEVICE_TEST("elements that tie for a maximum share its gradient") {
  for (const auto& [step, share] : {std::pair{Step::kMax, 1.0 / 25}, {Step::kRowMax, 1.0 / 5}}) {
    const Owned a(device, filled(DType::kF64, {5, 5}, 3));
    const Owned out(device, zeros({5, 5}));
    Tape tape(device.stream());
    REQUIRE_OK(apply(tape, device, load_steps(device), step, a, {a.value}, out));
    REQUIRE_OK(tape.backward(out, on(device, filled(DType::kF16, {5, 5}, 1))));
    CHECK_LE(relative_error(must(a.gradient.download()), filled(DType::kF64, {5, 5}, share)),
             1e-14);
  }
}

DEVICE_TEST("backward passes add up, until the tape clears its gradients") {
  const DifferentiableKernel kernel = load_steps(device);
  const DeviceTensor memory = on(device, filled(DType::kF64, {3}, 2));
  const DeviceTensor spaced = on(device, filled(DType::kF64, {1, 2}, 9));
  Tape tape(device.stream());
  const Variable x = must(tape.track(memory.view().slice(0, 0, 1)));
  const Variable cube{memory.view().slice(0, 1, 2), spaced.view().transposed().slice(0, 0, 1)};
  const Variable loss = must(tape.track({memory.view().slice(0, 2, 3).data, DType::kF64, {}}));
  CHECK_REFUSED(apply(tape, device, kernel, Step::kCube, x, {x.value}, cube),
                "must be [1] to match");
  const Variable fitting{cube.value, TensorRef{spaced.view().data, DType::kF64, {1}, {2}}};
  REQUIRE_OK(apply(tape, device, kernel, Step::kCube, x, {x.value}, fitting));
  REQUIRE_OK(apply(tape, device, kernel, Step::kCube, fitting, {x.value}, loss));
  const auto slope = [&] {
    double value = 0;
    REQUIRE_OK(device.read({reinterpret_cast<u8*>(&value), sizeof value}, x.gradient->data));
    return value;
  };
  for (const int passes : {1, 2}) {
    REQUIRE_OK(tape.backward(loss));
    CHECK_EQ(slope(), passes * 9 * 256);  // Of x^9.
  }
  REQUIRE_OK(tape.zero());
  CHECK_EQ(slope(), 0);
  CHECK(values_in(spaced) == std::vector<double>{0, 9});
  tape.reset();
  CHECK_REFUSED(tape.backward(loss), "none of the tape's 0 launches wrote the output");
}

TEST_CASE("a tape refuses what would give a wrong gradient, and records none of it") {
  const DeviceContext device = simulator();
  const DifferentiableKernel kernel = load_steps(device);
  const Owned x(device, zeros({5, 5}));
  const Owned y(device, zeros({5, 5}));
  const Owned z(device, zeros({5, 5}));
  Tape tape(device.stream());
  const auto cube = [&](const Variable& in, const Variable& out) {
    return apply(tape, device, kernel, Step::kCube, in, {in.value}, out);
  };
  CHECK_REFUSED(cube(x, x), "overlaps an operand of the same launch");
  CHECK_REFUSED(cube(x, {y.value}), "output 0 has no gradient");
  CHECK_REFUSED(cube({x.value, x.value}, y), "the gradient of a overlaps a");
  CHECK_REFUSED(cube({x.value, must(device.allocate(DType::kF32, {5, 5}))}, y), "it must be f64");
  REQUIRE_OK(cube(x, y));
  CHECK_REFUSED(cube(y, x), "overlaps an operand of an earlier launch");
  CHECK_REFUSED(cube(x, {z.value, y.gradient}), "overlaps an operand of an earlier launch");
  CHECK_EQ(tape.size(), 1);

  CHECK_REFUSED(tape.backward(y), "without a seed it must have one element");
  CHECK_REFUSED(tape.backward(x, z.value), "wrote the output");
  CHECK_REFUSED(tape.backward(y, z.value.view().slice(0, 0, 2)), "it must be [5, 5]");
  CHECK_REFUSED(tape.backward(y, y.gradient), "the seed overlaps a gradient");
  CHECK_REFUSED(tape.backward(std::vector<Seed>{{y, z.value}, {y, z.value}}), "two seeds");
  CHECK_REFUSED(tape.track(must(device.allocate(DType::kI32, {4}))), "only a float has a gradient");
}

TEST_CASE("with enable_backward off no adjoint is built, and a missing one is an error") {
  const DeviceContext device = simulator();
  Module module = Module::built_in("copy", R"(
    #include <tilepipe/ops/autodiff/device/adjoints.h>
    using namespace tilepipe;
    struct Copy {
      struct Params { GlobalVariable<const double> a, b; GlobalVariable<double> out; u8 step; };
      TILEPIPE_DEVICE static void item(const Params&, i64) {}
    };
    struct Insists : Copy { static constexpr bool kEnableBackward = true; };
    struct CopyAdjoint {
      using Params = Copy::Params;
      TILEPIPE_DEVICE static void item(const Params& p, i64) {
        BlockTile<double, 1, 1> d;
        tile_store_adjoint(p.out, d);
        tile_load_adjoint(p.a, d);
      }
    };)");
  REQUIRE_OK(set_module_options({.enable_backward = false}, module));
  const auto load = [&](const char* forward, const char* adjoint) {
    return must(DifferentiableKernel::load(module, device, forward, adjoint));
  };
  CHECK_REFUSED(load("Copy", "CopyAdjoint").adjoint(), "Copy has enable_backward off");
  CHECK_REFUSED(module.kernel(device, "CopyAdjoint"), "An adjoint needs enable_backward");

  const Owned x(device, zeros({1}), 5);
  const Owned y(device, zeros({1}), 5);
  Tape tape(device.stream());
  const auto pass_through = [&](const DifferentiableKernel& kernel) {
    tape.reset();
    REQUIRE_OK(apply(tape, device, kernel, Step::kCube, x, x, y));
    return tape.backward(y);
  };
  CHECK_REFUSED(pass_through(load("Insists", "")), "Insists has no adjoint");
  CHECK_EQ(values_in(y.gradient)[0], 5);
  REQUIRE_OK(pass_through(load("Copy", "CopyAdjoint")));
  CHECK_EQ(values_in(x.gradient)[0], 5);
  CHECK(tape.warnings() ==
        std::vector<std::string>{"Copy has enable_backward off, so no gradient passes through it"});
  REQUIRE_OK(pass_through(load("Insists", "CopyAdjoint")));
  CHECK_EQ(values_in(x.gradient)[0], 6);
  CHECK(tape.warnings().empty());
}

TEST_CASE("an adjoint that sums over blocks obeys its module's deterministic mode") {
  // Each block stores a copy of x, so the gradient of x is a sum over the blocks.
  struct Params {
    GlobalVariable<float> y;
    Accumulator<float> d_x;
  };
  Module module = Module::built_in("broadcast", R"(
    #include <tilepipe/ops/autodiff/device/adjoints.h>
    #include <tilepipe/ops/scatter/device/atomics.h>
    using namespace tilepipe;
    struct Broadcast {
      struct Params { GlobalVariable<float> y; Accumulator<float> d_x; };
      TILEPIPE_DEVICE static void item(const Params&, i64) {}
    };
    struct BroadcastAdjoint {
      using Params = Broadcast::Params;
      struct Smem {};
      TILEPIPE_DEVICE static void block_item(const Params& p, i64 row, Smem&) {
        BlockTile<float, 1, 1> d;
        tile_store_adjoint(p.y, d, {static_cast<int>(row), 0});
        tile_for_each(d, [&](Coord at, float value) { p.d_x.add(row, at.col, value); });
      }
    };)");
  REQUIRE_OK(
      set_module_options({.deterministic = DeterministicMode::kGpuToGpu, .block_dim = 32}, module));
  for (const u64 schedule : {1, 2, 3}) {
    const DeviceContext device = simulator({.sms = 4, .seed = schedule});
    const Owned x(device, zeros({1}, DType::kF32), 0.5, DType::kF32);
    const Owned y(device, zeros({4, 1}, DType::kF32), 0, DType::kF32);
    Params params{};
    REQUIRE_OK(bind(device, "y", y, params.y));
    Tape tape(device.stream());
    REQUIRE_OK(tape.launch_with(
        must(DifferentiableKernel::load(module, device, "Broadcast", "BroadcastAdjoint")),
        {.inputs = {x}, .outputs = {y}},
        [&](const Kernel& kernel, const Stream& stream) {
          return kernel.launch_items(stream, 4, params);
        },
        [params, d_x = x.gradient.view()](const Kernel& kernel, const Stream& stream) {
          return launch_with_atomics(kernel, stream, 4, params, {{"d_x", d_x, params.d_x}});
        }));
    REQUIRE_OK(tape.backward(y, on(device, tensor_of({4, 1}, {0x1p24, 1, 1, -0x1p24}))));
    // In order the ones are lost, and only then is the old value added. Atomics would lose that.
    CHECK_EQ(values_in(x.gradient)[0], 0.5);
  }
}

// Small whole numbers, so that every product and sum is exact.
HostTensor whole_numbers(DType type, const Extents& shape, u64 seed) {
  HostTensor tensor = normal(type, shape, seed);
  for (i64 i = 0; i < tensor.size(); ++i) tensor.set(i, std::round(2 * tensor.get(i)));
  return tensor;
}

DEVICE_TEST("the GEMM's adjoint adds what finite differences give, in a batch too") {
  constexpr float kAlpha = 0.5;
  for (const Extents& batch : {Extents{}, Extents{2}}) {
    const auto batched = [&](i64 rows, i64 cols) {
      Extents shape = batch;
      shape.insert(shape.end(), {rows, cols});
      return shape;
    };
    const std::array inputs{whole_numbers(DType::kBf16, batched(40, 24), 1),
                            whole_numbers(DType::kBf16, {16, 24}, 2)};
    const HostTensor seed = whole_numbers(DType::kF32, batched(40, 16), 3);
    const std::array variables{Owned(device, inputs[0], 3, DType::kF32),
                               Owned(device, inputs[1], 3, DType::kF32)};
    const Owned d(device, zeros(seed.shape(), DType::kF32), 3, DType::kF32);
    Tape tape(device.stream());
    REQUIRE_OK(tape.gemm(variables[0], variables[1], d, kAlpha));
    const double loss = dot(must(d.value.download()), seed);
    REQUIRE_OK(tape.backward(d, on(device, seed)));

    for (u64 trial = 0; trial < 6; ++trial) {
      const size_t moved = trial % 2;
      const HostTensor way = whole_numbers(DType::kBf16, inputs[moved].shape(), 10 + trial);
      HostTensor shifted = copy_of(inputs[moved].view());
      HostTensor gradient = must(variables[moved].gradient.download());
      for (i64 i = 0; i < way.size(); ++i) {
        shifted.set(i, shifted.get(i) + way.get(i));
        gradient.set(i, gradient.get(i) - 3);
      }
      const DeviceTensor other = on(device, shifted);
      REQUIRE_OK(gemm(moved == 0 ? other : variables[0].value,
                      moved == 1 ? other : variables[1].value, d.value, device.stream(),
                      {.epilogue = {.alpha = kAlpha}}));
      const double change = dot(must(d.value.download()), seed) - loss;
      CHECK_NE(change, 0);
      CHECK_EQ(dot(gradient, way), change);
    }
  }
}

TEST_CASE("the GEMM's adjoint checks its arguments, and follows the global enable_backward") {
  const DeviceContext device = simulator();
  const Owned a(device, zeros({40, 24}, DType::kBf16), 0, DType::kF32);
  const Owned b(device, zeros({16, 24}, DType::kBf16), 0, DType::kF32);
  const Owned d(device, zeros({40, 16}, DType::kF32), 0, DType::kBf16);
  const Stream stream = device.stream();
  CHECK_REFUSED(gemm_adjoint(a, b, d.value, stream), "the gradient of d is f32; it must be bf16");
  CHECK_REFUSED(gemm_adjoint(b, a, d.gradient, stream), "it must be [40, 24] to fit the product");
  CHECK_REFUSED(gemm_adjoint({a.value, b.gradient}, b, d.gradient, stream), "to match its value");

  REQUIRE_OK(set_global_config({.enable_backward = false}));
  const absl::Cleanup restore = [] { set_global_config({.enable_backward = true}).IgnoreError(); };
  CHECK_REFUSED(gemm_adjoint(a, b, d.gradient, stream), "enable_backward off");
  Tape tape(stream);
  REQUIRE_OK(tape.gemm(a, b, d));
  REQUIRE_OK(tape.backward(d, d.value));
  CHECK_EQ(tape.warnings().size(), 1);
}

}  // namespace
}  // namespace tilepipe::testing
