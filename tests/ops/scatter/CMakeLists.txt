tilepipe_add_test(scatter_test SOURCES atomics_test.cc SUITES gpu)
if(TILEPIPE_HAS_CUDA)
  target_sources(scatter_test PRIVATE machine_code_test.cc)
endif()
