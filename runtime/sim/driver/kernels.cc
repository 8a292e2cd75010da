// Modules of PTX, and launches.
#include <algorithm>
#include <charconv>
#include <cstring>
#include <limits>
#include <span>

#include <absl/cleanup/cleanup.h>

#include <tilepipe/runtime/sim/driver/card.h>
#include <tilepipe/runtime/sim/ptx/body.h>

namespace tilepipe::sim::driver {
namespace {

using ptx::Extent3;

constexpr int kDefaultSharedBytes = 48 * 1024;  // Until a function asks for more.
constexpr u32 kMaxParamBytes = 32764;
constexpr Extent3 kMaxGrid{std::numeric_limits<int>::max(), 65535, 65535};
constexpr Extent3 kMaxBlock{1024, 1024, 64};
constexpr Extent3 kMaxCluster{kMaxClusterBlocks, kMaxClusterBlocks, kMaxClusterBlocks};

// A target such as sm_90a is for that card alone, and one with no suffix for later cards too.
bool runs_on(std::string_view target, const detail::Architecture& architecture) {
  int number = 0;
  const char* const suffix =
      std::from_chars(target.begin() + std::min<size_t>(3, target.size()), target.end(), number)
          .ptr;
  return suffix == target.end() ? number <= 10 * architecture.major
                                : number == 10 * architecture.major;
}

void free_globals(Card& card, const ptx::Globals& globals) {
  for (const auto& [name, address] : globals.addresses) card.gpu.free(bit_cast<void*>(address));
}

std::shared_ptr<const ptx::Globals> place_globals(Card& card, const ptx::Syntax& syntax) {
  const auto globals = std::make_shared<ptx::Globals>();
  absl::Cleanup undo = [&] { free_globals(card, *globals); };
  for (const auto& [name, variable] : syntax.variables) {
    if (variable.external ||
        (variable.space != ptx::Space::kGlobal && variable.space != ptx::Space::kConstant))
      continue;
    const absl::StatusOr<void*> pointer = card.gpu.allocate(std::max<u64>(variable.bytes, 1));
    require(pointer.status());
    globals->addresses[name] = bit_cast<u64>(*pointer);
  }
  for (const auto& [name, address] : globals->addresses) {
    const absl::StatusOr<std::vector<u8>> bytes =
        ptx::initial_bytes(syntax.variables.at(name), globals->addresses);
    require(bytes.status(), CUDA_ERROR_NOT_SUPPORTED);
    if (!bytes->empty()) require(card.gpu.initialise(bit_cast<void*>(address), *bytes));
    globals->initial[address].assign(bytes->begin(), bytes->end());
  }
  std::move(undo).Cancel();
  return globals;
}

CUmodule load_module(Card& card, const char* image) {
  card.refuse_if_unsafe("loading a module");
  if (std::string_view(image).starts_with("\177ELF"))
    refuse(CUDA_ERROR_NO_BINARY_FOR_GPU,
           "the image is machine code, and this device runs only PTX");
  const absl::StatusOr<std::shared_ptr<const ptx::Syntax>> syntax = ptx::parse(image);
  require(syntax.status(), CUDA_ERROR_INVALID_PTX);
  if (!runs_on((*syntax)->target, card.gpu.architecture())) {
    refuse(CUDA_ERROR_NO_BINARY_FOR_GPU, "the PTX is for %s, and this device is %s",
           std::string((*syntax)->target), card.gpu.architecture().target);
  }
  return card.modules.add(std::make_shared<Module>(Module{*syntax, place_globals(card, **syntax)}));
}

CUfunction find_function(Card& card, Module& module, const std::string& name) {
  if (const auto known = module.functions.find(name); known != module.functions.end())
    return known->second;
  const auto found = module.syntax->functions.find(name);
  if (found == module.syntax->functions.end() || !found->second.is_entry ||
      found->second.scopes.empty())
    refuse(CUDA_ERROR_NOT_FOUND, "the module has no kernel %s", name);
  const auto program = ptx::decode(module.syntax, module.globals, found->second);
  require(program.status(), CUDA_ERROR_INVALID_PTX);
  const auto spare_bytes = kDefaultSharedBytes - static_cast<int>((*program)->static_shared_bytes);
  if (spare_bytes < 0 || (*program)->params_bytes > kMaxParamBytes)
    refuse(CUDA_ERROR_INVALID_PTX,
           "%s has over 48 KiB of static shared memory, or 32764 bytes of params", name);
  return module.functions[name] =
             card.functions.add(std::make_shared<Function>(Function{name, *program, spare_bytes}));
}

i64 count_of(const Extent3& extent) { return i64{extent[0]} * extent[1] * extent[2]; }

std::optional<Extent3> directive(const Function& function, std::string_view name) {
  const auto found = function.program->entry->directives.find(name);
  if (found == function.program->entry->directives.end()) return std::nullopt;
  Extent3 extent{1, 1, 1};
  std::copy_n(found->second.begin(), std::min(found->second.size(), extent.size()), extent.begin());
  return extent;
}

void require_within(const char* what, const Extent3& extent, const Extent3& most) {
  for (size_t axis = 0; axis < extent.size(); ++axis) {
    if (extent[axis] < 1 || extent[axis] > most[axis])
      refuse(CUDA_ERROR_INVALID_VALUE, "the %s is %d along %c; it must be from 1 to %d", what,
             extent[axis], "xyz"[axis], most[axis]);
  }
}

void check_shape(const Function& function, const ptx::LaunchShape& shape) {
  require_within("grid", shape.grid, kMaxGrid);
  require_within("block", shape.block, kMaxBlock);
  require_within("cluster", shape.cluster, kMaxCluster);
  if (count_of(shape.block) > count_of(directive(function, "maxntid").value_or(shape.block)) ||
      shape.block != directive(function, "reqntid").value_or(shape.block))
    refuse(CUDA_ERROR_INVALID_VALUE, "%s was not compiled for a block of %d threads", function.name,
           count_of(shape.block));
  if (std::cmp_greater(shape.dynamic_shared_bytes, function.max_dynamic_shared_bytes)) {
    refuse(
        CUDA_ERROR_INVALID_VALUE,
        "the launch has %d bytes of dynamic shared memory, and its function's attribute allows %d",
        shape.dynamic_shared_bytes, function.max_dynamic_shared_bytes);
  }
  const auto divides = [](u32 blocks, u32 cluster) { return blocks % cluster == 0; };
  if (!std::ranges::equal(shape.grid, shape.cluster, divides) ||
      shape.cluster != directive(function, "reqnctapercluster").value_or(shape.cluster))
    refuse(CUDA_ERROR_INVALID_CLUSTER_SIZE,
           "the cluster must divide the grid, and be the one that %s requires", function.name);
}

// All but its params.
Launch describe_launch(const Card& card, const Function& function, const CUlaunchConfig& config) {
  ptx::LaunchShape shape{{config.gridDimX, config.gridDimY, config.gridDimZ},
                         {config.blockDimX, config.blockDimY, config.blockDimZ},
                         directive(function, "reqnctapercluster").value_or(Extent3{1, 1, 1}),
                         config.sharedMemBytes};
  bool overlaps = false;
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      shape.cluster = bit_cast<Extent3>(attribute.value.clusterDim);
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      overlaps = attribute.value.programmaticStreamSerializationAllowed != 0;
    } else {
      refuse(CUDA_ERROR_NOT_SUPPORTED, "the launch attribute %d is not modelled",
             static_cast<int>(attribute.id));
    }
  }
  check_shape(function, shape);
  const absl::StatusOr<int> blocks = count_blocks(bit_cast<detail::Grid>(shape.grid));
  require(blocks.status(), CUDA_ERROR_NOT_SUPPORTED);
  Launch launch{
      .name = function.name,
      .shape = {static_cast<int>(count_of(shape.block)), static_cast<int>(count_of(shape.cluster)),
                static_cast<int>(directive(function, "minnctapersm").value_or(Extent3{1})[0]),
                overlaps},
      .smem_bytes =
          static_cast<int>(function.program->static_shared_bytes + shape.dynamic_shared_bytes),
      .blocks = *blocks,
      .make_body = [program = function.program, shape] { return ptx::make_body(program, shape); },
      .foreign = function.foreign};
  require(
      detail::validate(launch.name, {launch.shape, launch.smem_bytes}, card.gpu.architecture()));
  return launch;
}

