add_executable(mistakes main.cc)
tilepipe_own_target(mistakes)
target_link_libraries(mistakes PRIVATE tilepipe::pipeline)
if(TILEPIPE_TESTS)
  add_test(NAME example.mistakes
           COMMAND "${CMAKE_COMMAND}" "-DPROGRAM=$<TARGET_FILE:mistakes>" -P "${CMAKE_CURRENT_SOURCE_DIR}/check.cmake")
endif()
