tilepipe_add_test(stealing_test SOURCES stealing_test.cc)

add_test(NAME refusal.stealing COMMAND "${CMAKE_COMMAND}"
  "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DINCLUDE=${TILEPIPE_INCLUDE_DIR}"
  "-DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/refusals.cc.in"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/../sm120/refusals.cmake")
