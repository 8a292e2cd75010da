// The ops for C, and for any language that can call it. Link `tilepipe::c` (libtilepipe_c.so).
//
//   tilepipe_device* device = NULL;
//   tilepipe_operand a = {sizeof a, .values = &a_tensor};  // A DLTensor; b and d likewise
//   tilepipe_gemm_options options = {sizeof options, .bias = &bias_tensor};
//   if (tilepipe_device_open("gpu", NULL, &device) ||
//       tilepipe_gemm(device, cuda_stream, &a, &b, &d, &options)) {
//     puts(tilepipe_last_error());
//   }
//   tilepipe_device_close(device);
//
// A struct starts with its own size, and 0 is the default of every other member. New members are
// only ever appended, so a program keeps working with a later library of the same ABI version. Null
// options are all defaults. Any thread may call, and nothing given to a call is kept.
//
// On a GPU, tensors are kDLCUDA and calls are asynchronous in `stream`, a `cudaStream_t`. On the
// simulator they are kDLCPU, the stream is null, and a call is complete when it returns. The C++
// header of each op has its types and limits.
#pragma once

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C.

// It changes when a program has to be rebuilt, and is the number in the library's name.
#define TILEPIPE_ABI_VERSION 1

int32_t tilepipe_abi_version(void);
// "0.1.0"
const char* tilepipe_version(void);

// The numbers are Abseil's and gRPC's. Any other is a failure too.
typedef int32_t tilepipe_code;
enum {
  TILEPIPE_OK = 0,
  TILEPIPE_INVALID_ARGUMENT = 3,
  TILEPIPE_NOT_FOUND = 5,
  TILEPIPE_RESOURCE_EXHAUSTED = 8,
  TILEPIPE_FAILED_PRECONDITION = 9,
  TILEPIPE_ABORTED = 10,  // The simulator reports an error in a kernel.
  TILEPIPE_OUT_OF_RANGE = 11,
  TILEPIPE_UNIMPLEMENTED = 12,
  TILEPIPE_INTERNAL = 13
};

// Why this thread's latest failed call failed. The text is valid until its next one does.
const char* tilepipe_last_error(void);

// The type codes that DLPack has had since version 1.1, for programs with an older header.
enum {
  TILEPIPE_DL_FLOAT8_E4M3FN = 10,
  TILEPIPE_DL_FLOAT8_E5M2 = 12,
  TILEPIPE_DL_FLOAT8_E8M0FNU = 14,
  TILEPIPE_DL_FLOAT4_E2M1FN = 17  // With 4 bits and 2 lanes. It is taken as u8.
};

typedef struct tilepipe_device tilepipe_device;

typedef struct tilepipe_device_options {
  size_t size;
  int32_t ordinal;  // Which GPU.
  // For the simulator:
  int32_t sms;          // 0 is 132.
  int32_t skip_checks;  // Of races, fences and phases. It is then several times faster.
  int32_t host_threads;
  uint64_t seed;
  int32_t trace;    // Collects a timeline of each launch. A GPU can too.
  int32_t profile;  // Collects the counts of each launch, on a "ptx:" device.
  // For PTX text on a "ptx:" device:
  const char* const* suppress;  // Each "KIND", "KIND:FILE" or "KIND:FILE:LINE", and then null.
  int64_t loop_limit;           // The most backward branches of a thread. 0 is 2^22.
} tilepipe_device_options;

// "gpu", "sim:sm90", "sim:sm100" or "sim:sm120", or one of those with "ptx:", which runs the code
// that was compiled for the GPU on the simulator. None ever falls back to another.
tilepipe_code tilepipe_device_open(const char* name, const tilepipe_device_options* options,
                                   tilepipe_device** device);
