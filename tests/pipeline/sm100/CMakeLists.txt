tilepipe_add_test(sm100_test SOURCES cluster_test.cc pipeline_test.cc rules_test.cc tables_test.cc SUITES golden)

add_test(NAME refusal.sm100 COMMAND "${CMAKE_COMMAND}"
  "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DINCLUDE=${TILEPIPE_INCLUDE_DIR}"
  "-DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/refusals.cc.in"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/../sm120/refusals.cmake")
