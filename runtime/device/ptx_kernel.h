// `PtxKernel`: an entry of any PTX text, loaded on a GPU or a `ptx:` device.
//
//   TILEPIPE_ASSIGN_OR_RETURN(PtxKernel kernel, PtxKernel::load(device, text, "scale"));
//   TILEPIPE_RETURN_IF_ERROR(kernel.launch(stream, {.grid = {8}, .block = {128}}, {x, 2.0F,
//   1000})); std::cerr << device.take_reports().to_text();
//
// On a `ptx:` device a launch fails only for an error. Its warnings, and its further errors, are in
// `DeviceContext::take_reports`.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include <tilepipe/runtime/device/context.h>
#include <tilepipe/runtime/device/ptx_launch.h>

namespace tilepipe {

// A copy of the bytes of one param.
class PtxArgument {
 public:
  // NOLINTBEGIN(google-explicit-constructor): a list of arguments reads as a call does.
  // A number, a device's pointer, a `TensorMap` or any other plain struct.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  PtxArgument(const T& value)
      : PtxArgument(of_bytes({reinterpret_cast<const u8*>(&value), sizeof value})) {}
  // These pass their address.
  PtxArgument(const TensorRef& tensor) : PtxArgument(bit_cast<u64>(tensor.data)) {}
  PtxArgument(const DeviceTensor& tensor) : PtxArgument(tensor.view()) {}
  PtxArgument(const DeviceBuffer& buffer) : PtxArgument(bit_cast<u64>(buffer.data())) {}
  // NOLINTEND(google-explicit-constructor)

  // For a struct whose type is not known here.
  static PtxArgument of_bytes(std::span<const u8> bytes);

  std::span<const u8> bytes() const { return bytes_; }

 private:
  PtxArgument() = default;

  std::vector<u8> bytes_;
};

// Copies share one module, and so its global variables.
class PtxKernel {
 public:
  // `entry` is the name after `.entry`. A `ptx:` device names the line of any fault in the text.
  static absl::StatusOr<PtxKernel> load(const DeviceContext& device, const std::string& text,
                                        const std::string& entry);

  const std::string& name() const { return name_; }
  // The size of each of its params.
  std::span<const size_t> param_bytes() const { return loaded_->param_bytes; }

  // Takes one argument for each param, of that param's size.
  absl::Status launch(const Stream& stream, const PtxLaunch& shape,
                      const std::vector<PtxArgument>& arguments) const;

 private:
  PtxKernel(DeviceContext device, std::string name, std::shared_ptr<detail::LoadedPtx> loaded)
      : device_(std::move(device)), name_(std::move(name)), loaded_(std::move(loaded)) {}

  DeviceContext device_;
  std::string name_;
  std::shared_ptr<detail::LoadedPtx> loaded_;
};

}  // namespace tilepipe
