#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/tensor_file.h>

namespace tilepipe {
namespace {

using namespace std::string_view_literals;

constexpr size_t kListedNames = 40;

// What people mistake for a tensor file.
const char* other_format(const std::string& start) {
  static constexpr std::array<std::pair<std::string_view, const char*>, 7> kSignatures{{
      {"PK\x03\x04"sv, "a zip archive, as numpy.savez and torch.save write"},
      {"\x1f\x8b"sv, "compressed with gzip"},
      {"GGUF"sv, "a GGUF file"},
      {"\x89HDF"sv, "an HDF5 file"},
      {"version https://git-lfs"sv, "a Git LFS pointer, not the file that it points to"},
      {"\xff\xfe"sv, "UTF-16 text"},
      {"\xef\xbb\xbf"sv, "text"},
  }};
  if (start.empty()) return "empty";
  for (const auto& [signature, what] : kSignatures) {
    if (start.starts_with(signature)) return what;
  }
  if (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5)
    return "a Python pickle";
  const auto is_text = [](char c) {
    return absl::ascii_isprint(static_cast<u8>(c)) || absl::ascii_isspace(static_cast<u8>(c));
  };
  return std::ranges::all_of(start, is_text) ? "text" : nullptr;
}

absl::StatusOr<detail::FileIndex> index_of(const InputFile& file) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string start, file.read(0, std::min<u64>(file.size(), 32)));
  if (start.starts_with("\x93NUMPY")) return detail::index_npy(file);
  // A safetensors file starts with a length, whose low bytes can look like anything.
  const bool has_length = start.size() > 8 && start.substr(4, 5) == "\0\0\0\0{"sv;
  if (const char* what = has_length ? nullptr : other_format(start)) {
    return bad_argument("'%s' is %s; it must be a .npy or a .safetensors file", file.path(), what);
  }
  if (!has_length && file.path().ends_with(".npy")) {
    return bad_argument("'%s' does not start as a .npy file does; it is damaged or truncated",
                        file.path());
  }
  return detail::index_safetensors(file);
}

absl::Status read_long_doubles(const InputFile& file, const detail::StoredTensor& stored,
                               HostTensor& tensor) {
  constexpr i64 kBatch = 1 << 16;
  for (i64 first = 0; first < tensor.size(); first += kBatch) {
    std::vector<long double> values(static_cast<size_t>(std::min(kBatch, tensor.size() - first)));
    TILEPIPE_RETURN_IF_ERROR(
        file.read(stored.offset + static_cast<u64>(first) * sizeof(long double),
                  {reinterpret_cast<u8*>(values.data()), values.size() * sizeof(long double)}));
    for (size_t i = 0; i < values.size(); ++i)
      tensor.set(first + static_cast<i64>(i), static_cast<double>(values[i]));
  }
  return absl::OkStatus();
}

absl::Status read_nibbles(const InputFile& file, const detail::StoredTensor& stored,
                          std::span<u8> into) {
  TILEPIPE_RETURN_IF_ERROR(file.read(stored.offset, into.first(into.size() / 2)));
  for (size_t i = into.size(); i-- > 0;) into[i] = into[i / 2] >> i % 2 * 4 & 15;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TensorFile> TensorFile::open(const std::string& path) {
  TILEPIPE_ASSIGN_OR_RETURN(InputFile file, InputFile::open(path));
  TILEPIPE_ASSIGN_OR_RETURN(detail::FileIndex index, index_of(file));
  return TensorFile({path, {std::move(file)}, std::move(index)});
}

absl::StatusOr<std::string> detail::read_text(const std::string& path) {
  TILEPIPE_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(path));
  if (file.size() <= kMaxHeaderBytes) return file.read(0, file.size());
  return bad_argument("'%s' has %d bytes; the limit is %d", path, file.size(), kMaxHeaderBytes);
}