int resident_clusters(const Card& card, const Launch& launch) {
  return card.gpu.options().sms *
         blocks_per_sm(launch.shape, launch.smem_bytes, card.gpu.architecture()) /
         launch.shape.cluster;
}

CUresult launch_kernel(const CUlaunchConfig* config, CUfunction handle, void** arguments,
                       void** extra) {
  return in_context([&](Card& card) {
    const Function& function = *card.functions[handle];
    Launch launch = describe_launch(card, function, *config);
    if (resident_clusters(card, launch) == 0)
      refuse(CUDA_ERROR_INVALID_CLUSTER_SIZE, "the SMs cannot hold one cluster of %s",
             function.name);
    const std::vector<ptx::Extent>& extents = function.program->routines.front().params;
    if (extra != nullptr || (arguments == nullptr && !extents.empty()))
      refuse(CUDA_ERROR_NOT_SUPPORTED, "params are modelled only as a list of pointers");
    std::vector<u8> params(function.program->params_bytes);
    for (size_t i = 0; i < extents.size(); ++i)
      std::memcpy(params.data() + extents[i].offset, arguments[i], extents[i].bytes);
    launch.set_params(params);
    require(card.gpu.launch(card.stream_for_work(config->hStream), std::move(launch)));
  });
}

void add_module_functions(detail::Driver& driver) {
  driver.cuModuleLoadData = [](CUmodule* module, const void* image) {
    return in_context(
        [&](Card& card) { *module = load_module(card, static_cast<const char*>(image)); });
  };
  driver.cuModuleUnload = [](CUmodule handle) {
    return in_context([&](Card& card) {
      card.refuse_if_unsafe("unloading a module");
      const Module& module = *card.modules[handle];
      for (const auto& [name, function] : module.functions) card.functions.remove(function);
      free_globals(card, *module.globals);
      card.modules.remove(handle);
    });
  };
  driver.cuModuleGetFunction = [](CUfunction* function, CUmodule module, const char* name) {
    return in_context(
        [&](Card& card) { *function = find_function(card, *card.modules[module], name); });
  };
  driver.cuModuleGetGlobal = [](CUdeviceptr* address, size_t* bytes, CUmodule handle,
                                const char* name) {
    return in_context([&](Card& card) {
      const Module& module = *card.modules[handle];
      const auto found = module.globals->addresses.find(name);
      if (found == module.globals->addresses.end())
        refuse(CUDA_ERROR_NOT_FOUND, "the module has no variable %s", name);
      if (address != nullptr) *address = found->second;
      if (bytes != nullptr) *bytes = module.syntax->variables.at(name).bytes;
    });
  };
}

}  // namespace