// Its work must have ended, and graphs that hold its calls may not be launched again.
void tilepipe_device_close(tilepipe_device* device);
// "NVIDIA H100 80GB HBM3" or "sim:sm90". The text lives as long as the device.
const char* tilepipe_device_name(const tilepipe_device* device);
// Waits for all streams of the device, so no capture may be under way. Reports and clears the
// faults in data that calls could not wait for: stray indices of `tilepipe_scatter_add`, and those
// of 2:4 conversions in a graph.
tilepipe_code tilepipe_device_check(tilepipe_device* device);

enum { TILEPIPE_TAKE_REPORTS = 0, TILEPIPE_TAKE_PROFILES = 1, TILEPIPE_TAKE_TRACE = 2 };
// What the device has collected since the last such call, as JSON: the errors and warnings of PTX
// text, its profiles, or its timelines. The text is valid until this thread's next call of this.
tilepipe_code tilepipe_device_take(tilepipe_device* device, int32_t what, const char** json);

// For the whole process: 1 is on, 0 is off, and -1 leaves it to the environment.
void tilepipe_set_deterministic_mode(int32_t mode);
int32_t tilepipe_use_deterministic_mode(void);

enum {
  TILEPIPE_FORMAT_PLAIN = 0,
  TILEPIPE_FORMAT_FP8_1X128 = 1,  // ops/formats/fp8/quantize.h
  TILEPIPE_FORMAT_FP8_128X128 = 2,
  TILEPIPE_FORMAT_MXFP8 = 3,  // ops/formats/microscaled/tensor.h
  TILEPIPE_FORMAT_MXFP4 = 4,
  TILEPIPE_FORMAT_NVFP4 = 5,
  TILEPIPE_FORMAT_SPARSE = 6,   // 2:4, ops/formats/sparse/format.h
  TILEPIPE_FORMAT_FP8_ROW = 7,  // ops/formats/affine/tensor.h
  TILEPIPE_FORMAT_FP8_TENSOR = 8,
  TILEPIPE_FORMAT_FP8_GROUP = 9,
  TILEPIPE_FORMAT_INT8_ROW = 10,
  TILEPIPE_FORMAT_INT8_TENSOR = 11,
  TILEPIPE_FORMAT_INT8_GROUP = 12,
  TILEPIPE_FORMAT_INT4_ROW = 13,
  TILEPIPE_FORMAT_INT4_GROUP = 14
};

// The properties of a format, for a binding that allocates its parts.
typedef struct tilepipe_format_info {
  size_t size;
  const char* name;       // "nvfp4"
  DLDataType value_type;  // This and the next are all 0 in a format with no block scales.
  DLDataType scale_type;
  int32_t packing;     // The elements in each stored value.
  int32_t block_rows;  // Of the elements that share a scale. 0 is all.
  int32_t block_cols;
  int32_t microscaled;
  int32_t has_tensor_scale;
  int32_t two_of_four;
} tilepipe_format_info;

// Null past the last format. What it points to lasts as long as the library.
const tilepipe_format_info* tilepipe_describe_format(int32_t format);

// A matrix, or one for each expert, in any format.
typedef struct tilepipe_operand {
  size_t size;
  const DLTensor* values;
  const DLTensor* scales;        // For 2:4, the metadata.
  const DLTensor* tensor_scale;  // For NVFP4.
  int64_t k;                     // For 4-bit formats. 0 is as many as `values` has room for.
  int32_t format;
  int32_t interleaved_scales;   // For microscaled formats. Otherwise they are row-major.
  const DLTensor* zero_points;  // For INT8 and INT4, if they have any: int8, shaped as the scales.
  int64_t group_size;           // For a format of groups. 0 is 128.
  int64_t packed;               // As `tilepipe_prepare` sets it, for parts that it has reordered.
} tilepipe_operand;

enum {
  TILEPIPE_ACTIVATION_NONE = 0,
  TILEPIPE_ACTIVATION_RELU = 1,
  TILEPIPE_ACTIVATION_GELU = 2,
  TILEPIPE_ACTIVATION_GELU_TANH = 3,
  TILEPIPE_ACTIVATION_SILU = 4,
  TILEPIPE_ACTIVATION_CLAMPED_SWIGLU = 5
};
// "gelu_tanh", or null past the last activation.
const char* tilepipe_activation_name(int32_t activation);

