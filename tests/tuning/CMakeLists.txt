tilepipe_add_test(tuning_test SOURCES autotuner_test.cc reduce_test.cc atomics_test.cc SUITES gpu)
if(TILEPIPE_HAS_CUDA)
  target_sources(tuning_test PRIVATE machine_code_test.cc)
endif()
