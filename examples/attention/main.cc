#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "../example.h"
#include "../timing/compare.h"
#include "kernel.h"

namespace {

constexpr i64 kSize = Attention::kHeadSize;

// What a launch counts on having.
struct Room {
  i64 l2_bytes = 32 << 20;  // For K and V, of an H100's 50 MiB.
  int clusters = std::numeric_limits<int>::max();
};
// So little that a small problem has several groups of heads, and several tiles for each block.
constexpr Room kCramped{.l2_bytes = 448 << 10, .clusters = 3};

template <class K>
absl::Status launch(const Stream& stream, const timing::AttentionOperands& x, Room room) {
  const DeviceContext& device = stream.device();
  typename K::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "q", x.q, p.q));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "k", x.k, p.k));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "v", x.v, p.v));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "o", x.o, p.o));
  // A tile of queries is read once, and keys and values by every tile of their head.
  p.q.policy = isa::L2Policy::kEvictFirst;
  p.k.policy = p.v.policy = isa::L2Policy::kEvictLast;
  // Without a mask all tiles cost the same, and one head at a time asks the least of L2.
  const i64 head_bytes = 2 * kSize * p.k.rows * i64{sizeof(bf16)};
  const int group_heads = K::kCausal ? static_cast<int>(room.l2_bytes / head_bytes) : 1;
  p.order = TileOrder::over(p.q.batches, ceil_div(p.q.rows, K::kQueries * K::kShape.cluster),
                            group_heads);
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<K>(device));
  return kernel.launch(stream, kernel.persistent_blocks(std::min(p.order.count(), room.clusters)),
                       p);
}

absl::Status attend(const Stream& stream, const timing::AttentionOperands& x, bool causal,
                    Room room = {}) {
  if (causal) return launch<CausalAttention>(stream, x, room);
  // With an odd number of tiles, one block of each head's last pair would work for nothing.
  const bool pairs = ceil_div<i64>(x.q.shape[1], Attention::kQueries) % 2 == 0;
  return pairs ? launch<PairedAttention>(stream, x, room) : launch<Attention>(stream, x, room);
}

absl::StatusOr<HostTensor> reference(const HostTensor& q, const HostTensor& k, const HostTensor& v,
                                     bool causal) {
  const i64 length = q.shape()[1];
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor o, HostTensor::zeros(DType::kF64, q.shape()));
  for (i64 query = 0; query < q.shape()[0] * length; ++query) {
    const i64 first = query / length * length;
    std::vector<double> sums(kSize);
    double total = 0;
    for (i64 key = first; key < (causal ? query + 1 : first + length); ++key) {
      double score = 0;
      for (i64 i = 0; i < kSize; ++i) score += q.get(query * kSize + i) * k.get(key * kSize + i);
      const double weight = std::exp(score / std::sqrt(kSize));
      for (i64 i = 0; i < kSize; ++i) sums[i] += weight * v.get(key * kSize + i);
      total += weight;
    }
    for (i64 i = 0; i < kSize; ++i) o.set(query * kSize + i, sums[i] / total);
  }
  return o;
}

absl::Status run(const DeviceContext& device, i64 heads, i64 length, bool timed) {
  const Extents shape{heads, length, kSize};
  TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device.create_stream());
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix q, random_matrix(device, DType::kBf16, shape, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix k, random_matrix(device, DType::kBf16, shape, 2));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix v, random_matrix(device, DType::kBf16, shape, 3));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor o, device.allocate(DType::kBf16, shape));
  const timing::AttentionOperands x{q.device, k.device, v.device, o};
  for (const bool causal : {false, true}) {
    const std::string title =
        absl::StrFormat("%sattention %s", causal ? "causal " : "", to_string(shape));
    if (timed) {
      TILEPIPE_RETURN_IF_ERROR(timing::compare(
          stream, title, [&] { return attend(stream, x, causal); }, "cuDNN",
          timing::cudnn_attention(stream, x, causal)));
      continue;
    }
    absl::PrintF("%s: ", title);
    TILEPIPE_RETURN_IF_ERROR(attend(stream, x, causal, kCramped));
    TILEPIPE_RETURN_IF_ERROR(check(o, 0x1p-8, reference(q.host, k.host, v.host, causal)));
  }
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  return run_example(argc, argv, [](const DeviceContext& device) -> absl::Status {
    for (const i64 length : {1, 176, 300, 430})
      TILEPIPE_RETURN_IF_ERROR(run(device, 3, length, false));
    return device.info().simulated ? absl::OkStatus() : run(device, 32, 8192, true);
  });
}
