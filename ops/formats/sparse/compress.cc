#include <algorithm>
#include <array>

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/detail/views.h>
#include <tilepipe/ops/formats/sparse/compress.h>
#include <tilepipe/ops/formats/sparse/detail/checks.h>
#include <tilepipe/ops/formats/sparse/device/detail/compress_kernel.h>

namespace tilepipe {
namespace {

using detail::Argument;
using detail::kRunElements;
using Params = detail::PieceParams<>;

constexpr const char* kCompress = "CompressSparse";
constexpr const char* kDecompress = "DecompressSparse";
constexpr const char* kPrune = "PruneSparse";
constexpr const char* kPack = "PackMetadata";

std::string kernel_type(const char* kernel, int element_bytes) {
  return absl::StrFormat("tilepipe::detail::%s<%d>", kernel, element_bytes);
}

const Module& compress_module() {
  static const Module kModule =
      Module::built_in("sparse conversions",
                       "#include <tilepipe/ops/formats/sparse/device/detail/compress_kernel.h>");
  return kModule;
}

template <class P>
absl::Status launch(const char* name, DType dtype, i64 blocks, const P& params,
                    const Stream& stream) {
  if (blocks == 0) return absl::OkStatus();
  TILEPIPE_ASSIGN_OR_RETURN(
      const Kernel kernel,
      compress_module().kernel(stream.device(), kernel_type(name, size_of(dtype))));
  return kernel.launch(stream, blocks, params);
}

struct BlockSize {
  i64 rows;
  i64 cols;
};

absl::StatusOr<BlockSize> block_size(const TensorRef& dense, const CompressOptions& options) {
  const BlockSize block{options.block_m.value_or(std::clamp<i64>(dense.rows(), 1, 16)),
                        options.block_k.value_or(
                            round_up<i64>(std::clamp<i64>(dense.cols(), 1, 1024), kRunElements))};
  if (block.rows <= 0) return bad_argument("block_m is %d; it must be positive", block.rows);
  if (block.cols <= 0 || block.cols % kRunElements != 0)
    return bad_argument("block_k is %d; it must be a positive multiple of 32", block.cols);
  if (const i64 threads = block.rows * block.cols / kRunElements; threads > kMaxBlockThreads) {
    return bad_argument("block_m = %d and block_k = %d need %d threads; the limit is %d",
                        block.rows, block.cols, threads, kMaxBlockThreads);
  }
  return block;
}

// Launches a kernel of pieces, of whose parameters `params` holds the metadata and the error word.
absl::Status launch_pieces(const char* name, Argument dense, Argument values, Params params,
                           const Stream& stream, const CompressOptions& options = {}) {
  const DType dtype = dense.tensor.dtype;
  TILEPIPE_ASSIGN_OR_RETURN(const BlockSize block, block_size(dense.tensor, options));
  TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), dense.name, dense.tensor, {dtype}, params.dense));
  TILEPIPE_RETURN_IF_ERROR(
      bind(stream.device(), values.name, values.tensor, {dtype}, params.values));
  params.block_rows = static_cast<int>(block.rows);
  params.block_runs = static_cast<int>(block.cols / kRunElements);
  params.blocks_per_row = static_cast<int>(ceil_div(dense.tensor.cols(), block.cols));
  params.kind = detail::kind_of(dtype);
  return launch(name, dtype, ceil_div(dense.tensor.rows(), block.rows) * params.blocks_per_row,
                params, stream);
}

constexpr auto kNoFault = bit_cast<std::array<u8, 8>>(detail::SparseFault::kNone);

bool has_vectors(const TensorRef& matrix, i64 bytes) {
  const i64 row_bytes = matrix.rows() > 1 ? matrix.strides[0] * size_of(matrix.dtype) : 0;
  return matrix.strides[1] == 1 && row_bytes % bytes == 0 &&
         reinterpret_cast<i64>(matrix.data) % bytes == 0;
}

