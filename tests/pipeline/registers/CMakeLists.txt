tilepipe_add_test(register_math_test SOURCES register_math_test.cc algebra_test.cc moves_test.cc SUITES gpu)
tilepipe_add_kernels(register_math_test HEADER register_math_kernel.h KERNELS tilepipe::testing::RegisterMath)
tilepipe_add_kernels(register_math_test HEADER algebra_kernel.h KERNELS tilepipe::testing::TileAlgebra)
tilepipe_add_kernels(register_math_test HEADER moves_kernels.h KERNELS
  tilepipe::testing::MovesOfF32 tilepipe::testing::MovesOfBf16 tilepipe::testing::MovesOfE4m3
  tilepipe::testing::ProductsOfF16 tilepipe::testing::ProductsOfE4m3 tilepipe::testing::ProductsOfI8)
