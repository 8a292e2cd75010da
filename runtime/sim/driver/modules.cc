// Modules and libraries of PTX.
#include <algorithm>
#include <charconv>

#include <absl/cleanup/cleanup.h>

#include <tilepipe/runtime/sim/driver/card.h>
#include <tilepipe/runtime/sim/driver/names.h>

namespace tilepipe::sim::driver {
namespace {

constexpr u32 kMaxParamBytes = 32764;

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
  if (syntax.text.find(ptx::kGridWorkspace) != std::string::npos) {
    const std::array<u8, 8> zeros{};
    const absl::StatusOr<void*> pointer = card.gpu.allocate(zeros.size());
    require(pointer.status());
    globals->addresses[ptx::kGridWorkspace] = bit_cast<u64>(*pointer);
    require(card.gpu.initialise(*pointer, zeros));
  }
  std::move(undo).Cancel();
  return globals;
}

bool is_kernel(const ptx::Function& function) {
  return function.is_entry && !function.scopes.empty();
}

std::vector<std::string> kernel_names(const Module& module) {
  std::vector<std::string> names;
  for (const auto& [name, function] : module.syntax->functions) {
    if (is_kernel(function)) names.emplace_back(name);
  }
  return names;
}

CUkernel find_kernel(Card& card, CUlibrary handle, const std::string& name) {
  Library& library = *card.libraries[handle];
  if (const auto known = library.kernels.find(name); known != library.kernels.end())
    return known->second;
  card.find_function(card.module_of(handle), name);
  return library.kernels[name] =
             card.kernels.add(std::make_shared<LibraryKernel>(LibraryKernel{handle, name}));
}

void add_library_functions(Api& driver) {
  driver.cuLibraryLoadData = [](CUlibrary* library, const void* image, CUjit_option*, void**,
                                unsigned, CUlibraryOption*, void**, unsigned) {
    return in_any_context([&](Card& card) {
      pointee(library) = card.libraries.add(
          std::make_shared<Library>(Library{&pointee(static_cast<const char*>(image))}));
    });
  };
  driver.cuLibraryUnload = [](CUlibrary handle) {
    return in_any_context([&](Card& card) {
      const Library& library = *card.libraries[handle];
      if (card.modules.contains(library.module)) card.unload_module(library.module);
      for (const auto& [name, kernel] : library.kernels) card.kernels.remove(kernel);
      card.libraries.remove(handle);
    });
  };
  driver.cuLibraryGetModule = [](CUmodule* module, CUlibrary library) {
    return in_any_context([&](Card& card) { pointee(module) = card.module_of(library); });
  };
  driver.cuLibraryGetKernel = [](CUkernel* kernel, CUlibrary library, const char* name) {
    return in_any_context(
        [&](Card& card) { pointee(kernel) = find_kernel(card, library, &pointee(name)); });
  };
  driver.cuLibraryGetKernelCount = [](unsigned* count, CUlibrary library) {
    return in_any_context([&](Card& card) {
      pointee(count) =
          static_cast<unsigned>(kernel_names(*card.modules[card.module_of(library)]).size());
    });
  };
  driver.cuLibraryEnumerateKernels = [](CUkernel* kernels, unsigned most, CUlibrary library) {
    return in_any_context([&](Card& card) {
      const std::vector<std::string> names = kernel_names(*card.modules[card.module_of(library)]);
      for (size_t i = 0; i < std::min<size_t>(most, names.size()); ++i)
        (&pointee(kernels))[i] = find_kernel(card, library, names[i]);
    });
  };
  driver.cuKernelGetFunction = [](CUfunction* function, CUkernel kernel) {
    return in_any_context([&](Card& card) {
      card.kernels[kernel];
      pointee(function) = card.resolve(bit_cast<CUfunction>(kernel));
    });
  };
}

}  // namespace

// A target such as sm_90a is for that card alone, and one with no suffix for later cards too.
bool runs_on(std::string_view target, const detail::Architecture& architecture) {
  int number = 0;
  const char* const suffix =
      std::from_chars(target.begin() + std::min<size_t>(3, target.size()), target.end(), number)
          .ptr;
  return suffix == target.end() ? number <= 10 * architecture.major
                                : number == 10 * architecture.major;
}