enum { TILEPIPE_GATE_NONE = 0, TILEPIPE_GATE_INTERLEAVED = 1, TILEPIPE_GATE_HALVES = 2 };
enum { TILEPIPE_GROUPS_CONTIGUOUS = 0, TILEPIPE_GROUPS_MASKED = 1, TILEPIPE_GROUPS_ALONG_K = 2 };

// No product uses more. With less or none it still runs, perhaps by a slower kernel.
#define TILEPIPE_GEMM_WORKSPACE_BYTES ((size_t)32 << 20)

// As in ops/gemm/options.h:
//   D = activation(A * B^T * a_scale * b_scale * alpha + beta * C + bias) + residual
typedef struct tilepipe_gemm_options {
  size_t size;
  const DLTensor* a_scale;
  const DLTensor* b_scale;
  const float* alpha;  // On the host. Null is 1.
  const DLTensor* c;   // Null is D itself.
  const DLTensor* bias;
  const DLTensor* residual;
  const DLTensor* counts;  // With these, the product is grouped.
  void* workspace;         // The device's memory, aligned to 16 bytes. The simulator has its own.
  size_t workspace_bytes;
  float beta;
  float gate_limit;  // 0 is 7, which limits only the clamped SwiGLU. Others limit any gate.
  int32_t activation;
  int32_t gate;
  int32_t group_layout;
  int32_t group_alignment;
  int32_t expected_count;
  int32_t batch_invariant;
  int32_t constant_weights;
  int32_t fast_accumulation;
  int64_t max_sms;
  int64_t limit_gate;  // Even a `gate_limit` of 7 limits any gate.
  // Block-scaled FP8: every scale of A and B is a power of two, as `round_scales_up` makes them.
  // Blackwell's tensor cores then apply them, and any other scale gives NaN there.
  int64_t power_of_two_scales;
  int64_t clear_padding;  // Writes zeros to the rows of D that no expert has.
  // A last step of your own, as `CustomStep`: the text that defines a type, its name, and its
  // bytes.
  const char* custom_source;
  const char* custom_type;
  const void* custom_members;
  size_t custom_member_bytes;
} tilepipe_gemm_options;

// D[M, N] = A[M, K] * B[N, K]^T. The operands may have any formats that the device multiplies.
tilepipe_code tilepipe_gemm(tilepipe_device* device, void* stream, const tilepipe_operand* a,
                            const tilepipe_operand* b, const tilepipe_operand* d,
                            const tilepipe_gemm_options* options);

// These three take the arguments of `tilepipe_gemm`, and leave D as it is: ops/gemm/planning.h. A
// text is valid until this thread's next call of one of them.
//
// Says which kernel the product gets and why, with the other candidates. It reads no tensor.
tilepipe_code tilepipe_gemm_explain(tilepipe_device* device, const tilepipe_operand* a,
                                    const tilepipe_operand* b, const tilepipe_operand* d,
                                    const tilepipe_gemm_options* options, const char** text);
// Times the candidates, stores the winner in the tuning table, and explains the choice. It waits.
// Without `retune`, an entry that the table has already stays.
tilepipe_code tilepipe_gemm_tune(tilepipe_device* device, void* stream, const tilepipe_operand* a,
                                 const tilepipe_operand* b, const tilepipe_operand* d,
                                 const tilepipe_gemm_options* options, int32_t retune,
                                 const char** text);

typedef struct tilepipe_precompile_options {
  size_t size;
  const char* arch;    // "sm_90a", "sm_100a" or "sm_120a", or the name of a simulator.
  const char* folder;  // A process uses it if $TILEPIPE_PRECOMPILED names it.
  int32_t sms;         // Of the card. 0 is 132.
  int32_t candidates;  // Also builds every kernel that tuning could choose.
} tilepipe_precompile_options;