absl::StatusOr<GlobalPtr<u64>> word_of(const SparseErrorWord& errors, const Stream& stream) {
  if (errors.buffer().device() != stream.device())
    return bad_argument("the error word and the stream are of different devices");
  return GlobalPtr<u64>{reinterpret_cast<u64>(errors.buffer().data())};
}

// Checks the codes, and packs them unless `packed` is null.
absl::Status scan_metadata(const SparseRef& matrix, void* packed, const Stream& stream) {
  TILEPIPE_ASSIGN_OR_RETURN(const SparseErrorWord errors, SparseErrorWord::create(stream.device()));
  const Extents shape = detail::packed_meta_shape(matrix.values);
  const i64 spans = shape[1] / kWarpThreads;
  const detail::PackParams params{detail::natural_metadata(matrix),
                                  {reinterpret_cast<u64>(packed)},
                                  *word_of(errors, stream),
                                  static_cast<int>(spans),
                                  shape[0] * spans};
  TILEPIPE_RETURN_IF_ERROR(launch(kPack, matrix.values.dtype,
                                  ceil_div<i64>(params.warps, detail::PackMetadata<1>::kWarps),
                                  params, stream));
  return errors.check(stream);
}

}  // namespace

absl::StatusOr<SparseErrorWord> SparseErrorWord::create(const DeviceContext& device) {
  TILEPIPE_ASSIGN_OR_RETURN(DeviceBuffer word, device.allocate(sizeof(u64)));
  TILEPIPE_RETURN_IF_ERROR(detail::DeviceAccess::side_stream(device).write(word.data(), kNoFault));
  return SparseErrorWord(std::move(word));
}

absl::Status SparseErrorWord::check() const {
  TILEPIPE_RETURN_IF_ERROR(word_.device().synchronize());
  return check(detail::DeviceAccess::side_stream(word_.device()));
}

absl::Status SparseErrorWord::check(const Stream& stream) const {
  TILEPIPE_RETURN_IF_ERROR(word_of(*this, stream).status());
  std::array<u8, 8> bytes{};
  TILEPIPE_RETURN_IF_ERROR(stream.read(bytes, word_.data()));
  if (bytes == kNoFault) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(stream.write(word_.data(), kNoFault));
  return detail::refusal(detail::SparseFault::of(bit_cast<u64>(bytes)));
}

absl::Status compress(const TensorRef& dense, const SparseRef& out, const SparseErrorWord& errors,
                      const Stream& stream, const CompressOptions& options) {
  const Argument input{"dense", dense};
  const Argument values{"out.values", out.values};
  const Argument meta{"out.meta", out.meta};
  TILEPIPE_RETURN_IF_ERROR(detail::check_dense(input.name, dense));
  TILEPIPE_RETURN_IF_ERROR(detail::check_argument(values, {dense.dtype}));
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_shape(values, dense.rows(), dense.cols() / 2, "to match dense"));
  TILEPIPE_RETURN_IF_ERROR(detail::check_natural("out", out));
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_argument(meta, {options.meta_dtype.value_or(out.meta.dtype)}));
  if (out.packed_meta)
    return bad_argument("out has packed metadata, which would go stale; prepare it afterwards");
  TILEPIPE_RETURN_IF_ERROR(detail::check_output(values, {input, meta}));
  TILEPIPE_RETURN_IF_ERROR(detail::check_output(meta, {input}));

  Params params{};
  params.meta = detail::natural_metadata(out);
  TILEPIPE_ASSIGN_OR_RETURN(params.error_word, word_of(errors, stream));
  params.aligned = has_vectors(dense, 16) && has_vectors(out.values, 16) &&
                   has_vectors(out.meta, size_of(dense.dtype) == 1 ? 4 : 2);
  return launch_pieces(kCompress, input, values, params, stream, options);
}

