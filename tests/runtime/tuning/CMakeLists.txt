tilepipe_add_test(tuning_test SOURCES autotuner_test.cc SUITES gpu)
