tilepipe_find_sources(sources)
tilepipe_add_layer(pipeline ${sources})
target_link_libraries(tilepipe_pipeline PUBLIC tilepipe::runtime)
