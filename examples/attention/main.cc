#include <cmath>
#include <vector>

#include "../example.h"
#include "../timing/compare.h"
#include "kernel.h"

namespace {

constexpr i64 kSize = Attention::kBlock;

absl::Status attend(const Stream& stream, const timing::AttentionOperands& x, bool causal) {
  const DeviceContext& device = stream.device();
  Attention::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "q", x.q, p.q));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "k", x.k, p.k));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "v", x.v, p.v));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "o", x.o, p.o));
  p.causal = causal;
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<Attention>(device));
  return kernel.launch(stream, Attention::blocks(p), p);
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
    TILEPIPE_RETURN_IF_ERROR(attend(stream, x, causal));
    TILEPIPE_RETURN_IF_ERROR(check(o, 0x1p-8, reference(q.host, k.host, v.host, causal)));
  }
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  return run_example(argc, argv, [](const DeviceContext& device) -> absl::Status {
    for (const i64 length : {1, 128, 430}) TILEPIPE_RETURN_IF_ERROR(run(device, 2, length, false));
    return device.info().simulated ? absl::OkStatus() : run(device, 32, 8192, true);
  });
}
