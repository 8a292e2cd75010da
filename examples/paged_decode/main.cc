#include <cmath>
#include <limits>
#include <random>

#include "../example.h"
#include "../timing/compare.h"
#include "kernel.h"

namespace {

struct Problem {
  i64 head_size;
  i64 heads;  // Of keys
  i64 group;
  i64 page;
  i64 splits;
  std::vector<double> lengths;
};

struct Operands {
  TensorRef q, k, v, pages, lengths, parts, log_weights, o;
};

template <class K> absl::Status decode(const Stream& stream, const Operands& x) {
  if (x.q.rows() > kWarpRows)
    return bad_argument("q has %d queries for each key head; the limit is %d", x.q.rows(),
                        kWarpRows);
  const DeviceContext& device = stream.device();
  typename K::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "q", x.q, p.q));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "k", x.k, p.k));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "v", x.v, p.v));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "pages", x.pages, p.pages));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "lengths", x.lengths, p.lengths));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "parts", x.parts, p.parts));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "log_weights", x.log_weights, p.log_weights));
  p.k.policy = p.v.policy = isa::L2Policy::kEvictFirst;
  p.splits = p.parts.batches / p.q.batches;
  p.scale = kLog2E / std::sqrt(static_cast<float>(p.q.cols));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<K>(device));
  TILEPIPE_RETURN_IF_ERROR(kernel.launch(stream, p.parts.batches, p));

  MergeSplits::Params m{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "parts", x.parts, m.parts));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "log_weights", x.log_weights, m.log_weights));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "o", x.o, m.o));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel merge, load_kernel<MergeSplits>(device));
  return merge.launch(stream, m.o.batches * (m.o.cols / 16), m);
}

// The pages of all sequences, in a random order.
struct PageTable {
  i64 width;
  i64 page;
  std::vector<double> entries;

  explicit PageTable(const Problem& x)
      : width(ceil_div(static_cast<i64>(std::ranges::max(x.lengths)), x.page)),
        page(x.page),
        entries(x.lengths.size() * width) {
    std::iota(entries.begin(), entries.end(), 0);
    std::shuffle(entries.begin(), entries.end(), std::mt19937(1));
  }
  i64 row_of(i64 sequence, i64 key) const {
    return static_cast<i64>(entries[sequence * width + key / page]) * page + key % page;
  }
};

// What no sequence has written yet may hold anything.
absl::Status spoil_unused(const DeviceContext& device, const Problem& x, const PageTable& table,
                          Matrix& cache) {
  const i64 cols = x.heads * x.head_size;
  for (i64 sequence = 0; sequence < std::ssize(x.lengths); ++sequence) {
    for (auto i = static_cast<i64>(x.lengths[sequence]) * cols; i < table.width * x.page * cols;
         ++i)
      cache.host.set(table.row_of(sequence, i / cols) * cols + i % cols,
                     std::numeric_limits<double>::quiet_NaN());
  }
  TILEPIPE_ASSIGN_OR_RETURN(cache.device, device.upload(cache.host));
  return absl::OkStatus();
}

std::vector<double> reference(const Problem& x, const PageTable& table,
                              const std::vector<double>& q, const std::vector<double>& k,
                              const std::vector<double>& v) {
  const i64 size = x.head_size;
  std::vector<double> o(q.size());
  for (i64 query = 0; query < std::ssize(q) / size; ++query) {
    const i64 sequence = query / x.group / x.heads;
    double total = 0;
    for (i64 key = 0; key < static_cast<i64>(x.lengths[sequence]); ++key) {
      const i64 at = (table.row_of(sequence, key) * x.heads + query / x.group % x.heads) * size;
      const double weight = std::exp(dot(&q[query * size], &k[at], size) / std::sqrt(size));
      for (i64 i = 0; i < size; ++i) o[query * size + i] += weight * v[at + i];
      total += weight;
    }
    for (i64 i = 0; total > 0 && i < size; ++i) o[query * size + i] /= total;
  }
  return o;
}

absl::StatusOr<DeviceTensor> upload_integers(const DeviceContext& device, const Extents& shape,
                                             const std::vector<double>& values) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor host, HostTensor::of(DType::kI32, shape, values));
  return device.upload(host);
}

absl::Status run(const DeviceContext& device, const Problem& x, bool timed) {
  const PageTable table(x);
  const i64 sequences = std::ssize(x.lengths);
  const i64 splits = sequences * x.heads * x.splits;
  const Extents queries{sequences * x.heads, x.group, x.head_size};
  const Extents cache{sequences * table.width, x.page, x.heads * x.head_size};
  TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device.create_stream());
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix q, random_matrix(device, DType::kBf16, queries, 1));
  TILEPIPE_ASSIGN_OR_RETURN(Matrix k, random_matrix(device, DType::kBf16, cache, 2));
  TILEPIPE_ASSIGN_OR_RETURN(Matrix v, random_matrix(device, DType::kBf16, cache, 3));
  TILEPIPE_RETURN_IF_ERROR(spoil_unused(device, x, table, k));
  TILEPIPE_RETURN_IF_ERROR(spoil_unused(device, x, table, v));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor pages,
                            upload_integers(device, {sequences, table.width}, table.entries));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor lengths,
                            upload_integers(device, {sequences}, x.lengths));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor parts,
                            device.allocate(DType::kF32, {splits, x.group, x.head_size}));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor log_weights,
                            device.allocate(DType::kF32, {splits, x.group, 1}));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor o, device.allocate(DType::kBf16, queries));
  const Operands operands{q.device, k.device, v.device, pages, lengths, parts, log_weights, o};
  const auto work = [&] {
    return x.head_size == 64 ? decode<PagedDecode64>(stream, operands)
                             : decode<PagedDecode128>(stream, operands);
  };
  const std::string title =
      absl::StrFormat("paged decode %s over %s", to_string(queries), to_string(cache));
  if (timed) {
    // A copy of K reads and writes as many bytes as the kernel reads of K and V.
    return timing::compare(stream, title, work, "a copy", [&] {
      return stream.copy(v.device.view().data, k.device.view().data, k.device.buffer().size());
    });
  }
  absl::PrintF("%s: ", title);
  TILEPIPE_RETURN_IF_ERROR(work());
  return check(o, 0x1p-8,
               HostTensor::of(DType::kF64, queries,
                              reference(x, table, doubles_of(q.host), doubles_of(k.host),
                                        doubles_of(v.host))));
}

}  // namespace

int main(int argc, char** argv) {
  return run_example(argc, argv, [](const DeviceContext& device) -> absl::Status {
    TILEPIPE_RETURN_IF_ERROR(run(device, {128, 2, 4, 16, 3, {500, 1, 0, 77}}, false));
    TILEPIPE_RETURN_IF_ERROR(run(device, {64, 1, 16, 48, 1, {421, 64}}, false));
    if (device.info().simulated) return absl::OkStatus();
    for (const i64 head_size : {64, 128})
      TILEPIPE_RETURN_IF_ERROR(
          run(device, {head_size, 8, 4, 16, 4, std::vector<double>(33, 8192)}, true));
    return absl::OkStatus();
  });
}
