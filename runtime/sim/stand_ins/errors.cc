#include <map>
#include <string>

#include <absl/strings/ascii.h>

#include <tilepipe/runtime/sim/stand_ins/errors.h>
#include <tilepipe/runtime/sim/stand_ins/serve.h>

namespace tilepipe::sim::stand_ins {
namespace {

constexpr const char* kNoSuchError = "unrecognized error code";

struct ErrorText {
  const char* name;
  std::string description;
};

// The words of the name, but for those errors whose descriptions everyone knows.
std::string describe(int error, std::string_view name) {
  if (error == CUDA_SUCCESS) return "no error";
  if (error == CUDA_ERROR_INVALID_VALUE) return "invalid argument";
  if (error == CUDA_ERROR_OUT_OF_MEMORY) return "out of memory";
  if (error == CUDA_ERROR_LAUNCH_FAILED) return "unspecified launch failure";
  const bool capitals = name.starts_with("CUDA");
  std::string words;
  for (const char each :
       name.substr(std::string_view(capitals ? "CUDA_ERROR" : "cudaError").size())) {
    if (!words.empty() && (capitals ? each == '_' : absl::ascii_isupper(each))) words += ' ';
    if (each != '_') words += absl::ascii_tolower(each);
  }
  return words;
}

const ErrorText* find_error(int error, bool of_runtime) {
  static const auto* const kTexts = [] {
    auto* const texts = new std::map<std::pair<int, bool>, ErrorText>;
    for (const auto& [number, name] : std::initializer_list<std::pair<int, const char*>>{
#include <errors.inc>
         })
      texts->insert({{number, name[0] == 'c'}, {name, describe(number, name)}});
    return texts;
  }();
  const auto found = kTexts->find({error, of_runtime});
  return found == kTexts->end() ? nullptr : &found->second;
}

CUresult give_text(int error, const char** result, bool description) {
  if (result == nullptr) return CUDA_ERROR_INVALID_VALUE;
  const ErrorText* const text = find_error(error, false);
  *result = text == nullptr ? nullptr : description ? text->description.c_str() : text->name;
  return text == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

}  // namespace

const char* error_name(int error, bool of_runtime) {
  const ErrorText* const text = find_error(error, of_runtime);
  return text == nullptr ? kNoSuchError : text->name;
}

TILEPIPE_EXPORT(cuGetErrorName,
                [](int error, const char** name) { return give_text(error, name, false); })
TILEPIPE_EXPORT(cuGetErrorString,
                [](int error, const char** text) { return give_text(error, text, true); })
TILEPIPE_EXPORT(cudaGetErrorName, [](int error) { return error_name(error, true); })
TILEPIPE_EXPORT(cudaGetErrorString, [](int error) {
  const ErrorText* const text = find_error(error, true);
  return text == nullptr ? kNoSuchError : text->description.c_str();
})
TILEPIPE_EXPORT(cudaPeekAtLastError, [] { return last_error(); })
// A kernel's fault stays until the device is reset.
TILEPIPE_EXPORT(cudaGetLastError, [] {
  return last_error() == CUDA_ERROR_LAUNCH_FAILED ? last_error() : std::exchange(last_error(), 0);
})

}  // namespace tilepipe::sim::stand_ins
