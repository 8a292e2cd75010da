tilepipe_add_test(io_test SOURCES tensor_file_test.cc)
