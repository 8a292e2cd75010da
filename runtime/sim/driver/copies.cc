// Copies and fills.
#include <cstring>

#include <tilepipe/runtime/sim/driver/card.h>

namespace tilepipe::sim::driver {
namespace {

using enum Gpu::Direction;

CUresult copy(CUstream stream, void* to, const void* from, size_t bytes, Gpu::Direction direction) {
  return in_context([&](Card& card) {
    require(card.gpu.copy(card.stream_for_work(stream), to, from, bytes, direction));
  });
}

// From the first byte of some rows to their last.
size_t span_of(size_t pitch, size_t row_bytes, size_t rows) {
  if (rows > 1 && pitch < row_bytes)
    refuse(CUDA_ERROR_INVALID_VALUE, "the pitch is %d bytes; it must be at least a row's %d", pitch,
           row_bytes);
  size_t bytes = 0;
  if (__builtin_mul_overflow(pitch, rows - 1, &bytes) ||
      __builtin_add_overflow(bytes, row_bytes, &bytes))
    refuse(CUDA_ERROR_INVALID_VALUE, "%d rows with a pitch of %d bytes fit no memory", rows, pitch);
  return bytes;
}

// One end of a copy.
struct Side {
  u64 address = 0;
  size_t pitch = 0;
  bool on_device = false;
  bool pageable = false;

  void* row(size_t index) const { return bit_cast<void*>(address + index * pitch); }
};

// Addresses are unified, so the address decides where memory is, unless it must be the device's.
Side side_of(Card& card, const CUDA_MEMCPY2D& rows, CUmemorytype type, const void* host,
             CUdeviceptr device, size_t pitch, size_t x_bytes, size_t y) {
  if (type == CU_MEMORYTYPE_ARRAY) refuse(CUDA_ERROR_NOT_SUPPORTED, "arrays are not modelled");
  const u64 start = type == CU_MEMORYTYPE_HOST ? bit_cast<u64>(host) : device;
  if (start == 0) refuse(CUDA_ERROR_INVALID_VALUE, "one end of the copy is a null pointer");
  Side side{start + y * pitch + x_bytes, pitch};
  const size_t bytes = span_of(pitch, rows.WidthInBytes, rows.Height);
  if (type != CU_MEMORYTYPE_DEVICE && !card.gpu.check_range(side.row(0), 1).ok()) {
    side.pageable = !card.is_registered(side.row(0));
    return side;
  }
  require(card.gpu.check_range(side.row(0), bytes));
  const auto* const buffer = card.buffer_at(side.row(0));
  side.on_device = buffer == nullptr || buffer->second.kind != Buffer::Kind::kHost;
  return side;
}

// The host waits where it would on a card, since the checks learn the order of streams from that.
void copy_rows(Card& card, const CUDA_MEMCPY2D& rows, CUstream handle, bool synchronous) {
  if (rows.WidthInBytes == 0 || rows.Height == 0) return;
  const Side from = side_of(card, rows, rows.srcMemoryType, rows.srcHost, rows.srcDevice,
                            rows.srcPitch, rows.srcXInBytes, rows.srcY);
  const Side to = side_of(card, rows, rows.dstMemoryType, rows.dstHost, rows.dstDevice,
                          rows.dstPitch, rows.dstXInBytes, rows.dstY);
  Stream& stream = card.stream_for_work(handle);
  if (synchronous && stream.capture != nullptr)
    card.invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                    "a synchronous copy cannot be captured");
  const bool dense = from.pitch == rows.WidthInBytes && to.pitch == rows.WidthInBytes;
  const size_t bytes = rows.WidthInBytes * (dense ? rows.Height : 1);
  for (size_t i = 0; i < (dense ? 1 : rows.Height); ++i) {
    if (from.on_device || to.on_device) {
      require(card.gpu.copy(stream, to.row(i), from.row(i), bytes,
                            !to.on_device    ? kToHost
                            : from.on_device ? kWithinDevice
                                             : kToDevice));
    } else {
      require(card.gpu.call(stream, [=] { std::memmove(to.row(i), from.row(i), bytes); }));
    }
  }
  const bool waits = to.pageable || (synchronous && !(from.on_device && to.on_device));
  if (waits && stream.capture == nullptr) card.gpu.synchronize(stream);
}

template <class T>
CUresult fill_rows(CUdeviceptr to, size_t pitch, T value, size_t width, size_t rows,
                   CUstream handle) {
  return in_context([&](Card& card) {
    if (width == 0 || rows == 0) return;
    if (to % sizeof(T) != 0 || (rows > 1 && pitch % sizeof(T) != 0))
      refuse(CUDA_ERROR_INVALID_VALUE, "a fill's rows must be aligned to its %d bytes", sizeof(T));
    const size_t row_bytes = span_of(sizeof(T), sizeof(T), width);
    require(card.gpu.check_range(bit_cast<void*>(to), span_of(pitch, row_bytes, rows)));
    Stream& stream = card.stream_for_work(handle);
    for (size_t i = 0; i < rows; ++i)
      require(card.gpu.fill(stream, bit_cast<void*>(to + i * pitch), value, row_bytes, sizeof(T)));
  });
}

}  // namespace

void add_copy_functions(Api& driver) {
  driver.cuMemcpyHtoDAsync = [](CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    return copy(stream, bit_cast<void*>(to), from, bytes, kToDevice);
  };
  driver.cuMemcpyDtoHAsync = [](void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return copy(stream, to, bit_cast<void*>(from), bytes, kToHost);
  };
  driver.cuMemcpyDtoDAsync = [](CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return copy(stream, bit_cast<void*>(to), bit_cast<void*>(from), bytes, kWithinDevice);
  };
  driver.cuMemcpy2D = [](const CUDA_MEMCPY2D* rows) {
    return in_context([&](Card& card) { copy_rows(card, pointee(rows), nullptr, true); });
  };
  driver.cuMemcpy2DAsync = [](const CUDA_MEMCPY2D* rows, CUstream stream) {
    return in_context([&](Card& card) { copy_rows(card, pointee(rows), stream, false); });
  };
  driver.cuMemsetD8Async = [](CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    return fill_rows(to, 0, value, bytes, 1, stream);
  };
  driver.cuMemsetD2D8Async = fill_rows<u8>;
  driver.cuMemsetD2D16Async = fill_rows<u16>;
  driver.cuMemsetD2D32Async = fill_rows<u32>;
}

}  // namespace tilepipe::sim::driver
