# Makes the folder OUTPUT from PROGRAMS, which is FOLDER:PATH|FOLDER:PATH..., and the sources in ROOT.
cmake_minimum_required(VERSION 3.22)
set(most_mib 50)
set(staging "${OUTPUT}-staging")
file(REMOVE_RECURSE "${OUTPUT}" "${staging}")
file(MAKE_DIRECTORY "${OUTPUT}" "${staging}/lib" "${staging}/bin" "${staging}/tests" "${staging}/examples")

string(REPLACE "|" ";" programs "${PROGRAMS}")
foreach(program IN LISTS programs)
  string(REGEX MATCH "^([a-z]+):(.*/(.*))$" matched "${program}")
  list(APPEND executables "${CMAKE_MATCH_2}")
  set(file "${CMAKE_MATCH_2}")
  string(REGEX REPLACE "\\.so[.0-9]*$" ".so" copy "${staging}/${CMAKE_MATCH_1}/${CMAKE_MATCH_3}")
  execute_process(COMMAND "${STRIP}" -o "${copy}" "${file}" COMMAND_ERROR_IS_FATAL ANY)
endforeach()

# The C and C++ runtimes stay the machine's own, which its driver and its compiler go with.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${executables} RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+))\\.so")
foreach(library IN LISTS libraries)
  get_filename_component(name "${library}" NAME)
  file(COPY_FILE "${library}" "${staging}/lib/${name}")
endforeach()

# Tests compile some kernels from their headers at run time.
file(COPY "${ROOT}/tests" "${ROOT}/examples" DESTINATION "${staging}/sources" FILES_MATCHING PATTERN "*.h")
file(COPY "${ROOT}/python/src" "${ROOT}/python/tests" "${ROOT}/python/examples" "${ROOT}/python/benchmarks"
     "${ROOT}/python/pyproject.toml" DESTINATION "${staging}/python" PATTERN __pycache__ EXCLUDE)

# Every program holds the library. xz finds much of it repeated; gzip does not look that far back.
# Its fastest search with a large dictionary takes a fraction of its default's time.
execute_process(COMMAND tar -I "xz --lzma2=preset=1,dict=64MiB" -cf "${OUTPUT}/programs.tar.xz" .
                WORKING_DIRECTORY "${staging}" COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE_RECURSE "${staging}")
file(COPY_FILE "${ROOT}/cmake/card-bundle-run.sh" "${OUTPUT}/run")

file(SIZE "${OUTPUT}/programs.tar.xz" bytes)
math(EXPR mib "${bytes} / 1048576 + 1")
if(mib GREATER_EQUAL most_mib)
  message(FATAL_ERROR "${OUTPUT} has ${mib} MiB; it must stay under ${most_mib}")
endif()
message(STATUS "${OUTPUT}: ${mib} MiB")
