tilepipe_add_test(reduce_test SOURCES reduce_test.cc SUITES gpu)
