# The lint must find a cycle that is planted between three folders.
set(tree "${CMAKE_CURRENT_BINARY_DIR}/planted")
file(WRITE "${tree}/ops/first/a.h" "#include <tilepipe/ops/second/b.h>\n")
file(WRITE "${tree}/ops/second/b.h" "#include <tilepipe/ops/third/detail/c.h>\n")
file(WRITE "${tree}/ops/third/detail/c.h" "#include <tilepipe/ops/first/a.h>\n")
add_test(NAME lint.cycle COMMAND "${CMAKE_COMMAND}" "-DROOT=${tree}" -P "${PROJECT_SOURCE_DIR}/cmake/check-layers.cmake")
set_tests_properties(lint.cycle PROPERTIES
  PASS_REGULAR_EXPRESSION "ops/first/: a cycle of folders:.*ops/third/detail/c.h includes ops/first/a.h")

add_test(NAME lint.reference COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/reference.sh")
set_tests_properties(lint.reference PROPERTIES SKIP_RETURN_CODE 77)
