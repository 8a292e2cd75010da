tilepipe_add_test(io_test SOURCES draft_test.cc tensor_file_test.cc)
