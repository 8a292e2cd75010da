// How one weight lies in a checkpoint: recognise.cc works that out, and decode.cc follows it.
#pragma once

#include <tilepipe/ops/formats/operand.h>
#include <tilepipe/ops/formats/stored/detail/model_config.h>

namespace tilepipe::detail::stored {

// How the elements lie in the values' tensor.
enum class Coding : u8 {
  kOneEach,    // One in each of its elements.
  kBitStream,  // `bits` each along a row, the first lowest. An integer is offset by half its range.
  kRowPairs,   // A byte has the two's-complement nibbles of two rows.
};

struct StoredWeight {
  Companions parts;
  Extents shape;  // Of the numbers that it stands for.
  Format format;  // That `decode` gives.
  std::string warning = {};

  // The rest is for one with scales.
  DType element = DType::kE4m3;  // i8 for integers of any width.
  Coding coding = Coding::kOneEach;
  int bits = 8;
  Coord block = {};  // Of the stored scales, with 0 for a whole dimension.
  DType scale = DType::kF32;
  bool swizzled = false;
  bool zero_points = false;  // Whether any is not 0.
  bool reordered = false;    // Whether `kGroupIndex` scatters the groups.
  bool is_widened = false;   // Whether no format holds it, so that it is read as f32.
};

// Reads only headers and small tensors. Refuses what it would have to guess.
absl::StatusOr<StoredWeight> recognise(const TensorFile& file, const ModelConfig& config,
                                       const Companions& parts);

absl::StatusOr<HostOperand::Parts> decode(const TensorFile& file, const StoredWeight& weight);

// To the handler, or to standard error.
void warn(const std::string& text, const std::function<void(const std::string&)>& handler);

// Of the blocks, with one for each scale, as i8.
absl::StatusOr<HostTensor> read_zero_points(const TensorFile& file, const StoredWeight& weight);
// As f32 of one dimension, from the first role or else the inverses of the second.
absl::StatusOr<HostTensor> read_factors(const TensorFile& file, const Companions& parts, Role plain,
                                        Role inverse);

// The same bytes as another type and shape.
absl::StatusOr<HostTensor> relabelled(const HostTensor& tensor, DType type, Extents shape);
// The products count on the spare nibble, and on an NVFP4 scale's sign bit, being clear.
absl::Status check_unused_bits(const HostMicro& tensor);

}  // namespace tilepipe::detail::stored
