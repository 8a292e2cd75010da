#include "product.h"

#include <tilepipe/ops/gemm/planning.h>
#include <tilepipe/ops/microscaled/gemm.h>
#include <tilepipe/ops/sparse/gemm.h>

#include "conversion.h"

namespace tilepipe::cli {
namespace {

absl::StatusOr<std::string> text_of(const absl::StatusOr<GemmChoice>& choice) {
  TILEPIPE_RETURN_IF_ERROR(choice.status());
  return to_string(*choice);
}

// Puts a product's tensors on the device, keeps them there, and calls the op for B's format.
class Run {
 public:
  Run(const Workbench& bench, const RunOptions& options)
      : bench_(bench), options_(options), stream_(bench.device.stream()) {}

  absl::StatusOr<ProductResult> of(const Product& product) {
    // The result must fit the host too, and it is better to learn that now.
    absl::StatusOr<HostTensor> zeros = HostTensor::zeros(product.output, product.output_shape());
    TILEPIPE_RETURN_IF_ERROR(in_context("d", zeros.status()));
    TILEPIPE_ASSIGN_OR_RETURN(const DeviceMatrix d, upload_matrix(bench_.device, *zeros));
    d_ = d.view;
    TILEPIPE_RETURN_IF_ERROR(upload_options(product));
    const Format::Kind kind = product.b.format().kind;
    TILEPIPE_RETURN_IF_ERROR(kind == Format::Kind::kMicro    ? microscaled(product)
                             : kind == Format::Kind::kSparse ? sparse(product)
                                                             : dense(product));
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor padded, d.storage.download());
    TILEPIPE_ASSIGN_OR_RETURN(HostTensor result,
                              HostTensor::copy_of(padded.view().slice(1, 0, d_.cols())));
    return ProductResult{std::move(result), seconds_};
  }

 private:
  template <class T> absl::StatusOr<const T*> keep(absl::StatusOr<T> made) {
    TILEPIPE_RETURN_IF_ERROR(made.status());
    const auto kept = std::make_shared<const T>(*std::move(made));
    kept_.push_back(kept);
    return kept.get();
  }

  absl::StatusOr<TensorRef> upload(const HostTensor& tensor) {
    TILEPIPE_ASSIGN_OR_RETURN(const DeviceMatrix* kept, keep(upload_matrix(bench_.device, tensor)));
    return kept->view;
  }

  absl::Status upload_options(const Product& product) {
    gemm_ = {.epilogue = {.activation = product.activation, .gate = product.gate},
             .batch_invariant = options_.batch_invariant};
    if (product.bias) {
      TILEPIPE_ASSIGN_OR_RETURN(gemm_.epilogue.bias, upload(*product.bias->as<HostTensor>()));
    }
    if (!product.counts) return absl::OkStatus();
    const std::vector<double> numbers(product.counts->begin(), product.counts->end());
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor counts,
                              HostTensor::of(DType::kI32, {std::ssize(numbers)}, numbers));
    TILEPIPE_ASSIGN_OR_RETURN(groups_.emplace().counts, upload(counts));
    return absl::OkStatus();
  }

  absl::StatusOr<GemmOperand> upload_dense(const Operand& operand) {
    if (const auto* fp8 = operand.as<HostFp8>()) {
      TILEPIPE_ASSIGN_OR_RETURN(const Fp8Tensor* kept,
                                keep(Fp8Tensor::upload(bench_.device, *fp8)));
      return GemmOperand(*kept);
    }
    TILEPIPE_ASSIGN_OR_RETURN(const TensorRef plain, upload(*operand.as<HostTensor>()));
    return GemmOperand(plain);
  }

