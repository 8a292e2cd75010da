tilepipe_add_test(runtime_test SOURCES device_test.cc SUITES gpu)
tilepipe_add_kernels(runtime_test HEADER add_kernel.h KERNELS tilepipe::testing::Add)

if(TILEPIPE_HAS_CUDA)
  tilepipe_add_test(gpu_backend_test SOURCES gpu_backend_test.cc simulated_driver_test.cc)
  tilepipe_add_kernels(gpu_backend_test HEADER add_kernel.h KERNELS tilepipe::testing::Add
                       ARCHITECTURES sm_90a sm_120a)
  tilepipe_use_toolkit_headers(gpu_backend_test)
endif()
