#include <algorithm>
#include <array>
#include <climits>
#include <cstring>

#include <tilepipe/ops/capi/detail/call.h>
#include <tilepipe/ops/capi/detail/device.h>
#include <tilepipe/ops/formats/detail/parts.h>

namespace tilepipe::capi {
namespace {

constexpr int kMaxRank = 16;
constexpr i64 kMaxReach = i64{1} << 48;
// That of a `DeviceBuffer`, and more than any kernel asks of an address.
constexpr u64 kAlignment = 256;
// The most that compilers assume of a pointer. With more, a foreign kernel could stray before most
// tensors and still be in their buffers.
constexpr u64 kForeignAlignment = 16;

struct KnownType {
  DLDataType given;
  DType type;
};

constexpr std::array<KnownType, 16> kTypes{{
    {{kDLBfloat, 16, 1}, DType::kBf16},
    {{kDLFloat, 16, 1}, DType::kF16},
    {{kDLFloat, 32, 1}, DType::kF32},
    {{kDLFloat, 64, 1}, DType::kF64},
    {{TILEPIPE_DL_FLOAT8_E4M3FN, 8, 1}, DType::kE4m3},
    {{TILEPIPE_DL_FLOAT8_E5M2, 8, 1}, DType::kE5m2},
    {{TILEPIPE_DL_FLOAT8_E8M0FNU, 8, 1}, DType::kUe8m0},
    {{kDLInt, 8, 1}, DType::kI8},
    {{kDLInt, 16, 1}, DType::kI16},
    {{kDLInt, 32, 1}, DType::kI32},
    {{kDLInt, 64, 1}, DType::kI64},
    {{kDLUInt, 8, 1}, DType::kU8},
    {{TILEPIPE_DL_FLOAT4_E2M1FN, 4, 2}, DType::kU8},
    {{kDLUInt, 16, 1}, DType::kU16},
    {{kDLUInt, 32, 1}, DType::kU32},
    {{kDLUInt, 64, 1}, DType::kU64},
}};

// As a number, since a later DLPack has more kinds than this header's enum can hold.
i32 kind_of(const DLDevice& place) { return bit_cast<std::array<i32, 2>>(place)[0]; }

std::string describe(const DLDevice& place) {
  if (kind_of(place) == kDLCPU) return "the CPU";
  if (kind_of(place) == kDLCUDA) return absl::StrFormat("GPU %d", place.device_id);
  return absl::StrFormat("a device of DLPack type %d", kind_of(place));
}

bool is_reachable(const DLDevice& place, const DLDevice& from) {
  if (kind_of(from) == kDLCPU) return kind_of(place) == kDLCPU || kind_of(place) == kDLCUDAHost;
  return kind_of(place) == kDLCUDAManaged ||
         (kind_of(place) == kDLCUDA && place.device_id == from.device_id);
}

// The messages lack their subject, which is only spelled out for a failure.
absl::StatusOr<TensorRef> view_of(const DLTensor* given, const tilepipe_device* device) {
  if (given == nullptr) return bad_argument("is null; it must be a tensor");
  if (device != nullptr && !is_reachable(given->device, device->place)) {
    return bad_argument("is on %s; for %s it must be on %s", describe(given->device),
                        device->context.info().name, describe(device->place));
  }
  const auto [code, bits, lanes] = given->dtype;
  const auto* known = std::ranges::find(kTypes, bit_cast<u32>(given->dtype),
                                        [](KnownType entry) { return bit_cast<u32>(entry.given); });
  if (known == kTypes.end()) {
    return bad_argument("has the DLPack type %d, of %d bits and %d lanes; no op takes that", code,
                        bits, lanes);
  }
  const int rank = given->ndim;
  if (rank < 0 || rank > kMaxRank)
    return bad_argument("has %d dimensions; it must have 0 to %d", rank, kMaxRank);
  if (rank > 0 && given->shape == nullptr)
    return bad_argument("has %d dimensions and a null shape", rank);
  const Extents shape(given->shape, given->shape + rank);
  if (const absl::StatusOr<i64> bytes = byte_size(known->type, shape); !bytes.ok())
    return bad_argument("is no tensor: %s", bytes.status().message());
  if (given->data == nullptr && std::ranges::count(shape, 0) == 0)
    return bad_argument("has the shape %s and null data", to_string(shape));
  return TensorRef{bit_cast<void*>(bit_cast<u64>(given->data) + given->byte_offset), known->type,
                   shape,
                   given->strides == nullptr ? row_major_strides(shape)
                                             : Extents(given->strides, given->strides + rank)};
}

// Only its own elements, since another thread may be writing those between them.
void copy_elements(const TensorRef& view, int dimension, const u8* from, u8* to) {
  const i64 element = size_of(view.dtype);
  const bool packed_row = dimension + 1 == view.rank() && view.strides.back() == 1;
  if (packed_row || dimension == view.rank()) {
    const i64 bytes = packed_row ? element * view.cols() : element;
    // A part of an output that is only read, as a given tensor scale is, may be read-only memory.
    if (std::memcmp(to, from, bytes) != 0) std::memcpy(to, from, bytes);
    return;
  }
  for (i64 i = 0; i < view.shape[dimension]; ++i) {
    const i64 offset = i * view.strides[dimension] * element;
    copy_elements(view, dimension + 1, from + offset, to + offset);
  }
}

// Checkpoints store the scales of rows as a vector, and that of a matrix with no dimensions.
TensorRef with_rank(TensorRef grid, int rank) {
  while (grid.rank() < rank) {
    grid.shape.push_back(1);
    grid.strides.push_back(1);
  }
  return grid;
}

}  // namespace

absl::StatusOr<std::pair<u64, u64>> reach_of(const TensorRef& view) {
  if (std::ranges::count(view.shape, 0) > 0) return std::pair<u64, u64>{};
  const i64 element = size_of(view.dtype);
  std::pair<u64, u64> reach{0, element};
  for (int i = 0; i < view.rank(); ++i) {
    const i64 steps = view.shape[i] - 1;
    if (steps == 0) continue;
    const i64 most = kMaxReach / element / steps;
    if (view.strides[i] > most || view.strides[i] < -most) {
      return bad_argument("has the shape %s and the strides %s; it must lie within 2^48 bytes",
                          to_string(view.shape), to_string(view.strides));
    }
    (view.strides[i] < 0 ? reach.first : reach.second) +=
        std::abs(view.strides[i]) * steps * element;
  }
  return reach;
}

absl::Status for_each_part(GemmOperand& operand,
                           absl::FunctionRef<absl::Status(TensorRef&)> visit) {
  absl::Status status;
  const auto take = [&](std::optional<TensorRef>& part) {
    if (part && status.ok()) status = visit(*part);
  };
  if (operand.meta || !operand.packed) status = visit(operand.values);
  take(operand.packed ? operand.packed : operand.meta);
  take(operand.scales);
  take(operand.tensor_scale);
  if (operand.affine && status.ok()) {
    status = visit(operand.affine->scales);
    take(operand.affine->zero_points);
  }
  return status;
}

GemmOperand Operand::view() const {
  const Format format = kFormats.at(given.format).format;
  if (format.is_affine()) {
    AffineRef parts{
        is_float(format.element) && values.dtype == DType::kE5m2 ? DType::kE5m2 : format.element,
        format.scale_block,
        values,
        with_rank(scales, values.rank()),
        {},
        given.k};
    if (given.group_size != 0) parts.block.col = static_cast<int>(given.group_size);
    if (given.zero_points != nullptr) parts.zero_points = with_rank(zero_points, values.rank());
    return given.packed ? detail::as_packed(parts) : parts;
  }
  if (given.packed && format.two_of_four) return SparseRef{values, {}, scales};
  GemmOperand operand = GemmOperand::of(format, values, scales, tensor_scale);
  if (!format.is_microscaled()) return operand;
  if (given.k != 0) operand.k = given.k;
  if (given.interleaved_scales) operand.scale_layout = ScaleLayout::kInterleaved;
  // DLPack has no unsigned e4m3, and checkpoints store a tensor scale with no dimensions.
  if (format.scale == DType::kUe4m3 && scales.dtype == DType::kE4m3)
    operand.scales->dtype = DType::kUe4m3;
  if (format.tensor_scale && tensor_scale.rank() == 0)
    operand.tensor_scale = {tensor_scale.data, tensor_scale.dtype, {1}};
  if (given.packed) {
    // The blocks hold both values and scales, so `scales` only tells the experts and the rows.
    operand.packed = values;
    operand.values = {nullptr, DType::kU8, scales.shape};
    if (scales.rank() > 0) operand.values.shape.back() = ceil_div<i64>(given.k, 2);
    operand.k = given.k;
    operand.scales.reset();
    operand.constant = true;
  }
  return operand;
}

DLDataType dlpack_type(DType type) {
  return std::ranges::find(kTypes, type == DType::kUe4m3 ? DType::kE4m3 : type, &KnownType::type)
      ->given;
}

Call::Call(const tilepipe_device* device, void* stream) : device_(device), stream_(stream) {
  if (device == nullptr) status_ = bad_argument("device is null; open one first");
}

absl::Status Call::bind_part(const char* name, const char* part, const DLTensor* given, Use use,
                             TensorRef& view) {
  const absl::Status status = [&]() -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(view, view_of(given, device_));
    TILEPIPE_ASSIGN_OR_RETURN(const auto reach, reach_of(view));
    const auto first = bit_cast<u64>(view.data);
    if (reach.second > 0)
      bound_.push_back({name, &view, use, first - reach.first, first + reach.second});
    return absl::OkStatus();
  }();
  return status.ok() ? status : bad_argument("%s%s %s", name, part, status.message());
}

