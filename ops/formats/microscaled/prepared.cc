#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include <tilepipe/ops/formats/microscaled/prepared.h>
#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/pipeline/sm90/detail/packing.h>

namespace tilepipe {
namespace {

using detail::Packing;

// Of one matrix. They are padded as interleaved scales are, so one distance between matrices
// serves.
i64 bands_of(i64 rows) { return round_up<i64>(rows, kScaleAtomRows) / Packing::kRows; }

// The bits of a word that `Packing::pair` makes into a byte's two codes, for each of its pairs.
std::array<std::array<u32, 256>, 4> places_of_bytes() {
  constexpr std::array<u32, 8> kInPair{6, 7, 8, 15, 22, 23, 24, 31};
  std::array<std::array<u32, 256>, 4> places{};
  for (size_t pair = 0; pair < places.size(); ++pair) {
    for (int from = 0; from < 32; ++from) {
      const u32 to = Packing::pair(1U << from, static_cast<int>(pair));
      const auto bit = std::ranges::find(kInPair, std::countr_zero(to)) - kInPair.begin();
      for (size_t byte = 0; byte < 256; ++byte) {
        if ((byte >> bit & 1) != 0) places[pair][byte] |= 1U << from;
      }
    }
  }
  return places;
}

// What becomes of a block with one code of scale.
struct BlockRule {
  u32 scale = 0;
  u8 keep = 0;  // The bits of its bytes.
  u8 flip = 0;
};

// A packed scale is a positive, normal bf16 or infinity. So a scale of 0 clears the elements
// instead, and NaN is zeros times infinity.
BlockRule rule_for(MicroFormat format, u8 code, int shift) {
  const double scale =
      has_tensor_scale(format)
          ? std::ldexp(double{e4m3{code}.to_float()}, 126) / detail::kNvFp4Shortfall
          : std::ldexp(double{ue8m0{code}.to_float()}, 126 - shift);
  const u32 bits = bf16::from(std::isnan(scale) ? INFINITY : std::abs(scale)).bits;
  return {bits >> Packing{format}.scale_shift() & 0xff,
          static_cast<u8>(std::isnan(scale) || scale == 0 ? 0 : 0xff),
          static_cast<u8>(scale < 0 ? 0x88 : 0)};
}

// An MX scale must also hold the 2^126 that the codes lack, so it can be at most 2. Larger ones are
// all lowered by this many powers of two, unless that would push the small ones towards underflow.
std::optional<int> exponent_shift(const HostMicro& weights) {
  constexpr int kLargest = 128;
  constexpr int kMostShift = 32;
  constexpr int kLeastShifted = 64;
  if (has_tensor_scale(weights.format)) return 0;
  const std::span<const u8> scales = weights.scales.bytes();
  int shift = 0;
  for (const u8 code : scales) {
    if (code != ue8m0::kNan) shift = std::max(shift, code - kLargest);
  }
  if (shift > kMostShift) return std::nullopt;
  const auto blocks = static_cast<size_t>(weights.scales.shape().back());
  const auto row_bytes = static_cast<size_t>(weights.values.shape().back());
  for (size_t i = 0; shift > 0 && i < scales.size(); ++i) {
    if (scales[i] >= kLeastShifted) continue;
    const auto rest =
        weights.values.bytes().subspan(i / blocks * row_bytes, row_bytes).subspan(i % blocks * 16);
    const auto block = rest.first(std::min<size_t>(rest.size(), 16));
    if (std::ranges::any_of(block, [](u8 byte) { return (byte & 0x77) != 0; })) return std::nullopt;
  }
  return shift;
}

class Packer {
 public:
  Packer(const HostMicro& weights, int shift)
      : weights_(weights), packing_{weights.format}, places_(places_of_bytes()) {
    for (size_t code = 0; code < rules_.size(); ++code)
      rules_[code] = rule_for(weights.format, static_cast<u8>(code), shift);
  }

  // `first` counts the rows of all matrices, of which `rows` belong to this block.
  void pack_block(i64 first, i64 rows, i64 col, u8* out) const {
    std::array<u32, Packing{MicroFormat::kNvFp4}.bytes() / 4> words{};
    for (size_t row = 0; row < static_cast<size_t>(rows); ++row) {
      const size_t quad = row / 16 * 8 + row % 8;
      pack_row(
          first + static_cast<i64>(row), col, row / 8 % 2, &words[16 * quad],
          &words[Packing::kValueBytes / 4 + quad * static_cast<size_t>(packing_.scale_words())]);
    }
    std::memcpy(out, words.data(), static_cast<size_t>(packing_.bytes()));
  }

