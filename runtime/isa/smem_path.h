// Finds which member of a kernel's `Smem`, and which tile of it, holds a byte. The simulator asks
// only when it words a report.
#pragma once

#include <tilepipe/layout/layout.h>
#include <tilepipe/runtime/isa/reflection.h>

#if !TILEPIPE_GPU
namespace tilepipe::isa::detail {

// Is told the way to the byte, from the outside in.
class SmemPath {
 public:
  virtual void member(const char* spelled) = 0;  // See `reflection::spelled_member`.
  virtual void element(int index) = 0;
  // `offset` is in bytes from the start of the tile, with the swizzle applied.
  virtual void tile(int index, const Layout& layout, int element_bytes, u32 offset) = 0;

 protected:
  SmemPath() = default;
  SmemPath(const SmemPath&) = default;
  SmemPath& operator=(const SmemPath&) = default;
  ~SmemPath() = default;
};

template <class T> void follow(const T& object, u32 offset, SmemPath& path);

template <class T, u64 Count> void follow(const T (&array)[Count], u32 offset, SmemPath& path) {
  path.element(static_cast<int>(offset / sizeof(T)));
  follow(array[offset / sizeof(T)], offset % sizeof(T), path);
}

// `View` is what a `Storage` of the pipeline layer gives: tiles, one tile, or plain elements.
template <class View> void follow_view(u32 offset, SmemPath& path) {
  if constexpr (requires { View::tile_stride_bytes + View::Tile::kSize; }) {
    constexpr u32 kStride = View::tile_stride_bytes;
    path.tile(static_cast<int>(offset / kStride), View::Tile::kLayout,
              sizeof(typename View::Tile::Element), offset % kStride);
  } else if constexpr (requires { View::kLayout.cosize() * sizeof(typename View::Element); }) {
    path.tile(0, View::kLayout, sizeof(typename View::Element), offset);
  } else if constexpr (requires { View::storage_size / View::num_elements; }) {
    path.element(static_cast<int>(offset) / (View::storage_size / View::num_elements));
  }
}

template <class T, int... I>
void follow_members(const T& object, u32 offset, SmemPath& path,
                    reflection::Indices<I...> /*all*/) {
  const auto try_member = [&](const auto& member, const char* spelled) {
    const u64 inside = bit_cast<u64>(&object) + offset - bit_cast<u64>(&member);
    if (inside >= sizeof member || spelled == nullptr) return false;
    path.member(spelled);
    follow(member, static_cast<u32>(inside), path);
    return true;
  };
  reflection::with_members(object, [&](const auto&... members) {
    return (try_member(members, reflection::spelled_member<T, I>()) || ...);
  });
}

template <class T> void follow(const T& object, u32 offset, SmemPath& path) {
  if constexpr (reflection::count_members<T>() > 0) {
    follow_members(object, offset, path,
                   reflection::IndicesBelow<reflection::count_members<T>()>{});
  } else if constexpr (requires(T storage) { storage.view().ptr; }) {
    follow_view<decltype(const_cast<T&>(object).view())>(offset, path);
  }
}

// Reads nothing of `smem`.
template <class Smem> void find_in_smem(const void* smem, u32 offset, SmemPath& path) {
  follow(*static_cast<const Smem*>(smem), offset, path);
}

}  // namespace tilepipe::isa::detail
#endif