absl::StatusOr<SparseTensor> compress(const TensorRef& dense, const Stream& stream,
                                      const CompressOptions& options) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_dense("dense", dense));
  TILEPIPE_RETURN_IF_ERROR(block_size(dense, options).status());
  TILEPIPE_ASSIGN_OR_RETURN(SparseTensor out,
                            SparseTensor::allocate(stream.device(), dense.dtype, dense.rows(),
                                                   dense.cols(), options.meta_dtype));
  TILEPIPE_ASSIGN_OR_RETURN(const SparseErrorWord errors, SparseErrorWord::create(stream.device()));
  TILEPIPE_RETURN_IF_ERROR(compress(dense, out, errors, stream, options));
  TILEPIPE_RETURN_IF_ERROR(errors.check(stream));
  return out;
}

absl::Status decompress(const SparseRef& matrix, const TensorRef& out,
                        const SparseErrorWord& errors, const Stream& stream) {
  const Argument dense{"out", out};
  const Argument values{"matrix.values", matrix.values};
  TILEPIPE_RETURN_IF_ERROR(detail::check_natural("matrix", matrix));
  TILEPIPE_RETURN_IF_ERROR(detail::check_argument(dense, {matrix.values.dtype}));
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_shape(dense, matrix.rows(), matrix.cols(), "to match the matrix"));
  TILEPIPE_RETURN_IF_ERROR(detail::check_output(dense, {values, {"matrix.meta", matrix.meta}}));
  Params params{};
  params.meta = detail::natural_metadata(matrix);
  TILEPIPE_ASSIGN_OR_RETURN(params.error_word, word_of(errors, stream));
  return launch_pieces(kDecompress, dense, values, params, stream);
}

absl::StatusOr<DeviceTensor> decompress(const SparseRef& matrix, const Stream& stream) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_natural("matrix", matrix));
  TILEPIPE_ASSIGN_OR_RETURN(
      DeviceTensor out,
      stream.device().allocate(matrix.values.dtype, {matrix.rows(), matrix.cols()}));
  TILEPIPE_ASSIGN_OR_RETURN(const SparseErrorWord errors, SparseErrorWord::create(stream.device()));
  TILEPIPE_RETURN_IF_ERROR(decompress(matrix, out, errors, stream));
  TILEPIPE_RETURN_IF_ERROR(errors.check(stream));
  return out;
}

absl::Status prune(const TensorRef& dense, const TensorRef& out, const Stream& stream) {
  const Argument input{"dense", dense};
  const Argument output{"out", out};
  TILEPIPE_RETURN_IF_ERROR(detail::check_dense(input.name, dense));
  TILEPIPE_RETURN_IF_ERROR(detail::check_argument(output, {dense.dtype}));
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_shape(output, dense.rows(), dense.cols(), "to match dense"));
  const bool in_place = detail::is_same_view(dense, out);
  TILEPIPE_RETURN_IF_ERROR(in_place ? detail::check_output(output, {})
                                    : detail::check_output(output, {input}));
  return launch_pieces(kPrune, input, output, {}, stream);
}

absl::Status check_metadata(const SparseRef& matrix, const Stream& stream) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_natural("matrix", matrix));
  return scan_metadata(matrix, nullptr, stream);
}

absl::StatusOr<DeviceTensor> pack_metadata(const SparseRef& matrix, const Stream& stream) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_natural("matrix", matrix));
  TILEPIPE_ASSIGN_OR_RETURN(
      DeviceTensor packed,
      stream.device().allocate(DType::kU32, detail::packed_meta_shape(matrix.values)));
  TILEPIPE_RETURN_IF_ERROR(scan_metadata(matrix, packed.view().data, stream));
  return packed;
}

std::vector<KernelSpec> detail::sparse_conversion_kernels(int element_bytes) {
  std::vector<KernelSpec> kernels;
  for (const char* kernel : {kCompress, kDecompress, kPrune, kPack})
    kernels.push_back({compress_module(), kernel_type(kernel, element_bytes)});
  return kernels;
}

}  // namespace tilepipe
