tilepipe_add_test(sparse_test SOURCES conversion_test.cc gemm_test.cc SUITES gpu exhaustive)

if(TILEPIPE_HAS_CUDA)
  tilepipe_add_test(sparse_code_test SOURCES machine_code_test.cc SUITES disassembly exhaustive)
  target_compile_definitions(sparse_code_test PRIVATE "TILEPIPE_NVDISASM=\"${TILEPIPE_NVDISASM}\"")
  if(NOT TILEPIPE_NVDISASM)
    set_tests_properties(sparse_code_test.disassembly PROPERTIES DISABLED ON)
  endif()
endif()
