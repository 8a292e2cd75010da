#include <algorithm>
#include <filesystem>
#include <numeric>

#include <tilepipe/ops/formats/stored/detail/model_writer.h>
#include <tilepipe/runtime/io/draft.h>

namespace tilepipe::detail::stored {
namespace {

namespace fs = std::filesystem;

constexpr i64 kSlabElements = 1 << 21;

i64 bytes_of(const Rewrite& weight) {
  i64 bytes = 0;
  for (const auto& [name, header] : weight.headers)
    bytes += byte_size(header.dtype, header.shape).value_or(0);
  return bytes;
}

class ShardWriter {
 public:
  ShardWriter(const std::vector<Rewrite>& weights, const std::function<void(double)>& on_progress)
      : on_progress_(on_progress) {
    for (const Rewrite& weight : weights) total_ += bytes_of(weight);
  }

  i64 total() const { return total_; }

  absl::Status write(const std::string& path, const std::vector<const Rewrite*>& weights) {
    std::vector<std::pair<std::string, TensorRef>> headers;
    std::map<std::string, std::pair<const Rewrite*, size_t>> places;
    for (const Rewrite* weight : weights) {
      for (size_t i = 0; i < weight->headers.size(); ++i)
        places[headers.emplace_back(weight->headers[i]).first] = {weight, i};
    }
    const Rewrite* held = nullptr;
    std::vector<HostTensor> tensors;
    const auto produce = [&](const std::string& name, TensorSink sink) -> absl::Status {
      const auto [weight, index] = places.at(name);
      if (std::exchange(held, weight) != weight) {
        tensors.clear();
        TILEPIPE_ASSIGN_OR_RETURN(tensors, weight->make());
      }
      done_ += std::ssize(tensors[index].bytes());
      if (on_progress_)
        on_progress_(static_cast<double>(done_) / static_cast<double>(std::max<i64>(total_, 1)));
      return sink(tensors[index]);
    };
    return stream_safetensors(path, std::move(headers), produce, {{"format", "pt"}});
  }

 private:
  const std::function<void(double)>& on_progress_;
  i64 total_ = 0;
  i64 done_ = 0;
};

// Weights in any format, and what describes how they were quantised.
bool is_left_behind(const fs::path& relative) {
  constexpr std::array kEndings{".safetensors", ".index.json", ".bin",    ".pt",  ".pth",
                                ".ckpt",        ".gguf",       ".h5",     ".ot",  ".onnx",
                                ".onnx_data",   ".msgpack",    ".tflite", ".npz", ".mlmodel"};
  const std::string name = relative.filename();
  if (name.starts_with('.')) return true;
  if (relative.has_parent_path()) return !name.ends_with(".json") && !name.ends_with(".jinja");
  return name == "config.json" || name == "hf_quant_config.json" || name == "recipe.yaml" ||
         std::ranges::any_of(kEndings, [&](const char* end) { return name.ends_with(end); });
}

// Of its subfolders only the settings are wanted: the rest is usually the model in other formats.
absl::Status copy_other_files(const fs::path& from, const fs::path& to) {
  std::error_code error;
  for (fs::recursive_directory_iterator at(from, error), end; !error && at != end;
       at.increment(error)) {
    const fs::path relative = at->path().lexically_relative(from);
    std::error_code ignored;
    if (at.depth() > 0 || relative.string().starts_with('.')) at.disable_recursion_pending();
    if (is_left_behind(relative) || !at->is_regular_file(ignored)) continue;
    fs::create_directories((to / relative).parent_path(), error);
    if (!error) fs::copy_file(at->path(), to / relative, error);
    if (error) break;
  }
  if (!error) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("cannot copy the other files of '%s': %s", from.string(), error.message()));
}

absl::StatusOr<std::vector<HostTensor>> only(absl::StatusOr<HostTensor> tensor) {
  TILEPIPE_RETURN_IF_ERROR(tensor.status());
  std::vector<HostTensor> one;
  one.push_back(*std::move(tensor));
  return one;
}

}  // namespace

absl::StatusOr<std::vector<WeightInfo>> weights_to_rewrite(const Checkpoint& model) {
  if (const ModelConfig config(model.file()); config.has_online_transforms()) {
    return absl::UnimplementedError(absl::StrFormat(
        "'%s' has transforms that run with the model, which its weights alone would lose",
        *config.quantized_by()));
  }
  std::vector<WeightInfo> weights;
  for (const std::string& name : model.names()) {
    TILEPIPE_ASSIGN_OR_RETURN(weights.emplace_back(), model.describe(name));
    weights.back().name = name;
  }
  return weights;
}

absl::StatusOr<Json> plain_config(const Checkpoint& model) {
  const std::optional<std::string> folder = model.file().model_folder();
  absl::StatusOr<Json> config = folder ? read_json(*folder + "config.json") : Json::object();
  if (!config.ok()) return absl::IsNotFound(config.status()) ? Json::object() : config;
  config->erase("quantization_config");
  config->erase("compression_config");
  if (const auto text = config->find("text_config"); text != config->end() && text->is_object())
    text->erase("quantization_config");
  return config;
}

DType dtype_in(const Json& config) {
  const Json name = config.value("dtype", config.value("torch_dtype", Json()));
  return name == "float16" ? DType::kF16 : name == "float32" ? DType::kF32 : DType::kBf16;
}

