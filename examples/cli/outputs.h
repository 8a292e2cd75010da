// What a command may write, and where its text goes.
#pragma once

#include <string>
#include <vector>

#include "commands.h"

namespace tilepipe::cli {

struct InputFiles {
  std::string flag;
  std::vector<std::string> paths;
  bool holds_other_data = true;  // Besides what the command's result is made from.
};

struct OutputFile {
  std::string flag;
  std::string path;       // Empty if the flag was not given.
  std::string extension;  // Of the format that is written: ".json".
  // Only the command's result may replace an input, and only one that holds no other data.
  bool is_result = false;
};

// The files behind a tensor's source. None for an empty source.
InputFiles tensor_input(const char* flag, const std::string& source, bool raw = false);

// An --out of one tensor, and its writing: .npy, or else safetensors with that name.
OutputFile tensor_output(const std::string& path);
absl::Status write_tensor(const std::string& path, const std::string& name,
                          const HostTensor& tensor);

// If the path's extension names another format than the output has.
void warn_of_extension(const OutputFile& output);

// Each command that writes a file calls this once, before it prints or works. It refuses an output
// that cannot be written or would replace an input or another output, and warns of a misleading
// extension. If an output is standard output, the command's text goes to standard error instead.
// `device` adds the files of its flags, and is null for a command without them.
absl::Status prepare_outputs(const DeviceFlags* device, std::vector<InputFiles> inputs,
                             std::vector<OutputFile> outputs);

// Makes every write that cannot succeed fail with an error. `main` calls it first.
void expose_write_errors();

// Flushes the command's text. An error if any of it was ever lost.
absl::Status flush_text();

}  // namespace tilepipe::cli
