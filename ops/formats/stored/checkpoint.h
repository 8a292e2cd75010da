// `Checkpoint`: the weights of a file, of an index of shards or of a model's folder, each with its
// scales, as the tools that quantised them meant them. docs/checkpoints.md lists those.
//
//   TILEPIPE_ASSIGN_OR_RETURN(Checkpoint model, Checkpoint::open("Qwen3-8B-FP8"));
//   TILEPIPE_ASSIGN_OR_RETURN(HostOperand w, model.read("model.layers.0.mlp.down_proj.weight"));
//
// It never guesses: values whose companions it does not understand are refused, with their names.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tilepipe/ops/formats/operand.h>
#include <tilepipe/runtime/io/tensor_file.h>

namespace tilepipe {

namespace detail::stored {
class ModelConfig;
}  // namespace detail::stored

struct WeightInfo {
  std::string name;                  // The logical one.
  Extents shape;                     // Of the numbers that it stands for.
  Format format;                     // That `read` gives.
  std::vector<std::string> tensors;  // Its values, and then their companions.
  std::string warning;               // What its reader should know, if anything.
};

struct ReadOptions {
  bool raw = false;  // Takes the stored values alone, with no scales or metadata.
  std::function<void(const std::string&)> on_warning = nullptr;  // Null is standard error.
};

// Copies share their files. Any thread may read.
class Checkpoint {
 public:
  // One shard finds the others through its index.
  static absl::StatusOr<Checkpoint> open(const std::string& path);
  explicit Checkpoint(TensorFile file);

  const TensorFile& file() const { return file_; }
  // The logical name of every tensor that is not the companion of another. Of a checkpoint that was
  // opened as one shard, those whose values lie there.
  std::vector<std::string> names() const;

  // A name is the logical one or that of the stored values. This reads only headers and small
  // parts.
  absl::StatusOr<WeightInfo> describe(const std::string& name) const;
  absl::StatusOr<HostOperand> read(const std::string& name, const ReadOptions& options = {}) const;
  // The calibrated scale of the layer's activations, if it is stored.
  absl::StatusOr<std::optional<float>> input_scale(const std::string& name) const;

 private:
  TensorFile file_;
  std::shared_ptr<const detail::stored::ModelConfig> config_;
};

// As `weight` and its companions in a safetensors file, with the format and its version in the
// metadata.
absl::Status write_operand(const std::string& path, const HostOperand& operand);

}  // namespace tilepipe
