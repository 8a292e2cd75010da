tilepipe_add_test(runtime_test SOURCES device_test.cc tensor_file_test.cc SUITES gpu)
tilepipe_add_kernels(runtime_test HEADER add_kernel.h KERNELS tilepipe::testing::Add)

if(TILEPIPE_HAS_CUDA)
  # In a folder of its own, so that no other program finds it.
  add_library(mock_driver SHARED mock_driver.cc)
  tilepipe_own_target(mock_driver)
  tilepipe_use_toolkit_headers(mock_driver)
  target_include_directories(mock_driver PRIVATE "${PROJECT_SOURCE_DIR}" "${TILEPIPE_INCLUDE_DIR}")
  set(mock_folder "${CMAKE_CURRENT_BINARY_DIR}/mock")
  set_target_properties(mock_driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${mock_folder}")

  tilepipe_add_test(gpu_backend_test SOURCES gpu_backend_test.cc)
  tilepipe_add_kernels(gpu_backend_test HEADER add_kernel.h KERNELS tilepipe::testing::Add)
  tilepipe_use_toolkit_headers(gpu_backend_test)
  target_link_libraries(gpu_backend_test PRIVATE mock_driver)
  # Ahead of a real driver that the user's own LD_LIBRARY_PATH may name.
  set_tests_properties(gpu_backend_test PROPERTIES
    ENVIRONMENT_MODIFICATION "LD_LIBRARY_PATH=path_list_prepend:${mock_folder}")
endif()
