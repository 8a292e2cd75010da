tilepipe_add_test(sparse_test SOURCES conversion_test.cc SUITES gpu)
