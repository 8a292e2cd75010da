tilepipe_add_test(ops_test SOURCES dense_test.cc random_test.cc SUITES gpu exhaustive)
tilepipe_add_test(layers_test SOURCES epilogue_test.cc grouped_test.cc serving_test.cc SUITES gpu exhaustive)
tilepipe_add_kernels(layers_test HEADER experts_kernel.h KERNELS tilepipe::testing::Experts)
tilepipe_add_test(microscaled_test SOURCES microscaled_test.cc SUITES gpu exhaustive)
tilepipe_add_test(sparse_test SOURCES sparse_test.cc SUITES gpu exhaustive)
tilepipe_add_test(blackwell_test SOURCES blackwell_test.cc)
tilepipe_add_test(one_path_test SOURCES one_path_test.cc SUITES exhaustive)

if(TILEPIPE_HAS_CUDA)
  tilepipe_add_test(machine_code_test SOURCES machine_code_test.cc hazards_test.cc SUITES disassembly exhaustive)
  target_compile_definitions(machine_code_test PRIVATE "TILEPIPE_NVCC=\"${TILEPIPE_NVCC}\""
    "TILEPIPE_CMAKE=\"${CMAKE_COMMAND}\"" "TILEPIPE_CXX=\"${CMAKE_CXX_COMPILER}\""
    "TILEPIPE_INCLUDE_DIR=\"${TILEPIPE_INCLUDE_DIR}\"")
  tilepipe_add_test(microscaled_code_test SOURCES microscaled_code_test.cc SUITES exhaustive)
  tilepipe_add_test(sparse_code_test SOURCES sparse_code_test.cc SUITES disassembly exhaustive)
  tilepipe_add_test(sm100_code_test SOURCES sm100_code_test.cc SUITES disassembly exhaustive)
  tilepipe_add_test(sm120_code_test SOURCES sm120_code_test.cc SUITES disassembly exhaustive)
endif()
