#include <algorithm>
#include <cmath>
#include <cstring>

#include <tilepipe/runtime/tuning/detail/saved_outputs.h>

namespace tilepipe::detail {
namespace {

constexpr i64 kMaxRuns = i64{1} << 20;
constexpr i64 kScaleSamples = 1 << 16;

struct Runs {
  std::vector<u8*> starts;
  i64 elements = 1;  // In each.
};

absl::StatusOr<Runs> runs_of(const TensorRef& tensor) {
  TILEPIPE_ASSIGN_OR_RETURN(const i64 bytes, byte_size(tensor.dtype, tensor.shape));
  if (bytes == 0) return Runs{};
  if (tensor.data == nullptr) return bad_argument("it has no memory");
  if (tensor.strides.size() != tensor.shape.size()) {
    return bad_argument("it has the shape %s and the strides %s; each size needs a stride",
                        to_string(tensor.shape), to_string(tensor.strides));
  }
  const auto width = static_cast<u64>(size_of(tensor.dtype));
  // Unsigned, so that an absurd stride wraps and is refused by the device.
  auto first = reinterpret_cast<u64>(tensor.data);
  std::vector<std::pair<u64, i64>> steps;  // Of the dimensions, with their sizes.
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    const auto stride = static_cast<u64>(tensor.strides[i]);
    if (tensor.shape[i] == 1 || stride == 0) continue;
    if (tensor.strides[i] < 0) first += stride * width * (tensor.shape[i] - 1);
    steps.emplace_back(tensor.strides[i] < 0 ? -stride : stride, tensor.shape[i]);
  }
  std::ranges::sort(steps);
  Runs runs{{bit_cast<u8*>(first)}};
  for (const auto& [step, size] : steps) {
    if (step == static_cast<u64>(runs.elements)) {
      runs.elements *= size;
      continue;
    }
    const i64 before = std::ssize(runs.starts);
    if (before * size > kMaxRuns) {
      return bad_argument("it lies in more than %d separate pieces; name the tensor that holds it",
                          kMaxRuns);
    }
    for (i64 i = before; i < before * size; ++i)
      runs.starts.push_back(bit_cast<u8*>(bit_cast<u64>(runs.starts[i - before]) + step * width));
  }
  return runs;
}

// Two units in the last place of a narrow type. Wide ones differ by the order of their long sums.
double default_tolerance(DType type) {
  if (type == DType::kF64) return 1e-10;
  if (type == DType::kF32) return 1e-4;
  return type == DType::kUe8m0 ? 0 : std::ldexp(2.0, -format_of(type).mantissa_bits);
}

double root_mean_square(const HostTensor& tensor) {
  double sum = 0;
  double count = 0;
  // An odd step visits every column of a matrix whose width is a power of two.
  for (i64 i = 0; i < tensor.size(); i += tensor.size() / kScaleSamples | 1) {
    const double value = tensor.get(i);
    if (!std::isfinite(value * value)) continue;
    sum += value * value;
    ++count;
  }
  return count == 0 ? 0 : std::sqrt(sum / count);
}

absl::Status compare(const HostTensor& actual, const HostTensor& expected, double tolerance) {
  const std::span<const u8> ours = actual.bytes();
  const std::span<const u8> theirs = expected.bytes();
  if (ours.empty() || std::memcmp(ours.data(), theirs.data(), ours.size()) == 0)
    return absl::OkStatus();
  const double scale = root_mean_square(expected);
  const i64 width = size_of(actual.dtype());
  // Decoding is slow, and most elements have the same bits.
  for (i64 byte = 0; byte < std::ssize(ours); ++byte) {
    if (ours[byte] == theirs[byte]) continue;
    const i64 i = byte / width;
    const double got = actual.get(i);
    const double want = expected.get(i);
    const bool close = std::isfinite(want)
                           ? std::abs(got - want) <= tolerance * (std::abs(want) + scale)
                           : got == want || (std::isnan(got) && std::isnan(want));
    if (!close || !is_float(actual.dtype()))
      return absl::DataLossError(absl::StrFormat("element %d is %.9g, not %.9g", i, got, want));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SavedOutputs> SavedOutputs::save(std::span<const TensorRef> outputs,
                                                const Stream& stream) {
  SavedOutputs saved(stream);
  const auto add = [&](const TensorRef& tensor) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(Runs runs, runs_of(tensor));
    TILEPIPE_ASSIGN_OR_RETURN(
        DeviceTensor copy,
        stream.device().allocate(tensor.dtype, {std::ssize(runs.starts), runs.elements}));
    const auto run_bytes = static_cast<size_t>(runs.elements * size_of(tensor.dtype));
    saved.outputs_.push_back({std::move(runs.starts), run_bytes, std::move(copy)});
    return saved.pack(saved.outputs_.back(), saved.outputs_.back().copy);
  };
  for (size_t i = 0; i < outputs.size(); ++i)
    TILEPIPE_RETURN_IF_ERROR(in_context(absl::StrFormat("saving outputs[%d]", i), add(outputs[i])));
  return saved;
}

absl::Status SavedOutputs::pack(const Output& output, const DeviceTensor& into) const {
  auto* to = static_cast<u8*>(into.view().data);
  for (const u8* run : output.runs) {
    TILEPIPE_RETURN_IF_ERROR(stream_.copy(to, run, output.run_bytes));
    to += output.run_bytes;
  }
  return absl::OkStatus();
}

absl::Status SavedOutputs::restore() const {
  for (const Output& output : outputs_) {
    const auto* from = static_cast<const u8*>(output.copy.view().data);
    for (u8* run : output.runs) {
      TILEPIPE_RETURN_IF_ERROR(stream_.copy(run, from, output.run_bytes));
      from += output.run_bytes;
    }
  }
  return absl::OkStatus();
}

absl::Status SavedOutputs::poison() const {
  for (const Output& output : outputs_) {
    for (u8* run : output.runs) TILEPIPE_RETURN_IF_ERROR(stream_.fill(run, 0xff, output.run_bytes));
  }
  return absl::OkStatus();
}

absl::StatusOr<SavedOutputs::Contents> SavedOutputs::read() const {
  Contents contents;
  for (const Output& output : outputs_) {
    const TensorRef& like = output.copy;
    TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor packed,
                              stream_.device().allocate(like.dtype, like.shape));
    TILEPIPE_RETURN_IF_ERROR(pack(output, packed));
    TILEPIPE_ASSIGN_OR_RETURN(contents.emplace_back(), packed.download());
  }
  return contents;
}

absl::Status compare_outputs(const SavedOutputs::Contents& actual,
                             const SavedOutputs::Contents& expected,
                             std::optional<double> tolerance) {
  for (size_t i = 0; i < actual.size(); ++i) {
    TILEPIPE_RETURN_IF_ERROR(in_context(
        absl::StrFormat("wrong result in outputs[%d]", i),
        compare(actual[i], expected[i], tolerance.value_or(default_tolerance(actual[i].dtype())))));
  }
  return absl::OkStatus();
}

}  // namespace tilepipe::detail
