add_executable(tilepipe
  drawing.cc info.cc layout.cc main.cc matmul.cc operand.cc product.cc workbench.cc
  bench/bench.cc bench/problem.cc bench/race.cc)
tilepipe_own_target(tilepipe)
target_link_libraries(tilepipe PRIVATE tilepipe::ops CLI11::CLI11)
target_compile_definitions(tilepipe PRIVATE "TILEPIPE_VERSION=\"${PROJECT_VERSION}\"")
# The parser is large, and runs once.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)

# Block scales on Hopper came with cuBLAS 12.9.
if(TILEPIPE_HAS_CUDA AND TARGET CUDA::cublasLt AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.9)
  target_sources(tilepipe PRIVATE bench/cublaslt.cc)
  tilepipe_use_toolkit_headers(tilepipe)
else()
  target_sources(tilepipe PRIVATE bench/cublaslt_absent.cc)
endif()
