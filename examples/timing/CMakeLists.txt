# Timing beside NVIDIA's libraries, for the command and the examples. They are opened at run time.
add_library(tilepipe_timing STATIC awkward.cc chart.cc compare.cc conversions.cc counts.cc
            cusparselt.cc listing.cc peers_absent.cc problem.cc products.cc race.cc report.cc
            session.cc small_ops.cc winners.cc)
tilepipe_own_target(tilepipe_timing)
target_link_libraries(tilepipe_timing PUBLIC tilepipe::ops)

function(tilepipe_add_peer source definition)
  target_sources(tilepipe_timing PRIVATE ${source})
  set_property(SOURCE peers_absent.cc APPEND PROPERTY COMPILE_DEFINITIONS ${definition})
endfunction()

set(cudnn cudnn_absent.cc)
if(TILEPIPE_HAS_CUDA)
  tilepipe_use_toolkit_headers(tilepipe_timing)
  # Block scales on Hopper came with cuBLAS 12.9.
  if(TARGET CUDA::cublasLt AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.9)
    tilepipe_add_peer(cublaslt.cc TILEPIPE_HAS_CUBLASLT)
  endif()
  if(TARGET CUDA::cusolver AND TARGET CUDA::cufft)
    tilepipe_add_peer(solvers.cc TILEPIPE_HAS_SOLVERS)
  endif()
  find_file(TILEPIPE_CUDNN_HEADER cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  if(TILEPIPE_CUDNN_HEADER)
    file(STRINGS "${TILEPIPE_CUDNN_HEADER}" has_attention REGEX SDPA_FWD_DESCRIPTOR)
    if(has_attention)
      set(cudnn cudnn.cc)
    endif()
  endif()
endif()
target_sources(tilepipe_timing PRIVATE ${cudnn})
tilepipe_unite(tilepipe_timing timing ".")
