// The PTX in what a program loads as a module: PTX itself, or a fat binary.
#pragma once

#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/device/detail/architecture.h>

namespace tilepipe::sim::stand_ins {

// Of a fat binary, the PTX for the latest target that the card runs. An error says how to rebuild.
absl::StatusOr<std::string> ptx_in(std::string_view image,
                                   const detail::Architecture& architecture);

// An image comes with no size, so this gives all the memory that can be read from there on. It sees
// through the wrapper that nvcc puts around a fat binary.
absl::StatusOr<std::string_view> image_at(const void* start);

}  // namespace tilepipe::sim::stand_ins
