// The driver's functions by name, and the door that only NVIDIA's own libraries use.
#include <algorithm>
#include <array>
#include <dlfcn.h>
#include <execinfo.h>
#include <filesystem>

#include <tilepipe/runtime/sim/stand_ins/serve.h>

namespace tilepipe::sim::stand_ins {
namespace {

// For the functions whose arguments depend on the caller's version. Any other has its _v2, if
// there is one.
std::string symbol_for(const std::string& name, int version) {
  if (name == "cuCtxCreate")
    return name + (version >= 12050 ? "_v4" : version >= 11040 ? "_v3" : "_v2");
  if (name == "cuGetProcAddress" || name == "cuGraphExecUpdate")
    return name + (version >= 12000 ? "_v2" : "");
  return find_export(name + "_v2", false).modelled ? name + "_v2" : name;
}

// A function that is not modelled is found too, since a program may never call it.
void find_entry_point(const char* symbol, void** address, int version, u64 flags, int* outcome) {
  const std::string name = &pointee(symbol);
  const bool per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ||
                          (flags == CU_GET_PROC_ADDRESS_DEFAULT && has_per_thread_stream());
  const bool of_driver = name.starts_with("cu") && !name.starts_with("cuda");
  pointee(address) =
      of_driver ? find_export(symbol_for(name, version), per_thread).address : nullptr;
  if (outcome != nullptr)
    *outcome =
        *address != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
}

// The name of the first file up the stack that is not this one.
std::string calling_file() {
  std::array<void*, 8> frames{};
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&calling_file), &own);
  for (void* const frame : std::span(frames).first(backtrace(frames.data(), frames.size()))) {
    Dl_info caller{};
    if (dladdr(frame, &caller) != 0 && caller.dli_fbase != own.dli_fbase)
      return std::filesystem::path(caller.dli_fname).filename();
  }
  return "the program";
}

[[noreturn]] void refuse_private_interface() {
  constexpr std::array kClosed{"libcublas",   "libcudnn",    "libcufft",    "libcurand",
                               "libcusolver", "libcusparse", "libcutensor", "libcupti",
                               "libnccl",     "libnpp",      "libnvinfer",  "libnvjpeg"};
  const std::string file = calling_file();
  if (std::ranges::any_of(kClosed, [&](const char* name) { return file.starts_with(name); })) {
    give_up(
        absl::StrFormat("the program uses %s, a closed library that needs NVIDIA's own driver; "
                        "leave its calls out, or do their work on the host",
                        file));
  }
  if (file.starts_with("libcudart"))
    give_up(
        absl::StrFormat("the program opens NVIDIA's own %s; have it ask for libcudart.so.12 or "
                        "libcudart.so.13, with no folder",
                        file));
  give_up(
      absl::StrFormat("%s has the CUDA runtime linked into it, as nvcc does by default; rebuild it "
                      "with -cudart shared, or in CMake with CUDA_RUNTIME_LIBRARY set to Shared",
                      file));
}

}  // namespace

TILEPIPE_SERVE(cuGetProcAddress_v2, find_entry_point)
TILEPIPE_SERVE(cuGetProcAddress, [](const char* symbol, void** address, int version, u64 flags) {
  find_entry_point(symbol, address, version, flags, nullptr);
  return *address == nullptr ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
})
TILEPIPE_SERVE(cudaGetDriverEntryPointByVersion, find_entry_point)
TILEPIPE_SERVE(cudaGetDriverEntryPoint,
               [](const char* symbol, void** address, u64 flags, int* outcome) {
                 find_entry_point(symbol, address, CUDA_VERSION, flags, outcome);
               })
TILEPIPE_EXPORT(cuGetExportTable, refuse_private_interface)
TILEPIPE_EXPORT(cudaGetExportTable, refuse_private_interface)

}  // namespace tilepipe::sim::stand_ins
