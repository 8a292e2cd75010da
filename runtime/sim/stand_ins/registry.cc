#include <driver_types.h>
#include <list>
#include <map>
#include <mutex>

#include <tilepipe/runtime/sim/stand_ins/modules.h>
#include <tilepipe/runtime/sim/stand_ins/registry.h>

namespace tilepipe::sim::stand_ins {
namespace {

struct Binary {
  const void* image;
  CUlibrary loaded = nullptr;
  // Where the host's code keeps the address of each `__managed__` variable.
  std::vector<std::pair<void**, const char*>> managed = {};

  CUlibrary library() {
    if (loaded == nullptr) loaded = load_library(image);
    return loaded;
  }
};

struct Symbol {
  Binary* binary;
  const char* name;
};

struct Registry {
  std::mutex mutex;
  std::list<Binary> binaries;
  // Several libraries may each register the one instance of a template. The first is used.
  std::multimap<const void*, Symbol> symbols;

  const Symbol* find(const void* address) const {
    const auto found = symbols.lower_bound(address);
    return found == symbols.end() || found->first != address ? nullptr : &found->second;
  }
};

// Never destroyed, since binaries leave it as the program exits.
Registry& registry() {
  static auto* const kRegistry = new Registry;
  return *kRegistry;
}

void add_symbol(Binary* binary, const void* host_address, const void* /*unused*/,
                const char* name) {
  const std::lock_guard lock(registry().mutex);
  registry().symbols.emplace(host_address, Symbol{binary, name});
}

void place_managed_variables(Binary& binary) {
  const std::lock_guard lock(registry().mutex);
  for (const auto& [pointer, name] : binary.managed) {
    CUdeviceptr address = 0;
    check(find_variable(&address, nullptr, binary.library(), name));
    *pointer = bit_cast<void*>(address);
    registry().symbols.emplace(*pointer, Symbol{&binary, name});
  }
}

}  // namespace

CUfunction function_of(const void* kernel) {
  const std::lock_guard lock(registry().mutex);
  const Symbol* const symbol = registry().find(kernel);
  if (symbol == nullptr) return bit_cast<CUfunction>(kernel);
  CUkernel handle = nullptr;
  check(cu().cuLibraryGetKernel(&handle, symbol->binary->library(), symbol->name));
  return bit_cast<CUfunction>(handle);
}

Variable variable_of(const void* symbol) {
  const std::lock_guard lock(registry().mutex);
  const Symbol* const found = registry().find(symbol);
  if (found == nullptr)
    refuse(static_cast<CUresult>(cudaErrorInvalidSymbol), "%p is no variable of the device",
           symbol);
  Variable variable;
  check(find_variable(&variable.address, &variable.bytes, found->binary->library(), found->name));
  return variable;
}

TILEPIPE_EXPORT(__cudaRegisterFatBinary, [](const void* image) {
  const std::lock_guard lock(registry().mutex);
  return &registry().binaries.emplace_back(Binary{image});
})
TILEPIPE_EXPORT(__cudaRegisterFatBinaryEnd, [](Binary* /*binary*/) {})
TILEPIPE_EXPORT(__cudaUnregisterFatBinary, [](const Binary* binary) {
  const std::lock_guard lock(registry().mutex);
  std::erase_if(registry().symbols, [&](const auto& each) { return each.second.binary == binary; });
  registry().binaries.remove_if([&](const Binary& each) { return &each == binary; });
})
TILEPIPE_EXPORT(__cudaRegisterFunction, add_symbol)
TILEPIPE_EXPORT(__cudaRegisterVar, add_symbol)
TILEPIPE_EXPORT(__cudaRegisterManagedVar,
                [](Binary* binary, void** pointer, const void* /*unused*/, const char* name) {
                  binary->managed.emplace_back(pointer, name);
                })
TILEPIPE_EXPORT(__cudaInitModule, [](Binary* binary) {
  return static_cast<char>(run_call("__cudaInitModule", false, [&] {
                             place_managed_variables(*binary);
                             return CUDA_SUCCESS;
                           }) == 0);
})

}  // namespace tilepipe::sim::stand_ins
