tilepipe_add_test(blackwell_test SOURCES gemm_test.cc instructions_test.cc SUITES golden)
