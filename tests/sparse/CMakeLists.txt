tilepipe_add_test(sparse_test SOURCES conversion_test.cc gemm_test.cc SUITES gpu exhaustive)

if(TILEPIPE_HAS_CUDA)
  tilepipe_add_test(sparse_code_test SOURCES machine_code_test.cc SUITES disassembly exhaustive)
endif()