void set_dtype(Json& config, DType type) {
  for (const auto& item : config.items()) {
    const std::string& key = item.key();
    if (key == "dtype" || key == "torch_dtype")
      item.value() = type == DType::kBf16  ? "bfloat16"
                     : type == DType::kF16 ? "float16"
                                           : "float32";
    if (key.ends_with("_config") && item.value().is_object()) set_dtype(item.value(), type);
  }
}

bool is_copied(const Checkpoint& model, const WeightInfo& weight) {
  return weight.format.is_plain() &&
         model.file().dtype_of(weight.tensors[0]) == weight.format.element;
}

Rewrite as_plain(const Checkpoint& model, const WeightInfo& weight, DType type,
                 bool for_transformers, const ReadOptions& options) {
  if (is_copied(model, weight)) {
    return {weight,
            {{weight.name, {nullptr, weight.format.element, weight.shape}}},
            [model, name = weight.tensors[0]] { return only(model.file().read(name)); }};
  }
  // Transformers holds gpt-oss's experts as [E, K, N] once they are not quantised.
  const bool transposed = for_transformers && weight.tensors[0].ends_with("_blocks");
  const TensorRef header{nullptr, type, weight.shape};
  return {weight,
          {{weight.name, transposed ? header.transposed() : header}},
          [=, name = weight.tensors[0]]() -> absl::StatusOr<std::vector<HostTensor>> {
            TILEPIPE_ASSIGN_OR_RETURN(const HostOperand stored, model.read(name, options));
            absl::StatusOr<HostTensor> plain = dequantized_as(stored, type);
            TILEPIPE_RETURN_IF_ERROR(in_context(model.file().describe(name), plain.status()));
            return only(transposed ? HostTensor::copy_of(plain->view().transposed())
                                   : std::move(plain));
          }};
}

absl::Status for_each_slab(const HostOperand& operand,
                           absl::FunctionRef<absl::Status(const HostOperand&)> visit) {
  const Extents shape = operand.shape();
  const i64 step = round_up<i64>(ceil_div(kSlabElements, std::max<i64>(operand.cols(), 1)),
                                 std::lcm(128, std::max(operand.format().scale_block.row, 1)));
  for (i64 index = 0; index < (shape.size() == 3 ? shape[0] : 1); ++index) {
    TILEPIPE_ASSIGN_OR_RETURN(const HostOperand matrix, operand.matrix(index));
    for (i64 row = 0; row < matrix.rows(); row += step) {
      TILEPIPE_ASSIGN_OR_RETURN(const HostOperand slab,
                                matrix.row_range(row, std::min(row + step, matrix.rows())));
      TILEPIPE_RETURN_IF_ERROR(visit(slab));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<i64> write_model_folder(const Checkpoint& model, const std::string& folder,
                                       const std::vector<Rewrite>& weights, const Json& config,
                                       const std::function<void(double)>& on_progress) {
  if (const std::vector<std::string> files = model.file().paths();
      model.file().missing_index() ||
      (files.size() > 2 && std::count(files.begin(), files.end() - 1, model.file().path()) > 0)) {
    return bad_argument("'%s' is one shard; a model's folder is made from a folder or an index",
                        model.file().path());
  }
  TILEPIPE_ASSIGN_OR_RETURN(Draft draft, Draft::folder(folder));
  const fs::path to = draft.path();
  if (const auto from = model.file().model_folder())
    TILEPIPE_RETURN_IF_ERROR(copy_other_files(from->empty() ? "." : *from, to));
  if (!config.empty()) TILEPIPE_RETURN_IF_ERROR(write_file(to / "config.json", text_of(config)));

  std::map<std::string, std::vector<const Rewrite*>> shards;
  for (const Rewrite& weight : weights)
    shards[model.file().path_of(weight.from.tensors[0])].push_back(&weight);
  ShardWriter writer(weights, on_progress);
  nlohmann::json map;  // The ordered kind takes linear time for each name.
  size_t number = 0;
  for (const auto& [source, shard] : shards) {
    const std::string name = shards.size() == 1 ? "model.safetensors"
                                                : absl::StrFormat("model-%05d-of-%05d.safetensors",
                                                                  ++number, shards.size());
    TILEPIPE_RETURN_IF_ERROR(writer.write(to / name, shard));
    for (const Rewrite* weight : shard) {
      for (const auto& [tensor, header] : weight->headers) map[tensor] = name;
    }
  }
  if (shards.size() > 1) {
    const nlohmann::json index{{"metadata", {{"total_size", writer.total()}}}, {"weight_map", map}};
    TILEPIPE_RETURN_IF_ERROR(write_file(to / "model.safetensors.index.json", index.dump(2) + "\n"));
  }
  TILEPIPE_RETURN_IF_ERROR(draft.publish());
  return writer.total();
}

absl::StatusOr<i64> write_model_file(const std::string& path, const std::vector<Rewrite>& weights,
                                     const std::function<void(double)>& on_progress) {
  std::vector<const Rewrite*> all;
  all.reserve(weights.size());
  for (const Rewrite& weight : weights) all.push_back(&weight);
  ShardWriter writer(weights, on_progress);
  TILEPIPE_RETURN_IF_ERROR(writer.write(path, all));
  return writer.total();
}

}  // namespace tilepipe::detail::stored
