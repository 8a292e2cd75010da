#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/runtime/device/detail/architecture.h>

namespace tilepipe::detail {
namespace {

// The dimensions of more than one element, by their strides' sizes in bytes, smallest first.
struct Steps {
  struct Step {
    i64 bytes;
    i64 count;
  };
  std::array<Step, 3> steps{};
  size_t size = 0;
  i64 begin;  // The lowest address.

  explicit Steps(const TensorRef& tensor) : begin(reinterpret_cast<i64>(tensor.data)) {
    for (size_t i = 0; i < std::min(tensor.shape.size(), steps.size()); ++i) {
      if (tensor.shape[i] <= 1) continue;
      const Step step{std::abs(tensor.strides[i]) * size_of(tensor.dtype), tensor.shape[i]};
      if (tensor.strides[i] < 0) begin -= step.bytes * (step.count - 1);
      size_t place = size++;
      for (; place > 0 && steps[place - 1].bytes > step.bytes; --place)
        steps[place] = steps[place - 1];
      steps[place] = step;
    }
  }
};

// The bytes of a tensor that is not empty: runs of `length`, multiples of `pitch` apart.
struct Footprint {
  i64 begin = 0;
  i64 end = 0;
  i64 length;
  i64 pitch = 0;

  // The `inner` smallest dimensions make up a run.
  Footprint(const TensorRef& tensor, size_t inner) : length(size_of(tensor.dtype)) {
    const Steps all(tensor);
    begin = all.begin;
    end = begin + length;
    for (size_t i = 0; i < all.size; ++i) {
      const auto [bytes, count] = all.steps[i];
      end += bytes * (count - 1);
      if (i < inner && (i + 1 < all.size || bytes == length)) {
        length += bytes * (count - 1);
      } else {
        pitch = std::gcd(pitch, bytes);
      }
    }
  }
};

bool may_overlap(const Footprint& a, const Footprint& b) {
  if (a.end <= b.begin || b.end <= a.begin) return false;
  // Different columns of one larger matrix interleave without meeting.
  const i64 period = std::gcd(a.pitch, b.pitch);
  if (period == 0) return true;
  const i64 gap = ((b.begin - a.begin) % period + period) % period;
  return gap < a.length || gap + b.length > period;
}

bool may_overlap(const TensorRef& a, const TensorRef& b) {
  return may_overlap(Footprint(a, 1), Footprint(b, 1)) &&
         may_overlap(Footprint(a, 2), Footprint(b, 2));
}

bool overlaps_itself(const TensorRef& tensor) {
  const auto [steps, size, begin] = Steps(tensor);
  if (size > 0 && steps[0].bytes == 0) return true;
  if (size < 2) return false;
  // The nearest two elements with one address are this many rows and columns apart.
  const auto [along, down, batch] = steps;
  const i64 common = std::gcd(down.bytes, along.bytes);
  if (along.bytes / common < down.count && down.bytes / common < along.count) return true;
  return size == 3 &&
         batch.bytes <= along.bytes * (along.count - 1) + down.bytes * (down.count - 1);
}

bool is_empty(const TensorRef& tensor) { return std::ranges::count(tensor.shape, 0) > 0; }

absl::Status check_ranked(Argument argument, std::initializer_list<DType> types, int most) {
  const auto& [name, tensor] = argument;
  if (tensor.rank() < 2 || tensor.rank() > most) {
    return bad_argument("%s has the shape %s; it must have 2 dimensions%s", name,
                        to_string(tensor.shape), most == 3 ? ", or 3" : "");
  }
  TILEPIPE_RETURN_IF_ERROR(check_type(argument, types));
  return check_matrix(name, tensor, tensor.dtype);
}

}  // namespace

absl::Status check_type(Argument argument, std::initializer_list<DType> types) {
  if (std::ranges::count(types, argument.tensor.dtype) > 0) return absl::OkStatus();
  const auto append_name = [](std::string* out, DType type) { *out += name_of(type); };
  return bad_argument("%s is %s; it must be %s", argument.name, name_of(argument.tensor.dtype),
                      absl::StrJoin(types, " or ", append_name));
}

absl::Status check_argument(Argument argument, std::initializer_list<DType> types) {
  return check_ranked(argument, types, 2);
}

absl::Status check_matrices(Argument argument, std::initializer_list<DType> types) {
  return check_ranked(argument, types, 3);
}

absl::Status check_shape(Argument argument, const Extents& shape, const char* why) {
  if (argument.tensor.shape == shape) return absl::OkStatus();
  return bad_argument("%s has the shape %s; it must be %s %s", argument.name,
                      to_string(argument.tensor.shape), to_string(shape), why);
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
    if (!is_empty(other.tensor) && may_overlap(output.tensor, other.tensor)) {
      return bad_argument("%s overlaps %s; an output needs memory of its own", output.name,
                          other.name);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> target_of(const std::string& arch) {
  if (const Architecture* found = find_architecture(arch)) return found->target;
  return bad_argument(
      "the arch is '%s'; it must be sm_90a, sm_100a, sm_120a or a simulator, such as sim:sm90 or "
      "ptx:sm90",
      absl::CEscape(arch));
}

const char* spelling_of(DType type) {
  // In the enum's order.
  static constexpr std::array kNames{
      "DType::kF64",   "DType::kF32",   "DType::kTf32", "DType::kF16",  "DType::kBf16",
      "DType::kE4m3",  "DType::kE5m2",  "DType::kE3m2", "DType::kE2m3", "DType::kE2m1",
      "DType::kUe4m3", "DType::kUe8m0", "DType::kBool", "DType::kI8",   "DType::kU8",
      "DType::kI16",   "DType::kU16",   "DType::kI32",  "DType::kU32",  "DType::kI64",
      "DType::kU64",   "DType::kI4"};
  return kNames.at(static_cast<size_t>(type));
}

const char* spelling_of(Grouping grouping) {
  static constexpr std::array kNames{"Grouping::kNone",   "Grouping::kBatch", "Grouping::kRows",
                                     "Grouping::kMasked", "Grouping::kDepth", "Grouping::kSlices"};
  return kNames.at(static_cast<size_t>(grouping));
}

}  // namespace tilepipe::detail