absl::Status Call::bind_parts(const char* name, const tilepipe_operand* given, Use use,
                              Operand& operand) {
  if (given == nullptr) return bad_argument("%s is null; it must be an operand", name);
  TILEPIPE_ASSIGN_OR_RETURN(operand.given, read_struct(name, given));
  const tilepipe_operand& parts = operand.given;
  if (parts.format < 0 || parts.format >= std::ssize(kFormats)) {
    return bad_argument("%s.format is %d; it must be 0 to %d", name, parts.format,
                        kFormats.size() - 1);
  }
  const auto& [format_name, format] = kFormats[parts.format];
  if (parts.scales != nullptr && format.is_plain())
    return bad_argument("%s has scales, but its format is plain", name);
  if (parts.packed != 0 && format.packing() == 1 && !format.two_of_four)
    return bad_argument("%s.packed is set, but %s is never packed", name, format_name);
  // Packed MXFP4 keeps a factor there that its blocks have no room for.
  const bool has_tensor_scale = format.tensor_scale || (parts.packed && format.is_microscaled() &&
                                                        parts.tensor_scale != nullptr);
  if (parts.tensor_scale != nullptr && !has_tensor_scale)
    return bad_argument("%s.tensor_scale is set, but %s has none", name, format_name);
  if (parts.zero_points != nullptr && !format.is_affine())
    return bad_argument("%s.zero_points is set, but %s has none", name, format_name);
  if (parts.group_size != 0 && (!format.is_affine() || format.scale_block.col == 0))
    return bad_argument("%s.group_size is %d, but %s has no groups", name, parts.group_size,
                        format_name);
  if (parts.group_size < 0 || parts.group_size > INT_MAX)
    return bad_argument("%s.group_size is %d; it must be 0 to %d", name, parts.group_size, INT_MAX);
  if (parts.interleaved_scales != 0 && !format.is_microscaled()) {
    return bad_argument("%s.interleaved_scales is set, but %s is not microscaled", name,
                        format_name);
  }
  TILEPIPE_RETURN_IF_ERROR(
      bind_part(name, format.is_plain() ? "" : ".values", parts.values, use, operand.values));
  if (const i64 k = operand.values.cols() * (format.two_of_four ? 2 : 1);
      parts.k != 0 && parts.k != k && !format.is_microscaled() && format.packing() == 1) {
    return bad_argument("%s.k is %d; for %s it must be 0, or the %d that its values give", name,
                        parts.k, format_name, k);
  }
  if (format.is_plain()) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(bind_part(name, ".scales", parts.scales, use, operand.scales));
  if (parts.zero_points != nullptr)
    return bind_part(name, ".zero_points", parts.zero_points, use, operand.zero_points);
  if (!has_tensor_scale) return absl::OkStatus();
  return bind_part(name, ".tensor_scale", parts.tensor_scale, use, operand.tensor_scale);
}

