#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include <absl/strings/str_join.h>

#include <tilepipe/runtime/device/detail/float_environment.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/device/tensor.h>

namespace tilepipe {
namespace {

constexpr i64 kMaxBytes = i64{1} << 48;

template <class T> T read(const u8* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

template <class T> void write(u8* at, T value) { std::memcpy(at, &value, sizeof(T)); }

// Calls `visit` with a value of the integer type that `type` names.
template <class F> auto with_integer(DType type, F visit) {
  switch (type) {
    case DType::kI4:
    case DType::kI8: return visit(i8{});
    case DType::kI16: return visit(short{});
    case DType::kU16: return visit(u16{});
    case DType::kI32: return visit(i32{});
    case DType::kU32: return visit(u32{});
    case DType::kI64: return visit(i64{});
    case DType::kU64: return visit(u64{});
    default: return visit(u8{});
  }
}

template <class T> T clamped(double value) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(value)) return 0;
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  if (value <= static_cast<double>(Limits::min())) return Limits::min();
  return static_cast<T>(std::nearbyint(value));
}

// Whole models pass through these two, for which the general conversion is several times slower.
double byte_float(DType type, u8 code) {
  constexpr auto kFirst = static_cast<size_t>(DType::kE4m3);
  static const auto kValues = [] {
    std::array<std::array<double, 256>, static_cast<size_t>(DType::kUe8m0) - kFirst> values{};
    for (size_t i = 0; i < values.size() * 256; ++i) {
      const FloatParts parts = detail::decode(static_cast<DType>(kFirst + i / 256), i % 256);
      values[i / 256][i % 256] = bit_cast<double>(detail::encode(DType::kF64, parts));
    }
    return values;
  }();
  return kValues[static_cast<size_t>(type) - kFirst][code];
}

bf16 to_bf16(double value) {
  if (!(std::abs(value) >= 0x1p-126 && std::abs(value) < 0x1p127)) return bf16::from(value);
  constexpr int kDropped = 52 - 7;
  const auto bits = bit_cast<u64>(value);
  const u64 rounded = (bits + (u64{1} << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  return {static_cast<u16>(
      bit_cast<u32>(static_cast<float>(bit_cast<double>(rounded << kDropped))) >> 16)};
}

// One element of `view` after another along its last dimension, from dimension `depth` inward.
u8* gather(const TensorRef& view, size_t depth, const u8* from, u8* to) {
  const i64 width = size_of(view.dtype);
  if (depth == view.shape.size()) return std::copy_n(from, width, to);
  if (depth + 1 == view.shape.size() && view.strides[depth] == 1) {
    return std::copy_n(from, view.shape[depth] * width, to);
  }
  for (i64 i = 0; i < view.shape[depth]; ++i) {
    to = gather(view, depth + 1, from + i * view.strides[depth] * width, to);
  }
  return to;
}

}  // namespace

std::string name_of(DType type) {
  static constexpr std::array kNames{
      "f64",   "f32",  "tf32", "f16", "bf16", "e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "ue4m3",
      "ue8m0", "bool", "i8",   "u8",  "i16",  "u16",  "i32",  "u32",  "i64",  "u64",  "i4"};
  const auto index = static_cast<size_t>(type);
  return index < kNames.size() ? kNames[index] : "unknown";
}

std::string to_string(const Extents& extents) { return "[" + absl::StrJoin(extents, ", ") + "]"; }

Extents row_major_strides(const Extents& shape) {
  Extents strides(shape.size());
  u64 stride = 1;  // Wraps for a shape that `byte_size` refuses.
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = static_cast<i64>(stride);
    stride *= static_cast<u64>(shape[i]);
  }
  return strides;
}

absl::StatusOr<i64> byte_size(DType type, const Extents& shape) {
  i64 bytes = size_of(type);
  for (const i64 extent : shape) {
    if (extent < 0) return bad_argument("the shape %s has a negative size", to_string(shape));
    if (extent > kMaxBytes / bytes) {
      return bad_argument("the shape %s exceeds the limit of 2^48 bytes", to_string(shape));
    }
    bytes *= std::max<i64>(extent, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

TensorRef TensorRef::transposed() const {
  TensorRef result = *this;
  if (const size_t last = shape.size() - 1; rank() >= 2 && strides.size() == shape.size()) {
    std::swap(result.shape[last], result.shape[last - 1]);
    std::swap(result.strides[last], result.strides[last - 1]);
  }
  return result;
}

TensorRef TensorRef::slice(int dimension, i64 begin, i64 end) const {
  const auto index = static_cast<size_t>(dimension);
  if (index >= shape.size() || index >= strides.size()) return {data, dtype, {0}};
  TensorRef result = *this;
  const i64 extent = std::max<i64>(shape[index], 0);
  begin = std::clamp<i64>(begin, 0, extent);
  result.shape[index] = std::clamp(end, begin, extent) - begin;
  result.data = static_cast<u8*>(data) + begin * strides[index] * size_of(dtype);
  return result;
}

absl::StatusOr<HostTensor> HostTensor::zeros(DType type, Extents shape) {
  TILEPIPE_ASSIGN_OR_RETURN(const i64 bytes, byte_size(type, shape));
  HostTensor tensor;
  tensor.data_.reset(static_cast<u8*>(std::calloc(static_cast<size_t>(bytes) + 1, 1)));
  if (tensor.data_ == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the host has no memory for a %s %s tensor of %d bytes", to_string(shape),
                        name_of(type), bytes));
  }
  tensor.dtype_ = type;
  tensor.shape_ = std::move(shape);
  tensor.size_ = bytes / size_of(type);
  return tensor;
}

absl::StatusOr<HostTensor> HostTensor::of(DType type, Extents shape,
                                          std::span<const double> values) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor tensor, zeros(type, std::move(shape)));
  if (std::ssize(values) != tensor.size()) {
    return bad_argument("%d values do not fill the shape %s", values.size(),
                        to_string(tensor.shape()));
  }
  const detail::DefaultFloatEnvironment environment;
  for (i64 i = 0; i < tensor.size(); ++i) tensor.set(i, values[static_cast<size_t>(i)]);
  return tensor;
}