// Builds the product's kernels and A's quantiser, and lists their files, one to a line. It needs no
// device and reads no tensor: addresses only tell their alignment and overlap.
tilepipe_code tilepipe_gemm_precompile(const tilepipe_operand* a, const tilepipe_operand* b,
                                       const tilepipe_operand* d,
                                       const tilepipe_gemm_options* options,
                                       const tilepipe_precompile_options* target,
                                       const char** text);

// For `rows` tokens of `k`: room to quantise them, and a product's workspace.
#define TILEPIPE_LINEAR_WORKSPACE_BYTES(rows, k) \
  (TILEPIPE_GEMM_WORKSPACE_BYTES + 2 * ((size_t)(rows) + 128) * ((size_t)(k) + 128))

typedef struct tilepipe_linear_options {
  size_t size;
  const DLTensor* bias;
  // f32 [1], for tokens in NVFP4, FP8_TENSOR or INT8_TENSOR. Null computes it from all the tokens,
  // which `batch_invariant` refuses.
  const DLTensor* input_scale;
  void* workspace;  // As for a product. Tokens that are quantised need one.
  size_t workspace_bytes;
  int32_t token_format;  // What x is quantised to. 0 multiplies it as it is.
  int32_t batch_invariant;
  int32_t constant_weights;
  int32_t power_of_two_scales;  // It also rounds the tokens' scales up.
} tilepipe_linear_options;

// A linear layer in one call: y[..., N] = x[..., K] * weight[N, K]^T + bias. The leading dimensions
// of each must have strides that let them be taken as one.
tilepipe_code tilepipe_linear(tilepipe_device* device, void* stream, const DLTensor* x,
                              const tilepipe_operand* weight, const DLTensor* y,
                              const tilepipe_linear_options* options);

// The members are those of `Experts` and `ExpertLayerOptions` in ops/experts/expert_layer.h.
typedef struct tilepipe_experts {
  size_t size;
  const tilepipe_operand* up;    // [E, 2 * inner, hidden]
  const tilepipe_operand* down;  // [E, hidden, inner]
  const DLTensor* up_bias;
  const DLTensor* down_bias;
  const DLTensor* value_tensor_scale;
  int32_t gate;        // 0 is halves.
  int32_t activation;  // 0 is SiLU.
  float gate_limit;    // 0 is 7.
  int32_t limit_gate;
  int64_t first_expert;
  int64_t total_experts;
} tilepipe_experts;

typedef struct tilepipe_expert_layer_options {
  size_t size;
  void* workspace;
  size_t workspace_bytes;
  int32_t batch_invariant;
  int32_t power_of_two_scales;
  int64_t max_sms;
} tilepipe_expert_layer_options;

// Enough for up to so many tokens. It reads no tensor.
tilepipe_code tilepipe_expert_layer_workspace_bytes(int64_t tokens, int64_t top_k,
                                                    const tilepipe_experts* experts, size_t* bytes);
// out[t] = the sum over k of weights[t, k] * expert[ids[t, k]](tokens[t]).
tilepipe_code tilepipe_expert_layer(tilepipe_device* device, void* stream, const DLTensor* tokens,
                                    const DLTensor* ids, const DLTensor* weights,
                                    const tilepipe_experts* experts, const DLTensor* out,
                                    const tilepipe_expert_layer_options* options);

typedef struct tilepipe_quantize_options {
  size_t size;
  int32_t round_scales_up;     // So that no element clamps. Float scales become powers of two.
  int32_t given_tensor_scale;  // For NVFP4, FP8_TENSOR and INT8_TENSOR: `out` holds it.
} tilepipe_quantize_options;

