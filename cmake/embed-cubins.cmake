# cmake -DNVCC=nvcc -DHOST_COMPILER=c++ -DSTEM=path/name -DBUILDS=sm_90a,sm_90a.probed -DKERNEL=Gemm
#       -P embed-cubins.cmake
# Assembles STEM.BUILD.ptx for each build, so that a GPU runs the very PTX that a `ptx:` device does,
# and writes both forms to STEM.inc as kBuilds.
string(REPLACE "," ";" builds "${BUILDS}")
set(text "")
set(entries "")
foreach(build IN LISTS builds)
  string(REPLACE ".probed" "" arch "${build}")
  execute_process(
    COMMAND "${NVCC}" -ccbin "${HOST_COMPILER}" -cubin -arch=${arch} -Xptxas=-v "${STEM}.${build}.ptx"
            -o "${STEM}.${build}.cubin"
    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(failed)
    message(FATAL_ERROR "${KERNEL} does not assemble for ${arch}:\n${log}")
  endif()
  set(probed true)
  if(build STREQUAL arch)
    set(probed false)
    if(log MATCHES " ([1-9][0-9]*) bytes spill stores")
      message(WARNING "${KERNEL} spills ${CMAKE_MATCH_1} bytes of registers on ${arch}: "
                      "use a smaller tile, or give its role more registers.")
    endif()
    if(log MATCHES "wgmma[^\n]* serialized[^\n]*")
      message(WARNING "${KERNEL} waits for each wgmma on ${arch}. ptxas says: ${CMAKE_MATCH_0}")
    elseif(log MATCHES "warpgroup.wait is injected[^\n]*")
      message(WARNING "${KERNEL} waits for a wgmma early on ${arch}. ptxas says: ${CMAKE_MATCH_0}")
    endif()
  endif()
  string(MAKE_C_IDENTIFIER "${build}" name)
  foreach(form cubin ptx)
    file(READ "${STEM}.${build}.${form}" hex HEX)
    string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
    string(APPEND text "constexpr unsigned char ${form}_${name}[] = {${bytes}};\n")
  endforeach()
  string(APPEND entries "{\"${arch}\", ${probed}, cubin_${name}, ptx_${name}},")
endforeach()
file(WRITE "${STEM}.inc" "${text}constexpr tilepipe::detail::EmbeddedCode kBuilds[] = {${entries}};\n")
