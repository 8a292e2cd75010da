tilepipe_add_test(sm120_test SOURCES emitter_test.cc role_test.cc tile_test.cc SUITES golden)

add_test(NAME refusal.sm120 COMMAND "${CMAKE_COMMAND}"
  "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DINCLUDE=${TILEPIPE_INCLUDE_DIR}"
  "-DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/refusals.cc.in" -P "${CMAKE_CURRENT_SOURCE_DIR}/refusals.cmake")
