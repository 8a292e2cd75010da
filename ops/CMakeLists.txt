tilepipe_add_layer(ops
  arguments.cc
  gemm/choice.cc gemm/gemm.cc gemm/reference.cc
  quantize/checkpoint.cc quantize/quantize.cc quantize/reference.cc)
target_link_libraries(tilepipe_ops PUBLIC tilepipe::pipeline PRIVATE $<BUILD_INTERFACE:range-v3::range-v3>)