CUmodule Card::load_module(const char* text) {
  if (std::string_view(text).starts_with("\177ELF"))
    refuse(CUDA_ERROR_NO_BINARY_FOR_GPU,
           "the image is machine code, and this device runs only PTX");
  const absl::StatusOr<std::shared_ptr<const ptx::Syntax>> syntax = ptx::parse(text);
  require(syntax.status(), CUDA_ERROR_INVALID_PTX);
  if (!runs_on((*syntax)->target, gpu.architecture())) {
    refuse(CUDA_ERROR_NO_BINARY_FOR_GPU, "the PTX is for %s, and this device is %s",
           std::string((*syntax)->target), gpu.architecture().target);
  }
  return modules.add(std::make_shared<Module>(Module{*syntax, place_globals(*this, **syntax)}));
}

void Card::unload_module(CUmodule handle) {
  const Module& module = *modules[handle];
  for (const auto& [name, each] : module.functions) functions.remove(each);
  free_globals(*this, *module.globals);
  modules.remove(handle);
}

CUmodule Card::module_of(CUlibrary handle) {
  Library& library = *libraries[handle];
  if (!modules.contains(library.module)) library.module = load_module(library.text.c_str());
  return library.module;
}

CUfunction Card::find_function(CUmodule handle, const std::string& name) {
  Module& module = *modules[handle];
  if (const auto known = module.functions.find(name); known != module.functions.end())
    return known->second;
  const auto found = module.syntax->functions.find(name);
  if (found == module.syntax->functions.end() || !is_kernel(found->second))
    refuse(CUDA_ERROR_NOT_FOUND, "the module has no kernel %s", name);
  const auto program = ptx::decode(module.syntax, module.globals, found->second);
  require(program.status(), CUDA_ERROR_INVALID_PTX);
  const auto spare_bytes = kDefaultSharedBytes - static_cast<int>((*program)->static_shared_bytes);
  if (spare_bytes < 0 || (*program)->params_bytes > kMaxParamBytes)
    refuse(CUDA_ERROR_INVALID_PTX,
           "%s has over 48 KiB of static shared memory, or 32764 bytes of params", name);
  return module.functions[name] = functions.add(std::make_shared<Function>(
             Function{readable_name(name), *program, spare_bytes, true, name}));
}

CUfunction Card::resolve(CUfunction handle) {
  if (!kernels.contains(bit_cast<CUkernel>(handle))) return handle;
  const LibraryKernel& kernel = *kernels[bit_cast<CUkernel>(handle)];
  return find_function(module_of(kernel.library), kernel.name);
}

void add_module_functions(Api& driver) {
  add_library_functions(driver);
  driver.cuModuleLoadData = [](CUmodule* module, const void* image) {
    return in_context([&](Card& card) {
      card.refuse_if_unsafe("loading a module");
      pointee(module) = card.load_module(&pointee(static_cast<const char*>(image)));
    });
  };
  driver.cuModuleUnload = [](CUmodule module) {
    return in_context([&](Card& card) {
      card.refuse_if_unsafe("unloading a module");
      card.unload_module(module);
    });
  };
  driver.cuModuleGetFunction = [](CUfunction* function, CUmodule module, const char* name) {
    return in_context(
        [&](Card& card) { pointee(function) = card.find_function(module, &pointee(name)); });
  };
  driver.cuModuleGetFunctionCount = [](unsigned* count, CUmodule module) {
    return in_context([&](Card& card) {
      pointee(count) = static_cast<unsigned>(kernel_names(*card.modules[module]).size());
    });
  };
  driver.cuModuleEnumerateFunctions = [](CUfunction* functions, unsigned most, CUmodule module) {
    return in_context([&](Card& card) {
      const std::vector<std::string> names = kernel_names(*card.modules[module]);
      for (size_t i = 0; i < std::min<size_t>(most, names.size()); ++i)
        (&pointee(functions))[i] = card.find_function(module, names[i]);
    });
  };
  driver.cuModuleGetGlobal = [](CUdeviceptr* address, size_t* bytes, CUmodule handle,
                                const char* name) {
    return in_context([&](Card& card) {
      const Module& module = *card.modules[handle];
      const auto found = module.globals->addresses.find(&pointee(name));
      if (found == module.globals->addresses.end())
        refuse(CUDA_ERROR_NOT_FOUND, "the module has no variable %s", name);
      if (address != nullptr) *address = found->second;
      if (bytes != nullptr) *bytes = module.syntax->variables.at(name).bytes;
    });
  };
}

}  // namespace tilepipe::sim::driver
