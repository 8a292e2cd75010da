# Plain CUDA kernels, as other people write them, through nvcc's PTX.
if(NOT TILEPIPE_HAS_CUDA)
  return()
endif()

tilepipe_add_test(foreign_test SOURCES findings_test.cc instructions_test.cc)
target_compile_definitions(foreign_test PRIVATE "TILEPIPE_FOREIGN_PTX=\"${CMAKE_CURRENT_BINARY_DIR}\"")
foreach(pair IN ITEMS "kernels;90a" "blackwell;100a")
  list(GET pair 0 name)
  list(GET pair 1 arch)
  add_custom_command(OUTPUT ${name}.ptx DEPENDS ${name}.cu common.h VERBATIM
    COMMAND "${TILEPIPE_NVCC}" -std=c++20 -ptx -lineinfo -arch=sm_${arch} -ccbin "${CMAKE_CXX_COMPILER}"
            "${CMAKE_CURRENT_SOURCE_DIR}/${name}.cu" -o ${name}.ptx)
  target_sources(foreign_test PRIVATE ${name}.ptx)
endforeach()
