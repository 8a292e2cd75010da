// Typed pointers into shared and global memory. Kernels load and store only through these, which
// is how the simulator sees every access.
//
//   Vector<bf16, 8> row = (input + offset).load<8>();  // One 16-byte load
//   tile(row, col).store(1.0F);
#pragma once

#include <tilepipe/layout/swizzle.h>
#include <tilepipe/runtime/isa/annotate.h>
#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe {
namespace isa {

// The 32-bit address of a member of the kernel's `Smem`.
TILEPIPE_DEVICE u32 shared_address(const void* member_of_smem, Site site = Site::here()) {
#if TILEPIPE_GPU
  return static_cast<u32>(__cvta_generic_to_shared(member_of_smem));
#else
  return detail::simulator().shared_address(member_of_smem, site);
#endif
}

// The same place in the shared memory of block `rank` of this cluster.
TILEPIPE_DEVICE u32 mapa(u32 address, int rank, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
#else
  return detail::simulator().map_to_block(address, rank, site);
#endif
}

namespace detail {

template <class T>
inline constexpr bool kOneAccess =
    sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4 || sizeof(T) == 8 || sizeof(T) == 16;

#if TILEPIPE_GPU
// These define `load_NAME<T>(address)` and `store_NAME(address, value)` for each width of access.
#define TILEPIPE_DEFINE_LOAD(NAME, SPACE, ADDRESS, AT)                                    \
  template <class T> TILEPIPE_DEVICE T load_##NAME(ADDRESS address) {                     \
    if constexpr (sizeof(T) <= 2) {                                                       \
      u16 v;                                                                              \
      if constexpr (sizeof(T) == 1) {                                                     \
        asm volatile("ld." SPACE ".u8 %0, [%1];" : "=h"(v) : AT(address) : "memory");     \
        return bit_cast<T>(static_cast<u8>(v));                                           \
      } else {                                                                            \
        asm volatile("ld." SPACE ".b16 %0, [%1];" : "=h"(v) : AT(address) : "memory");    \
        return bit_cast<T>(v);                                                            \
      }                                                                                   \
    } else {                                                                              \
      Vector<u32, sizeof(T) / 4> v;                                                       \
      if constexpr (sizeof(T) == 4) {                                                     \
        asm volatile("ld." SPACE ".b32 %0, [%1];" : "=r"(v[0]) : AT(address) : "memory"); \
      } else if constexpr (sizeof(T) == 8) {                                              \
        asm volatile("ld." SPACE ".v2.b32 {%0, %1}, [%2];"                                \
                     : "=r"(v[0]), "=r"(v[1])                                             \
                     : AT(address)                                                        \
                     : "memory");                                                         \
      } else {                                                                            \
        asm volatile("ld." SPACE ".v4.b32 {%0, %1, %2, %3}, [%4];"                        \
                     : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])                     \
                     : AT(address)                                                        \
                     : "memory");                                                         \
      }                                                                                   \
      return bit_cast<T>(v);                                                              \
    }                                                                                     \
  }
#define TILEPIPE_DEFINE_STORE(NAME, SPACE, ADDRESS, AT)                                        \
  template <class T> TILEPIPE_DEVICE void store_##NAME(ADDRESS address, const T& value) {      \
    if constexpr (sizeof(T) == 1) {                                                            \
      const u16 v = bit_cast<u8>(value);                                                       \
      asm volatile("st." SPACE ".u8 [%0], %1;" ::AT(address), "h"(v) : "memory");              \
    } else if constexpr (sizeof(T) == 2) {                                                     \
      asm volatile("st." SPACE ".b16 [%0], %1;" ::AT(address), "h"(bit_cast<u16>(value))       \
                   : "memory");                                                                \
    } else {                                                                                   \
      const auto v = bit_cast<Vector<u32, sizeof(T) / 4>>(value);                              \
      if constexpr (sizeof(T) == 4) {                                                          \
        asm volatile("st." SPACE ".b32 [%0], %1;" ::AT(address), "r"(v[0]) : "memory");        \
      } else if constexpr (sizeof(T) == 8) {                                                   \
        asm volatile("st." SPACE ".v2.b32 [%0], {%1, %2};" ::AT(address), "r"(v[0]), "r"(v[1]) \
                     : "memory");                                                              \
      } else {                                                                                 \
        asm volatile("st." SPACE ".v4.b32 [%0], {%1, %2, %3, %4};" ::AT(address), "r"(v[0]),   \
                     "r"(v[1]), "r"(v[2]), "r"(v[3])                                           \
                     : "memory");                                                              \
      }                                                                                        \
    }                                                                                          \
  }
