tilepipe_add_test(pipeline_test SOURCES product_test.cc ring_test.cc SUITES gpu)
tilepipe_add_kernels(pipeline_test HEADER ring_kernels.h KERNELS
  tilepipe::testing::BarrierCalls tilepipe::testing::RingWalk tilepipe::testing::ExpertStages
  tilepipe::testing::ThreeRoles tilepipe::testing::VisitTiles)
tilepipe_add_kernels(pipeline_test HEADER product_kernels.h KERNELS
  tilepipe::testing::TwinProducts tilepipe::testing::GroupedScaledProduct
  tilepipe::testing::OperandForms)

tilepipe_add_test(register_math_test SOURCES register_math_test.cc SUITES gpu)
tilepipe_add_kernels(register_math_test HEADER register_math_kernel.h KERNELS tilepipe::testing::RegisterMath)
