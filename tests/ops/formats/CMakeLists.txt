tilepipe_add_test(formats_test SOURCES fp8_test.cc microscaled_test.cc operand_test.cc sparse_test.cc SUITES gpu golden)
