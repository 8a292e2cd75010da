// NVIDIA does not document a fat binary. These fields are as its `fatbinary` tool writes them.
#include <fstream>
#include <limits>
#include <lz4.h>
#include <optional>
#include <set>
#include <zstd.h>

#include <absl/strings/str_join.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/sim/driver/card.h>
#include <tilepipe/runtime/sim/stand_ins/images.h>

namespace tilepipe::sim::stand_ins {
namespace {

constexpr u64 kMaxPtxBytes = u64{256} << 20;

struct Wrapper {
  static constexpr u32 kMagic = 0x466243b1;
  static constexpr u32 kLinked = 2;

  u32 magic;
  u32 version;
  const void* image;
};

struct FatHeader {
  static constexpr u32 kMagic = 0xba55ed50;

  u32 magic;
  u16 version;
  u16 header_bytes;
  u64 entries_bytes;
};

struct EntryHeader {
  static constexpr u16 kPtx = 1;
  static constexpr u64 kLz4 = 0x2000;
  static constexpr u64 kZstd = 0x8000;
  static constexpr u64 kForOneCard = 0x100000;
  static constexpr u64 kForAFamily = 0x200000;

  u16 kind;
  u16 version;
  u32 header_bytes;
  u64 padded_bytes;
  u32 compressed_bytes;
  u32 unknown[2];
  u32 sm;
  u32 name[2];
  u64 flags;
  u64 unused;
  u64 plain_bytes;

  std::string target() const {
    return absl::StrFormat("sm_%d%s", sm,
                           (flags & kForOneCard) != 0   ? "a"
                           : (flags & kForAFamily) != 0 ? "f"
                                                        : "");
  }
  auto preference() const {
    return std::tuple(sm, (flags & kForOneCard) != 0, (flags & kForAFamily) != 0);
  }
};
static_assert(sizeof(EntryHeader) == 64);

struct Entry {
  EntryHeader header;
  std::string_view payload;
};

template <class T> std::optional<T> read_front(std::string_view bytes) {
  if (bytes.size() < sizeof(T)) return std::nullopt;
  T value;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

absl::Status damaged(const std::string& how) {
  return bad_argument("the fat binary is damaged: %s", how);
}

absl::Status needs_rebuilding(const std::string& problem,
                              const detail::Architecture& architecture) {
  const char* const number = architecture.target + std::string_view("sm_").size();
  return bad_argument("%s; rebuild it with -gencode arch=compute_%s,code=compute_%s", problem,
                      number, number);
}

absl::StatusOr<std::vector<Entry>> entries_of(std::string_view image) {
  const std::optional<FatHeader> fat = read_front<FatHeader>(image);
  if (!fat || fat->header_bytes < sizeof(FatHeader) || fat->header_bytes > image.size() ||
      fat->entries_bytes > image.size() - fat->header_bytes)
    return damaged("it is shorter than its header says");
  std::vector<Entry> entries;
  for (std::string_view rest = image.substr(fat->header_bytes, fat->entries_bytes);
       !rest.empty();) {
    const std::optional<EntryHeader> header = read_front<EntryHeader>(rest);
    if (!header || header->header_bytes < sizeof(EntryHeader) ||
        header->header_bytes > rest.size() ||
        header->padded_bytes > rest.size() - header->header_bytes)
      return damaged(absl::StrFormat("its entry %d does not fit in it", entries.size()));
    entries.push_back({*header, rest.substr(header->header_bytes, header->padded_bytes)});
    rest.remove_prefix(header->header_bytes + header->padded_bytes);
  }
  return entries;
}

absl::Status check_ptx_size(u64 bytes) {
  if (bytes <= kMaxPtxBytes) return absl::OkStatus();
  return bad_argument("the PTX has %d bytes; the limit is 256 MiB", bytes);
}

absl::StatusOr<std::string> text_of(std::string_view bytes) {
  const std::string_view text = bytes.substr(0, bytes.find('\0'));
  TILEPIPE_RETURN_IF_ERROR(check_ptx_size(text.size()));
  return std::string(text);
}

absl::StatusOr<std::string> unpack(const Entry& entry) {
  const EntryHeader& header = entry.header;
  if ((header.flags & (EntryHeader::kLz4 | EntryHeader::kZstd)) == 0) return text_of(entry.payload);
  TILEPIPE_RETURN_IF_ERROR(check_ptx_size(header.plain_bytes));
  if (header.compressed_bytes > std::min<u64>(entry.payload.size(), kMaxPtxBytes))
    return damaged("its compressed PTX is larger than its entry");
  const std::string_view packed = entry.payload.substr(0, header.compressed_bytes);
  std::string plain(header.plain_bytes, '\0');
  const size_t bytes =
      (header.flags & EntryHeader::kZstd) != 0
          ? ZSTD_decompress(plain.data(), plain.size(), packed.data(), packed.size())
          : LZ4_decompress_safe(packed.data(), plain.data(), static_cast<int>(packed.size()),
                                static_cast<int>(plain.size()));
  if (bytes != plain.size()) return damaged("its PTX cannot be decompressed");
  return text_of(plain);
}

std::string_view readable_from(const void* start) {
  const auto address = bit_cast<u64>(start);
  std::ifstream maps("/proc/self/maps");
  if (!maps) return {static_cast<const char*>(start), std::numeric_limits<u32>::max()};
  u64 reach = address;
  u64 begin = 0;
  u64 end = 0;
  char dash = 0;
  for (std::string rest; maps >> std::hex >> begin >> dash >> end && std::getline(maps, rest);) {
    if (begin <= reach && reach < end && rest.starts_with(" r")) reach = end;
  }
  return {static_cast<const char*>(start), reach - address};
}

}  // namespace

absl::StatusOr<std::string> ptx_in(std::string_view image,
                                   const detail::Architecture& architecture) {
  if (image.starts_with("\177ELF"))
    return needs_rebuilding("the module is a cubin, and the simulator runs only PTX", architecture);
  if (read_front<u32>(image) != FatHeader::kMagic) return text_of(image);
  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<Entry> entries, entries_of(image));
  const Entry* best = nullptr;
  std::set<std::string> others;
  for (const Entry& entry : entries) {
    if (entry.header.kind != EntryHeader::kPtx) continue;
    if (!driver::runs_on(entry.header.target(), architecture)) {
      others.insert(entry.header.target());
    } else if (best == nullptr || best->header.preference() < entry.header.preference()) {
      best = &entry;
    }
  }
  if (best != nullptr) return unpack(*best);
  return needs_rebuilding(
      others.empty() ? "the module has only machine code, and the simulator runs only PTX"
                     : absl::StrFormat("the module has PTX for %s, and --device is %s",
                                       absl::StrJoin(others, " and "), architecture.interpreter),
      architecture);
}

absl::StatusOr<std::string_view> image_at(const void* start) {
  const std::string_view image = readable_from(start);
  const std::optional<Wrapper> wrapper = read_front<Wrapper>(image);
  if (!wrapper || wrapper->magic != Wrapper::kMagic) return image;
  if (wrapper->version == Wrapper::kLinked)
    return bad_argument("the device code was linked, which leaves no PTX; rebuild it without -rdc");
  return readable_from(wrapper->image);
}

}  // namespace tilepipe::sim::stand_ins
