add_subdirectory(../timing timing)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(tilepipe ${sources})
tilepipe_own_target(tilepipe)
target_link_libraries(tilepipe PRIVATE tilepipe_timing CLI11::CLI11)
target_compile_definitions(tilepipe PRIVATE "TILEPIPE_VERSION=\"${PROJECT_VERSION}\"")
# The library does the work, and the command's own code runs once. Only timed calls need optimising.
target_compile_options(tilepipe PRIVATE -O0)
set_source_files_properties(bench_host.cc PROPERTIES COMPILE_OPTIONS -O2)
tilepipe_unite(tilepipe command ".")
