if(NOT TARGET tilepipe::c)
  return()
endif()
enable_language(C)

add_executable(capi_test capi_test.c)
set_target_properties(capi_test PROPERTIES
  C_STANDARD 99 C_EXTENSIONS OFF RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
target_compile_options(capi_test PRIVATE
  -Wall -Wextra -Wpedantic -Wstrict-prototypes $<$<BOOL:${TILEPIPE_WERROR}>:-Werror>
  ${TILEPIPE_SANITIZER_FLAGS})
target_link_libraries(capi_test PRIVATE tilepipe::c)
add_test(NAME capi_test COMMAND capi_test)
set_tests_properties(capi_test PROPERTIES ENVIRONMENT "${TILEPIPE_TEST_ENVIRONMENT}")

add_test(NAME capi_exports
         COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" "-DLIBRARY=$<TARGET_FILE:tilepipe::c>"
                 "-DHEADER=${PROJECT_SOURCE_DIR}/ops/capi/tilepipe.h"
                 -P "${CMAKE_CURRENT_SOURCE_DIR}/check-exports.cmake")
