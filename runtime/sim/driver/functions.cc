// A function's attributes: what its PTX says, and what the program has set.
#include <algorithm>

#include <tilepipe/runtime/sim/driver/card.h>

namespace tilepipe::sim::driver {
namespace {

constexpr int kMaxThreadRegisters = 255;

// 90 for "sm_90a".
int number_in(std::string_view text) {
  int number = 0;
  for (const char digit : text.substr(0, 8)) {
    if (digit >= '0' && digit <= '9') number = 10 * number + (digit - '0');
  }
  return number;
}

int function_attribute(const Card& card, const Function& function, CUfunction_attribute which) {
  const ptx::Program& program = *function.program;
  switch (which) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return function.max_threads();
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return static_cast<int>(program.static_shared_bytes);
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES:
      return static_cast<int>(program.routines.front().frame_bytes);
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      // Only ptxas knows, so this is the most that it could take.
      return std::min(kMaxThreadRegisters, BlockShape{function.max_threads()}.launch_registers());
    case CU_FUNC_ATTRIBUTE_PTX_VERSION: return number_in(program.syntax->target);
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return 10 * card.gpu.architecture().major;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return function.max_dynamic_shared_bytes;
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH:
      return static_cast<int>(function.required_cluster()
                                  .value_or(ptx::Extent3{})
                                  .at(which - CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH));
    default:
      if (which >= CU_FUNC_ATTRIBUTE_MAX)
        refuse(CUDA_ERROR_INVALID_VALUE, "a function has no attribute %d", static_cast<int>(which));
      return function.setting(which);
  }
}

void set_attribute(const Card& card, Function& function, CUfunction_attribute which, int value) {
  if (which < CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || which >= CU_FUNC_ATTRIBUTE_MAX)
    refuse(CUDA_ERROR_INVALID_VALUE, "the function attribute %d cannot be set",
           static_cast<int>(which));
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    function.settings[which] = value;
    return;
  }
  const int most =
      card.gpu.architecture().smem_bytes - static_cast<int>(function.program->static_shared_bytes);
  if (value < 0 || value > most)
    refuse(CUDA_ERROR_INVALID_VALUE,
           "the dynamic shared memory is %d bytes; it must be from 0 to %d", value, most);
  function.max_dynamic_shared_bytes = value;
}

}  // namespace

std::optional<ptx::Extent3> Function::directive(std::string_view which) const {
  const auto found = program->entry->directives.find(which);
  if (found == program->entry->directives.end()) return std::nullopt;
  ptx::Extent3 extent{1, 1, 1};
  std::copy_n(found->second.begin(), std::min(found->second.size(), extent.size()), extent.begin());
  return extent;
}

int Function::setting(CUfunction_attribute which) const {
  const auto found = settings.find(which);
  return found == settings.end() ? 0 : found->second;
}

std::optional<ptx::Extent3> Function::required_cluster() const {
  const ptx::Extent3 set{static_cast<u32>(setting(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)),
                         static_cast<u32>(setting(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT)),
                         static_cast<u32>(setting(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH))};
  const std::optional<ptx::Extent3> compiled = directive("reqnctapercluster");
  return compiled || set == ptx::Extent3{} ? compiled : set;
}

int Function::max_threads() const {
  const ptx::Extent3 bound =
      directive("maxntid").value_or(directive("reqntid").value_or(kMaxBlock));
  i64 threads = 1;
  for (const u32 each : bound) threads = std::min<i64>(threads * each, kMaxBlockThreads);
  return std::max(static_cast<int>(threads), 1);
}

int Function::max_cluster_blocks(const detail::Architecture& architecture) const {
  // The cards with no multicast have no larger clusters either.
  const bool larger =
      architecture.multicast && setting(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) != 0;
  const u32 most = larger ? kMaxNonPortableClusterBlocks : kMaxClusterBlocks;
  return static_cast<int>(
      std::min(most, directive("maxclusterrank").value_or(ptx::Extent3{most})[0]));
}

void add_attribute_functions(Api& driver) {
  driver.cuFuncGetName = [](const char** name, CUfunction function) {
    return in_any_context(
        [&](Card& card) { pointee(name) = card.function(function).symbol.c_str(); });
  };
  driver.cuFuncGetParamInfo = [](CUfunction function, size_t index, size_t* offset, size_t* bytes) {
    return in_context([&](Card& card) {
      const std::vector<ptx::Extent>& params =
          card.function(function).program->routines.front().params;
      if (index >= params.size())
        refuse(CUDA_ERROR_INVALID_VALUE, "the kernel has %d params", params.size());
      pointee(offset) = params[index].offset;
      if (bytes != nullptr) *bytes = params[index].bytes;
    });
  };
  driver.cuFuncGetAttribute = [](int* value, CUfunction_attribute which, CUfunction function) {
    return in_any_context([&](Card& card) {
      pointee(value) = function_attribute(card, card.function(function), which);
    });
  };
  driver.cuFuncSetAttribute = [](CUfunction function, CUfunction_attribute which, int value) {
    return in_context(
        [&](Card& card) { set_attribute(card, card.function(function), which, value); });
  };
}

}  // namespace tilepipe::sim::driver
