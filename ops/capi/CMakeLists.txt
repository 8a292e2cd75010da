# tilepipe::c, the C interface: one shared library that holds all the layers.
find_path(TILEPIPE_DLPACK_DIR dlpack/dlpack.h)
if(NOT TILEPIPE_DLPACK_DIR)
  if(SKBUILD)
    message(FATAL_ERROR "The Python package needs dlpack/dlpack.h (libdlpack-dev)")
  endif()
  message(STATUS "tilepipe: no C interface (it needs dlpack/dlpack.h, from libdlpack-dev)")
  return()
endif()

file(STRINGS tilepipe.h abi REGEX "^#define TILEPIPE_ABI_VERSION ")
string(REGEX MATCH "[0-9]+$" abi "${abi}")

tilepipe_find_sources(sources)
add_library(tilepipe_c SHARED ${sources})
add_library(tilepipe::c ALIAS tilepipe_c)
tilepipe_own_target(tilepipe_c)
target_include_directories(tilepipe_c PUBLIC "$<BUILD_INTERFACE:${TILEPIPE_INCLUDE_DIR}>")
target_include_directories(tilepipe_c SYSTEM PUBLIC "$<BUILD_INTERFACE:${TILEPIPE_DLPACK_DIR}>")
target_link_libraries(tilepipe_c PRIVATE tilepipe::ops)
set_source_files_properties(detail/boundary.cc PROPERTIES
  COMPILE_DEFINITIONS "TILEPIPE_VERSION=\"${PROJECT_VERSION}\"")
# Only the C names are exported, so no C++ symbol meets one of the program's, PyTorch's included.
# Simulated kernels and worker threads may outlive a dlclose, so it is never unloaded.
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_options(tilepipe_c PRIVATE
  "LINKER:--version-script=${exports}" LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
set_target_properties(tilepipe_c PROPERTIES
  EXPORT_NAME c
  INTERFACE_COMPILE_FEATURES ""
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
  LINK_DEPENDS "${exports}")

# A wheel cannot hold the links of a versioned library.
if(NOT SKBUILD)
  set_target_properties(tilepipe_c PROPERTIES SOVERSION ${abi})
endif()
if(TILEPIPE_INSTALL)
  include(GNUInstallDirs)
  install(TARGETS tilepipe_c EXPORT tilepipe-targets
          INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
endif()