absl::StatusOr<HostTensor> HostTensor::normal(DType type, Extents shape, u64 seed) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor tensor, zeros(type, std::move(shape)));
  const detail::DefaultFloatEnvironment environment;
  std::mt19937_64 engine(seed);
  std::normal_distribution<float> distribution;
  for (i64 i = 0; i < tensor.size(); ++i) tensor.set(i, distribution(engine));
  return tensor;
}

absl::StatusOr<HostTensor> HostTensor::copy_of(const TensorRef& view) {
  if (view.strides.size() != view.shape.size()) {
    return bad_argument("the shape %s and the strides %s differ in length", to_string(view.shape),
                        to_string(view.strides));
  }
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor tensor, zeros(view.dtype, view.shape));
  if (tensor.size() > 0) gather(view, 0, static_cast<const u8*>(view.data), tensor.data_.get());
  return tensor;
}

double HostTensor::get(i64 index) const {
  const u8* at = data_.get() + index * size_of(dtype_);
  switch (dtype_) {
    case DType::kF64: return read<double>(at);
    case DType::kF32: return read<float>(at);
    case DType::kTf32: return read<tf32>(at).to_float();
    case DType::kBf16: return read<bf16>(at).to_float();
    case DType::kF16: return read<f16>(at).to_float();
    case DType::kUe8m0: return read<ue8m0>(at).to_float();
    default: break;
  }
  if (is_float(dtype_)) return byte_float(dtype_, *at);
  return with_integer(dtype_,
                      [&](auto zero) { return static_cast<double>(read<decltype(zero)>(at)); });
}

void HostTensor::set(i64 index, double value) {
  u8* at = data_.get() + index * size_of(dtype_);
  switch (dtype_) {
    case DType::kF64: return write(at, value);
    case DType::kF32: return write(at, static_cast<float>(value));
    case DType::kTf32: return write(at, tf32::from(value));
    case DType::kBf16: return write(at, to_bf16(value));
    case DType::kF16: return write(at, f16::from(value));
    case DType::kUe4m3: return write(at, ue4m3::from(value));
    case DType::kUe8m0:
      return write(
          at, std::isnan(value) ? ue8m0{ue8m0::kNan} : ue8m0::from_exponent(std::ilogb(value)));
    case DType::kBool: return write(at, static_cast<u8>(value != 0));
    default: break;
  }
  if (is_float(dtype_)) {
    const FloatParts parts = detail::decode(DType::kF64, bit_cast<u64>(value));
    return write(at, static_cast<u8>(detail::encode(dtype_, parts, {.saturate = true})));
  }
  with_integer(dtype_, [&](auto zero) { write(at, clamped<decltype(zero)>(value)); });
}

absl::StatusOr<HostTensor> HostTensor::with_padded_rows() const {
  if (shape_.empty()) return bad_argument("a scalar has no rows to pad");
  const i64 row_bytes = shape_.back() * size_of(dtype_);
  const i64 pitch = round_up<i64>(row_bytes, 16);
  Extents shape = shape_;
  shape.back() = pitch / size_of(dtype_);
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor tensor, zeros(dtype_, shape));
  for (i64 row = 0; row * shape_.back() < size_; ++row) {
    std::copy_n(data_.get() + row * row_bytes, row_bytes, tensor.data_.get() + row * pitch);
  }
  return tensor;
}

absl::StatusOr<HostTensor> HostTensor::converted(DType type) const {
  if (type == dtype_) return copy_of(view());
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor tensor, zeros(type, shape_));
  const detail::DefaultFloatEnvironment environment;
  for (i64 i = 0; i < size_; ++i) tensor.set(i, get(i));
  return tensor;
}

}  // namespace tilepipe
