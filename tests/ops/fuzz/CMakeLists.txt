set(targets ptx_target.cc tensor_targets.cc text_targets.cc)
tilepipe_add_test(fuzz_test SOURCES fuzz_test.cc ${targets})
# It writes thousands of files, and on a disk each would wait for fsync.
if(IS_DIRECTORY /dev/shm)
  set_property(TEST fuzz_test APPEND PROPERTY ENVIRONMENT TMPDIR=/dev/shm)
endif()

option(TILEPIPE_LIBFUZZER "Build the fuzz targets with clang's libFuzzer too" OFF)
if(NOT TILEPIPE_LIBFUZZER)
  # Never built. It gives the lint a compile command.
  add_library(fuzzer OBJECT EXCLUDE_FROM_ALL libfuzzer.cc)
  tilepipe_own_target(fuzzer)
  target_link_libraries(fuzzer PRIVATE tilepipe::ops)
  return()
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES Clang)
  message(FATAL_ERROR "TILEPIPE_LIBFUZZER needs clang: set CMAKE_CXX_COMPILER.")
endif()

# Only the parsers and the simulator are compiled. The linker drops their functions that would need a device.
set(parsers
  layout/notation.cc pipeline/load/bind.cc runtime/device/tensor.cc
  runtime/io/cleanup.cc runtime/io/detail/paths.cc runtime/io/draft.cc
  runtime/io/file.cc runtime/io/npy.cc runtime/io/safetensors.cc runtime/io/tensor_file.cc
  runtime/module/detail/cache.cc runtime/device/detail/digest.cc runtime/module/options.cc
  runtime/tuning/detail/table_file.cc
  ops/detail/arguments.cc ops/formats/microscaled/reference.cc ops/formats/microscaled/tensor.cc
  ops/formats/fp8/quantize.cc ops/formats/fp8/reference.cc
  ops/formats/sparse/format.cc ops/formats/sparse/reference.cc
  runtime/io/shards.cc ops/formats/format.cc ops/formats/operand.cc ops/formats/detail/parts.cc
  ops/formats/affine/tensor.cc ops/formats/affine/reference.cc ops/formats/stored/checkpoint.cc
  ops/formats/stored/one_kind.cc ops/formats/stored/write.cc ops/formats/stored/detail/companions.cc
  ops/formats/stored/detail/decode.cc ops/formats/stored/detail/model_config.cc
  ops/formats/stored/detail/recognise.cc)
list(TRANSFORM parsers PREPEND "${PROJECT_SOURCE_DIR}/")
file(GLOB_RECURSE simulator CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/runtime/sim/*.cc"
     "${PROJECT_SOURCE_DIR}/runtime/diagnostics/*.cc" "${PROJECT_SOURCE_DIR}/runtime/device/tensor_map.cc")
list(FILTER simulator EXCLUDE REGEX "/sim/(driver/|stand_ins/|backend)")
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_executable(fuzzer libfuzzer.cc ${targets} ${parsers} ${simulator})
tilepipe_own_target(fuzzer)
tilepipe_unite(fuzzer instructions "/sim/ptx/instructions/" ptx "/sim/ptx/"
               machine "/sim/(checks|core|units)/")
target_include_directories(fuzzer PRIVATE "${TILEPIPE_INCLUDE_DIR}" "${TILEPIPE_XXHASH_DIR}")
target_compile_definitions(fuzzer PRIVATE _GLIBCXX_ASSERTIONS "TILEPIPE_VERSION=\"${PROJECT_VERSION}\"")
target_compile_options(fuzzer PRIVATE ${sanitizers} -O1 -gline-tables-only -ffunction-sections -fdata-sections)
target_link_options(fuzzer PRIVATE ${sanitizers} -fuse-ld=lld -Wl,--gc-sections)
target_link_libraries(fuzzer PRIVATE absl::statusor absl::str_format absl::strings absl::cord
                      absl::flat_hash_map absl::flat_hash_set Boost::context Threads::Threads
                      nlohmann_json::nlohmann_json range-v3::range-v3)