std::vector<std::string> TensorFile::names_starting(const std::string& prefix) const {
  std::vector<std::string> result;
  for (auto at = index().tensors.lower_bound(prefix);
       at != index().tensors.end() && at->first.starts_with(prefix); ++at)
    result.push_back(at->first);
  return result;
}

std::optional<DType> TensorFile::dtype_of(const std::string& name) const {
  const auto found = index().tensors.find(name);
  if (found == index().tensors.end() || !found->second.dtype.ok()) return std::nullopt;
  return *found->second.dtype;
}

absl::StatusOr<TensorRef> TensorFile::header_of(const std::string& name) const {
  const auto found = index().tensors.find(name);
  if (found == index().tensors.end()) {
    return absl::NotFoundError(absl::StrFormat("'%s' has no tensor '%s'; it holds %s", path(),
                                               absl::Utf8SafeCEscape(name), list_names(name)));
  }
  TILEPIPE_ASSIGN_OR_RETURN(const DType dtype, found->second.dtype);
  return TensorRef{nullptr, dtype, found->second.shape};
}

std::vector<std::string> TensorFile::paths() const {
  std::vector<std::string> all;
  all.reserve(contents_->files.size() + 1);
  for (const InputFile& file : contents_->files) all.push_back(file.path());
  if (!contents_->index_path.empty() && !contents_->lacks_index)
    all.push_back(contents_->index_path);
  return all;
}

std::string TensorFile::path_of(const std::string& name) const {
  const auto found = index().tensors.find(name);
  const bool held = found != index().tensors.end() && found->second.shard < contents_->files.size();
  return held ? contents_->files[found->second.shard].path() : "";
}

std::optional<std::string> TensorFile::missing_index() const {
  return contents_->lacks_index ? std::optional(contents_->index_path) : std::nullopt;
}

std::string TensorFile::list_names(const std::string& near) const {
  std::vector<std::string> all = names();
  if (all.empty()) return "no tensor";
  if (all.size() == 1 && all[0].empty()) return "one tensor with no name";
  const auto likeness = [&](const std::string& name) {
    return (std::ranges::mismatch(name, near).in1 - name.begin()) +
           (std::mismatch(name.rbegin(), name.rend(), near.rbegin(), near.rend()).first -
            name.rbegin());
  };
  std::ranges::sort(all, {}, [&](const std::string& name) {
    return std::pair(-likeness(name), std::string_view(name));
  });
  const size_t more = all.size() - std::min(all.size(), kListedNames);
  all.resize(all.size() - more);
  for (std::string& name : all) name = absl::Utf8SafeCEscape(name);
  return absl::StrJoin(all, ", ") + (more > 0 ? absl::StrFormat(" and %d more", more) : "");
}

std::string TensorFile::describe(const std::string& name) const {
  return absl::StrFormat("'%s' in '%s'", absl::Utf8SafeCEscape(name), path());
}

absl::StatusOr<HostTensor> TensorFile::read(const std::string& name) const {
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef header, header_of(name));
  const detail::StoredTensor& stored = index().tensors.at(name);
  const InputFile& file = contents_->files[stored.shard];
  const DType dtype = header.dtype;
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor tensor, HostTensor::zeros(dtype, stored.shape));
  TILEPIPE_RETURN_IF_ERROR(stored.long_double      ? read_long_doubles(file, stored, tensor)
                           : dtype == DType::kE2m1 ? read_nibbles(file, stored, tensor.bytes())
                                                   : file.read(stored.offset, tensor.bytes()));
  if (stored.big_endian) {
    const auto width = static_cast<size_t>(size_of(dtype));
    for (size_t at = 0; at < tensor.bytes().size(); at += width)
      std::ranges::reverse(tensor.bytes().subspan(at, width));
  }
  if (!stored.column_major) return tensor;
  TensorRef view = tensor.view();
  view.strides = row_major_strides({stored.shape.rbegin(), stored.shape.rend()});
  std::ranges::reverse(view.strides);
  return HostTensor::copy_of(view);
}

}  // namespace tilepipe
