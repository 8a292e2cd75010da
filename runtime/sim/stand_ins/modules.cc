// Modules and libraries. The driver is given only their PTX, and the options are a compiler's.
#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/sim/stand_ins/images.h>
#include <tilepipe/runtime/sim/stand_ins/modules.h>

namespace tilepipe::sim::stand_ins {
namespace {

std::string ptx_for_card(std::string_view image) {
  detail::Architecture architecture;
  check(
      driver::in_any_context([&](driver::Card& card) { architecture = card.gpu.architecture(); }));
  absl::StatusOr<std::string> text = ptx_in(image, architecture);
  driver::require(text.status(), CUDA_ERROR_NO_BINARY_FOR_GPU);
  return *std::move(text);
}

std::string ptx_at(const void* start) {
  const absl::StatusOr<std::string_view> image =
      image_at(&pointee(static_cast<const char*>(start)));
  driver::require(image.status(), CUDA_ERROR_NO_BINARY_FOR_GPU);
  return ptx_for_card(*image);
}

std::string ptx_in_file(const char* path) {
  constexpr u64 kMaxFileBytes = u64{1} << 30;
  const absl::StatusOr<InputFile> file = InputFile::open(&pointee(path));
  driver::require(file.status(), CUDA_ERROR_FILE_NOT_FOUND);
  if (file->size() > kMaxFileBytes)
    refuse(CUDA_ERROR_NOT_SUPPORTED, "'%s' has %d bytes; the limit is 1 GiB", path, file->size());
  const absl::StatusOr<std::string> image = file->read(0, file->size());
  driver::require(image.status(), CUDA_ERROR_FILE_NOT_FOUND);
  return ptx_for_card(*image);
}

CUlibrary library_of(const std::string& text) {
  CUlibrary library = nullptr;
  check(cu().cuLibraryLoadData(&library, text.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  return library;
}

CUresult load_module(CUmodule* module, const void* image) {
  return cu().cuModuleLoadData(module, ptx_at(image).c_str());
}

void load_library_data(CUlibrary* library, const void* image) {
  pointee(library) = load_library(image);
}

void load_library_file(CUlibrary* library, const char* path) {
  pointee(library) = library_of(ptx_in_file(path));
}

}  // namespace

CUlibrary load_library(const void* image) { return library_of(ptx_at(image)); }

CUresult find_variable(CUdeviceptr* address, size_t* bytes, CUlibrary library, const char* name) {
  CUmodule module = nullptr;
  check(cu().cuLibraryGetModule(&module, library));
  return cu().cuModuleGetGlobal(address, bytes, module, name);
}

TILEPIPE_SERVE(cuModuleLoadData, load_module)
TILEPIPE_SERVE(cuModuleLoadDataEx, load_module)
TILEPIPE_SERVE(cuModuleLoadFatBinary, load_module)
TILEPIPE_SERVE(cuModuleLoad, [](CUmodule* module, const char* path) {
  return cu().cuModuleLoadData(module, ptx_in_file(path).c_str());
})
TILEPIPE_SERVE(cuModuleGetLoadingMode,
               [](CUmoduleLoadingMode* mode) { pointee(mode) = CU_MODULE_LAZY_LOADING; })
TILEPIPE_SERVE(cuLibraryLoadData, load_library_data)
TILEPIPE_SERVE(cuLibraryLoadFromFile, load_library_file)
TILEPIPE_SERVE(cuLibraryGetGlobal, find_variable)
TILEPIPE_SERVE(cuLibraryGetManaged, find_variable)

TILEPIPE_SERVE(cudaLibraryLoadData, load_library_data)
TILEPIPE_SERVE(cudaLibraryLoadFromFile, load_library_file)
TILEPIPE_SERVE(cudaLibraryGetGlobal, find_variable)
TILEPIPE_SERVE(cudaLibraryGetManaged, find_variable)
TILEPIPE_SERVE(cudaLibraryUnload, kSameAs<&Api::cuLibraryUnload>)
TILEPIPE_SERVE(cudaLibraryGetKernel, kSameAs<&Api::cuLibraryGetKernel>)
TILEPIPE_SERVE(cudaLibraryGetKernelCount, kSameAs<&Api::cuLibraryGetKernelCount>)
TILEPIPE_SERVE(cudaLibraryEnumerateKernels, kSameAs<&Api::cuLibraryEnumerateKernels>)

}  // namespace tilepipe::sim::stand_ins
