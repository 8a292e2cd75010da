// The quantisers and the 2:4 compressor, beside a copy of as many bytes. Their results must match
// the host's byte for byte.
#include <tilepipe/ops/formats/affine/reference.h>
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/formats/fp8/reference.h>
#include <tilepipe/ops/formats/microscaled/quantize.h>
#include <tilepipe/ops/formats/microscaled/reference.h>
#include <tilepipe/ops/formats/sparse/compress.h>
#include <tilepipe/ops/formats/sparse/reference.h>

#include "data.h"
#include "session.h"

namespace tilepipe::timing {
namespace {

// Whole bands of 128 rows, so that every output repeats as the input does.
constexpr i64 kPatternRows = 3 * 128;

struct Part {
  TensorRef output;  // The first copy's.
  const HostTensor& pattern;
};

// Square inputs of bf16, and the race of an op on them.
class Conversion {
 public:
  Conversion(Session& session, Row row, i64 size)
      : session_(session), row_(std::move(row)), size_(size), arena_(session.stream) {}

  size_t copies() const { return session_.copies_of(3 * size_ * size_); }
  absl::StatusOr<HostTensor> normal_pattern() const {
    return HostTensor::normal(DType::kBf16, {std::min(size_, kPatternRows), size_}, 1);
  }

  absl::Status race(const HostTensor& pattern, const std::vector<Part>& parts, double min_ratio,
                    const std::function<absl::Status(const TensorRef& x, size_t copy)>& convert) {
    std::vector<TensorRef> inputs(copies());
    for (TensorRef& x : inputs) {
      TILEPIPE_ASSIGN_OR_RETURN(x, arena_.repeat(pattern, {size_, size_}));
    }
    Contender ours{[&](size_t copy) { return convert(inputs[copy], copy); }};
    size_t bytes = span_bytes(inputs[0]);
    for (const Part& part : parts) {
      ours.outputs.push_back(part.output);
      bytes += span_bytes(part.output);
    }
    ours.verify = [&] {
      absl::Status status;
      for (const Part& part : parts)
        status.Update(check_repeats(session_.device(), part.output, part.pattern));
      return status;
    };
    const Time time = session_.time({our_entry(ours)}, copies(), {.sample_seconds = 0.005})[0];
    row_.peer = "copy";
    row_.min_ratio = min_ratio;
    session_.report(row_, time, session_.time_to_move(static_cast<i64>(bytes)));
    return absl::OkStatus();
  }

