// Launches, and how many blocks of one a card holds.
#include <algorithm>
#include <cstring>
#include <span>

#include <tilepipe/runtime/sim/driver/card.h>
#include <tilepipe/runtime/sim/ptx/body.h>

namespace tilepipe::sim::driver {
namespace {

using ptx::Extent3;

constexpr Extent3 kMaxCluster{kMaxNonPortableClusterBlocks, kMaxNonPortableClusterBlocks,
                              kMaxNonPortableClusterBlocks};

void require_within(const char* what, const Extent3& extent, const Extent3& most) {
  for (size_t axis = 0; axis < extent.size(); ++axis) {
    if (extent[axis] < 1 || extent[axis] > most[axis])
      refuse(CUDA_ERROR_INVALID_VALUE, "the %s is %d along %c; it must be from 1 to %d", what,
             extent[axis], "xyz"[axis], most[axis]);
  }
}

void check_shape(const Card& card, const Function& function, const ptx::LaunchShape& shape) {
  require_within("grid", shape.grid, kMaxGrid);
  require_within("block", shape.block, kMaxBlock);
  require_within("cluster", shape.cluster, kMaxCluster);
  if (count_of(shape.block) > function.max_threads() ||
      shape.block != function.directive("reqntid").value_or(shape.block))
    refuse(CUDA_ERROR_INVALID_VALUE, "%s was not compiled for a block of %d threads", function.name,
           count_of(shape.block));
  if (std::cmp_greater(shape.dynamic_shared_bytes, function.max_dynamic_shared_bytes)) {
    refuse(
        CUDA_ERROR_INVALID_VALUE,
        "the launch has %d bytes of dynamic shared memory, and its function's attribute allows %d",
        shape.dynamic_shared_bytes, function.max_dynamic_shared_bytes);
  }
  if (const int most = function.max_cluster_blocks(card.gpu.architecture());
      count_of(shape.cluster) > most)
    refuse(CUDA_ERROR_INVALID_CLUSTER_SIZE, "the cluster has %d blocks; %s may have up to %d",
           count_of(shape.cluster), function.name, most);
  const auto divides = [](u32 blocks, u32 cluster) { return blocks % cluster == 0; };
  if (!std::ranges::equal(shape.grid, shape.cluster, divides) ||
      shape.cluster != function.required_cluster().value_or(shape.cluster))
    refuse(CUDA_ERROR_INVALID_CLUSTER_SIZE,
           "the cluster must divide the grid, and be the one that %s requires", function.name);
}

// What a launch's attributes ask for.
struct Wishes {
  std::optional<Extent3> cluster;
  bool overlaps = false;
  bool cooperative = false;
};

Wishes wishes_of(const CUlaunchConfig& config) {
  Wishes wishes;
  if (config.numAttrs == 0) return wishes;
  for (const CUlaunchAttribute& attribute : std::span(&pointee(config.attrs), config.numAttrs)) {
    switch (attribute.id) {
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        if (const auto cluster = bit_cast<Extent3>(attribute.value.clusterDim);
            cluster != Extent3{})
          wishes.cluster = cluster;
        break;
      case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
        wishes.overlaps = attribute.value.programmaticStreamSerializationAllowed != 0;
        break;
      case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
        wishes.cooperative = attribute.value.cooperative != 0;
        break;
      // Hints, which a card is free to ignore.
      case CU_LAUNCH_ATTRIBUTE_IGNORE:
      case CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW:
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
      case CU_LAUNCH_ATTRIBUTE_PRIORITY:
      case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP:
      case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN:
      case CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION:
      case CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: break;
      default:
        refuse(CUDA_ERROR_NOT_SUPPORTED, "the launch attribute %d is not modelled",
               static_cast<int>(attribute.id));
    }
  }
  return wishes;
}

int most_blocks(const Card& card, int threads) {
  const detail::Architecture& architecture = card.gpu.architecture();
  return std::min(architecture.blocks_per_sm,
                  architecture.threads_per_sm / round_up(threads, kWarpThreads));
}

// On one SM. ptxas passes over a promise that no SM could keep.
int promised_blocks(const Card& card, const Function& function, int threads) {
  const auto promised =
      static_cast<int>(function.directive("minnctapersm").value_or(Extent3{1})[0]);
  return function.foreign ? std::clamp(promised, 1, most_blocks(card, threads)) : promised;
}

// All blocks must be there at once, and the registers are taken to allow what the threads do.
void make_room_for_all(const Card& card, Launch& launch) {
  const int sms = card.gpu.options().sms;
  BlockShape& shape = launch.shape;
  shape.blocks_per_sm = std::clamp((launch.blocks - 1) / sms + 1, shape.blocks_per_sm,
                                   std::max(shape.blocks_per_sm, most_blocks(card, shape.threads)));
  const int room = sms * blocks_per_sm(shape, launch.smem_bytes, card.gpu.architecture());
  if (launch.blocks > room)
    refuse(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
           "the cooperative launch of %s has %d blocks, and the SMs hold %d", launch.name,
           launch.blocks, room);
}

// All but its params.
Launch describe_launch(const Card& card, const Function& function, const CUlaunchConfig& config) {
  const Wishes wishes = wishes_of(config);
  const ptx::LaunchShape shape{
      {config.gridDimX, config.gridDimY, config.gridDimZ},
      {config.blockDimX, config.blockDimY, config.blockDimZ},
      wishes.cluster.value_or(function.required_cluster().value_or(Extent3{1, 1, 1})),
      config.sharedMemBytes,
      wishes.cooperative};
  check_shape(card, function, shape);
  const auto threads = static_cast<int>(count_of(shape.block));
  const absl::StatusOr<int> blocks = count_blocks(bit_cast<detail::Grid>(shape.grid));
  require(blocks.status(), CUDA_ERROR_NOT_SUPPORTED);
  Launch launch{
      .name = function.name,
      .shape = {threads, static_cast<int>(count_of(shape.cluster)),
                promised_blocks(card, function, threads), wishes.overlaps},
      .smem_bytes =
          static_cast<int>(function.program->static_shared_bytes + shape.dynamic_shared_bytes),
      .blocks = *blocks,
      .make_body = [program = function.program, shape] { return ptx::make_body(program, shape); },
      .foreign = function.foreign};
  if (wishes.cooperative) make_room_for_all(card, launch);
  // Its cluster has been checked, and may be larger than those of tilepipe's kernels.
  BlockShape alone = launch.shape;
  alone.cluster = 1;
  require(detail::validate(launch.name, {alone, launch.smem_bytes}, card.gpu.architecture()));
  return launch;
}

int resident_clusters(const Card& card, const Launch& launch) {
  return card.gpu.options().sms *
         blocks_per_sm(launch.shape, launch.smem_bytes, card.gpu.architecture()) /
         launch.shape.cluster;
}

// `extra` holds pairs of a key and a value, which give the params already laid out.
std::span<const u8> packed_params(void** extra) {
  const u8* bytes = nullptr;
  size_t size = 0;
  for (; bit_cast<u64>(extra[0]) != CU_LAUNCH_PARAM_END_AS_INT; extra += 2) {
    const auto key = bit_cast<u64>(extra[0]);
    if (key == CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT) {
      bytes = static_cast<const u8*>(extra[1]);
    } else if (key == CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT) {
      size = pointee(static_cast<const size_t*>(extra[1]));
    } else {
      refuse(CUDA_ERROR_INVALID_VALUE, "the launch's extra has the unknown key %d", key);
    }
  }
  return {bytes, bytes == nullptr ? 0 : size};
}

std::vector<u8> params_of(const Function& function, void** arguments, void** extra) {
  std::vector<u8> params(function.program->params_bytes);
  if (extra != nullptr) {
    const std::span<const u8> packed = packed_params(extra);
    if (arguments != nullptr || packed.size() < params.size())
      refuse(CUDA_ERROR_INVALID_VALUE, "%s takes %d bytes of params, as a list or in extra",
             function.name, params.size());
    std::copy_n(packed.begin(), params.size(), params.begin());
    return params;
  }
  const std::vector<ptx::Extent>& extents = function.program->routines.front().params;
  for (size_t i = 0; i < extents.size(); ++i) {
    if (arguments == nullptr || arguments[i] == nullptr)
      refuse(CUDA_ERROR_INVALID_VALUE, "the launch of %s lacks its param %d", function.name, i);
    std::memcpy(params.data() + extents[i].offset, arguments[i], extents[i].bytes);
  }
  return params;
}

CUresult launch_kernel(const CUlaunchConfig* config, CUfunction handle, void** arguments,
                       void** extra) {
  return in_context([&](Card& card) {
    const Function& function = card.function(handle);
    Launch launch = describe_launch(card, function, pointee(config));
    if (resident_clusters(card, launch) == 0)
      refuse(CUDA_ERROR_INVALID_CLUSTER_SIZE, "the SMs cannot hold one cluster of %s",
             function.name);
    launch.set_params(params_of(function, arguments, extra));
    require(card.gpu.launch(card.stream_for_work(config->hStream), std::move(launch)));
  });
}

int blocks_that_fit(const Card& card, const Function& function, int threads, size_t shared_bytes) {
  if (threads < 1) refuse(CUDA_ERROR_INVALID_VALUE, "a block has %d threads", threads);
  if (threads > function.max_threads() ||
      std::cmp_greater(shared_bytes, function.max_dynamic_shared_bytes))
    return 0;
  return blocks_per_sm({.blocks_per_sm = promised_blocks(card, function, threads)},
                       static_cast<int>(function.program->static_shared_bytes + shared_bytes),
                       card.gpu.architecture());
}

}  // namespace

void add_kernel_functions(Api& driver) {
  driver.cuLaunchKernelEx = launch_kernel;
  driver.cuOccupancyMaxActiveClusters = [](int* count, CUfunction function,
                                           const CUlaunchConfig* config) {
    return in_context([&](Card& card) {
      pointee(count) =
          resident_clusters(card, describe_launch(card, card.function(function), pointee(config)));
    });
  };
  driver.cuOccupancyMaxActiveBlocksPerMultiprocessor = [](int* count, CUfunction function,
                                                          int threads, size_t shared_bytes) {
    return in_context([&](Card& card) {
      pointee(count) = blocks_that_fit(card, card.function(function), threads, shared_bytes);
    });
  };
  driver.cuOccupancyMaxPotentialClusterSize = [](int* blocks, CUfunction handle,
                                                 const CUlaunchConfig* /*config*/) {
    return in_context([&](Card& card) {
      const Function& function = card.function(handle);
      const std::optional<Extent3> required = function.required_cluster();
      pointee(blocks) = required ? static_cast<int>(count_of(*required))
                                 : std::min(function.max_cluster_blocks(card.gpu.architecture()),
                                            card.gpu.options().sms);
    });
  };
}

}  // namespace tilepipe::sim::driver