 private:
  // Adds an upper or a lower row to the words of its four threads.
  void pack_row(i64 row, i64 col, size_t lower, u32* values, u32* scales) const {
    const int block = block_of(weights_.format);
    const i64 row_bytes = weights_.values.shape().back();
    const u8* const bytes = weights_.values.bytes().data() + row * row_bytes + col / 2;
    const u8* const codes =
        weights_.scales.bytes().data() + row * weights_.scales.shape().back() + col / block;
    const auto count = static_cast<int>(std::min<i64>(row_bytes - col / 2, Packing::kCols / 2));
    for (int which = 0; which * block / 2 < count; ++which) {
      const BlockRule& rule = rules_[codes[which]];
      scales[which / 2] |=
          std::rotr(rule.scale << packing_.scale_shift() << 16 * lower, which % 2 * 8);
      for (int i = which * block / 2; i < std::min((which + 1) * block / 2, count); ++i) {
        const size_t pair = static_cast<size_t>(i / 4 % 2 * 2) + lower;
        values[i % 4 * 4 + i / 8] |= places_[pair][(bytes[i] & rule.keep) ^ rule.flip];
      }
    }
  }

  const HostMicro& weights_;
  Packing packing_;
  std::array<std::array<u32, 256>, 4> places_;
  std::array<BlockRule, 256> rules_;
};

absl::StatusOr<detail::PackedTensor> upload_packed(const DeviceContext& device,
                                                   const HostMicro& weights, int shift) {
  const MicroRef view = weights.view();
  const Packing packing{weights.format};
  const i64 bands = bands_of(view.rows());
  TILEPIPE_ASSIGN_OR_RETURN(
      HostTensor host,
      HostTensor::zeros(DType::kU8, detail::packed_shape(view.format, view.shape())));
  const Packer packer(weights, shift);
  const i64 band_bytes = host.shape()[1] * Packing::kLineBytes;
  for (i64 band = 0; band < view.batches() * bands; ++band) {
    const i64 row = band % bands * Packing::kRows;
    if (row >= view.rows()) continue;
    u8* out = host.bytes().data() + band * band_bytes;
    for (i64 col = 0; col < view.k; col += Packing::kCols, out += packing.bytes()) {
      packer.pack_block(band / bands * view.rows() + row,
                        std::min<i64>(view.rows() - row, Packing::kRows), col, out);
    }
  }
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor blocks, device.upload(host));
  detail::PackedTensor packed{std::move(blocks), std::nullopt};
  if (has_tensor_scale(weights.format)) {
    TILEPIPE_ASSIGN_OR_RETURN(packed.tensor_scale, device.upload(weights.tensor_scale));
  } else if (shift > 0) {
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor factor,
                              HostTensor::of(DType::kF32, {1}, std::array{std::ldexp(1.0, shift)}));
    TILEPIPE_ASSIGN_OR_RETURN(packed.tensor_scale, device.upload(factor));
  }
  return packed;
}

}  // namespace

const detail::PreparedForm& detail::form_of(const PreparedWeights& weights) {
  return weights.form_;
}

Extents detail::packed_shape(MicroFormat format, const Extents& shape) {
  const i64 band_bytes = ceil_div<i64>(shape.back(), Packing::kCols) * Packing{format}.bytes();
  return {(shape.size() == 3 ? shape[0] : 1) * bands_of(shape.end()[-2]),
          ceil_div<i64>(band_bytes, Packing::kLineBytes), Packing::kLineBytes};
}

bool detail::can_pack(MicroFormat format, const Extents& shape, const std::string& arch) {
  // The kernel counts the rows of all matrices in an int.
  return arch == "sm_90a" && elements_per_byte(format) == 2 && std::ranges::count(shape, 0) == 0 &&
         packed_shape(format, shape)[0] <= kMaxMatrixExtent / Packing::kRows;
}

absl::StatusOr<PreparedWeights> PreparedWeights::upload(const DeviceContext& device,
                                                        const HostMicro& weights) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_micro("weights", weights.view()));
  const bool packs = detail::can_pack(weights.format, weights.shape(), device.info().arch);
  if (const std::optional<int> shift = packs ? exponent_shift(weights) : std::nullopt) {
    TILEPIPE_ASSIGN_OR_RETURN(detail::PackedTensor packed, upload_packed(device, weights, *shift));
    return PreparedWeights(std::move(packed), weights);
  }
  TILEPIPE_ASSIGN_OR_RETURN(MicroTensor tensor, MicroTensor::upload(device, weights));
  return PreparedWeights(std::move(tensor), weights);
}

}  // namespace tilepipe
