// Tensor files, and the quantised and sparse forms that are stored in them.
#include <algorithm>
#include <cmath>
#include <map>

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <tilepipe/ops/formats/checkpoint.h>
#include <tilepipe/ops/formats/fp8/reference.h>
#include <tilepipe/ops/formats/microscaled/reference.h>
#include <tilepipe/ops/formats/sparse/checkpoint.h>
#include <tilepipe/ops/formats/sparse/reference.h>
#include <tilepipe/ops/formats/stored/checkpoint.h>

#include "targets.h"

namespace tilepipe::fuzz {
namespace {

using Tensors = std::map<std::string, HostTensor>;

bool same(const HostTensor& a, const HostTensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         std::ranges::equal(a.bytes(), b.bytes());
}

absl::StatusOr<TensorFile> stored(const std::string& name, const Tensors& tensors,
                                  const Metadata& metadata) {
  std::map<std::string, const HostTensor*> pointers;
  for (const auto& [key, tensor] : tensors) pointers[key] = &tensor;
  const std::string path = fresh_path(name);
  TILEPIPE_RETURN_IF_ERROR(write_safetensors(path, pointers, metadata));
  return value_of(TensorFile::open(path));
}

bool check_file(const std::string& bytes) {
  const absl::StatusOr<TensorFile> file = TensorFile::open(file_with("input", bytes));
  if (!accepted(file)) return false;
  Tensors tensors;
  size_t total = 0;
  for (const std::string& name : file->names()) {
    absl::StatusOr<HostTensor> tensor = file->read(name);
    require(accepted(tensor) == file->dtype_of(name).has_value(), "what opens can be read");
    require(!accepted(file->read(name + "?")) || file->contains(name + "?"), "no made-up tensor");
    if (!tensor.ok()) continue;
    total += tensor->bytes().size();
    require(value_of(tensor->converted(DType::kBf16)).shape() == tensor->shape(), "it converts");
    if (const std::string path = fresh_path("copy"); name.empty() && write_npy(path, *tensor).ok())
      require(same(value_of(value_of(TensorFile::open(path)).read("")), *tensor), ".npy repeats");
    tensors[name] = *std::move(tensor);
  }
  require(total <= bytes.size(), "the tensors are no larger than their file");
  const TensorFile copy = value_of(stored("copy", tensors, file->metadata()));
  require(copy.metadata() == file->metadata(), "the metadata repeats");
  for (const auto& [name, tensor] : tensors)
    require(same(value_of(copy.read(name)), tensor), "safetensors repeats");
  return true;
}

// Most edits change the header's length, and would get no further than that. This sets the field of
// `width` bytes at `at` so that the header ends with the first newline.
std::string with_true_length(std::string bytes, size_t at, size_t width) {
  const size_t end = bytes.find('\n', at + width);
  for (size_t i = 0; end != std::string::npos && i < width; ++i)
    bytes[at + i] = static_cast<char>((end + 1 - at - width) >> (8 * i));
  return bytes;
}

bool check_framed(const std::string& input, size_t at, size_t width) {
  const std::string mended = with_true_length(input, at, width);
  if (mended != input) check_file(input);
  return check_file(mended);
}

bool run_npy(const std::string& input) {
  return check_framed(input, 8, input.size() > 6 && input[6] == 1 ? 2 : 4);
}

bool run_safetensors(const std::string& input) { return check_framed(input, 0, 8); }

// The stored forms are about tensors that disagree with each other in a sound file. So the input
// describes the file, in lines of `NAME TYPE SIZE...` and `KEY=VALUE`. What follows a `|` in a line
// is repeated to fill its tensor.
std::optional<TensorFile> described_file(const std::string& input) {
  constexpr i64 kMaxBytes = 1 << 12;
  Tensors tensors;
  Metadata metadata;
  for (const absl::string_view line : absl::StrSplit(input, '\n', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(line, absl::MaxSplits('|', 1));
    const auto& [head, fill] = parts;
    if (const size_t equals = head.find('='); equals != std::string::npos) {
      metadata[head.substr(0, equals)] = head.substr(equals + 1);
      continue;
    }
    const std::vector<std::string> words = absl::StrSplit(head, ' ');
    DType type = DType::kF64;
    while (words.size() > 1 && type < DType::kU64 && name_of(type) != words[1])
      type = static_cast<DType>(static_cast<int>(type) + 1);
    Extents shape;
    for (size_t i = 2; i < words.size(); ++i) {
      if (!absl::SimpleAtoi(words[i], &shape.emplace_back())) return std::nullopt;
    }
    if (byte_size(type, shape).value_or(kMaxBytes) >= kMaxBytes) return std::nullopt;
    const std::span<u8> bytes =
        (tensors[words[0]] = value_of(HostTensor::zeros(type, shape))).bytes();
    for (size_t i = 0; !fill.empty() && i < bytes.size(); ++i)
      bytes[i] = static_cast<u8>(fill[i % fill.size()]);
  }
  absl::StatusOr<TensorFile> file = stored("input", tensors, metadata);
  return file.ok() ? std::optional(*std::move(file)) : std::nullopt;
}

void check_form(const HostFp8& tensor, const HostFp8& copy) {
  require(value_of(dequantize(tensor)).shape() == tensor.values.shape(), "FP8 has its shape");
  require(same(tensor.values, copy.values) && same(tensor.scales, copy.scales) &&
              tensor.block == copy.block,
          "FP8 repeats");
}

void check_form(const HostMicro& tensor, const HostMicro& copy) {
  require(value_of(dequantize(tensor)).shape() == tensor.shape(), "microscaled has its shape");
  require(same(tensor.values, copy.values) && same(tensor.scales, copy.scales) &&
              same(tensor.tensor_scale, copy.tensor_scale) && tensor.k == copy.k &&
              tensor.format == copy.format,
          "microscaled repeats");
  if (tensor.format == MicroFormat::kMxFp8) return;
  const i64 row_bytes = tensor.values.view().cols();
  for (i64 end = row_bytes; tensor.k % 2 == 1 && end <= tensor.values.size(); end += row_bytes)
    require(tensor.values.bytes()[end - 1] < 0x10, "the nibble after an odd K is 0");
  if (tensor.format != MicroFormat::kNvFp4) return;
  for (const u8 code : tensor.scales.bytes()) require(code < 0x80, "a scale has no sign");
}

bool run_quantized(const std::string& input) {
  const std::optional<TensorFile> file = described_file(input);
  if (!file) return false;
  bool any = false;
  for (const std::string& name : names_without_scales(*file)) {
    if (const auto scale = read_input_scale(*file, name); accepted(scale) && *scale)
      require(std::isfinite(**scale) && **scale >= 0, "an input scale is a scale");
    const auto tensor = read_quantized(*file, name);
    if (!accepted(tensor) || !*tensor) continue;
    const std::string path = fresh_path("copy");
    require_ok(write_quantized(path, **tensor));
    const auto copy = value_of(read_quantized(value_of(TensorFile::open(path)), "weight"));
    std::visit(
        [&]<class Form>(const Form& form) { check_form(form, std::get<Form>(copy.value())); },
        **tensor);
    any = true;
  }
  return any;
}

bool check_weights(const Checkpoint& checkpoint) {
  const ReadOptions quiet{.on_warning = [](const std::string& /*text*/) {}};
  bool any = false;
  for (const std::string& name : checkpoint.names()) {
    const absl::StatusOr<WeightInfo> info = checkpoint.describe(name);
    const absl::StatusOr<HostOperand> weight = checkpoint.read(name, quiet);
    accepted(info);
    if (!accepted(weight)) continue;
    require(info.ok() && info->shape == weight->shape() && info->format == weight->format(),
            "a weight is as it is described");
    if (!weight->format().scale) continue;
    const std::string path = fresh_path("copy");
    require_ok(write_operand(path, *weight));
    const HostOperand copy = value_of(value_of(Checkpoint::open(path)).read("weight"));
    require(same(value_of(copy.dequantized()), value_of(weight->dequantized())),
            "a weight repeats");
    any = true;
  }
  return any;
}

bool run_checkpoint(const std::string& input) {
  const std::optional<TensorFile> file = described_file(input);
  return file && check_weights(Checkpoint(*file));
}

// A folder with these files, each described by its lines.
std::filesystem::path model_folder(const std::string& name, const Metadata& files) {
  const std::filesystem::path folder = fresh_path(name);
  std::filesystem::create_directory(folder);
  for (const auto& [file, lines] : files)
    std::filesystem::copy_file(described_file(lines).value().path(), folder / file);
  return folder;
}

bool check_model(const std::filesystem::path& file, const std::string& contents) {
  std::filesystem::rename(file_with("input", contents), file);
  const absl::StatusOr<Checkpoint> model = Checkpoint::open(file.parent_path());
  return accepted(model) && check_weights(*model);
}

bool run_config(const std::string& input) {
  const auto folder = [](const char* name) {
    return model_folder(name, {{"model.safetensors",
                                "a.weight e4m3 2 64|8\na.weight_scale f32 2 2|?\n"
                                "b.weight_packed i32 2 8|\x1f\nb.weight_scale bf16 2 2|?\n"
                                "b.weight_shape u8 2|\x02\x40\n"
                                "c.weight e4m3 2 64|8\nc.weight_scale_inv f32 1 1|?"}});
  };
  static const std::filesystem::path kOfTransformers = folder("transformers");
  static const std::filesystem::path kOfModelOpt = folder("modelopt");
  check_model(kOfModelOpt / "hf_quant_config.json", input);
  return check_model(kOfTransformers / "config.json", input);
}

bool run_index(const std::string& input) {
  static const std::filesystem::path kFolder = model_folder(
      "shards",
      {{"1", "a.weight e4m3 2 64|8\nb f32 1"}, {"2", "a.weight_scale f32 2 1|?\nb f32 2"}});
  return check_model(kFolder / "model.safetensors.index.json", input);
}

bool run_sparse(const std::string& input) {
  const std::optional<TensorFile> file = described_file(input);
  if (!file) return false;
  bool any = false;
  for (const std::string& name : file->names()) {
    const absl::StatusOr<bool> is_sparse = is_stored_as_sparse(*file, name);
    const absl::StatusOr<HostSparse> matrix = read_sparse(*file, name);
    accepted(is_sparse);
    if (!accepted(matrix)) continue;
    require(is_sparse.value_or(false), "what reads as sparse is recognised");
    const HostTensor dense = value_of(decompress(*matrix));
    const HostTensor again = value_of(decompress(value_of(reference_compress(dense))));
    for (i64 i = 0; i < dense.size(); ++i) {
      require(std::isnan(dense.get(i)) ? std::isnan(again.get(i)) : dense.get(i) == again.get(i),
              "compressing again keeps the values");
    }
    const std::string path = fresh_path("copy");
    require_ok(write_sparse(path, *matrix));
    const HostSparse copy = value_of(read_sparse(value_of(TensorFile::open(path)), "weight"));
    require(same(copy.values, matrix->values) && same(copy.meta, matrix->meta), "sparse repeats");
    any = true;
  }
  return any;
}

std::string npy(char version, const std::string& header, size_t data_bytes) {
  const size_t width = version == 1 ? 2 : 4;
  return with_true_length(std::string("\x93NUMPY") + version + std::string(1 + width, '\0') +
                              header + "\n" + std::string(data_bytes, '?'),
                          8, width);
}

std::string safetensors(const std::string& header, size_t data_bytes) {
  return with_true_length(std::string(8, '\0') + header + "\n" + std::string(data_bytes, '?'), 0,
                          8);
}

std::vector<std::string> words(const char* text) { return absl::StrSplit(text, ' '); }

}  // namespace

std::vector<Target> tensor_targets() {
  return {
      {"npy",
       run_npy,
       {npy(1, "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }", 24),
        npy(2, "{'descr': '>i2', 'fortran_order': True, 'shape': (2L, 1L, 4L), }", 16),
        npy(3, R"({"shape": (), "descr": "|b1", "fortran_order": False})", 1),
        npy(1, "{'descr': '<f8', 'fortran_order': True, 'shape': (0, 7, 5), }", 0)},
       words("f16 f8 f2 f1 b1 u1 i4 u8 V2 c8 True False descr shape ( ) , ' [ L >")},
      {"safetensors",
       run_safetensors,
       {safetensors(R"({"a":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]},)"
                    R"("b":{"dtype":"F8_E4M3","shape":[4],"data_offsets":[8,12]}})",
                    12),
        safetensors(R"({"__metadata__":{"format":"pt","n":[1,{"x":null}]},)"
                    R"("":{"dtype":"I64","shape":[0,5,3],"data_offsets":[0,0]}})",
                    0),
        safetensors(R"({"\u00e9":{"dtype":"F4","shape":[8],"data_offsets":[0,4]},)"
                    R"("s":{"dtype":"F32","shape":[],"data_offsets":[4,8]}})",
                    8)},
       words(
           R"(F64 F16 F8_E5M2 F8_E8M0 BOOL U8 U64 __metadata__ shape null 1e3 \u001b \ud800 [ { ,)")},
      {"quantized",
       run_quantized,
       {"weight e4m3 2 130|8@\nweight_scale_inv bf16 1 2|?",
        "tilepipe_block=1x128\ntilepipe_format=fp8-block\nw e5m2 2 1 4\nw_scale_inv f32 2 1 1|?",
        "tilepipe_format_version=1\nweight e4m3 2 33|8\nweight_scale ue8m0 2 2|}",
        "x_blocks u8 2 1 2 16|7\nx_scales u8 2 1 2|~",
        ("tilepipe_columns=3\nweight u8 2 2|!\x02\nweight_scale e4m3 2 1|8\nweight_scale_2 f32|?\n"
         "input_scale f32 1|?"),
        ("weight_packed u8 2 0 8\nweight_scale u8 2 0 1\nweight_global_scale f16 2|<\n"
         "input_global_scale bf16|?")},
       words("f64 f32 f16 bf16 e4m3 e5m2 ue8m0 u8 i32 weight weight_packed weight_scale qweight "
             "weight_scale_inv weight_scale_2 x.blocks x.scales mxfp4 nvfp4 \x1b \xff "
             "\ntilepipe_columns=1\n \ntilepipe_format=mxfp8\n")},
      {"checkpoint",
       run_checkpoint,
       {("l.weight_packed i32 9 8|\x1f\xe2\nl.weight_scale bf16 9 2|?\n"
         "l.weight_zero_point i32 2 2|x\nl.weight_shape u8 2|\x09\x40"),
        "l.weight i8 2 3 32|a\nl.weight_scale f32 2 3|?\nl.weight_zero_point i8 2 3|\x01",
        ("l.weight i8 2 32|a\nl.weight_scale f16 2 2|<\nl.weight_g_idx u8 32|\x01\n"
         "l.pre_quant_scale f16 32|<\nm e4m3 1 1\nm_scale f32|?"),
        "l.weight i8 2 32|7\nl.scale ue8m0 2 2|}\nx e2m1 2 32|\x03\nx_scale u8 2 1|~",
        ("l._w_qdata u8 2 16|7\nl._w_scale ue8m0 32 16|}\n"
         R"(l.w={"_type":"MXTensor","_data":{"block_size":32,"is_swizzled_scales":true}})"),
        ("tilepipe_format=int4-group16\ntilepipe_block=1x16\ntilepipe_columns=31\n"
         "weight u8 2 16|7\nweight_scale f16 2 2|<")},
       words("f32 f16 bf16 e4m3 e5m2 e2m1 ue8m0 i8 u8 i32 i64 0 1 128 weight weight_scale_inv "
             "weight_scale_2 weight_meta NVFP4Tensor Int8Tensor [0,0] [3,5] \x1b \xff")},
      {"config",
       run_config,
       {R"({"quantization_config":{"quant_method":"fp8","weight_block_size":[128,128]},"x":NaN})",
        (R"({"quantization_config":{"quant_method":"compressed-tensors","ignore":["re:c.*"],)"
         R"("config_groups":{"0":{"targets":["Linear"],"weights":{"num_bits":4,"group_size":32}}}}})"),
        R"({"quantization":{"quant_algo":"FP8","group_size":32,"exclude_modules":["b*"]}})"},
       words(R"("re:(a|b)+" "symmetric":false, "strategy":"channel", "block_structure":"1x32", )"
             R"("text_config":{ "transform_config":{"a":1}, modelopt NVFP4 -1 0 null [ { \u001b)")},
      {"index",
       run_index,
       {R"({"weight_map":{"a.weight":"1","a.weight_scale":"2","b":"2"}})",
        R"({"metadata":{"n":[1]},"weight_map":{"a.weight":"./1","b":"1","a.weight_scale":"2","c":"3"}})"},
       words(R"("1" "2" "." .. / "model.safetensors.index.json" null [ { , \u001b \u0000)")},
      {"sparse",
       run_sparse,
       {"weight f16 2 8|abc\nweight_meta i16 2 1|\x48\x9c",
        "tilepipe_format=sparse\ntilepipe_format_version=1\nw f32 1 3|xyz\nw_meta u8 1 2|\x4e",
        "weight i8 3 2|\x80\x01\nweight_meta i32 3 1|\xde", "a e4m3 0 16\na_meta u16 0 2"},
       words("f64 f32 f16 bf16 e4m3 e5m2 bool i8 u8 i16 u32 i64 weight weight_meta \x1b \xff")},
  };
}

}  // namespace tilepipe::fuzz
