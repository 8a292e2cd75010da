add_example(least_squares)
target_compile_definitions(least_squares PRIVATE "KERNEL_FILE=\"${CMAKE_CURRENT_SOURCE_DIR}/kernel.h\"")
