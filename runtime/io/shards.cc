// A model's shards, as `model.safetensors.index.json` lists them.
#include <algorithm>
#include <filesystem>
#include <regex>
#include <set>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/tensor_file.h>

namespace tilepipe {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndexSuffix = ".safetensors.index.json";
constexpr const char* kWholeModel = "model.safetensors";

std::vector<std::string> files_ending(const fs::path& folder, std::string_view suffix) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator at(folder / ".", error); !error && at != fs::directory_iterator();
       at.increment(error)) {
    const std::string name = at->path().filename();
    if (name.ends_with(suffix) && !name.starts_with('.')) names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

// "model" for "model-00002-of-00008.safetensors".
std::optional<std::string> series_of(const std::string& name) {
  static const std::regex kShard(R"((.*)-\d+-of-\d+\.safetensors)");
  std::smatch match;
  return std::regex_match(name, match, kShard) ? std::optional(match.str(1)) : std::nullopt;
}

// From each tensor's name to its shard's.
absl::StatusOr<Metadata> read_weight_map(const std::string& path) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string text, detail::read_text(path));
  const auto index = nlohmann::json::parse(text, nullptr, false);
  if (!index.is_object() || !index.contains("weight_map") || !index["weight_map"].is_object()) {
    return bad_argument("'%s' is %s; an index must be UTF-8 JSON with a 'weight_map'", path,
                        index.is_discarded() ? "not valid JSON" : "no index of shards");
  }
  Metadata map;
  for (const auto& [name, shard] : index["weight_map"].items()) {
    const fs::path file = shard.is_string() ? shard.get<std::string>() : "";
    if (file.empty() || file.is_absolute() || std::ranges::count(file, "..") > 0 ||
        std::ranges::any_of(file.native(), absl::ascii_iscntrl)) {
      return bad_argument("'%s' puts '%s' in '%s'; a shard must be a file in the index's folder",
                          path, absl::Utf8SafeCEscape(name), absl::Utf8SafeCEscape(file.string()));
    }
    map[name] = file.lexically_normal();
  }
  return map;
}

}  // namespace

class TensorFile::Merger {
 public:
  explicit Merger(const std::string& path) { model_.path = path; }

  // Of two tensors with one name, that in the shard which the index names wins.
  absl::Status add(const TensorFile& shard, const Metadata& map, const std::string& listed_as) {
    const Contents& from = *shard.contents_;
    model_.files.push_back(from.files[0]);
    model_.index.metadata.insert(from.index.metadata.begin(), from.index.metadata.end());
    for (auto [name, tensor] : from.index.tensors) {
      if (const auto listed = map.find(name); listed != map.end() && listed->second != listed_as)
        continue;
      tensor.shard = model_.files.size() - 1;
      const auto [at, is_new] = model_.index.tensors.emplace(name, tensor);
      if (!is_new && !map.empty()) {
        return bad_argument("both '%s' and '%s' hold '%s', and the index does not choose",
                            model_.files[at->second.shard].path(), shard.path(),
                            absl::Utf8SafeCEscape(name));
      }
    }
    return absl::OkStatus();
  }

  // A shard that cannot be read is an error only once one of its tensors is asked for.
  absl::StatusOr<TensorFile> from_index(const fs::path& index, const Metadata& map) && {
    model_.folder = index.parent_path() / "";
    model_.index_path = index;
    std::map<std::string, absl::Status> shards;
    for (const auto& [name, file] : map) {
      const fs::path path = index.parent_path() / file;
      const auto [at, is_new] = shards.try_emplace(file);
      if (is_new) {
        const absl::StatusOr<TensorFile> shard = open(path);
        at->second = shard.status();
        if (shard.ok()) TILEPIPE_RETURN_IF_ERROR(add(*shard, map, file));
      }
      if (model_.index.tensors.contains(name)) continue;
      model_.index.tensors[name] = {
          .dtype = in_context(absl::StrFormat("'%s' puts '%s' in a shard that lacks it",
                                              index.string(), absl::Utf8SafeCEscape(name)),
                              at->second.ok() ? absl::NotFoundError(path.string()) : at->second),
          .shape = {},
          .shard = SIZE_MAX};
    }
    return TensorFile(std::move(model_));
  }

