// Fills the `MetadataSource` of a kernel of your own, as pipeline/load/bind.h fills its matrices.
//
//   TILEPIPE_RETURN_IF_ERROR(bind(device, "a.values", a.values, params.values));
//   TILEPIPE_RETURN_IF_ERROR(bind(device, "a", a, params.meta));
#pragma once

#include <tilepipe/ops/formats/sparse/format.h>
#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/pipeline/sm90/metadata_tile.h>

namespace tilepipe {

// The fastest way in which a kernel can read this matrix's metadata.
MetadataWay best_metadata_way(const SparseRef& matrix);

namespace detail {

// `box` is that of the tile, in which `way` puts the metadata of elements of `element_bytes`.
struct MetadataAccess {
  MetadataWay way = MetadataWay::kThreads;
  int element_bytes = 0;
  TmaBox box = {};

  static constexpr MetadataAccess of(MetadataWay way, int element_bytes, const Layout& tile) {
    return {way, element_bytes, TmaBox::of(tile, way == MetadataWay::kNatural ? 1 : 4)};
  }
};

absl::Status bind_metadata(const DeviceContext& device, const std::string& name,
                           const SparseRef& matrix, const MetadataAccess& access,
                           MatrixHandle& tiles, MetadataMatrix& natural);

}  // namespace detail

template <class T, int Rows, int Depth, MetadataWay Way>
absl::Status bind(const DeviceContext& device, const char* name, const SparseRef& matrix,
                  MetadataSource<T, Rows, Depth, Way>& source) {
  constexpr auto kAccess =
      detail::MetadataAccess::of(Way, sizeof(T), MetadataSource<T, Rows, Depth, Way>::kLayout);
  return detail::bind_metadata(device, name, matrix, kAccess, source.handle.tiles,
                               source.handle.natural);
}

}  // namespace tilepipe
