# What `cmake --install` and CPack put in the package. Every path in it is relative to its prefix.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(header_folder "${CMAKE_INSTALL_INCLUDEDIR}/tilepipe")
set(config_folder "${CMAKE_INSTALL_LIBDIR}/cmake/tilepipe")

install(TARGETS tilepipe_layout tilepipe_runtime tilepipe_pipeline tilepipe_ops
        EXPORT tilepipe-targets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
if(TILEPIPE_COMMAND)
  install(TARGETS tilepipe EXPORT tilepipe-targets)
endif()
install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/tilepipe")

install(DIRECTORY layout pipeline ops DESTINATION "${header_folder}" FILES_MATCHING PATTERN "*.h"
        REGEX "/ops/(arguments|gemm/choice)\\.h$" EXCLUDE)
install(DIRECTORY runtime/isa DESTINATION "${header_folder}/runtime" FILES_MATCHING PATTERN "*.h")
# Most of the runtime is private. These are its public headers, and those that they include.
foreach(header
    device/backend.h device/context.h device/kernel.h device/options.h device/status.h device/tensor.h
    device/tensor_map.h io/file.h io/tensor_file.h module/cache_config.h module/device_library.h
    module/mathdx.h module/module.h module/options.h module/precompile.h sim/report.h sim/timeline.h)
  get_filename_component(folder "${header}" DIRECTORY)
  install(FILES "runtime/${header}" DESTINATION "${header_folder}/runtime/${folder}")
endforeach()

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
