// Which tensors of a checkpoint belong to a weight, by their names.
#pragma once

#include <map>
#include <string>
#include <vector>

#include <tilepipe/runtime/io/tensor_file.h>

namespace tilepipe::detail::stored {

enum class Role : u8 {
  kScales,
  kTensorScale,
  kInverseTensorScale,
  kZeroPoints,
  kShape,         // The logical one, of packed integers.
  kGroupIndex,    // The group of each column.
  kColumnScales,  // What the layer multiplies its input by.
  kMeta,          // Of 2:4.
  kInputScale,
  kInverseInputScale,
  kOwnFormat,      // JSON as bytes, in which a weight that tilepipe saved states its format.
  kOfActivations,  // Says nothing of the weight, and nothing that we use.
};

struct Companions {
  std::string name;    // As the model calls the weight.
  std::string values;  // As the file does.
  bool of_torchao = false;
  bool in_blocks = false;  // As gpt-oss has them: [.., K / 32, 16].
  std::map<Role, std::string> known = {};
  std::vector<std::string> others = {};   // Of `kOfActivations`.
  std::vector<std::string> unknown = {};  // What looks as if it belonged to the weight.

  bool has(Role role) const { return known.contains(role); }
  const std::string& operator[](Role role) const { return known.at(role); }
  // "model.layers.0.mlp.down_proj"
  std::string module() const;
  // The values first.
  std::vector<std::string> tensors() const;
};

// Whether the tensor could be quantised values: a matrix of bytes, or of integers that hold
// several.
bool is_narrow(const TensorRef& header);

// For the weight of this name, logical or stored. If the file has none, `values` is that name.
Companions companions_of(const TensorFile& file, const std::string& name);

// Of every tensor that is not the companion of another.
std::vector<Companions> weights_in(const TensorFile& file);

// "'a', 'b'", escaped.
std::string quoted(const std::vector<std::string>& names);

}  // namespace tilepipe::detail::stored
