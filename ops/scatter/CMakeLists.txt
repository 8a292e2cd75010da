if(NOT TILEPIPE_HAS_CUDA)
  target_sources(tilepipe_ops PRIVATE detail/gpu_sort_absent.cc)
  return()
endif()

# CUB launches through the CUDA runtime. That is linked into the same object, and all but one symbol
# are made local. So users link no runtime, and one of their own, of any version, never meets ours.
# GPUs after Hopper compile the PTX when they first sort.
set(compiled "${CMAKE_CURRENT_BINARY_DIR}/cub_sort_alone.o")
set(sealed "${CMAKE_CURRENT_BINARY_DIR}/cub_sort.o")
# No tool can make g++'s unique symbols local.
set(host_flags -Xcompiler=-fPIC)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND host_flags -Xcompiler=-fno-gnu-unique)
endif()
add_custom_command(
  OUTPUT "${sealed}"
  COMMAND "${TILEPIPE_NVCC}" -std=c++17 -O1 -c -arch=sm_90 -ccbin "${CMAKE_CXX_COMPILER}"
          ${host_flags} "${CMAKE_CURRENT_SOURCE_DIR}/detail/cub_sort.cu" -o "${compiled}"
  COMMAND "${CMAKE_LINKER}" -r --force-group-allocation "${compiled}"
          "$<TARGET_FILE:CUDA::cudart_static>" -o "${sealed}"
  COMMAND "${CMAKE_OBJCOPY}" --keep-global-symbol=tilepipe_cub_sort "${sealed}"
  DEPENDS detail/cub_sort.cu detail/cub_sort.h
  COMMENT "Compiling CUB's sort"
  VERBATIM)
# A custom command runs only for targets of its own directory.
add_custom_target(tilepipe_cub_sort DEPENDS "${sealed}")
add_dependencies(tilepipe_ops tilepipe_cub_sort)
target_sources(tilepipe_ops PRIVATE detail/gpu_sort.cc "${sealed}")
set_source_files_properties(detail/gpu_sort.cc TARGET_DIRECTORY tilepipe_ops PROPERTIES
  COMPILE_OPTIONS "-isystem$<JOIN:${CUDAToolkit_INCLUDE_DIRS},$<SEMICOLON>-isystem>")
# Before glibc 2.34, the runtime's functions are in libraries of their own.
target_link_libraries(tilepipe_ops PRIVATE Threads::Threads ${CMAKE_DL_LIBS} rt)
