tilepipe_add_test(tile_test SOURCES operations_test.cc gradients_test.cc SUITES gpu)

if(TILEPIPE_HAS_CUDA)
  tilepipe_add_test(tile_code_test SOURCES machine_code_test.cc)
  add_test(NAME tile_code_test.mathdx COMMAND tile_code_test --no-skip --test-suite=mathdx)
  set_tests_properties(tile_code_test.mathdx PROPERTIES
    LABELS mathdx SKIP_RETURN_CODE 77 ENVIRONMENT "${TILEPIPE_TEST_ENVIRONMENT}")
endif()
