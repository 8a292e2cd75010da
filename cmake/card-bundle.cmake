# The target card-bundle: one folder with every GPU test and the benchmark, for a machine that has a
# card and neither this source tree nor this build. See docs/performance.md.

# Appends "KIND:TARGET" for each test <target>.gpu or example.<target>.gpu in and below a folder.
function(tilepipe_find_gpu_programs folder result)
  get_property(tests DIRECTORY "${folder}" PROPERTY TESTS)
  list(FILTER tests INCLUDE REGEX "\\.gpu$")
  foreach(test IN LISTS tests)
    string(REGEX REPLACE "^example\\.|\\.gpu$" "" target "${test}")
    if(NOT TARGET ${target})
      message(WARNING "The card bundle lacks the test ${test}, which is not named after its program")
    elseif(test MATCHES "^example\\.")
      list(APPEND ${result} examples:${target})
    else()
      list(APPEND ${result} tests:${target})
    endif()
  endforeach()
  get_property(folders DIRECTORY "${folder}" PROPERTY SUBDIRECTORIES)
  foreach(below IN LISTS folders)
    tilepipe_find_gpu_programs("${below}" ${result})
  endforeach()
  set(${result} ${${result}} PARENT_SCOPE)
endfunction()

function(tilepipe_add_card_bundle)
  set(programs bin:tilepipe)
  if(TARGET tilepipe::c)
    list(APPEND programs lib:tilepipe_c)
  endif()
  tilepipe_find_gpu_programs("${PROJECT_SOURCE_DIR}" programs)
  list(TRANSFORM programs REPLACE "^.*:" "" OUTPUT_VARIABLE targets)
  list(TRANSFORM programs REPLACE "^(.*):(.*)$" "\\1:$<TARGET_FILE:\\2>")
  list(JOIN programs "|" programs)
  add_custom_target(card-bundle
    COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DPROGRAMS=${programs}"
            "-DSTRIP=${CMAKE_STRIP}" "-DCMAKE_OBJDUMP=${CMAKE_OBJDUMP}"
            "-DOUTPUT=${PROJECT_BINARY_DIR}/card-bundle"
            -P "${PROJECT_SOURCE_DIR}/cmake/card-bundle-pack.cmake"
    VERBATIM)
  add_dependencies(card-bundle ${targets})
endfunction()

tilepipe_add_card_bundle()
