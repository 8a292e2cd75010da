add_example(expert_layer)
target_compile_definitions(expert_layer PRIVATE "KERNEL_FILE=\"${CMAKE_CURRENT_SOURCE_DIR}/kernel.h\"")
