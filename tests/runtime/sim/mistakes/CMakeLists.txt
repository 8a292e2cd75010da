tilepipe_add_test(mistakes_test SOURCES mistakes_test.cc debugger_test.cc overlap_test.cc cp_async_test.cc
  warp_test.cc bulk_test.cc memory_test.cc place_test.cc print_test.cc)
target_link_libraries(mistakes_test PRIVATE nlohmann_json::nlohmann_json)