  absl::StatusOr<TensorFile> without_index(const TensorFile& given, const std::string& series) && {
    const fs::path folder = fs::path(given.path()).parent_path();
    model_.folder = folder / "";
    model_.index_path = folder / (series + kIndexSuffix);
    model_.lacks_index = true;
    TILEPIPE_RETURN_IF_ERROR(add(given, {}, ""));
    for (const std::string& name : files_ending(folder, ".safetensors")) {
      if (series_of(name) != series || name == fs::path(given.path()).filename()) continue;
      if (const auto shard = open(folder / name); shard.ok())
        TILEPIPE_RETURN_IF_ERROR(add(*shard, {}, ""));
    }
    return TensorFile(std::move(model_));
  }

 private:
  Contents model_;
};

absl::StatusOr<TensorFile> TensorFile::with_other_shards() const {
  if (!contents_->index_path.empty()) return *this;
  const fs::path folder = fs::path(path()).parent_path();
  const std::string name = fs::path(path()).filename();
  const std::optional<std::string> series = series_of(name);
  for (const std::string& index : files_ending(folder, kIndexSuffix)) {
    const absl::StatusOr<Metadata> map = read_weight_map(folder / index);
    if (!map.ok() && series && index == *series + kIndexSuffix) return map.status();
    if (map.ok() && std::ranges::count(*map, name, &Metadata::value_type::second) > 0)
      return Merger(path()).from_index(folder / index, *map);
  }
  if (series) return Merger(path()).without_index(*this, *series);
  return *this;
}

std::optional<std::string> TensorFile::model_folder() const {
  const fs::path file = contents_->files.empty() ? "" : contents_->files[0].path();
  if (!contents_->index_path.empty() || !contents_->folder.empty()) return contents_->folder;
  const std::string name = file.filename();
  if (name != kWholeModel && !series_of(name)) return std::nullopt;
  return file.parent_path() / "";
}

absl::StatusOr<TensorFile> TensorFile::open_model(const std::string& path) {
  const auto from_index = [&](const fs::path& index) -> absl::StatusOr<TensorFile> {
    TILEPIPE_ASSIGN_OR_RETURN(const Metadata map, read_weight_map(index));
    return Merger(path).from_index(index, map);
  };
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) {
    if (path.ends_with(".json")) return from_index(path);
    TILEPIPE_ASSIGN_OR_RETURN(const TensorFile file, open(path));
    return file.with_other_shards();
  }

  const fs::path folder = path;
  const std::vector<std::string> files = files_ending(folder, ".safetensors");
  const std::vector<std::string> indices = files_ending(folder, kIndexSuffix);
  const std::string usual_index = std::string("model") + kIndexSuffix;
  // As Transformers chooses.
  const bool whole = std::ranges::count(files, kWholeModel) > 0;
  if (!whole && std::ranges::count(indices, usual_index) > 0)
    return from_index(folder / usual_index);
  if (!whole && indices.size() == 1) return from_index(folder / indices[0]);
  if (const auto series = files.empty() || whole ? std::nullopt : series_of(files[0])) {
    return absl::NotFoundError(absl::StrFormat("'%s' holds shards such as '%s', but no '%s%s'",
                                               path, files[0], *series, kIndexSuffix));
  }
  if (!whole && files.size() != 1) {
    return bad_argument("'%s' holds %s; a model's folder has %s, or an index of shards", path,
                        files.empty() ? "no .safetensors file" : absl::StrJoin(files, ", "),
                        kWholeModel);
  }
  TILEPIPE_ASSIGN_OR_RETURN(const TensorFile file, open(folder / (whole ? kWholeModel : files[0])));
  Contents model = *file.contents_;
  model.folder = folder / "";
  return TensorFile(std::move(model));
}

}  // namespace tilepipe
