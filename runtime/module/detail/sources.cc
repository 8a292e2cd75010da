#include <algorithm>
#include <filesystem>
#include <optional>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/detail/cache.h>
#include <tilepipe/runtime/module/detail/sources.h>

namespace tilepipe::detail {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxSourceBytes = size_t{64} << 20;
constexpr size_t kMaxHeaders = 1000;
constexpr size_t kNone = std::string_view::npos;

struct Include {
  std::string_view spelling;  // With its quotes or brackets. Empty where a macro gives the name.

  std::string name() const { return std::string(spelling.substr(1, spelling.size() - 2)); }
};

std::string_view after_blanks(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(" \t"), text.size()));
}

// Conditions are not evaluated, so this may find more than a compiler would.
std::vector<Include> includes_in(std::string_view text) {
  constexpr std::string_view kWord = "include";
  std::vector<Include> found;
  for (size_t at = text.find('#'); at != kNone; at = text.find('#', at + 1)) {
    const size_t before = text.substr(0, at).find_last_not_of(" \t");
    if (before != kNone && text[before] != '\n' && !text.substr(0, before + 1).ends_with("*/"))
      continue;
    std::string_view rest = after_blanks(text.substr(at + 1));
    if (!rest.starts_with(kWord)) continue;
    rest = after_blanks(rest.substr(kWord.size()));
    rest = rest.substr(0, rest.find('\n'));
    const size_t end = rest.starts_with('<')   ? rest.find('>')
                       : rest.starts_with('"') ? rest.find('"', 1)
                                               : kNone;
    found.push_back({end == kNone ? std::string_view() : rest.substr(0, end + 1)});
  }
  return found;
}

std::string line_directive(const std::string& name) {
  return absl::StrFormat("#line 1 \"%s\"\n", absl::Utf8SafeCEscape(name));
}

absl::StatusOr<std::string> read_source(const std::string& path) {
  TILEPIPE_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(path));
  if (file.size() > kMaxSourceBytes)
    return bad_argument("'%s' has %d bytes; a source may have 64 MiB", path, file.size());
  return file.read(0, file.size());
}

class Gatherer {
 public:
  absl::StatusOr<Sources> of_text(const std::string& name, const std::string& source,
                                  const std::map<std::string, std::string>& headers) {
    for (const auto& [header, text] : headers) {
      const fs::path path(header);
      const std::string key = path.lexically_normal();
      if (path.is_absolute() || !fs::path(key).has_filename() || key == "." ||
          std::ranges::count(path, "..") > 0 || key.starts_with("tilepipe/") ||
          header.find_first_of("<>\"") != kNone ||
          std::ranges::any_of(header, absl::ascii_iscntrl)) {
        return bad_argument(
            "a header is named '%s'; it must be a relative path without '..', outside tilepipe/",
            absl::CEscape(header));
      }
      if (!sources_.headers.try_emplace(key).second)
        return bad_argument("two headers are named '%s'", key);
      waiting_.push_back({key, key, text, false});
    }
    TILEPIPE_ASSIGN_OR_RETURN(sources_.text, resolved({"", name, source, false}));
    return with_all_headers();
  }

  // The file is a header like the others, since one of them may include it.
  absl::StatusOr<Sources> of_file(const std::string& path) {
    std::error_code ignored;
    TILEPIPE_ASSIGN_OR_RETURN(const auto key, key_of_file(path, fs::canonical(path, ignored)));
    sources_.text = absl::StrFormat("%s#include <%s>\n", line_directive("the module"), *key);
    return with_all_headers();
  }

 private:
  absl::StatusOr<Sources> with_all_headers() {
    while (!waiting_.empty()) {
      const Piece piece = std::move(waiting_.back());
      waiting_.pop_back();
      TILEPIPE_ASSIGN_OR_RETURN(sources_.headers[piece.key], resolved(piece));
    }
    sources_.digest = digest_of({sources_.text});
    for (const auto& [key, text] : sources_.headers)
      sources_.digest = digest_of({sources_.digest, key, text});
    return std::move(sources_);
  }

  struct Piece {
    std::string key;
    std::string name;
    std::string text;
    bool on_disk;
  };

  // The piece's text, with the module's own headers included by their keys.
  absl::StatusOr<std::string> resolved(const Piece& piece) {
    std::string_view rest = piece.text;
    if (rest.size() > kMaxSourceBytes || rest.find('\0') != kNone)
      return bad_argument("'%s' must be text of at most 64 MiB, with no zero byte", piece.name);
    // A compiler skips a byte-order mark only at the very start.
    if (rest.starts_with("\xef\xbb\xbf")) rest.remove_prefix(3);
    std::string text = line_directive(piece.name);
    for (const Include& include : includes_in(rest)) {
      if (include.spelling.empty()) continue;
      TILEPIPE_ASSIGN_OR_RETURN(const std::optional<std::string> key, key_for(include, piece));
      if (!key) continue;
      const auto before = static_cast<size_t>(include.spelling.data() - rest.data());
      text.append(rest.substr(0, before)).append("<" + *key + ">");
      rest.remove_prefix(before + include.spelling.size());
    }
    return text.append(rest).append("\n\n");
  }

  // None for a header that is not the module's own.
  absl::StatusOr<std::optional<std::string>> key_for(const Include& include, const Piece& from) {
    const fs::path name = include.name();
    const bool quoted = include.spelling.starts_with('"');
    if (name.string().starts_with("tilepipe/")) return std::nullopt;
    if (name.is_absolute() || (quoted && from.on_disk)) {
      const fs::path path = fs::path(from.name).parent_path() / name;
      std::error_code missing;
      const fs::path real = fs::canonical(path, missing);
      if (!missing) return key_of_file(path, real);
    }
    for (const fs::path& path : {quoted ? fs::path(from.key).parent_path() / name : name, name}) {
      if (std::string key = path.lexically_normal(); sources_.headers.contains(key)) return key;
    }
    return std::nullopt;
  }

  absl::StatusOr<std::optional<std::string>> key_of_file(const fs::path& path,
                                                         const fs::path& real) {
    const auto [entry, fresh] =
        files_.try_emplace(real, absl::StrFormat("tilepipe/included/%d.h", files_.size()));
    if (!fresh) return entry->second;
    if (files_.size() > kMaxHeaders)
      return bad_argument("the module includes more than %d files", kMaxHeaders);
    TILEPIPE_ASSIGN_OR_RETURN(std::string text, read_source(path));
    waiting_.push_back({entry->second, path, std::move(text), true});
    return entry->second;
  }

  Sources sources_;
  std::vector<Piece> waiting_;
  std::map<fs::path, std::string> files_;
};

}  // namespace

absl::StatusOr<Sources> Sources::of_text(const std::string& name, const std::string& source,
                                         const std::map<std::string, std::string>& headers) {
  return Gatherer().of_text(name, source, headers);
}

absl::StatusOr<Sources> Sources::of_file(const std::string& path) {
  return Gatherer().of_file(path);
}

void add_embedded_headers(std::string_view text, HeaderViews& headers) {
  for (const Include& include : includes_in(text)) {
    // A macro could name any of them.
    const bool any = include.spelling.empty();
    const std::string name = any ? "" : include.name();
    if (headers.contains(name)) continue;
    for (const EmbeddedHeader& header : embedded_headers()) {
      if ((any || name == header.name) && headers.try_emplace(header.name, header.text).second)
        add_embedded_headers(header.text, headers);
    }
  }
}

}  // namespace tilepipe::detail
