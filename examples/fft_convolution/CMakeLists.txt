add_example(fft_convolution)
target_compile_definitions(fft_convolution PRIVATE "KERNEL_FILE=\"${CMAKE_CURRENT_SOURCE_DIR}/kernel.h\"")