void add_kernel_functions(detail::Driver& driver) {
  add_module_functions(driver);
  driver.cuLaunchKernelEx = launch_kernel;
  driver.cuFuncGetParamInfo = [](CUfunction function, size_t index, size_t* offset, size_t* bytes) {
    return in_context([&](Card& card) {
      const std::vector<ptx::Extent>& params =
          card.functions[function]->program->routines.front().params;
      if (index >= params.size())
        refuse(CUDA_ERROR_INVALID_VALUE, "the kernel has %d params", params.size());
      *offset = params[index].offset;
      *bytes = params[index].bytes;
    });
  };
  driver.cuFuncSetAttribute = [](CUfunction handle, CUfunction_attribute which, int value) {
    return in_context([&](Card& card) {
      Function& function = *card.functions[handle];
      if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        refuse(CUDA_ERROR_NOT_SUPPORTED, "the function attribute %d is not modelled",
               static_cast<int>(which));
      const int most = card.gpu.architecture().smem_bytes -
                       static_cast<int>(function.program->static_shared_bytes);
      if (value < 0 || value > most)
        refuse(CUDA_ERROR_INVALID_VALUE,
               "the dynamic shared memory is %d bytes; it must be from 0 to %d", value, most);
      function.max_dynamic_shared_bytes = value;
    });
  };
  driver.cuOccupancyMaxActiveClusters = [](int* count, CUfunction function,
                                           const CUlaunchConfig* config) {
    return in_context([&](Card& card) {
      *count = resident_clusters(card, describe_launch(card, *card.functions[function], *config));
    });
  };
  driver.cuOccupancyMaxActiveBlocksPerMultiprocessor = [](int* count, CUfunction function,
                                                          int threads, size_t shared_bytes) {
    return in_context([&](Card& card) {
      const CUlaunchConfig config{1,
                                  1,
                                  1,
                                  static_cast<unsigned>(threads),
                                  1,
                                  1,
                                  static_cast<unsigned>(shared_bytes),
                                  nullptr,
                                  nullptr,
                                  0};
      *count = resident_clusters(card, describe_launch(card, *card.functions[function], config)) /
               card.gpu.options().sms;
    });
  };
}

}  // namespace tilepipe::sim::driver