TILEPIPE_DEFINE_LOAD(shared, "shared", u32, "r")
TILEPIPE_DEFINE_LOAD(cluster, "shared::cluster", u32, "r")
TILEPIPE_DEFINE_LOAD(global, "global", u64, "l")
TILEPIPE_DEFINE_LOAD(non_coherent, "global.nc", u64, "l")
TILEPIPE_DEFINE_STORE(shared, "shared", u32, "r")
TILEPIPE_DEFINE_STORE(cluster, "shared::cluster", u32, "r")
TILEPIPE_DEFINE_STORE(global, "global", u64, "l")
#undef TILEPIPE_DEFINE_LOAD
#undef TILEPIPE_DEFINE_STORE
#endif

// Where a pointer can reach.
enum class Reach : u8 { kGlobal, kBlock, kCluster };

#if !TILEPIPE_GPU
template <Reach Where, class P> MemoryOperand memory_operand(const P& pointer, u32 bytes) {
  if constexpr (Where == Reach::kGlobal) {
    return {AddressSpace::kGlobal, pointer.address, bytes, 0};
  } else {
    return {AddressSpace::kShared, pointer.address, bytes, pointer.lease.id};
  }
}
#endif

template <Reach Where, class V, class P> TILEPIPE_DEVICE V load_from(const P& pointer, Site site) {
  static_assert(kOneAccess<V>, "One access moves 1, 2, 4, 8 or 16 bytes.");
  if constexpr (Where != Reach::kGlobal) pointer.lease.note_load();
#if TILEPIPE_GPU
  if constexpr (Where == Reach::kGlobal) {
    return load_global<V>(pointer.address);
  } else if constexpr (Where == Reach::kBlock) {
    return load_shared<V>(pointer.address);
  } else {
    return load_cluster<V>(pointer.address);
  }
#else
  V value{};
  simulator().load(memory_operand<Where>(pointer, sizeof(V)), &value, site);
  return value;
#endif
}

template <Reach Where, class V, class P>
TILEPIPE_DEVICE void store_to(const P& pointer, const V& value, Site site) {
  static_assert(kOneAccess<V>, "One access moves 1, 2, 4, 8 or 16 bytes.");
  static_assert(!tilepipe::detail::kConst<typename P::Element>,
                "This memory is read-only, as a consumer's tiles are: write to a tile that this "
                "role produces.");
#if TILEPIPE_GPU
  if constexpr (Where == Reach::kGlobal) {
    store_global(pointer.address, value);
  } else if constexpr (Where == Reach::kBlock) {
    store_shared(pointer.address, value);
  } else {
    store_cluster(pointer.address, value);
  }
#else
  simulator().store(memory_operand<Where>(pointer, sizeof(V)), &value, site);
#endif
}

// T, in a parameter that takes no part in deducing it.
template <class T> using Operand = typename tilepipe::detail::Identity<T>::Type;

// U, as const as T is.
template <class U, class T>
using Like = tilepipe::detail::Select<tilepipe::detail::kConst<T>, const U, U>;

// Into shared memory.
template <class T, Reach Where> struct Pointer {
  using Element = T;
  using Value = tilepipe::detail::Mutable<T>;
  using ReadOnly = Pointer<const T, Where>;
  using Address = u32;
  using Offset = int;
  static constexpr AddressSpace kSpace = AddressSpace::kShared;

  Address address = 0;
  Lease lease = {};

  template <class U>
    requires(tilepipe::detail::kSame<U, const T>)
  constexpr operator Pointer<U, Where>() const {  // NOLINT(google-explicit-constructor)
    return {address, lease};
  }
  constexpr Pointer operator+(Offset elements) const {
    return {address + static_cast<Address>(elements) * Address{sizeof(T)}, lease};
  }
  template <Swizzle S> constexpr Pointer swizzled() const { return {S(address), lease}; }
  // The same bytes as another type.
  template <class U> constexpr Pointer<Like<U, T>, Where> as() const { return {address, lease}; }
  static constexpr void require(bool inside, const char* sentence, Site site) {
    require_inside(inside, sentence, site);
  }

  // The same place in block `rank` of this cluster.
  TILEPIPE_DEVICE Pointer<T, Reach::kCluster> in_block(int rank, Site site = Site::here()) const
    requires(Where == Reach::kBlock)
  {
    return {mapa(address, rank, site), lease};
  }

  // Only for an object that passes the seam by itself, such as a barrier.
  TILEPIPE_DEVICE T* operator->() const {
    static_assert(Where == Reach::kBlock && T::kPassesSeam,
                  "Use load() and store() on this pointer.");
#if TILEPIPE_GPU
    return static_cast<T*>(__cvta_shared_to_generic(address));
#else
    return static_cast<T*>(simulator().shared_object(address));
#endif
  }

  TILEPIPE_DEVICE Value load(Site site = Site::here()) const {
    return load_from<Where, Value>(*this, site);
  }
  // N elements in one access, which must be aligned to its size.
  template <int N> TILEPIPE_DEVICE Vector<Value, N> load(Site site = Site::here()) const {
    return load_from<Where, Vector<Value, N>>(*this, site);
  }
  TILEPIPE_DEVICE void store(Value value, Site site = Site::here()) const {
    store_to<Where>(*this, value, site);
  }
  template <int N>
  TILEPIPE_DEVICE void store(const Vector<Value, N>& values, Site site = Site::here()) const {
    store_to<Where>(*this, values, site);
  }
};

