// PTX text in the C interface.
#include <algorithm>
#include <deque>

#include <tilepipe/ops/capi/detail/call.h>
#include <tilepipe/ops/capi/detail/device.h>
#include <tilepipe/runtime/device/ptx_kernel.h>

using namespace tilepipe;
using namespace tilepipe::capi;

struct tilepipe_ptx_kernel {
  PtxKernel kernel;
};

namespace {

// More than the 32,764 bytes of a kernel's params, of which each argument has at least one.
constexpr i64 kMaxArguments = 32768;

// An argument, with its tensor bound.
struct Part {
  std::string name;
  tilepipe_ptx_argument given{};
  tilepipe_tensor_map map{};
  TensorRef tensor;
};

absl::Status bind(Call& call, const tilepipe_ptx_argument* argument, Part& part) {
  const char* const name = part.name.c_str();
  if (argument == nullptr) return bad_argument("%s is null; it must be an argument", name);
  TILEPIPE_ASSIGN_OR_RETURN(part.given, read_struct(name, argument));
  const tilepipe_ptx_argument& given = part.given;
  if ((given.bytes == nullptr) == (given.tensor == nullptr))
    return bad_argument("%s must have either bytes or a tensor", name);
  if (given.tensor == nullptr) {
    if (given.map != nullptr) return bad_argument("%s has a map; it needs a tensor too", name);
    if (given.byte_count < 1 || given.byte_count > kMaxArguments)
      return bad_argument("%s has %d bytes; it must have 1 to %d", name, given.byte_count,
                          kMaxArguments);
    return absl::OkStatus();
  }
  call.bind(name, given.tensor, given.read_only != 0 ? Use::kRead : Use::kWrite, part.tensor);
  TILEPIPE_ASSIGN_OR_RETURN(part.map, read_struct((part.name + ".map").c_str(), given.map));
  return absl::OkStatus();
}

absl::StatusOr<TensorMapSpec> spec_of(const tilepipe_tensor_map& map, const TensorRef& tensor) {
  if (map.rank < 1 || map.rank > TensorMapSpec::kMaxRank)
    return bad_argument("the rank is %d; TMA needs 1 to 5", map.rank);
  if (map.round_to_tf32 != 0 && tensor.dtype != DType::kF32)
    return bad_argument("rounding to tf32 needs f32, not %s", name_of(tensor.dtype));
  const int last = map.rank - 1;
  if (map.strides[last] != 1)
    return bad_argument("the last stride is %d; TMA needs 1", map.strides[last]);
  TensorMapSpec spec{.address = tensor.data,
                     .dtype = map.round_to_tf32 != 0 ? DType::kTf32 : tensor.dtype,
                     .rank = map.rank,
                     .swizzle_bytes = map.swizzle_bytes == 0 ? 16 : map.swizzle_bytes,
                     .fill_nan = map.fill_nan != 0,
                     .spread_nibbles = map.spread_nibbles != 0};
  for (int i = 0; i <= last; ++i) {
    spec.dims[i] = map.shape[last - i];
    spec.box[i] = map.box[last - i];
    if (i > 0 && __builtin_mul_overflow(map.strides[last - i], size_of(tensor.dtype),
                                        &spec.stride_bytes[i - 1]))
      return bad_argument("a stride is %d; TMA needs less than 2^40 bytes", map.strides[last - i]);
  }
  return spec;
}

// Call it within `Call::run`, which moves the tensor.
absl::StatusOr<PtxArgument> value_of(const Part& part, const DeviceContext& device) {
  const tilepipe_ptx_argument& given = part.given;
  if (given.tensor == nullptr) {
    return PtxArgument::of_bytes(
        {static_cast<const u8*>(given.bytes), static_cast<size_t>(given.byte_count)});
  }
  if (given.map == nullptr) return PtxArgument(part.tensor);
  TILEPIPE_ASSIGN_OR_RETURN(const TensorMapSpec spec, spec_of(part.map, part.tensor));
  TILEPIPE_ASSIGN_OR_RETURN(const TensorMap map, device.encode(spec));
  return PtxArgument(map);
}

absl::StatusOr<std::vector<PtxArgument>> params_of(const std::deque<Part>& parts,
                                                   const DeviceContext& device) {
  std::vector<std::vector<u8>> joined;
  for (const Part& part : parts) {
    const absl::StatusOr<PtxArgument> value = value_of(part, device);
    TILEPIPE_RETURN_IF_ERROR(in_context(part.name, value.status()));
    if (part.given.joins_previous == 0) joined.emplace_back();
    if (joined.empty())
      return bad_argument("%s joins the previous one, but is the first", part.name);
    joined.back().insert(joined.back().end(), value->bytes().begin(), value->bytes().end());
  }
  std::vector<PtxArgument> params;
  params.reserve(joined.size());
  for (const std::vector<u8>& bytes : joined) params.push_back(PtxArgument::of_bytes(bytes));
  return params;
}

PtxLaunch shape_of(const tilepipe_ptx_shape& given) {
  const auto extent = [](const int64_t* along) {
    const auto at = [along](int axis) { return along[axis] == 0 ? 1 : along[axis]; };
    return Dim3{at(0), at(1), at(2)};
  };
  PtxLaunch shape{.grid = extent(given.grid),
                  .block = extent(given.block),
                  .cluster = extent(given.cluster),
                  .shared_bytes = given.shared_bytes,
                  .overlaps_previous = given.overlaps_previous != 0,
                  .cooperative = given.cooperative != 0};
  shape.grid.x = given.grid[0];
  return shape;
}

}  // namespace

