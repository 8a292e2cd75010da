tilepipe_add_test(hardware_records_test
  SOURCES records_test.cc replay_arithmetic.cc replay_memory.cc tensor_core_test.cc SUITES golden)

tilepipe_add_test(hardware_instructions_test SOURCES instructions_test.cc SUITES gpu)
tilepipe_add_kernels(hardware_instructions_test HEADER every_instruction.h PROBED
  KERNELS tilepipe::testing::EveryInstruction)
tilepipe_add_kernels(hardware_instructions_test HEADER raw_product.h
  KERNELS tilepipe::testing::RawBf16Product tilepipe::testing::RawNarrowProduct
          tilepipe::testing::RawRegisterProduct)
if(TILEPIPE_HAS_CUDA)
  target_compile_definitions(hardware_instructions_test PRIVATE TILEPIPE_HAS_CUDA)
endif()
