tilepipe_add_test(microscaled_test SOURCES formats_test.cc product_test.cc SUITES gpu golden exhaustive)
if(TILEPIPE_HAS_CUDA)
  tilepipe_add_test(microscaled_code_test SOURCES machine_code_test.cc SUITES exhaustive)
endif()