void Call::bind(const char* name, const DLTensor* given, Use use, TensorRef& view) {
  if (status_.ok()) status_ = bind_part(name, "", given, use, view);
}

void Call::bind(const char* name, const tilepipe_operand* given, Use use, Operand& operand) {
  if (status_.ok()) status_ = bind_parts(name, given, use, operand);
}

void Call::bind(const char* name, const DLTensor* given, std::optional<TensorRef>& view) {
  if (given != nullptr) bind(name, given, Use::kRead, view.emplace());
}

absl::Status Call::run(absl::FunctionRef<absl::Status(const Stream&)> op) {
  TILEPIPE_RETURN_IF_ERROR(status_);
  TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device_->context.borrow_stream(stream_));
  return device_->context.info().simulated ? run_on_copies(stream, op) : op(stream);
}

u64 Call::Copy::offset_of(const Bound& tensor) const {
  return bit_cast<u64>(tensor.view->data) - bit_cast<u64>(buffer.data());
}

absl::Status Call::Copy::read() {
  bytes.resize(buffer.size());
  return buffer.device().read(bytes, buffer.data());
}

absl::StatusOr<std::vector<Call::Copy>> Call::copy_in(const DeviceContext& device) {
  std::vector<Copy> copies;
  std::ranges::stable_sort(bound_, {}, &Bound::begin);
  for (size_t first = 0, next = 0; first < bound_.size(); first = next) {
    const u64 begin = bound_[first].begin;
    u64 end = bound_[first].end;
    for (++next; next < bound_.size() && bound_[next].begin < end; ++next)
      end = std::max(end, bound_[next].end);
    // A mapped checkpoint's tensors may start at any byte, which a move to a GPU would mend too.
    const u64 lead = foreign_ ? begin % kForeignAlignment
                              : begin % kAlignment - begin % size_of(bound_[first].view->dtype);
    TILEPIPE_ASSIGN_OR_RETURN(DeviceBuffer buffer, device.allocate(lead + end - begin));
    const u64 copy = bit_cast<u64>(buffer.data()) + lead;
    TILEPIPE_RETURN_IF_ERROR(
        device.write(bit_cast<void*>(copy), {bit_cast<const u8*>(begin), end - begin}));
    copies.push_back({{&bound_[first], next - first}, std::move(buffer), begin - lead});
    for (const Bound& tensor : copies.back().tensors)
      tensor.view->data = bit_cast<void*>(bit_cast<u64>(tensor.view->data) + copy - begin);
  }
  return copies;
}

