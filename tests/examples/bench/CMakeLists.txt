tilepipe_add_test(bench_test SOURCES bench_test.cc SUITES gpu disassembly)
target_compile_definitions(bench_test PRIVATE "TILEPIPE_COMMAND=\"$<TARGET_FILE:tilepipe>\"")
target_link_libraries(bench_test PRIVATE tilepipe_csv)
add_dependencies(bench_test tilepipe)
