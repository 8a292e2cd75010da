find_package(doctest CONFIG REQUIRED)

add_library(tilepipe_testing STATIC support/testing.cc support/hazards.cc)
tilepipe_own_target(tilepipe_testing)
target_include_directories(tilepipe_testing PUBLIC "${PROJECT_SOURCE_DIR}")
target_compile_definitions(tilepipe_testing PUBLIC
  DOCTEST_CONFIG_SUPER_FAST_ASSERTS "TILEPIPE_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\"")
target_link_libraries(tilepipe_testing PUBLIC tilepipe::ops doctest::doctest)

# Tests keep their compiled kernels in the build tree. Those are libraries with a thread-local
# variable, whose bounds g++ 12's sanitizer can guess wrong, and then its leak check crashes.
set(TILEPIPE_TEST_ENVIRONMENT "TILEPIPE_CACHE_PATH=${PROJECT_BINARY_DIR}/kernel-cache"
    "ASAN_OPTIONS=intercept_tls_get_addr=0" CACHE INTERNAL "")

if(TILEPIPE_HAS_CUDA)
  find_program(TILEPIPE_NVDISASM nvdisasm HINTS "${CUDAToolkit_BIN_DIR}" "${PROJECT_SOURCE_DIR}/build/tools/bin")
endif()

# tilepipe_add_test(<name> SOURCES <file>... [SUITES gpu golden disassembly exhaustive])
# One program, and a CTest entry for its plain tests and for each of its suites. The suite gpu runs
# again on ptx:sm90, as <name>.ptx. The exhaustive ones take too long for every change, and run
# only with `ctest -C Exhaustive`.
function(tilepipe_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;SUITES")
  add_executable(${name} ${arg_SOURCES})
  tilepipe_own_target(${name})
  target_link_libraries(${name} PRIVATE tilepipe_testing)
  # Test bodies are long and run once, so optimising them costs more time than it saves.
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
  add_test(NAME ${name} COMMAND ${name} --test-suite-exclude=gpu,golden,disassembly,exhaustive)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${TILEPIPE_TEST_ENVIRONMENT}")
  foreach(suite IN LISTS arg_SUITES)
    set(only "")
    if(suite STREQUAL "exhaustive")
      set(only CONFIGURATIONS Exhaustive)
    endif()
    add_test(NAME ${name}.${suite} COMMAND ${name} --test-suite=${suite} ${only})
    set_tests_properties(${name}.${suite} PROPERTIES
      LABELS ${suite} SKIP_RETURN_CODE 77 ENVIRONMENT "${TILEPIPE_TEST_ENVIRONMENT}")
    if(suite STREQUAL "exhaustive")
      # Some compile hundreds of kernels.
      set_tests_properties(${name}.${suite} PROPERTIES TIMEOUT 3600)
    endif()
  endforeach()
  if("gpu" IN_LIST arg_SUITES)
    add_test(NAME ${name}.ptx COMMAND ${name} --test-suite=gpu)
    set_tests_properties(${name}.ptx PROPERTIES LABELS ptx SKIP_RETURN_CODE 77
      ENVIRONMENT "${TILEPIPE_TEST_ENVIRONMENT};TILEPIPE_TEST_DEVICE=ptx:sm90")
  endif()
  if("disassembly" IN_LIST arg_SUITES)
    target_compile_definitions(${name} PRIVATE "TILEPIPE_NVDISASM=\"${TILEPIPE_NVDISASM}\"")
    if(NOT TILEPIPE_NVDISASM)
      set_tests_properties(${name}.disassembly PROPERTIES DISABLED ON)
    endif()
  endif()
endfunction()

file(GLOB_RECURSE folders CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CMakeLists.txt)
# The package's is a project of its own, which uses the installed package.
list(FILTER folders EXCLUDE REGEX "^(package/.*)?CMakeLists.txt$")
foreach(file IN LISTS folders)
  get_filename_component(folder "${file}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()