 private:
  Session& session_;
  Row row_;
  i64 size_;
  Arena arena_;
};

template <class Tensor, class Make>
absl::StatusOr<std::vector<Tensor>> several(size_t count, Make make) {
  std::vector<Tensor> all;
  for (size_t i = 0; i < count; ++i) {
    TILEPIPE_ASSIGN_OR_RETURN(Tensor one, make());
    all.push_back(std::move(one));
  }
  return all;
}

// With f32 scales. One for the whole matrix is given, as NVFP4's is.
absl::Status to_bytes(i64 size, Format format, Session& session, const Row& row) {
  const DeviceContext& device = session.device();
  const bool given = format.has_one_scale();
  Conversion conversion(session, row, size);
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor pattern, conversion.normal_pattern());
  TILEPIPE_ASSIGN_OR_RETURN(
      const HostOperand reference,
      format.is_block_fp8() ? HostOperand::of(reference_quantize_fp8(pattern, format.fp8_block()))
                            : HostOperand::of(reference_quantize_affine(pattern, format)));
  TILEPIPE_ASSIGN_OR_RETURN(const HostAffine expected,
                            HostAffine::copy_of(reference.view().as_affine()));
  TILEPIPE_ASSIGN_OR_RETURN(const auto out, several<DeviceOperand>(conversion.copies(), [&] {
                              return DeviceOperand::allocate(device, format, {size, size});
                            }));
  const AffineRef first = out[0].view().as_affine();
  std::vector<Part> parts{{first.values, expected.values}};
  if (given) {
    for (const DeviceOperand& each : out)
      TILEPIPE_RETURN_IF_ERROR(
          device.write(each.view().as_affine().scales.data, expected.scales.bytes()));
  } else {
    parts.push_back({first.scales, expected.scales});
  }
  return conversion.race(pattern, parts, 0.9, [&](const TensorRef& x, size_t copy) {
    return quantize(x, out[copy], session.stream, {.given_tensor_scale = given});
  });
}

absl::Status to_microscaled(i64 size, MicroFormat format, Session& session, const Row& row) {
  const DeviceContext& device = session.device();
  const bool nv = format == MicroFormat::kNvFp4;
  Conversion conversion(session, row, size);
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor pattern, conversion.normal_pattern());
  TILEPIPE_ASSIGN_OR_RETURN(const HostMicro expected,
                            reference_quantize_microscaled(pattern, format));
  // The upload interleaves the scales, and holds the tensor scale that NVFP4 is given.
  TILEPIPE_ASSIGN_OR_RETURN(const MicroTensor stored, MicroTensor::upload(device, expected));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor scales, download(device, stored.view().scales));
  TILEPIPE_ASSIGN_OR_RETURN(const auto out, several<MicroTensor>(conversion.copies(), [&] {
                              return MicroTensor::allocate(device, format, {size, size});
                            }));
  const MicroRef& first = out[0];
  return conversion.race(pattern, {{first.values, expected.values}, {first.scales, scales}}, 0.85,
                         [&](const TensorRef& x, size_t copy) {
                           MicroRef into = out[copy];
                           into.tensor_scale = stored.view().tensor_scale;
                           return quantize_microscaled(x, into, session.stream,
                                                       {.given_tensor_scale = nv});
                         });
}

absl::Status to_sparse(i64 size, Session& session, const Row& row) {
  const DeviceContext& device = session.device();
  Conversion conversion(session, row, size);
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor dense, conversion.normal_pattern());
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor pattern, reference_prune(dense));
  TILEPIPE_ASSIGN_OR_RETURN(const HostSparse expected, reference_compress(pattern));
  TILEPIPE_ASSIGN_OR_RETURN(const SparseErrorWord errors, SparseErrorWord::create(device));
  TILEPIPE_ASSIGN_OR_RETURN(const auto out, several<SparseTensor>(conversion.copies(), [&] {
                              return SparseTensor::allocate(device, DType::kBf16, size, size);
                            }));
  const SparseRef& first = out[0];
  TILEPIPE_RETURN_IF_ERROR(
      conversion.race(pattern, {{first.values, expected.values}, {first.meta, expected.meta}}, 0.85,
                      [&](const TensorRef& x, size_t copy) {
                        return compress(x, out[copy], errors, session.stream);
                      }));
  return errors.check();
}

}  // namespace

std::vector<Case> conversion_cases(const std::string& suite, bool small) {
  const i64 size = small ? 128 : 8192;
  std::vector<Case> cases;
  const auto add = [&](const std::string& op, decltype(Case::run) run) {
    cases.push_back({{.op = op, .shape = absl::StrFormat("%dx%d", size, size), .suite = suite},
                     std::move(run)});
  };
  if (suite == "compress") add("2:4 compress", std::bind_front(to_sparse, size));
  if (suite != "quantize") return cases;
  for (const Fp8Block block : {Fp8Block::k1x128, Fp8Block::k128x128})
    add("quantize fp8 " + name_of(block), std::bind_front(to_bytes, size, Format::fp8(block)));
  for (const Format& format : {Format::affine(DType::kE4m3, Format::kEachRow),
                               Format::affine(DType::kI8, Format::kEachRow),
                               Format::affine(DType::kE4m3, Format::kWholeMatrix)})
    add("quantize " + name_of(format), std::bind_front(to_bytes, size, format));
  for (const MicroFormat format : kMicroFormats)
    add("quantize " + name_of(format), std::bind_front(to_microscaled, size, format));
  return cases;
}

}  // namespace tilepipe::timing
