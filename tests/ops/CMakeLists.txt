tilepipe_add_test(ops_test SOURCES gemm_test.cc quantize_test.cc random_test.cc SUITES gpu exhaustive)
tilepipe_add_test(layers_test SOURCES epilogue_test.cc grouped_test.cc serving_test.cc SUITES gpu exhaustive)
tilepipe_add_kernels(layers_test HEADER experts_kernel.h KERNELS tilepipe::testing::Experts)

if(TILEPIPE_HAS_CUDA)
  tilepipe_add_test(machine_code_test SOURCES machine_code_test.cc hazards_test.cc SUITES disassembly exhaustive)
  target_compile_definitions(machine_code_test PRIVATE "TILEPIPE_NVCC=\"${TILEPIPE_NVCC}\""
    "TILEPIPE_CMAKE=\"${CMAKE_COMMAND}\"" "TILEPIPE_CXX=\"${CMAKE_CXX_COMPILER}\""
    "TILEPIPE_INCLUDE_DIR=\"${TILEPIPE_INCLUDE_DIR}\"")
endif()
