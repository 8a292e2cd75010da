// A whole mixture-of-experts layer from a safetensors file, captured in a graph once and replayed
// on new tokens. The routing is Qwen3's: softmax, top-k, and weights scaled to a sum of 1.
//
//   expert_layer [DEVICE]                                       a small random layer
//   expert_layer gpu model.safetensors model.layers.3.mlp [8]   yours, with its top-k
#include <cstdlib>
#include <filesystem>
#include <unistd.h>

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include "../example.h"
#include "layer.h"
#include "reference.h"

namespace {

struct Model {
  Weights weights;
  int top_k = 0;
};

absl::StatusOr<Model> random_model() {
  constexpr const char* kPrefix = "model.layers.0.mlp";
  std::error_code error;
  std::string path = std::filesystem::temp_directory_path(error) / "expert-layer-XXXXXX";
  const int descriptor = error ? -1 : mkstemp(path.data());
  if (descriptor < 0) return bad_argument("cannot make a temporary file; set TMPDIR");
  close(descriptor);
  const absl::Status written = write_random_weights(path, kPrefix, 12, 384, 256);
  const absl::StatusOr<TensorFile> file = written.ok() ? TensorFile::open(path) : written;
  unlink(path.c_str());  // It can be read for as long as it is open.
  TILEPIPE_RETURN_IF_ERROR(file.status());
  TILEPIPE_ASSIGN_OR_RETURN(Weights weights, read_weights(*file, kPrefix));
  return Model{std::move(weights), 3};
}

// `words` are those after the device.
absl::StatusOr<Model> load_model(const std::vector<std::string>& words) {
  if (words.empty()) return random_model();
  if (words.size() < 2 || words.size() > 3)
    return bad_argument("usage: expert_layer [DEVICE [FILE PREFIX [TOP_K]]]");
  const std::string prefix(absl::StripSuffix(words[1], "."));
  TILEPIPE_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::open(words[0]));
  TILEPIPE_ASSIGN_OR_RETURN(Weights weights, read_weights(file, prefix));
  const auto most = static_cast<int>(std::min<i64>(weights.router.shape()[0], kWarpThreads));
  int top_k = std::min(8, most);
  if (words.size() == 3 && (!absl::SimpleAtoi(words[2], &top_k) || top_k < 1 || top_k > most))
    return bad_argument("TOP_K is '%s'; it must be 1 to %d", absl::CEscape(words[2]), most);
  // DeepSeek-V3 also has a shared expert, and a bias for its own kind of routing.
  for (const std::string& name : file.names()) {
    if (name.starts_with(prefix + ".") && !name.starts_with(prefix + ".experts.") &&
        name != prefix + ".gate.weight")
      absl::PrintF("not used: %s\n", absl::CEscape(name));
  }
  return Model{std::move(weights), top_k};
}

// As `likeness` goes from 0 to 1, the tokens become the same, and crowd into a few experts.
absl::StatusOr<HostTensor> random_tokens(const Extents& shape, double likeness, u64 seed) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor x, HostTensor::normal(DType::kBf16, shape, seed));
  for (i64 i = shape[1]; i < x.size(); ++i)
    x.set(i, likeness * x.get(i % shape[1]) + std::sqrt(1 - likeness * likeness) * x.get(i));
  return x;
}

absl::Status run(const DeviceContext& device, const Model& model) {
  const auto& [weights, top_k] = model;
  const Extents shape{device.info().simulated ? 45 : 256, weights.router.shape()[1]};
  const i64 experts = weights.router.shape()[0];
  absl::PrintF("%d tokens of %d, each to %d of %d experts of %d\n", shape[0], shape[1], top_k,
               experts, weights.experts.down.cols());
  TILEPIPE_ASSIGN_OR_RETURN(const ExpertLayer layer,
                            ExpertLayer::make(device, weights, shape[0], top_k));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix x, random_matrix(device, DType::kBf16, shape, 0));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor out, device.allocate(DType::kBf16, shape));
  TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device.create_stream());

  const auto forward = [&] { return layer.forward(x.device, out, stream); };
  TILEPIPE_RETURN_IF_ERROR(forward());  // Compiles and loads the kernels.
  TILEPIPE_ASSIGN_OR_RETURN(const Graph graph, stream.capture(forward));

  u64 seed = 0;
  for (const double likeness : {0.0, 0.7, 0.99}) {
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor tokens, random_tokens(shape, likeness, ++seed));
    TILEPIPE_RETURN_IF_ERROR(device.write(x.device.view().data, tokens.bytes()));
    TILEPIPE_RETURN_IF_ERROR(stream.launch(graph));

    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor ids, layer.ids.download());
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor shares, reference_routing(weights, tokens, ids));
    const std::vector<double> chosen = doubles_of(ids);
    absl::PrintF("counts:");
    for (i64 i = 0; i < experts; ++i)
      absl::PrintF(" %d", std::ranges::count(chosen, static_cast<double>(i)));
    absl::PrintF("\n");
    // The tensor cores' error moves a few of the inner values to the next FP8 code.
    TILEPIPE_RETURN_IF_ERROR(
        check(out, 0x1p-6, reference_expert_layer(tokens, ids, shares, weights.experts)));
  }
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::StatusOr<Model> model = load_model({argv + std::min(argc, 2), argv + argc});
  if (!model.ok()) {
    absl::FPrintF(stderr, "%s\n", model.status().message());
    return 2;
  }
  return run_example(argc, argv, [&](const DeviceContext& device) { return run(device, *model); });
}
