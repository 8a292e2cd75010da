tilepipe_add_test(formats_test SOURCES affine_test.cc fp8_test.cc microscaled_test.cc operand_test.cc sparse_test.cc SUITES gpu golden)
tilepipe_add_test(checkpoint_test SOURCES checkpoint_test.cc SUITES golden)
