tilepipe_add_test(tuning_test SOURCES autotuner_test.cc reduce_test.cc atomics_test.cc SUITES gpu)
