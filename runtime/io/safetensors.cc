// The safetensors format: a 64-bit length, a JSON header, and the tensors' bytes.
#include <algorithm>
#include <array>
#include <set>
#include <tuple>

#include <absl/strings/escaping.h>
#include <nlohmann/json.hpp>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/draft.h>
#include <tilepipe/runtime/io/tensor_file.h>

namespace tilepipe {
namespace {

using Json = nlohmann::json;
using NamedType = std::pair<const char*, DType>;

constexpr size_t kMaxRank = 64;
constexpr int kMaxDepth = 32;
constexpr const char* kMetadataKey = "__metadata__";
constexpr std::array<NamedType, 17> kTypes{{
    {"F64", DType::kF64},
    {"F32", DType::kF32},
    {"F16", DType::kF16},
    {"BF16", DType::kBf16},
    {"F8_E4M3", DType::kE4m3},
    {"F8_E5M2", DType::kE5m2},
    {"F8_E8M0", DType::kUe8m0},
    {"F4", DType::kE2m1},
    {"BOOL", DType::kBool},
    {"I8", DType::kI8},
    {"U8", DType::kU8},
    {"I16", DType::kI16},
    {"U16", DType::kU16},
    {"I32", DType::kI32},
    {"U32", DType::kU32},
    {"I64", DType::kI64},
    {"U64", DType::kU64},
}};

absl::StatusOr<Extents> sizes_in(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  const auto is_size = [](const Json& item) {
    return item.is_number_unsigned() && item.get<u64>() < u64{1} << 62;
  };
  if (list == entry.end() || !list->is_array() || list->size() > kMaxRank ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    return bad_argument("'%s' must be a list of at most %d integers from 0 to 2^62", key, kMaxRank);
  }
  Extents sizes;
  for (const Json& item : *list) sizes.push_back(item.get<i64>());
  return sizes;
}

absl::StatusOr<i64> stored_bytes(DType type, const Extents& shape) {
  TILEPIPE_ASSIGN_OR_RETURN(const i64 bytes, byte_size(type, shape));
  if (type != DType::kE2m1) return bytes;
  if (bytes % 2 == 0) return bytes / 2;
  return bad_argument("F4 %s has an odd number of elements; they must fill whole bytes",
                      to_string(shape));
}

absl::Status append_piece(Draft& draft, const HostTensor& piece) {
  const std::span<const u8> bytes = piece.bytes();
  if (piece.dtype() != DType::kE2m1)
    return draft.append({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  std::string packed(bytes.size() / 2, '\0');
  for (size_t i = 0; i < packed.size(); ++i)
    packed[i] = static_cast<char>((bytes[2 * i] & 15) | bytes[2 * i + 1] << 4);
  return draft.append(packed);
}

class HeaderReader {
 public:
  HeaderReader(std::string path, u64 data_start, u64 data_bytes)
      : path_(std::move(path)), data_start_(data_start), data_bytes_(data_bytes) {}

  absl::StatusOr<detail::FileIndex> read(const std::string& text) {
    TILEPIPE_ASSIGN_OR_RETURN(const Json header, parse(text));
    for (const auto& [name, entry] : header.items()) {
      TILEPIPE_RETURN_IF_ERROR(name == kMetadataKey
                                   ? add_metadata(entry)
                                   : in_context("tensor '" + absl::Utf8SafeCEscape(name) + "'",
                                                add_tensor(name, entry)));
    }
    std::ranges::sort(ranges_);
    const auto clash = std::ranges::adjacent_find(
        ranges_, [](const auto& a, const auto& b) { return std::get<1>(a) > std::get<0>(b); });
    if (clash != ranges_.end()) {
      return bad_argument("tensors '%s' and '%s' overlap",
                          absl::Utf8SafeCEscape(std::get<2>(clash[0])),
                          absl::Utf8SafeCEscape(std::get<2>(clash[1])));
    }
    return std::move(index_);
  }

 private:
  static absl::StatusOr<Json> parse(const std::string& text) {
    std::set<std::string> names;
    std::string fault;
    // The parser alone would silently keep the later of two entries with one name. This is a pass
    // of its own that keeps nothing, since under a callback each new entry rescans all those kept.
    const auto watch = [&](int depth, Json::parse_event_t event, const Json& parsed) {
      if (depth > kMaxDepth) fault = "its header is nested too deeply";
      if (event != Json::parse_event_t::key) return true;
      if (depth == 1 && !names.insert(parsed.get<std::string>()).second) {
        fault = "it names '" + absl::Utf8SafeCEscape(parsed.get<std::string>()) + "' twice";
      }
      return false;
    };
    try {
      if (!Json::parse(text, watch).is_object()) fault = "its header is not a JSON object";
      if (fault.empty()) return Json::parse(text);
    } catch (const Json::exception& error) {
      fault = "its header is not valid JSON: " +
              absl::CEscape(std::string(error.what()).substr(0, 200));
    }
    return absl::InvalidArgumentError(fault);
  }

  absl::Status add_metadata(const Json& entry) {
    if (entry.is_null()) return absl::OkStatus();
    if (!entry.is_object()) return bad_argument("its metadata is not a JSON object");
    for (const auto& [key, value] : entry.items())
      index_.metadata[key] = value.is_string() ? value.get<std::string>() : value.dump();
    return absl::OkStatus();
  }

  absl::Status add_tensor(const std::string& name, const Json& entry) {
    if (!entry.is_object() || !entry.contains("dtype") || !entry["dtype"].is_string())
      return bad_argument("it has no 'dtype'");
    detail::StoredTensor& stored = index_.tensors[name];
    TILEPIPE_ASSIGN_OR_RETURN(stored.shape, sizes_in(entry, "shape"));
    TILEPIPE_ASSIGN_OR_RETURN(const Extents range, sizes_in(entry, "data_offsets"));
    if (range.size() != 2 || range[0] > range[1])
      return bad_argument("its offsets %s must be a start and an end", to_string(range));
    if (static_cast<u64>(range[1]) > data_bytes_) {
      return bad_argument("the file is truncated: this ends at byte %d of the data, which has %d",
                          range[1], data_bytes_);
    }
    stored.offset = data_start_ + static_cast<u64>(range[0]);
    if (range[0] < range[1]) ranges_.emplace_back(range[0], range[1], name);

    const std::string type = entry["dtype"];
    const auto* known = std::ranges::find(kTypes, type, &NamedType::first);
    if (known == kTypes.end()) {
      stored.dtype =
          bad_argument("'%s': tensor '%s' has the type '%s', which tilepipe does not read", path_,
                       absl::Utf8SafeCEscape(name), absl::CEscape(type));
      return absl::OkStatus();
    }
    stored.dtype = known->second;
    TILEPIPE_ASSIGN_OR_RETURN(const i64 bytes, stored_bytes(known->second, stored.shape));
    if (bytes == range[1] - range[0]) return absl::OkStatus();
    return bad_argument("%s %s needs %d bytes, but its offsets give it %d", type,
                        to_string(stored.shape), bytes, range[1] - range[0]);
  }

  std::string path_;
  u64 data_start_;
  u64 data_bytes_;
  detail::FileIndex index_;
  std::vector<std::tuple<i64, i64, std::string>> ranges_;
};

}  // namespace

absl::StatusOr<detail::FileIndex> detail::index_safetensors(const InputFile& file) {
  u64 length = 0;
  TILEPIPE_RETURN_IF_ERROR(file.read(0, {reinterpret_cast<u8*>(&length), sizeof length}));
  if (length > kMaxHeaderBytes) {
    return bad_argument(
        "'%s' is no .npy or .safetensors file: it claims a header of %d bytes, and the limit is %d",
        file.path(), length, kMaxHeaderBytes);
  }
  TILEPIPE_ASSIGN_OR_RETURN(const std::string header, file.read(sizeof length, length));
  const u64 data_start = sizeof length + length;
  absl::StatusOr<FileIndex> index =
      HeaderReader(file.path(), data_start, file.size() - data_start).read(header);
  TILEPIPE_RETURN_IF_ERROR(in_context("'" + file.path() + "'", index.status()));
  return index;
}

absl::Status stream_safetensors(
    const std::string& path, std::vector<std::pair<std::string, TensorRef>> headers,
    absl::FunctionRef<absl::Status(const std::string& name, TensorSink sink)> produce,
    const Metadata& metadata) {
  std::map<std::string, i64> sizes;
  for (const auto& [name, tensor] : headers) {
    TILEPIPE_ASSIGN_OR_RETURN(const i64 bytes, stored_bytes(tensor.dtype, tensor.shape));
    if (!sizes.emplace(name, bytes).second)
      return bad_argument("'%s' would hold '%s' twice", path, absl::Utf8SafeCEscape(name));
  }
  // The format allows no gaps, so a tensor comes after those that its size would misalign.
  std::multimap<int, size_t, std::greater<>> order;
  for (size_t i = 0; i < headers.size(); ++i) {
    const int width = size_of(headers[i].second.dtype);
    order.emplace(sizes[headers[i].first] % 4 == 0 ? std::max(width, 4) : width, i);
  }
  Json header = Json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  i64 offset = 0;
  for (const auto& [alignment, i] : order) {
    const auto& [name, tensor] = headers[i];
    const auto* type = std::ranges::find(kTypes, tensor.dtype, &NamedType::second);
    if (type == kTypes.end() || name == kMetadataKey) {
      return bad_argument("safetensors cannot hold a tensor '%s' of type %s", name,
                          name_of(tensor.dtype));
    }
    header[name] = {{"dtype", type->first},
                    {"shape", std::vector(tensor.shape.begin(), tensor.shape.end())},
                    {"data_offsets", {offset, offset + sizes[name]}}};
    offset += sizes[name];
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::exception&) {
    return bad_argument("the names and the metadata for '%s' must be UTF-8", path);
  }
  const u64 length = round_up<u64>(text.size(), 8);
  text.resize(length, ' ');
  TILEPIPE_ASSIGN_OR_RETURN(Draft draft, Draft::file(path));
  TILEPIPE_RETURN_IF_ERROR(draft.append({reinterpret_cast<const char*>(&length), sizeof length}));
  TILEPIPE_RETURN_IF_ERROR(draft.append(text));
  for (const auto& [alignment, i] : order) {
    const std::string& name = headers[i].first;
    const DType type = headers[i].second.dtype;
    i64 left = sizes[name];
    TILEPIPE_RETURN_IF_ERROR(produce(name, [&](const HostTensor& piece) -> absl::Status {
      TILEPIPE_ASSIGN_OR_RETURN(const i64 bytes, stored_bytes(type, piece.shape()));
      left -= bytes;
      if (piece.dtype() == type) return append_piece(draft, piece);
      return bad_argument("a piece of '%s' is %s; it must be %s", name, name_of(piece.dtype()),
                          name_of(type));
    }));
    if (left != 0) {
      return bad_argument("the pieces of '%s' have %d bytes; its header has %d", name,
                          sizes[name] - left, sizes[name]);
    }
  }
  return draft.publish();
}

absl::Status write_safetensors(const std::string& path,
                               const std::map<std::string, const HostTensor*>& tensors,
                               const Metadata& metadata) {
  std::vector<std::pair<std::string, TensorRef>> headers;
  headers.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) headers.emplace_back(name, tensor->view());
  return stream_safetensors(
      path, std::move(headers),
      [&](const std::string& name, TensorSink sink) { return sink(*tensors.at(name)); }, metadata);
}

}  // namespace tilepipe
