# What a header's path says of it. Paths are relative to the repository, as after <tilepipe/.

# Not public, and installed only where a public header or a kernel needs it.
set(TILEPIPE_PRIVATE_PATHS "/detail/|^runtime/sim/")
# Kernels may include these, so the library embeds them for run-time compilation.
set(TILEPIPE_DEVICE_PATHS "^(layout|runtime/isa|pipeline|ops/gemm/sm[0-9]+|ops/.*/device)/")
set(TILEPIPE_HOST_EXCEPTIONS layout/notation.h pipeline/load/bind.h)

# Sets TILEPIPE_HEADERS and TILEPIPE_DEVICE_HEADERS. Further arguments go to file(GLOB_RECURSE).
macro(tilepipe_list_headers root)
  file(GLOB_RECURSE TILEPIPE_HEADERS ${ARGN} RELATIVE "${root}"
       "${root}/layout/*.h" "${root}/runtime/*.h" "${root}/pipeline/*.h" "${root}/ops/*.h")
  set(TILEPIPE_DEVICE_HEADERS ${TILEPIPE_HEADERS})
  list(FILTER TILEPIPE_DEVICE_HEADERS INCLUDE REGEX "${TILEPIPE_DEVICE_PATHS}")
  list(REMOVE_ITEM TILEPIPE_DEVICE_HEADERS ${TILEPIPE_HOST_EXCEPTIONS})
endmacro()
