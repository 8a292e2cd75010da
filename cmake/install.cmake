# What `cmake --install` and CPack put in the package. Every path in it is relative to its prefix.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(header_folder "${CMAKE_INSTALL_INCLUDEDIR}/tilepipe")
set(config_folder "${CMAKE_INSTALL_LIBDIR}/cmake/tilepipe")

install(TARGETS tilepipe_layout tilepipe_runtime tilepipe_pipeline tilepipe_ops
        EXPORT tilepipe-targets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
if(TILEPIPE_COMMAND)
  install(TARGETS tilepipe EXPORT tilepipe-targets)
  if(TILEPIPE_STAND_INS)
    install(TARGETS ${TILEPIPE_STAND_INS} DESTINATION "${CMAKE_INSTALL_LIBDIR}/${TILEPIPE_STAND_IN_FOLDER}")
  endif()
endif()
install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/tilepipe")

# The public headers, the device headers, and whatever those include.
set(waiting ${TILEPIPE_HEADERS})
list(FILTER waiting EXCLUDE REGEX "${TILEPIPE_PRIVATE_PATHS}|^ops/capi/")
# Forwarding headers are public wherever they are.
list(APPEND waiting ${TILEPIPE_DEVICE_HEADERS} ${TILEPIPE_MOVED_HEADERS})
set(installed "")
while(waiting)
  list(POP_FRONT waiting header)
  if(NOT header IN_LIST installed)
    list(APPEND installed "${header}")
    get_filename_component(folder "${header}" DIRECTORY)
    file(REAL_PATH "${TILEPIPE_INCLUDE_DIR}/tilepipe/${header}" file)
    install(FILES "${file}" DESTINATION "${header_folder}/${folder}")
    file(STRINGS "${file}" includes REGEX "^#include <tilepipe/")
    list(TRANSFORM includes REPLACE "^#include <tilepipe/([^>]*)>.*" "\\1")
    list(APPEND waiting ${includes})
  endif()
endwhile()

# In a folder of their own, where find_package would not take the build tree for a package.
set(generated "${PROJECT_BINARY_DIR}/package-files")
configure_file(cmake/tilepipe-config.cmake.in "${generated}/tilepipe-config.cmake" @ONLY)
# Before 1.0, a minor release may change the interface.
write_basic_package_version_file("${generated}/tilepipe-config-version.cmake"
                                 COMPATIBILITY SameMinorVersion)
install(EXPORT tilepipe-targets NAMESPACE tilepipe:: DESTINATION "${config_folder}")
install(FILES "${generated}/tilepipe-config.cmake" "${generated}/tilepipe-config-version.cmake"
              cmake/tilepipe-kernels.cmake cmake/embed-cubins.cmake
        DESTINATION "${config_folder}")

# CPack's defaults name the top project, which may be another one with a package of its own.
set(CPACK_PACKAGE_NAME tilepipe)
set(CPACK_PACKAGE_VERSION "${PROJECT_VERSION}")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "${PROJECT_DESCRIPTION}")
set(CPACK_PACKAGE_FILE_NAME "tilepipe-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}")
set(CPACK_PACKAGE_DIRECTORY "${PROJECT_BINARY_DIR}")
set(CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR};tilepipe;ALL;/")
set(CPACK_OUTPUT_CONFIG_FILE "${PROJECT_BINARY_DIR}/CPackConfig.cmake")
set(CPACK_SOURCE_OUTPUT_CONFIG_FILE "${PROJECT_BINARY_DIR}/CPackSourceConfig.cmake")
set(CPACK_GENERATOR TGZ)
set(CPACK_SOURCE_GENERATOR TGZ)
set(CPACK_SOURCE_IGNORE_FILES "/\\.git/" "/\\.cache/" "/build/")
set(CPACK_VERBATIM_VARIABLES ON)
include(CPack)
