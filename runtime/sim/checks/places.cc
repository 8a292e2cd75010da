#include <string_view>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

#include <tilepipe/runtime/isa/smem_path.h>
#include <tilepipe/runtime/sim/checks/places.h>

namespace tilepipe::sim {
namespace {

std::string_view last_identifier(std::string_view text) {
  // Bytes above 127 are parts of letters.
  const auto is_letter = [](unsigned char c) {
    return absl::ascii_isalnum(c) || c == '_' || c > 127;
  };
  while (!text.empty() && !is_letter(text.back())) text.remove_suffix(1);
  size_t start = text.size();
  while (start > 0 && is_letter(text[start - 1])) --start;
  return text.substr(start);
}

class PlaceWriter final : public isa::detail::SmemPath {
 public:
  explicit PlaceWriter(Report::Place& place) : place_(place) {}

  void member(const char* spelled) override { add("." + std::string(last_identifier(spelled))); }
  void element(int index) override { add(absl::StrFormat("[%d]", index)); }
  void tile(int index, const Layout& layout, int element_bytes, u32 offset) override {
    add("");
    place_.tile = index;
    // A swizzle undoes itself.
    const int element = static_cast<int>(layout.swizzle(offset)) / element_bytes;
    const int rows = layout.mode(0).size();
    for (int i = 0; i < layout.size(); ++i) {
      if (layout(i) != element) continue;
      place_.row = i % rows;
      place_.column = i / rows;
      return;
    }
  }

 private:
  void add(const std::string& step) {
    place_.member += (place_.member.empty() ? "smem" : "") + step;
  }

  Report::Place& place_;
};

}  // namespace

Report::Place shared_place(SharedPlace place) {
  const Block& block = *place.block;
  const u32 offset = place.offset - kSmemStart;
  Report::Place named{"shared", offset,
                      absl::StrFormat("byte %d of block %d's shared memory", offset, block.index)};
  PlaceWriter writer(named);
  if (block.find_in_smem != nullptr) block.find_in_smem(block.decoy, offset, writer);
  if (!named.member.empty()) named.text += ": " + named.member;
  if (named.row >= 0) {
    absl::StrAppendFormat(&named.text, ", tile %d, row %d, column %d", named.tile, named.row,
                          named.column);
  } else if (named.tile >= 0) {
    absl::StrAppendFormat(&named.text, ", tile %d, in its padding", named.tile);
  }
  return named;
}

Report::Place global_place(const GlobalMemory& memory, u64 address) {
  const GlobalMemory::Allocation& buffer = *memory.before(address);
  return {"global", address,
          absl::StrFormat("address %#x of global memory: byte %d of a buffer of %d", address,
                          address - buffer.begin, buffer.bytes)};
}

Report::Place tensor_place(u64 byte) {
  const u64 lane = byte / sizeof(u32) / kTmemColumns;
  const u64 column = byte / sizeof(u32) % kTmemColumns;
  return {"tensor", lane * kTmemLaneStride + column,
          absl::StrFormat("lane %d, column %d of tensor memory", lane, column)};
}

}  // namespace tilepipe::sim
