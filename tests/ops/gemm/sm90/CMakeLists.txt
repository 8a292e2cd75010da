if(TILEPIPE_HAS_CUDA)
  tilepipe_add_test(mma_roles_test SOURCES mma_roles_test.cc SUITES disassembly)
endif()
