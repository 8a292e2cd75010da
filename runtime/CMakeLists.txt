set(embedded "${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cc")
set_source_files_properties("${embedded}" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
list(JOIN TILEPIPE_DEVICE_HEADERS "," header_list)
list(TRANSFORM TILEPIPE_DEVICE_HEADERS PREPEND "${TILEPIPE_INCLUDE_DIR}/tilepipe/" OUTPUT_VARIABLE header_files)
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${TILEPIPE_INCLUDE_DIR}/tilepipe" "-DHEADERS=${header_list}" "-DOUTPUT=${embedded}"
          -P "${PROJECT_SOURCE_DIR}/cmake/embed-headers.cmake"
  DEPENDS ${header_files} "${PROJECT_SOURCE_DIR}/cmake/embed-headers.cmake"
  COMMENT "Embedding the device headers"
  VERBATIM)

tilepipe_find_sources(sources)
list(FILTER sources EXCLUDE REGEX "/sim/stand_ins/[a-z_]+\\.cc$")
set(needs_toolkit "/device/detail/(cuda_driver|gpu_[a-z]+)\\.cc$|/sim/driver/[a-z]+\\.cc$|/nvjitlink\\.cc$")
set(toolkit_sources ${sources})
list(FILTER toolkit_sources INCLUDE REGEX "${needs_toolkit}")
list(FILTER sources EXCLUDE REGEX "${needs_toolkit}")
tilepipe_add_layer(runtime ${sources} "${embedded}")
target_link_libraries(tilepipe_runtime
  PUBLIC tilepipe::layout absl::status absl::statusor absl::str_format absl::strings absl::inlined_vector
         absl::function_ref
  PRIVATE absl::btree absl::cleanup absl::cord absl::flat_hash_map absl::flat_hash_set Boost::context Threads::Threads
          ${CMAKE_DL_LIBS} $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
          $<BUILD_INTERFACE:range-v3::range-v3>)
target_include_directories(tilepipe_runtime SYSTEM PRIVATE "${TILEPIPE_XXHASH_DIR}")

list(JOIN TILEPIPE_SANITIZER_FLAGS " " simulator_flags)
target_compile_definitions(tilepipe_runtime PRIVATE
  "TILEPIPE_BUILD_COMPILER=\"${CMAKE_CXX_COMPILER}\"" "TILEPIPE_SIMULATOR_FLAGS=\"${simulator_flags}\""
  "TILEPIPE_VERSION=\"${PROJECT_VERSION}\"" "TILEPIPE_PROCESSOR=\"${CMAKE_SYSTEM_PROCESSOR}\"")
# Vector clocks and tensor-core operands are loops that -O2 leaves scalar.
set_source_files_properties(sim/checks/clock.cc sim/arithmetic/fragments.cc
  sim/arithmetic/tensor_core_vector.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-DTILEPIPE_NO_COMMON_HEADERS")

if(TILEPIPE_HAS_CUDA)
  target_sources(tilepipe_runtime PRIVATE ${toolkit_sources} module/detail/nvrtc.cc)
  tilepipe_use_toolkit_headers(tilepipe_runtime)
  target_compile_definitions(tilepipe_runtime PRIVATE "TILEPIPE_CUDA_LIBRARY_DIR=\"${CUDAToolkit_LIBRARY_DIR}\"")
else()
  target_sources(tilepipe_runtime PRIVATE device/detail/gpu_absent.cc module/detail/nvrtc_absent.cc)
endif()

tilepipe_unite(tilepipe_runtime
  instructions "/runtime/sim/ptx/instructions/"
  ptx "/runtime/sim/ptx/"
  driver "/runtime/sim/driver/"
  sim "/runtime/sim/"
  diagnostics "/runtime/diagnostics/"
  files "/runtime/(io|tuning)/"
  device ".")
