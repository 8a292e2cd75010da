tilepipe_find_sources(sources)
# The C interface is a shared library of its own.
list(FILTER sources EXCLUDE REGEX "/ops/capi/")
tilepipe_add_layer(ops ${sources})
target_link_libraries(tilepipe_ops PUBLIC tilepipe::pipeline
                      PRIVATE absl::flat_hash_map $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
                              $<BUILD_INTERFACE:range-v3::range-v3>)
tilepipe_unite(tilepipe_ops gemm "/ops/gemm/" files "/ops/formats/stored/" formats "/ops/formats/" others ".")

# A folder with needs of its own states them there.
file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(file IN LISTS folders)
  get_filename_component(folder "${file}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()
