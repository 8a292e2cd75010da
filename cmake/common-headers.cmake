# Precompiles common-headers.h for g++, which picks from a folder whichever form suits a source's
# flags, and reads the text if none does. CMake's own support would fail on such a source. A compiler
# cache saves more, and cannot follow such a folder.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT CMAKE_CXX_COMPILER_LAUNCHER
   AND NOT CMAKE_DISABLE_PRECOMPILE_HEADERS AND TILEPIPE_SYSTEM_ABSEIL)
  set(TILEPIPE_COMMON_HEADERS "${PROJECT_BINARY_DIR}/common-headers.h")
  configure_file("${CMAKE_CURRENT_LIST_DIR}/common-headers.h" "${TILEPIPE_COMMON_HEADERS}" COPYONLY)
  file(MAKE_DIRECTORY "${TILEPIPE_COMMON_HEADERS}.gch")
  string(TOUPPER "${CMAKE_BUILD_TYPE}" config)
  separate_arguments(flags UNIX_COMMAND "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${config}}")
  set(folders "$<FILTER:$<TARGET_PROPERTY:absl::status,INTERFACE_INCLUDE_DIRECTORIES>,EXCLUDE,^/usr/include$>")
  set(forms "")
  foreach(form configured unoptimised)
    list(APPEND forms "${TILEPIPE_COMMON_HEADERS}.gch/${form}")
    add_custom_command(
      OUTPUT "${TILEPIPE_COMMON_HEADERS}.gch/${form}"
      COMMAND "${CMAKE_CXX_COMPILER}" ${flags} "$<$<STREQUAL:${form},unoptimised>:-O0>" -std=c++20 -fPIC
              -ffp-contract=off ${TILEPIPE_SANITIZER_FLAGS} "$<$<BOOL:${folders}>:-isystem$<JOIN:${folders},$<SEMICOLON>-isystem>>"
              -x c++-header "${TILEPIPE_COMMON_HEADERS}" -o "${TILEPIPE_COMMON_HEADERS}.gch/${form}"
              -MD -MF "${PROJECT_BINARY_DIR}/${form}.d"
      DEPENDS "${TILEPIPE_COMMON_HEADERS}"
      DEPFILE "${PROJECT_BINARY_DIR}/${form}.d"
      COMMENT "Precompiling the common headers, ${form}"
      COMMAND_EXPAND_LISTS VERBATIM)
  endforeach()
  add_custom_target(tilepipe_common_headers DEPENDS ${forms})
endif()