// The machine knows only whole buffers, so it cannot see these.
absl::Status Call::check_changes(const Copy& copy, std::vector<u8> before) const {
  if (before == copy.bytes) return absl::OkStatus();
  for (const Bound& tensor : copy.tensors) {
    const u64 offset = copy.offset_of(tensor);
    if (tensor.use == Use::kWrite)
      copy_elements(*tensor.view, 0, &copy.bytes[offset], &before[offset]);
  }
  const u64 stray = std::ranges::mismatch(before, copy.bytes).in1 - before.begin();
  if (stray == before.size()) return absl::OkStatus();
  const Bound& near = *std::ranges::find_if(
      copy.tensors, [&](const Bound& tensor) { return copy.origin + stray < tensor.end; });
  const bool read_only = near.use == Use::kRead;
  return Report{
      .kind = read_only ? ReportKind::kMisuse : ReportKind::kOutOfBounds,
      .headline = absl::StrFormat("the kernel changes byte %d of %s, which is %s",
                                  static_cast<i64>(stray - copy.offset_of(near)), near.name,
                                  read_only ? "read-only" : "in none of its elements"),
      .lines = {},
      .advice = read_only ? "Pass a tensor that may be written."
                          : "Check the masks and strides of its stores, or pass the whole tensor "
                            "that this one is a view of.",
      .kernel = foreign_.value_or("")}
      .to_status();
}

absl::Status Call::run_on_copies(const Stream& stream,
                                 absl::FunctionRef<absl::Status(const Stream&)> op) {
  TILEPIPE_ASSIGN_OR_RETURN(std::vector<Copy> copies, copy_in(stream.device()));
  std::optional<DeviceBuffer> scratch;
  if (scratch_ != nullptr) {
    TILEPIPE_ASSIGN_OR_RETURN(scratch, stream.device().allocate(scratch_->bytes));
    scratch_->data = scratch->data();
  }
  if (foreign_) {
    for (Copy& copy : copies) TILEPIPE_RETURN_IF_ERROR(copy.read());
  }

  TILEPIPE_RETURN_IF_ERROR(op(stream));

  for (Copy& copy : copies) {
    if (!foreign_ && std::ranges::count(copy.tensors, Use::kWrite, &Bound::use) == 0) continue;
    std::vector<u8> before = std::exchange(copy.bytes, {});
    TILEPIPE_RETURN_IF_ERROR(copy.read());
    if (foreign_) TILEPIPE_RETURN_IF_ERROR(check_changes(copy, std::move(before)));
  }
  for (const Copy& copy : copies) {
    for (const Bound& tensor : copy.tensors) {
      const u64 offset = copy.offset_of(tensor);
      if (tensor.use == Use::kWrite)
        copy_elements(*tensor.view, 0, &copy.bytes[offset], bit_cast<u8*>(copy.origin + offset));
    }
  }
  return absl::OkStatus();
}

}  // namespace tilepipe::capi
