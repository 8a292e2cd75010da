# The libraries that `tilepipe run` puts in the place of NVIDIA's. One of them has all the functions,
# and so the one card. The others only bring NVIDIA's names and symbol versions, and load it.
find_path(TILEPIPE_ZSTD_DIR zstd.h REQUIRED)
find_path(TILEPIPE_LZ4_DIR lz4.h REQUIRED)
find_library(TILEPIPE_ZSTD zstd REQUIRED)
find_library(TILEPIPE_LZ4 lz4 REQUIRED)
find_path(TILEPIPE_CUDA_HEADER_DIR cuda.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH NO_CACHE REQUIRED)

# Sets `result` to each different match in the files.
function(tilepipe_find_all result regex)
  set(all "")
  foreach(file IN LISTS ARGN)
    file(READ "${file}" text)
    string(REGEX MATCHALL "${regex}" matches "${text}")
    list(APPEND all ${matches})
  endforeach()
  list(REMOVE_DUPLICATES all)
  set(${result} ${all} PARENT_SCOPE)
endfunction()

# Every function of the Toolkit is exported, so that one that is not modelled can say so.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/library\\.cc$")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
set(toolkit "${TILEPIPE_CUDA_HEADER_DIR}")
tilepipe_find_all(calls "(API[ \n]+|TILEPIPE_(SERVE|EXPORT)\\()(__)?cu(da)?[A-Z][A-Za-z0-9_]*"
                  "${toolkit}/cuda.h" "${toolkit}/cuda_runtime_api.h" ${sources})
tilepipe_find_all(renamed "cu[A-Z][A-Za-z0-9]*(_v[0-9]|WithFlags)" "${toolkit}/cuda.h")
list(APPEND calls ${renamed})
list(TRANSFORM calls REPLACE "^.*[ \n(]|_pt(sz|ds)$" "")
list(REMOVE_ITEM calls cudaRuntimeGetVersion)
list(REMOVE_DUPLICATES calls)
list(TRANSFORM calls REPLACE "(.+)" "TILEPIPE_CALL(\\1)\n")
string(CONCAT calls ${calls})
file(CONFIGURE OUTPUT calls.inc CONTENT "${calls}")

tilepipe_find_all(errors "\n +(CUDA_ERROR_|CUDA_SUCCESS|cudaError|cudaSuccess)[A-Za-z0-9_]* += +[0-9]+"
                  "${toolkit}/cuda.h" "${toolkit}/driver_types.h")
list(TRANSFORM errors REPLACE "\n +([^ ]+) += +([0-9]+)" "{\\2, \"\\1\"},\n")
string(CONCAT errors ${errors})
file(CONFIGURE OUTPUT errors.inc CONTENT "${errors}")

function(tilepipe_add_stand_in target file symbols)
  add_library(${target} SHARED ${ARGN})
  file(CONFIGURE OUTPUT ${target}.map CONTENT "${symbols}\n")
  set(map "${CMAKE_CURRENT_BINARY_DIR}/${target}.map")
  target_link_options(${target} PRIVATE "LINKER:--version-script=${map}")
  set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX "" OUTPUT_NAME ${file} LINK_DEPENDS "${map}"
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${TILEPIPE_STAND_IN_FOLDER}")
  set_property(GLOBAL APPEND PROPERTY TILEPIPE_STAND_INS ${target})
endfunction()

tilepipe_add_stand_in(tilepipe_stand_in libtilepipe_cuda.so "{ global: cu*; __cuda*; local: *; };" ${sources})
tilepipe_own_target(tilepipe_stand_in)
tilepipe_use_toolkit_headers(tilepipe_stand_in)
target_include_directories(tilepipe_stand_in SYSTEM PRIVATE
  "${CMAKE_CURRENT_BINARY_DIR}" "${TILEPIPE_ZSTD_DIR}" "${TILEPIPE_LZ4_DIR}")
target_link_libraries(tilepipe_stand_in PRIVATE tilepipe::runtime "${TILEPIPE_ZSTD}" "${TILEPIPE_LZ4}" ${CMAKE_DL_LIBS})
tilepipe_unite(tilepipe_stand_in exports "/exports\\.cc$" table "/driver_table\\.cc$" calls ".")

foreach(file libcuda.so.1 libcuda.so libcudart.so.12 libcudart.so.13)
  string(MAKE_C_IDENTIFIER "tilepipe_${file}" target)
  if(file MATCHES "^libcudart\\.so\\.([0-9]+)$")
    set(major ${CMAKE_MATCH_1})
    tilepipe_add_stand_in(${target} ${file} "${file} { global: cudaRuntimeGetVersion; local: *; };" library.cc)
    target_compile_definitions(${target} PRIVATE TILEPIPE_RUNTIME_MAJOR=${major})
  else()
    tilepipe_add_stand_in(${target} ${file} "{ local: *; };" library.cc)
  endif()
  target_link_options(${target} PRIVATE LINKER:--no-as-needed)
  target_link_libraries(${target} PRIVATE tilepipe_stand_in)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
endforeach()
