// NumPy's .npy format, versions 1.0 to 3.0.
#include <algorithm>
#include <array>
#include <optional>

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/tensor_file.h>

namespace tilepipe {
namespace {

constexpr u64 kMaxNpyHeaderBytes = 1 << 20;
constexpr size_t kMaxNpyRank = 64;
constexpr std::array<std::pair<const char*, DType>, 13> kNpyTypes{{
    {"f8", DType::kF64},
    {"f4", DType::kF32},
    {"f2", DType::kF16},
    {"b1", DType::kBool},
    {"i1", DType::kI8},
    {"u1", DType::kU8},
    {"i2", DType::kI16},
    {"u2", DType::kU16},
    {"i4", DType::kI32},
    {"u4", DType::kU32},
    {"i8", DType::kI64},
    {"u8", DType::kU64},
    {"f1", DType::kE5m2},  // As ml_dtypes writes it. NumPy by itself cannot read this one.
}};

// The header is a Python dict. This is the text after `'key':`, to the end.
std::optional<absl::string_view> value_of(absl::string_view header, const std::string& key) {
  for (const std::string& quoted : {"'" + key + "'", '"' + key + '"'}) {
    const size_t at = header.find(quoted);
    if (at == absl::string_view::npos) continue;
    absl::string_view rest = absl::StripLeadingAsciiWhitespace(header.substr(at + quoted.size()));
    if (absl::ConsumePrefix(&rest, ":")) return absl::StripLeadingAsciiWhitespace(rest);
  }
  return std::nullopt;
}

absl::Status parse_type(absl::string_view value, detail::StoredTensor& stored) {
  if (absl::StartsWith(value, "["))
    return bad_argument("it holds records with named fields; save a plain array of numbers");
  const size_t end = value.empty() ? absl::string_view::npos : value.find(value[0], 1);
  if (end == absl::string_view::npos) return bad_argument("its header's 'descr' is not a string");
  const absl::string_view descr = value.substr(1, end - 1);
  const absl::string_view code =
      descr.substr(std::min(descr.find_first_not_of("<>|="), descr.size()));
  stored.big_endian = absl::StartsWith(descr, ">");
  stored.long_double = code == "f16" && !stored.big_endian && sizeof(long double) == 16;
  const auto* known =
      std::ranges::find_if(kNpyTypes, [&](const auto& type) { return code == type.first; });
  if (known != kNpyTypes.end() || stored.long_double) {
    stored.dtype = stored.long_double ? DType::kF64 : known->second;
    return absl::OkStatus();
  }
  return bad_argument("its type is '%s'; %s", absl::CEscape(descr),
                      absl::StartsWith(code, "V")
                          ? "NumPy does not record which type such bytes are, so save "
                            "bfloat16 and float8 as safetensors, or as float32"
                          : "it must be a real float, an integer or bool");
}

absl::Status parse_shape(absl::string_view value, Extents& shape) {
  const size_t end = value.find(')');
  if (!absl::StartsWith(value, "(") || end == absl::string_view::npos)
    return bad_argument("its header's 'shape' is not a tuple");
  for (absl::string_view item :
       absl::StrSplit(value.substr(1, end - 1), ',', absl::SkipWhitespace())) {
    item = absl::StripSuffix(absl::StripAsciiWhitespace(item), "L");  // Python 2's long.
    if (!absl::SimpleAtoi(item, &shape.emplace_back()))
      return bad_argument("its shape has the size '%s', which is no integer", absl::CEscape(item));
    if (shape.size() > kMaxNpyRank)
      return bad_argument("its shape has more than %d dimensions", kMaxNpyRank);
  }
  return absl::OkStatus();
}

absl::Status parse_header(const std::string& header, u64 data_bytes, detail::StoredTensor& stored) {
  const auto descr = value_of(header, "descr");
  const auto order = value_of(header, "fortran_order");
  const auto shape = value_of(header, "shape");
  if (!descr || !order || !shape)
    return bad_argument("its header must have 'descr', 'fortran_order' and 'shape'");
  TILEPIPE_RETURN_IF_ERROR(parse_type(*descr, stored));
  TILEPIPE_RETURN_IF_ERROR(parse_shape(*shape, stored.shape));
  stored.column_major = absl::StartsWith(*order, "True");
  if (!stored.column_major && !absl::StartsWith(*order, "False"))
    return bad_argument("its header's 'fortran_order' must be True or False");
  TILEPIPE_ASSIGN_OR_RETURN(const i64 bytes, byte_size(*stored.dtype, stored.shape));
  const u64 needed = static_cast<u64>(bytes) * (stored.long_double ? 2 : 1);
  if (needed == data_bytes) return absl::OkStatus();
  return bad_argument(
      "it %s: its shape %s needs %d bytes, and it has %d",
      needed > data_bytes ? "is truncated" : "holds more than one array, or is damaged",
      to_string(stored.shape), needed, data_bytes);
}

}  // namespace

absl::StatusOr<detail::FileIndex> detail::index_npy(const InputFile& file) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string start, file.read(0, 12));
  const int major = static_cast<u8>(start[6]);
  if (major < 1 || major > 3)
    return bad_argument("'%s' is of .npy version %d; versions 1 to 3 are known", file.path(),
                        major);
  const u64 length_bytes = major == 1 ? 2 : 4;
  u64 length = 0;
  for (u64 i = 0; i < length_bytes; ++i) length |= u64{static_cast<u8>(start[8 + i])} << (8 * i);
  if (length > kMaxNpyHeaderBytes)
    return bad_argument("'%s' claims a header of %d bytes; the limit is %d", file.path(), length,
                        kMaxNpyHeaderBytes);
  TILEPIPE_ASSIGN_OR_RETURN(const std::string header, file.read(8 + length_bytes, length));
  FileIndex index;
  StoredTensor& stored = index.tensors[""];
  stored.offset = 8 + length_bytes + length;
  TILEPIPE_RETURN_IF_ERROR(in_context("'" + file.path() + "'",
                                      parse_header(header, file.size() - stored.offset, stored)));
  return index;
}

absl::Status write_npy(const std::string& path, const HostTensor& tensor) {
  const auto* type =
      std::ranges::find(kNpyTypes, tensor.dtype(), &std::pair<const char*, DType>::second);
  if (type == kNpyTypes.end() || tensor.dtype() == DType::kE5m2) {
    return bad_argument("'%s' cannot hold %s, which NumPy lacks; write a .safetensors file", path,
                        name_of(tensor.dtype()));
  }
  if (tensor.shape().size() > kMaxNpyRank)
    return bad_argument("'%s' cannot hold more than %d dimensions", path, kMaxNpyRank);
  std::string header =
      absl::StrFormat("{'descr': '<%s', 'fortran_order': False, 'shape': (%s%s), }", type->first,
                      absl::StrJoin(tensor.shape(), ", "), tensor.shape().size() == 1 ? "," : "");
  header.resize(round_up<size_t>(header.size() + 11, 64) - 11, ' ');
  header += '\n';
  const std::string start{'\x93',
                          'N',
                          'U',
                          'M',
                          'P',
                          'Y',
                          1,
                          0,
                          static_cast<char>(header.size() % 256),
                          static_cast<char>(header.size() / 256)};
  const std::array<std::string_view, 3> pieces{
      start, header, {reinterpret_cast<const char*>(tensor.bytes().data()), tensor.bytes().size()}};
  return write_file(path, pieces);
}

}  // namespace tilepipe
