tilepipe_add_test(cli_test SOURCES cli_test.cc SUITES gpu golden)
target_compile_definitions(cli_test PRIVATE "TILEPIPE_COMMAND=\"$<TARGET_FILE:tilepipe>\"")
target_link_libraries(cli_test PRIVATE nlohmann_json::nlohmann_json)
add_dependencies(cli_test tilepipe)
