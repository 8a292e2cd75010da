if(NOT TILEPIPE_HAS_CUDA)
  return()
endif()
tilepipe_add_test(ptx_test SOURCES interpreter_test.cc seam_test.cc profile_test.cc SUITES gpu)
target_compile_definitions(ptx_test PRIVATE "TILEPIPE_CXX=\"${CMAKE_CXX_COMPILER}\""
  "TILEPIPE_INCLUDE_DIR=\"${TILEPIPE_INCLUDE_DIR}\"")
target_link_libraries(ptx_test PRIVATE nlohmann_json::nlohmann_json)

tilepipe_add_test(ptx_loader_test SOURCES loader_test.cc scalar_test.cc SUITES gpu)
tilepipe_add_test(ptx_ops_test SOURCES ops_test.cc)

# The same products under the oldest supported NVRTC and the newest, and the solvers with the newest
# libmathdx, all from PyPI.
function(tilepipe_add_test_with name package library variable)
  add_test(NAME ${name} CONFIGURATIONS Exhaustive
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/with-library.sh" "${PROJECT_BINARY_DIR}/libraries/${name}"
                   ${package} ${library} ${variable} ${ARGN})
  set_tests_properties(${name} PROPERTIES
    LABELS exhaustive TIMEOUT 1800 ENVIRONMENT "${TILEPIPE_TEST_ENVIRONMENT}")
endfunction()
set(families $<TARGET_FILE:ptx_ops_test> --no-skip)
tilepipe_add_test_with(nvrtc.oldest nvidia-cuda-nvrtc-cu12==12.8.* libnvrtc.so.* TILEPIPE_NVRTC ${families})
tilepipe_add_test_with(nvrtc.newest nvidia-cuda-nvrtc libnvrtc.so.* TILEPIPE_NVRTC ${families})
tilepipe_add_test_with(mathdx.newest nvidia-libmathdx-cu${CUDAToolkit_VERSION_MAJOR} libmathdx.so.0 TILEPIPE_MATHDX
                       $<TARGET_FILE:tile_code_test> --no-skip --test-suite=mathdx)
add_test(NAME nvrtc.installed CONFIGURATIONS Exhaustive COMMAND ${families})
set_tests_properties(nvrtc.installed PROPERTIES LABELS exhaustive ENVIRONMENT "${TILEPIPE_TEST_ENVIRONMENT}")
