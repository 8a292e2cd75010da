add_subdirectory(../timing timing)
add_subdirectory(csv)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(tilepipe ${sources})
tilepipe_own_target(tilepipe)
target_link_libraries(tilepipe PRIVATE tilepipe_csv tilepipe_timing CLI11::CLI11)
target_compile_definitions(tilepipe PRIVATE "TILEPIPE_VERSION=\"${PROJECT_VERSION}\"")
if(TILEPIPE_STAND_INS)
  include(GNUInstallDirs)
  file(RELATIVE_PATH libraries "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  add_dependencies(tilepipe ${TILEPIPE_STAND_INS})
  target_compile_definitions(tilepipe PRIVATE "TILEPIPE_BUILT_STAND_INS=\"../${TILEPIPE_STAND_IN_FOLDER}\""
    "TILEPIPE_INSTALLED_STAND_INS=\"${libraries}/${TILEPIPE_STAND_IN_FOLDER}\"")
endif()
# The parser is large, and runs once. The rest is optimised, since the linker takes its copies of
# inline functions for the library too.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)
tilepipe_unite(tilepipe command ".")
