#include <algorithm>
#include <array>
#include <limits>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>

#include <tilepipe/runtime/device/ptx_kernel.h>

namespace tilepipe {
namespace {

// A driver reads up to a zero byte, and takes other first bytes for the header of a binary, whose
// sizes it would then trust.
absl::Status require_ptx_text(const std::string& text) {
  constexpr size_t kMagicBytes = 4;
  const auto is_binary = [](char c) { return !absl::ascii_isprint(c) && !absl::ascii_isspace(c); };
  if (!text.starts_with('/') && std::ranges::any_of(text.substr(0, kMagicBytes), is_binary))
    return bad_argument("line 1 of the PTX: it starts with binary data, and must be text");
  const size_t zero = text.find('\0');
  if (text.find_first_not_of('\0', zero) == std::string::npos) return absl::OkStatus();
  return bad_argument("line %d of the PTX: there is a zero byte before the end",
                      1 + std::ranges::count(std::string_view(text).substr(0, zero), '\n'));
}

absl::Status require_extent(const char* name, const Dim3& extent, i64 least, const Dim3& most) {
  const std::array given{extent.x, extent.y, extent.z};
  const std::array limits{most.x, most.y, most.z};
  for (size_t axis = 0; axis < given.size(); ++axis) {
    if (given[axis] < least || given[axis] > limits[axis]) {
      return bad_argument("%s.%c is %d; it must be from %d to %d", name, "xyz"[axis], given[axis],
                          least, limits[axis]);
    }
  }
  return absl::OkStatus();
}

absl::Status require_launchable(const PtxLaunch& shape, const DeviceInfo& device) {
  constexpr i64 kCluster = kMaxClusterBlocks;
  TILEPIPE_RETURN_IF_ERROR(
      require_extent("grid", shape.grid, 0, {std::numeric_limits<i32>::max(), 65535, 65535}));
  TILEPIPE_RETURN_IF_ERROR(
      require_extent("block", shape.block, 1, {kMaxBlockThreads, kMaxBlockThreads, 64}));
  TILEPIPE_RETURN_IF_ERROR(
      require_extent("cluster", shape.cluster, 1, {kCluster, kCluster, kCluster}));
  if (shape.shared_bytes >= 0 && shape.shared_bytes <= device.smem_bytes) return absl::OkStatus();
  return bad_argument("shared_bytes is %d; on %s it must be from 0 to %d", shape.shared_bytes,
                      device.name, device.smem_bytes);
}

absl::Status runs_no_ptx(const DeviceInfo& device) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "the device is %s, which runs only C++ source; PTX needs a GPU or a ptx: device, such as "
      "ptx:sm90",
      device.name));
}

}  // namespace

absl::StatusOr<std::shared_ptr<detail::LoadedPtx>> detail::Backend::load_ptx(
    const std::string& /*text*/, const std::string& /*entry*/) {
  return runs_no_ptx(info());
}

absl::Status detail::Backend::launch_ptx(void* /*stream*/, LoadedPtx& /*kernel*/,
                                         const PtxLaunch& /*shape*/, void** /*arguments*/) {
  return runs_no_ptx(info());
}

PtxArgument PtxArgument::of_bytes(std::span<const u8> bytes) {
  PtxArgument argument;
  argument.bytes_.assign(bytes.begin(), bytes.end());
  return argument;
}

absl::StatusOr<PtxKernel> PtxKernel::load(const DeviceContext& device, const std::string& text,
                                          const std::string& entry) {
  if (entry.empty() || !std::ranges::all_of(entry, absl::ascii_isgraph))
    return bad_argument("entry is '%s'; it must be the name of a kernel", absl::CEscape(entry));
  TILEPIPE_RETURN_IF_ERROR(require_ptx_text(text));
  TILEPIPE_ASSIGN_OR_RETURN(std::shared_ptr<detail::LoadedPtx> loaded,
                            detail::DeviceAccess::backend(device).load_ptx(text, entry));
  return PtxKernel(device, entry, std::move(loaded));
}

absl::Status PtxKernel::launch(const Stream& stream, const PtxLaunch& shape,
                               const std::vector<PtxArgument>& arguments) const {
  if (stream.device() != device_)
    return bad_argument("the stream belongs to another device than %s", name_);
  const std::span<const size_t> sizes = param_bytes();
  if (arguments.size() != sizes.size()) {
    return bad_argument("the launch has %d arguments; %s takes %d, of [%s] bytes", arguments.size(),
                        name_, sizes.size(), absl::StrJoin(sizes, ", "));
  }
  std::vector<void*> pointers;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const std::span<const u8> bytes = arguments[i].bytes();
    if (bytes.size() != sizes[i]) {
      return bad_argument("argument %d has %d bytes; that param of %s has %d", i, bytes.size(),
                          name_, sizes[i]);
    }
    pointers.push_back(const_cast<u8*>(bytes.data()));
  }
  TILEPIPE_RETURN_IF_ERROR(require_launchable(shape, device_.info()));
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return absl::OkStatus();
  return detail::DeviceAccess::backend(device_).launch_ptx(stream.native(), *loaded_, shape,
                                                           pointers.data());
}

}  // namespace tilepipe