// From plain `x` to the format of `out`. For 2:4, `x` must already be pruned, and only its data can
// tell: so that conversion waits for the verdict, unless the stream is being captured.
tilepipe_code tilepipe_quantize(tilepipe_device* device, void* stream, const DLTensor* x,
                                const tilepipe_operand* out,
                                const tilepipe_quantize_options* options);
// Back from a format with scales, or from 2:4, which waits in the same way.
tilepipe_code tilepipe_dequantize(tilepipe_device* device, void* stream, const tilepipe_operand* x,
                                  const DLTensor* out);
// Keeps the larger half of each 2:4 group. `out` may be `x`.
tilepipe_code tilepipe_prune(tilepipe_device* device, void* stream, const DLTensor* x,
                             const DLTensor* out);

// The weights of a safetensors file, of an index of shards or of a model's folder, each with its
// scales: ops/formats/stored/checkpoint.h.
typedef struct tilepipe_checkpoint tilepipe_checkpoint;

tilepipe_code tilepipe_checkpoint_open(const char* path, tilepipe_checkpoint** checkpoint);
void tilepipe_checkpoint_close(tilepipe_checkpoint* checkpoint);
// Null past the last weight. The text lives as long as the checkpoint.
const char* tilepipe_checkpoint_name(const tilepipe_checkpoint* checkpoint, int64_t index);

typedef struct tilepipe_read_options {
  size_t size;
  int32_t raw;            // Takes the stored values alone, with no scales or metadata.
  int32_t describe_only;  // Reads no values, and leaves `operand` null.
  // Gives a quantised weight's numbers as f32, as Transformers holds them: gpt-oss's are [E, K, N].
  int64_t dequantize;
} tilepipe_read_options;

// The library allocates it, with all that it points to. It outlives its checkpoint.
typedef struct tilepipe_weight {
  size_t size;
  const char* name;      // The logical one.
  const char* format;    // In words: "bf16" or "int4-group128 with zero points".
  const int64_t* shape;  // Of the numbers that it stands for.
  int64_t ndim;
  const tilepipe_operand* operand;  // Row-major, in the CPU's memory.
  const float* input_scale;         // The calibrated scale of the layer's activations, or null.
  const char* warning;              // Show it to the user, unless it is null.
} tilepipe_weight;

// `name` is the logical one, or that of the stored values.
tilepipe_code tilepipe_checkpoint_read(const tilepipe_checkpoint* checkpoint, const char* name,
                                       const tilepipe_read_options* options,
                                       const tilepipe_weight** weight);
void tilepipe_weight_free(const tilepipe_weight* weight);
// Fails unless every weight can be read, and the weights alone make the model.
tilepipe_code tilepipe_checkpoint_check(const tilepipe_checkpoint* checkpoint);

// The rules of `tilepipe quantize`, for a Transformers model in the caller's memory. Both texts are
// JSON objects, and the answer is valid until this thread's next call of this. Weights are listed
// as [name, shape].
//
// "about": "layers", with "weights" and the patterns to "ignore". The answer has the "layers" to
// quantise, each [name, the name of the group that shares its tensor scale], and stacked "experts".
//
// "about": "scheme", with the "format", the quantised "layers", the "others", the model's "config",
// and perhaps "round_scales_up" and "plain_tokens". The answer has the quantization "config", the
// "suffixes" of each weight's tensors and "needs_bf16", or else the reason for a "refusal".
tilepipe_code tilepipe_model_ask(const char* question, const char** answer);

// Gives `stored`, which is on the device, in the form that the device multiplies fastest as B. It
// waits. The result is in the CPU's memory: copy each part to the device, with its strides. Packed
// parts may differ between releases and architectures, so never store them.
tilepipe_code tilepipe_prepare(tilepipe_device* device, void* stream,
                               const tilepipe_operand* stored, const tilepipe_weight** weight);

enum {
  TILEPIPE_DETERMINISTIC_NOT_GUARANTEED = 0,
  TILEPIPE_DETERMINISTIC_RUN_TO_RUN = 1,
  TILEPIPE_DETERMINISTIC_GPU_TO_GPU = 2
};

