tilepipe_add_test(ops_test SOURCES gemm_test.cc quantize_test.cc random_test.cc SUITES gpu exhaustive)
tilepipe_add_test(layers_test SOURCES epilogue_test.cc grouped_test.cc serving_test.cc SUITES gpu)
tilepipe_add_kernels(layers_test HEADER experts_kernel.h KERNELS tilepipe::testing::Experts)

if(TILEPIPE_HAS_CUDA)
  find_program(TILEPIPE_NVDISASM nvdisasm HINTS "${CUDAToolkit_BIN_DIR}" "${PROJECT_SOURCE_DIR}/build/tools/bin")
  tilepipe_add_test(machine_code_test SOURCES machine_code_test.cc SUITES disassembly exhaustive)
  target_compile_definitions(machine_code_test PRIVATE "TILEPIPE_NVCC=\"${TILEPIPE_NVCC}\""
    "TILEPIPE_NVDISASM=\"${TILEPIPE_NVDISASM}\"" "TILEPIPE_INCLUDE_DIR=\"${TILEPIPE_INCLUDE_DIR}\"")
  if(NOT TILEPIPE_NVDISASM)
    set_tests_properties(machine_code_test.disassembly PROPERTIES DISABLED ON)
  endif()
endif()
