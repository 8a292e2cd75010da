#include <algorithm>
#include <cstdlib>
#include <numeric>

#include <absl/strings/str_join.h>

#include <tilepipe/ops/arguments.h>

namespace tilepipe::detail {
namespace {

// The bytes of a matrix that is not empty: `lines` runs of `length`, `pitch` apart.
struct Footprint {
  i64 begin;
  i64 length = 0;
  i64 pitch = 0;
  i64 lines = 1;

  explicit Footprint(const TensorRef& tensor) : begin(reinterpret_cast<i64>(tensor.data)) {
    const i64 width = size_of(tensor.dtype);
    const auto step = [&](size_t i) {
      return tensor.shape[i] > 1 ? std::abs(tensor.strides[i]) * width : 0;
    };
    for (size_t i = 0; i < 2; ++i) {
      if (tensor.strides[i] < 0) begin -= step(i) * (tensor.shape[i] - 1);
    }
    const size_t outer = step(0) >= step(1) ? 0 : 1;
    length = step(1 - outer) * (tensor.shape[1 - outer] - 1) + width;
    pitch = step(outer);
    lines = tensor.shape[outer];
  }
  i64 end() const { return begin + pitch * (lines - 1) + length; }
};

bool may_overlap(const Footprint& a, const Footprint& b) {
  if (a.end() <= b.begin || b.end() <= a.begin) return false;
  // Different columns of one larger matrix interleave without meeting.
  const i64 period = std::gcd(a.pitch, b.pitch);
  if (period == 0) return true;
  const i64 gap = ((b.begin - a.begin) % period + period) % period;
  return gap < a.length || gap + b.length > period;
}

bool overlaps_itself(const TensorRef& tensor) {
  const i64 down = std::abs(tensor.rows() > 1 ? tensor.strides[0] : 1);
  const i64 along = std::abs(tensor.cols() > 1 ? tensor.strides[1] : 1);
  if (down == 0 || along == 0) return true;
  // The nearest two elements with one address are this many rows and columns apart.
  const i64 common = std::gcd(down, along);
  return along / common < tensor.rows() && down / common < tensor.cols();
}

bool is_empty(const TensorRef& tensor) { return tensor.rows() == 0 || tensor.cols() == 0; }

}  // namespace

absl::Status check_argument(Argument argument, std::initializer_list<DType> types) {
  const auto& [name, tensor] = argument;
  if (tensor.rank() != 2)
    return bad_argument("%s has the shape %s; it must have 2 dimensions", name,
                        to_string(tensor.shape));
  if (std::ranges::count(types, tensor.dtype) == 0) {
    const auto append_name = [](std::string* out, DType type) { *out += name_of(type); };
    return bad_argument("%s is %s; it must be %s", name, name_of(tensor.dtype),
                        absl::StrJoin(types, " or ", append_name));
  }
  return check_matrix(name, tensor, tensor.dtype);
}

absl::Status check_shape(Argument argument, i64 rows, i64 cols, const char* why) {
  if (argument.tensor.rows() == rows && argument.tensor.cols() == cols) return absl::OkStatus();
  return bad_argument("%s has the shape %s; it must be [%d, %d] %s", argument.name,
                      to_string(argument.tensor.shape), rows, cols, why);
}

absl::Status check_output(Argument output, std::initializer_list<Argument> others) {
  if (is_empty(output.tensor)) return absl::OkStatus();
  if (overlaps_itself(output.tensor)) {
    return bad_argument(
        "%s has the shape %s and the strides %s; an output's elements must not share an address",
        output.name, to_string(output.tensor.shape), to_string(output.tensor.strides));
  }
  for (const Argument& other : others) {
    if (!is_empty(other.tensor) && may_overlap(Footprint(output.tensor), Footprint(other.tensor))) {
      return bad_argument("%s overlaps %s; an output needs memory of its own", output.name,
                          other.name);
    }
  }
  return absl::OkStatus();
}

const char* spelling_of(DType type) {
  switch (type) {
    case DType::kF16: return "DType::kF16";
    case DType::kBf16: return "DType::kBf16";
    case DType::kE4m3: return "DType::kE4m3";
    case DType::kF32: return "DType::kF32";
    default: return "no_such_type";
  }
}

}  // namespace tilepipe::detail
