tilepipe_add_test(pipeline_test SOURCES product_test.cc ring_test.cc SUITES gpu)
tilepipe_add_kernels(pipeline_test HEADER ring_kernels.h KERNELS
  tilepipe::testing::BarrierCalls tilepipe::testing::RingWalk tilepipe::testing::ExpertStages
  tilepipe::testing::ThreeRoles tilepipe::testing::VisitTiles)
tilepipe_add_kernels(pipeline_test HEADER product_kernels.h KERNELS
  tilepipe::testing::TwinProducts tilepipe::testing::GroupedScaledProduct
  tilepipe::testing::OperandForms)

tilepipe_add_test(composition_test SOURCES copy_test.cc role_test.cc SUITES gpu)
tilepipe_add_kernels(composition_test HEADER copy_kernels.h KERNELS
  tilepipe::testing::FiveDimensions tilepipe::testing::Gathers tilepipe::testing::BulkRoundTrip)
tilepipe_add_kernels(composition_test HEADER how_to_kernel.h KERNELS tilepipe::testing::HowTo)
tilepipe_add_kernels(composition_test HEADER role_kernels.h KERNELS
  tilepipe::testing::SharedRing tilepipe::testing::GroupedPromoted tilepipe::testing::GroupedUnpacking)