tilepipe_code tilepipe_ptx_load(tilepipe_device* device, const char* text, const char* entry,
                                tilepipe_ptx_kernel** kernel) {
  return guarded([&]() -> absl::Status {
    if (kernel == nullptr) return bad_argument("kernel is null; it must be a place for the result");
    *kernel = nullptr;
    if (device == nullptr) return bad_argument("device is null; open one first");
    if (text == nullptr) return bad_argument("text is null; it must be PTX");
    if (entry == nullptr) return bad_argument("entry is null; it must be the name of a kernel");
    TILEPIPE_ASSIGN_OR_RETURN(PtxKernel loaded, PtxKernel::load(device->context, text, entry));
    *kernel = new tilepipe_ptx_kernel{std::move(loaded)};
    return absl::OkStatus();
  });
}

void tilepipe_ptx_close(tilepipe_ptx_kernel* kernel) { delete kernel; }

int64_t tilepipe_ptx_param_bytes(const tilepipe_ptx_kernel* kernel, int64_t index) {
  if (kernel == nullptr || index < 0 || index >= std::ssize(kernel->kernel.param_bytes()))
    return -1;
  return static_cast<int64_t>(kernel->kernel.param_bytes()[index]);
}

tilepipe_code tilepipe_ptx_launch(tilepipe_device* device, void* stream,
                                  const tilepipe_ptx_kernel* kernel,
                                  const tilepipe_ptx_shape* shape,
                                  const tilepipe_ptx_argument* const* arguments, int64_t count) {
  return guarded([&]() -> absl::Status {
    if (kernel == nullptr) return bad_argument("kernel is null; load one first");
    if (shape == nullptr) return bad_argument("shape is null; it must give the grid and the block");
    if (count < 0 || count > kMaxArguments)
      return bad_argument("count is %d; it must be 0 to %d", count, kMaxArguments);
    if (count > 0 && arguments == nullptr)
      return bad_argument("arguments is null; it must be a list of %d", count);
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("shape", shape));
    Call call(device, stream);
    call.distrust(kernel->kernel.name());
    std::deque<Part> parts;
    // Messages count whole params, as the caller's own call does.
    for (i64 i = 0, param = -1; i < count; ++i) {
      const auto next = read_struct("an argument", arguments[i]);
      if (param < 0 || !next.ok() || next->joins_previous == 0) ++param;
      parts.emplace_back().name = absl::StrFormat("argument %d", param);
      TILEPIPE_RETURN_IF_ERROR(bind(call, arguments[i], parts.back()));
    }
    absl::Status status = call.run([&](const Stream& in) -> absl::Status {
      TILEPIPE_ASSIGN_OR_RETURN(const auto params, params_of(parts, in.device()));
      return kernel->kernel.launch(in, shape_of(given), params);
    });
    if (std::optional<Report> report = Report::from(status)) device->add_report(*std::move(report));
    return status;
  });
}