typedef struct tilepipe_scatter_add_options {
  size_t size;
  const double* alpha;  // On the host. Null is 1.
  int64_t deterministic;
} tilepipe_scatter_add_options;

// out[index[i]] += alpha * source[i]. The device keeps a deterministic call's records for each
// stream, so run such a call once in a stream before capturing it there.
tilepipe_code tilepipe_scatter_add(tilepipe_device* device, void* stream, const DLTensor* out,
                                   const DLTensor* index, const DLTensor* source,
                                   const tilepipe_scatter_add_options* options);

#define TILEPIPE_COLUMN_SUM_WORKSPACE_BYTES(columns) (((size_t)1 << 20) + 4 * (size_t)(columns))

typedef struct tilepipe_column_sum_options {
  size_t size;
  void* workspace;  // Without one, the call may allocate and wait.
  size_t workspace_bytes;
  int64_t deterministic;
} tilepipe_column_sum_options;

// out[n] = the sum over m of x[m, n].
tilepipe_code tilepipe_column_sum(tilepipe_device* device, void* stream, const DLTensor* x,
                                  const DLTensor* out, const tilepipe_column_sum_options* options);

// An entry of any PTX text, on a GPU or a "ptx:" device: runtime/device/ptx_kernel.h.
typedef struct tilepipe_ptx_kernel tilepipe_ptx_kernel;

tilepipe_code tilepipe_ptx_load(tilepipe_device* device, const char* text, const char* entry,
                                tilepipe_ptx_kernel** kernel);
// Its launches must have ended.
void tilepipe_ptx_close(tilepipe_ptx_kernel* kernel);
// The size of a param, or -1 past the last.
int64_t tilepipe_ptx_param_bytes(const tilepipe_ptx_kernel* kernel, int64_t index);

// Along x, y and z. A 0 stands for 1, except that a grid with an x of 0 launches nothing.
typedef struct tilepipe_ptx_shape {
  size_t size;
  int64_t grid[3];
  int64_t block[3];
  int64_t cluster[3];
  int64_t shared_bytes;  // Of dynamic shared memory.
  int32_t overlaps_previous;
  int32_t cooperative;
} tilepipe_ptx_shape;

// How TMA sees a tensor's memory. The lists are in its elements, outermost first.
typedef struct tilepipe_tensor_map {
  size_t size;
  int64_t shape[5];
  int64_t strides[5];
  int64_t box[5];
  int32_t rank;
  int32_t swizzle_bytes;  // 32, 64 or 128. 0 is none.
  int32_t fill_nan;       // Outside the shape, loads give NaN instead of 0.
  int32_t round_to_tf32;
  int64_t spread_nibbles;  // As in runtime/device/tensor_map.h.
} tilepipe_tensor_map;

// Either `bytes`, or the address of `tensor`, or with `map` the 128 bytes of its tensor map.
typedef struct tilepipe_ptx_argument {
  size_t size;
  const void* bytes;
  int64_t byte_count;
  const DLTensor* tensor;
  const tilepipe_tensor_map* map;
  int32_t read_only;       // On the simulator, a change to the tensor is then an error.
  int32_t joins_previous;  // It is the next member of a struct, with no padding before it.
} tilepipe_ptx_argument;

// The arguments must give each param its size. On the simulator the kernel reaches only copies of
// their tensors, and a launch that fails changes none. It fails for an error, and not a warning.
tilepipe_code tilepipe_ptx_launch(tilepipe_device* device, void* stream,
                                  const tilepipe_ptx_kernel* kernel,
                                  const tilepipe_ptx_shape* shape,
                                  const tilepipe_ptx_argument* const* arguments, int64_t count);

// NOLINTEND(modernize-use-using, performance-enum-size)

#ifdef __cplusplus
}
#endif