  absl::Status dense(const Product& product) {
    const DeviceContext& device = bench_.device;
    TILEPIPE_ASSIGN_OR_RETURN(const GemmOperand a, upload_dense(product.a));
    TILEPIPE_ASSIGN_OR_RETURN(const GemmOperand b, upload_dense(product.b));
    const GemmArguments arguments{a, b, d_, groups_};
    TILEPIPE_ASSIGN_OR_RETURN(const size_t wanted, gemm_workspace_bytes(arguments, device, gemm_));
    if (wanted > 0) {
      // All of it, since that is what `tune` chooses for.
      TILEPIPE_ASSIGN_OR_RETURN(const DeviceBuffer* room,
                                keep(device.allocate(kMaxWorkspaceBytes)));
      gemm_.workspace = {room->data(), room->size()};
    }
    return run(
        [&] {
          return groups_ ? grouped_gemm(a, b, d_, *groups_, stream_, gemm_)
                         : gemm(a, b, d_, stream_, gemm_);
        },
        [&]() -> absl::StatusOr<std::string> {
          if (device.info().arch == "sm_90a")
            return text_of(explain_gemm(arguments, device, gemm_));
          return "the dense kernel of " + device.info().arch +
                 ", whose tiling follows from the sizes\n";
        });
  }

  absl::StatusOr<MicroActivations> upload_activations(const Operand& operand) {
    if (const auto* micro = operand.as<HostMicro>()) {
      TILEPIPE_ASSIGN_OR_RETURN(const MicroTensor* kept,
                                keep(MicroTensor::upload(bench_.device, *micro)));
      return MicroActivations(*kept);
    }
    TILEPIPE_ASSIGN_OR_RETURN(const TensorRef plain, upload(*operand.as<HostTensor>()));
    return MicroActivations(plain);
  }

  absl::Status microscaled(const Product& product) {
    TILEPIPE_ASSIGN_OR_RETURN(const MicroActivations a, upload_activations(product.a));
    TILEPIPE_ASSIGN_OR_RETURN(const PreparedWeights b,
                              PreparedWeights::upload(bench_.device, *product.b.as<HostMicro>()));
    return run(
        [&] {
          return groups_ ? microscaled_grouped_gemm(a, b, d_, *groups_, stream_, gemm_)
                         : microscaled_gemm(a, b, d_, stream_, gemm_);
        },
        [&] { return explain_microscaled_gemm(a, b, d_, bench_.device, gemm_, groups_); });
  }

  absl::Status sparse(const Product& product) {
    TILEPIPE_ASSIGN_OR_RETURN(const TensorRef a, upload(*product.a.as<HostTensor>()));
    TILEPIPE_ASSIGN_OR_RETURN(SparseTensor b,
                              SparseTensor::upload(bench_.device, *product.b.as<HostSparse>()));
    TILEPIPE_RETURN_IF_ERROR(b.prepare(stream_));
    return run([&] { return sparse_linear(a, b, d_, stream_, gemm_); },
               [&] { return text_of(explain_sparse_linear(a, b, d_, bench_.device, gemm_)); });
  }

  absl::Status run(absl::FunctionRef<absl::Status()> op,
                   absl::FunctionRef<absl::StatusOr<std::string>()> explain) {
    bench_.progress.begin("multiplying");
    if (options_.warm) TILEPIPE_RETURN_IF_ERROR(op());
    TILEPIPE_ASSIGN_OR_RETURN(const Event start, stream_.record());
    TILEPIPE_RETURN_IF_ERROR(op());
    TILEPIPE_ASSIGN_OR_RETURN(const Event stop, stream_.record());
    TILEPIPE_ASSIGN_OR_RETURN(seconds_, stop.seconds_since(start));
    if (!options_.explain) return absl::OkStatus();
    TILEPIPE_ASSIGN_OR_RETURN(const std::string text, explain());
    absl::PrintF("kernel: %s", text);
    return absl::OkStatus();
  }

  const Workbench& bench_;
  RunOptions options_;
  Stream stream_;
  std::vector<std::shared_ptr<const void>> kept_;
  TensorRef d_;
  std::optional<Groups> groups_;
  GemmOptions gemm_;
  double seconds_ = 0;
};

}  // namespace

absl::StatusOr<ProductResult> multiply(const Workbench& bench, const Product& product,
                                       const RunOptions& options) {
  return Run(bench, options).of(product);
}

}  // namespace tilepipe::cli
