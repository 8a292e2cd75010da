tilepipe_add_layer(pipeline bind.cc)
target_link_libraries(tilepipe_pipeline PUBLIC tilepipe::runtime)