// Into global memory. It travels in `Params`, so it is one address and nothing else: CUDA 12.9 and
// 13.0 give an empty member room that `sizeof` does not count. It has no base class either, which
// would rule out `{.address = ...}`.
template <class T> struct Pointer<T, Reach::kGlobal> {
  using Element = T;
  using Value = tilepipe::detail::Mutable<T>;
  using ReadOnly = Pointer<const T, Reach::kGlobal>;
  using Address = u64;
  using Offset = i64;
  static constexpr AddressSpace kSpace = AddressSpace::kGlobal;

  Address address = 0;

  template <class U>
    requires(tilepipe::detail::kSame<U, const T>)
  constexpr operator Pointer<U, Reach::kGlobal>() const {  // NOLINT(google-explicit-constructor)
    return {address};
  }
  constexpr Pointer operator+(Offset elements) const {
    return {address + static_cast<Address>(elements) * Address{sizeof(T)}};
  }
  template <Swizzle S> constexpr Pointer swizzled() const { return {S(address)}; }
  template <class U> constexpr Pointer<Like<U, T>, Reach::kGlobal> as() const { return {address}; }
  static constexpr void require(bool inside, const char* sentence, Site site) {
    require_inside(inside, sentence, site);
  }

  TILEPIPE_DEVICE Value load(Site site = Site::here()) const {
    return load_from<Reach::kGlobal, Value>(*this, site);
  }
  template <int N> TILEPIPE_DEVICE Vector<Value, N> load(Site site = Site::here()) const {
    return load_from<Reach::kGlobal, Vector<Value, N>>(*this, site);
  }
  TILEPIPE_DEVICE void store(Value value, Site site = Site::here()) const {
    store_to<Reach::kGlobal>(*this, value, site);
  }
  template <int N>
  TILEPIPE_DEVICE void store(const Vector<Value, N>& values, Site site = Site::here()) const {
    store_to<Reach::kGlobal>(*this, values, site);
  }
};

}  // namespace detail
}  // namespace isa

// Pointers into global memory and this block's shared memory. `T` is const for reading only.
template <class T> using GlobalPtr = isa::detail::Pointer<T, isa::detail::Reach::kGlobal>;
template <class T> using SharedPtr = isa::detail::Pointer<T, isa::detail::Reach::kBlock>;
// Into the shared memory of any block of the cluster; see `SharedPtr::in_block`.
template <class T> using ClusterPtr = isa::detail::Pointer<T, isa::detail::Reach::kCluster>;

static_assert(sizeof(GlobalPtr<float>) == 8);

namespace isa {

// ld.global.nc: a load through the read-only cache, which sees no store. So nothing may write these
// bytes while the kernel runs, before or after the load, whatever barriers lie between.
template <class T>
TILEPIPE_DEVICE tilepipe::detail::Mutable<T> ld_nc(GlobalPtr<T> from, Site site = Site::here()) {
  using Value = tilepipe::detail::Mutable<T>;
  static_assert(detail::kOneAccess<Value>, "One access moves 1, 2, 4, 8 or 16 bytes.");
#if TILEPIPE_GPU
  return detail::load_non_coherent<Value>(from.address);
#else
  Value value{};
  detail::simulator().load({.address = from.address, .bytes = sizeof value, .non_coherent = true},
                           &value, site);
  return value;
#endif
}

// The same for N elements in one access, which must be aligned to its size.
template <int N, class T>
TILEPIPE_DEVICE Vector<tilepipe::detail::Mutable<T>, N> ld_nc(GlobalPtr<T> from,
                                                              Site site = Site::here()) {
  return ld_nc(from.template as<Vector<tilepipe::detail::Mutable<T>, N>>(), site);
}

// Starts to bring the line that holds `at` into L2, and does not wait for it.
template <class T> TILEPIPE_DEVICE void prefetch_l2([[maybe_unused]] GlobalPtr<const T> at) {
#if TILEPIPE_GPU
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at.address));
#endif
}

}  // namespace isa
}  // namespace tilepipe
