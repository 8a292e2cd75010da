# What all of the project's own targets share.

include("${CMAKE_CURRENT_LIST_DIR}/include-tree.cmake")

set(TILEPIPE_SANITIZER_FLAGS "")
if(TILEPIPE_SANITIZE)
  set(TILEPIPE_SANITIZER_FLAGS -fsanitize=${TILEPIPE_SANITIZE} -fno-sanitize-recover=all)
endif()

include("${CMAKE_CURRENT_LIST_DIR}/common-headers.cmake")

function(tilepipe_own_target target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion -ffp-contract=off
    -Wno-psabi  # Its notes on passing a tensor map by value concern GCC 4.5.
    $<$<BOOL:${TILEPIPE_WERROR}>:-Werror>
    ${TILEPIPE_SANITIZER_FLAGS}
    # Reports then name files as the repository does.
    "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/="
    "-fmacro-prefix-map=${TILEPIPE_INCLUDE_DIR}/=")
  target_link_options(${target} PUBLIC ${TILEPIPE_SANITIZER_FLAGS})
  # With sanitizers, g++ 12 gives this warning falsely, in its own <regex>.
  if(TILEPIPE_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_compile_options(${target} PRIVATE -Wno-maybe-uninitialized)
  endif()
  # A united object holds much that one program never calls.
  target_compile_options(${target} PRIVATE -ffunction-sections)
  target_link_options(${target} PRIVATE LINKER:--gc-sections)
  if(TARGET tilepipe_common_headers AND NOT target STREQUAL "tilepipe_layout")
    add_dependencies(${target} tilepipe_common_headers)
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fPIC;-include;${TILEPIPE_COMMON_HEADERS}>")
  endif()
endfunction()

# The sources below the current folder. Where X_absent.cc stands beside X.cc, the caller picks one.
function(tilepipe_find_sources result)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  foreach(source IN LISTS sources)
    if(source MATCHES "^(.*)_absent\\.cc$")
      list(REMOVE_ITEM sources "${source}" "${CMAKE_MATCH_1}.cc")
    endif()
  endforeach()
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# tilepipe_unite(<target> [<group> <regex>]...)
# Compiles the sources whose paths match as one, so that they share the work on their templates. The
# first match wins. Within a group, private names must differ from file to file.
function(tilepipe_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TILEPIPE_UNITY} UNITY_BUILD_MODE GROUP
                        UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
  get_target_property(left ${target} SOURCES)
  list(FILTER left INCLUDE REGEX "\\.cc$")
  while(ARGN)
    list(POP_FRONT ARGN group regex)
    set(members ${left})
    list(FILTER members INCLUDE REGEX "${regex}")
    list(FILTER left EXCLUDE REGEX "${regex}")
    set_source_files_properties(${members} PROPERTIES UNITY_GROUP ${group})
  endwhile()
endfunction()

# A layer is the library tilepipe::NAME.
function(tilepipe_add_layer name)
  add_library(tilepipe_${name} STATIC ${ARGN})
  add_library(tilepipe::${name} ALIAS tilepipe_${name})
  set_target_properties(tilepipe_${name} PROPERTIES EXPORT_NAME ${name})
  target_include_directories(tilepipe_${name} PUBLIC "$<BUILD_INTERFACE:${TILEPIPE_INCLUDE_DIR}>")
  tilepipe_own_target(tilepipe_${name})
endfunction()

# For sources that include the Toolkit's headers and open its libraries.
function(tilepipe_use_toolkit_headers target)
  target_include_directories(${target} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(${target} PRIVATE TILEPIPE_CUDA_MAJOR=${CUDAToolkit_VERSION_MAJOR})
endfunction()
