add_example(cholesky_solve)
target_compile_definitions(cholesky_solve PRIVATE "KERNEL_FILE=\"${CMAKE_CURRENT_SOURCE_DIR}/kernel.h\"")
