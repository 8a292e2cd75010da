#include <cmath>

#include "../example.h"
#include "../timing/compare.h"
#include "kernel.h"

namespace {

using Operands = timing::AttentionGradients;

struct Workspace {
  DeviceTensor stats, sums, turns;

  static absl::StatusOr<Workspace> create(const DeviceContext& device, i64 heads, i64 length) {
    TILEPIPE_ASSIGN_OR_RETURN(
        DeviceTensor stats,
        device.allocate(DType::kF32, {heads, 2, round_up<i64>(length, kQueries)}));
    TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor sums,
                              device.allocate(DType::kF32, {heads, length, kHeadSize}));
    TILEPIPE_ASSIGN_OR_RETURN(
        DeviceTensor turns, device.allocate(DType::kI32, {heads, ceil_div<i64>(length, kQueries)}));
    return Workspace{std::move(stats), std::move(sums), std::move(turns)};
  }
};

template <class K>
absl::Status launch_around(const Stream& stream, const Operands& x, const Workspace& w) {
  const DeviceContext& device = stream.device();
  typename K::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "o", x.forward.o, p.o));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "d_o", x.gradients.o, p.d_o));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "log_sum", x.log_sum, p.log_sum));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "stats", w.stats, p.stats));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "sums", w.sums, p.sums));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "turns", w.turns, p.turns));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "d_q", x.gradients.q, p.d_q));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<K>(device));
  return kernel.launch(stream, p.turns.rows * p.turns.cols, p);
}

template <class K>
absl::Status launch(const Stream& stream, const Operands& x, const Workspace& w,
                    bool deterministic) {
  const DeviceContext& device = stream.device();
  typename K::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "q", x.forward.q, p.q));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "k", x.forward.k, p.k));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "v", x.forward.v, p.v));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "d_o", x.gradients.o, p.d_o));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "d_k", x.gradients.k, p.d_k));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "d_v", x.gradients.v, p.d_v));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "stats", w.stats, p.stats));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "sums", w.sums, p.sums));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "turns", w.turns, p.turns));
  p.deterministic = deterministic;
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<K>(device));
  TILEPIPE_RETURN_IF_ERROR(launch_around<BeforeBackward>(stream, x, w));
  TILEPIPE_RETURN_IF_ERROR(kernel.launch(stream, p.k.batches * ceil_div(p.k.rows, kKeys), p));
  return launch_around<AfterBackward>(stream, x, w);
}

// Both passes in float64.
struct Reference {
  std::vector<double> o, log_sum, d_q, d_k, d_v;

  Reference(const std::vector<double>& q, const std::vector<double>& k,
            const std::vector<double>& v, const std::vector<double>& d_o, i64 length, bool causal)
      : o(q.size()), log_sum(q.size() / kHeadSize), d_q(o), d_k(o), d_v(o) {
    const double scale = 1 / std::sqrt(kHeadSize);
    const auto add = [](double* to, double factor, const double* from) {
      for (int i = 0; i < kHeadSize; ++i) to[i] += factor * from[i];
    };
    for (i64 query = 0; query < std::ssize(log_sum); ++query) {
      const i64 i = query * kHeadSize;
      const i64 first = query / length * length * kHeadSize;
      const i64 end = causal ? i + kHeadSize : first + length * kHeadSize;
      const auto score = [&](i64 j) { return dot(&q[i], &k[j], kHeadSize) * scale; };
      double total = 0;
      for (i64 j = first; j < end; j += kHeadSize) total += std::exp(score(j));
      log_sum[query] = std::log(total);
      for (i64 j = first; j < end; j += kHeadSize) add(&o[i], std::exp(score(j)) / total, &v[j]);
      const double delta = dot(&o[i], &d_o[i], kHeadSize);
      for (i64 j = first; j < end; j += kHeadSize) {
        const double weight = std::exp(score(j)) / total;
        const double d_score = weight * (dot(&d_o[i], &v[j], kHeadSize) - delta) * scale;
        add(&d_v[j], weight, &d_o[i]);
        add(&d_k[j], d_score, &q[i]);
        add(&d_q[i], d_score, &k[j]);
      }
    }
  }
};

absl::StatusOr<DeviceTensor> upload(const DeviceContext& device, DType type, const Extents& shape,
                                    const std::vector<double>& values) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor host, HostTensor::of(type, shape, values));
  return device.upload(host);
}

struct Mode {
  bool causal;
  bool deterministic;
};

absl::Status run(const DeviceContext& device, i64 heads, i64 length, Mode mode, bool timed) {
  const Extents shape{heads, length, kHeadSize};
  TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device.create_stream());
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix q, random_matrix(device, DType::kBf16, shape, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix k, random_matrix(device, DType::kBf16, shape, 2));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix v, random_matrix(device, DType::kBf16, shape, 3));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix d_o, random_matrix(device, DType::kBf16, shape, 4));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor d_q, device.allocate(DType::kBf16, shape));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor d_k, device.allocate(DType::kBf16, shape));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor d_v, device.allocate(DType::kBf16, shape));
  TILEPIPE_ASSIGN_OR_RETURN(const Workspace w, Workspace::create(device, heads, length));
  Operands x{.forward = {q.device, k.device, v.device, v.device},
             .gradients = {d_q, d_k, d_v, d_o.device}};
  const auto work = [&] {
    return mode.causal ? launch<CausalBackward>(stream, x, w, mode.deterministic)
                       : launch<FullBackward>(stream, x, w, mode.deterministic);
  };
  const std::string title =
      absl::StrFormat("%s%sattention backward %s", mode.deterministic ? "deterministic " : "",
                      mode.causal ? "causal " : "", to_string(shape));
  if (timed) {
    // V stands in for O, and the log-sum-exp is that of typical scores.
    TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor log_sum,
                              upload(device, DType::kF32, {heads, length},
                                     std::vector<double>(heads * length, std::log(length) + 0.5)));
    x.log_sum = log_sum;
    return timing::compare(stream, title, work, "cuDNN",
                           timing::cudnn_attention_backward(stream, x, mode.causal));
  }

  const Reference exact(doubles_of(q.host), doubles_of(k.host), doubles_of(v.host),
                        doubles_of(d_o.host), length, mode.causal);
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor o, upload(device, DType::kBf16, shape, exact.o));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor log_sum,
                            upload(device, DType::kF32, {heads, length}, exact.log_sum));
  x.forward.o = o;
  x.log_sum = log_sum;
  absl::PrintF("%s: dQ, dK and dV\n", title);
  TILEPIPE_RETURN_IF_ERROR(work());
  TILEPIPE_RETURN_IF_ERROR(check(d_q, 0x1p-8, HostTensor::of(DType::kF64, shape, exact.d_q)));
  TILEPIPE_RETURN_IF_ERROR(check(d_k, 0x1p-8, HostTensor::of(DType::kF64, shape, exact.d_k)));
  return check(d_v, 0x1p-8, HostTensor::of(DType::kF64, shape, exact.d_v));
}

}  // namespace

int main(int argc, char** argv) {
  return run_example(argc, argv, [](const DeviceContext& device) -> absl::Status {
    for (const Mode mode : {Mode{false, false}, {false, true}, {true, false}, {true, true}}) {
      TILEPIPE_RETURN_IF_ERROR(mode.deterministic ? run(device, 2, 300, mode, false)
                                                  : run(device, 1, 129, mode, false));
      if (!device.info().simulated) TILEPIPE_RETURN_IF_ERROR(run(device, 32, 8192, mode, true));
    }
    return absl::OkStatus();
  });
}
