tilepipe_add_test(layout_test SOURCES algebra_test.cc element_types_test.cc examples_test.cc fragments_test.cc layout_test.cc SUITES golden)
