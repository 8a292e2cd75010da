# The headers that kernels may include, and that the library embeds for run-time compilation.
function(tilepipe_device_headers root result)
  set(patterns layout/*.h runtime/isa/*.h pipeline/*.h pipeline/*/*.h ops/*/*kernel.h
      ops/*/*config.h ops/*/*parts.h ops/*/device/*.h)
  list(TRANSFORM patterns PREPEND "${root}/")
  file(GLOB headers ${ARGN} RELATIVE "${root}" ${patterns})
  list(REMOVE_ITEM headers layout/notation.h pipeline/bind.h)
  set(${result} ${headers} PARENT_SCOPE)
endfunction()
