// The C interface from C99, on the simulator. The Python tests cover the other formats and a GPU.
#include <stdio.h>
#include <string.h>

#include <tilepipe/ops/capi/tilepipe.h>

static int passed;
static int failed;

static void check(int holds, const char* what, int line) {
  ++*(holds ? &passed : &failed);
  if (!holds) printf("line %d: %s; the last error is '%s'\n", line, what, tilepipe_last_error());
}

#define CHECK(condition) check(condition, #condition, __LINE__)
#define CHECK_REFUSED(call, code, text) \
  CHECK((call) == (code) && strstr(tilepipe_last_error(), text) != NULL)

static const DLDataType kF32 = {kDLFloat, 32, 1};
static const DLDataType kI32 = {kDLInt, 32, 1};
static const DLDataType kE4m3 = {TILEPIPE_DL_FLOAT8_E4M3FN, 8, 1};

static DLTensor tensor(void* data, DLDataType type, int rank, int64_t* shape, int64_t* strides) {
  const DLTensor result = {data, {kDLCPU, 0}, rank, type, shape, strides, 0};
  return result;
}

static tilepipe_operand plain(const DLTensor* values) {
  const tilepipe_operand result = {sizeof result, .values = values};
  return result;
}

enum { kM = 3, kN = 4, kK = 8, kPitch = 6, kUntouched = -77 };

// Small whole numbers, so that the product is exact.
static void multiplies_into_a_view(tilepipe_device* device) {
  float a[kM][kK];
  float b[kN][kK];
  float bias[kN] = {1, 2, 3, 4};
  float d[kM][kPitch];
  for (int i = 0; i < kM * kK; ++i) a[i / kK][i % kK] = (float)(i % 5 - 2);
  for (int i = 0; i < kN * kK; ++i) b[i / kK][i % kK] = (float)(i % 7 - 3);
  for (int i = 0; i < kM * kPitch; ++i) d[i / kPitch][i % kPitch] = kUntouched;

  const DLTensor a_tensor = tensor(a, kF32, 2, (int64_t[]){kM, kK}, NULL);
  const DLTensor b_tensor = tensor(b, kF32, 2, (int64_t[]){kN, kK}, NULL);
  const DLTensor bias_tensor = tensor(bias, kF32, 1, (int64_t[]){kN}, NULL);
  // The rows run backwards, from the second column of the last.
  DLTensor d_tensor = tensor(d, kF32, 2, (int64_t[]){kM, kN}, (int64_t[]){-kPitch, 1});
  d_tensor.byte_offset = ((kM - 1) * kPitch + 1) * sizeof(float);
  const tilepipe_operand operands[] = {plain(&a_tensor), plain(&b_tensor), plain(&d_tensor)};
  const float alpha = 2;
  tilepipe_gemm_options options = {sizeof options, .alpha = &alpha, .bias = &bias_tensor,
                                   .activation = TILEPIPE_ACTIVATION_RELU};
  CHECK(tilepipe_gemm(device, NULL, operands, operands + 1, operands + 2, &options) == TILEPIPE_OK);

  int wrong = 0;
  for (int m = 0; m < kM; ++m) {
    wrong += d[m][0] != kUntouched || d[m][kPitch - 1] != kUntouched;
    for (int n = 0; n < kN; ++n) {
      float sum = bias[n];
      for (int k = 0; k < kK; ++k) sum += alpha * a[m][k] * b[n][k];
      wrong += d[kM - 1 - m][n + 1] != (sum > 0 ? sum : 0);
    }
  }
  CHECK(wrong == 0);

  CHECK_REFUSED(tilepipe_gemm(device, NULL, operands, operands + 2, operands + 2, NULL),
                TILEPIPE_INVALID_ARGUMENT,
                "a is [3, 8] and b is [3, 4]; as [M, K] and [N, K], they must have the same K");
  d_tensor = tensor(b, kF32, 2, (int64_t[]){kM, kN}, NULL);
  CHECK_REFUSED(tilepipe_gemm(device, NULL, operands, operands + 1, operands + 2, NULL),
                TILEPIPE_INVALID_ARGUMENT, "d overlaps b");
  options.activation = 256;
  CHECK_REFUSED(tilepipe_gemm(device, NULL, operands, operands + 1, operands + 2, &options),
                TILEPIPE_INVALID_ARGUMENT, "activation is 256");

#define CHECK_IDLE(member, text)                                                             \
  options = (tilepipe_gemm_options){sizeof options, member};                                 \
  CHECK_REFUSED(tilepipe_gemm(device, NULL, operands, operands + 1, operands + 2, &options), \
                TILEPIPE_INVALID_ARGUMENT, text)
  d_tensor = tensor(d, kF32, 2, (int64_t[]){kM, kN}, NULL);
  CHECK_IDLE(.gate_limit = 10, "gate_limit is 10, but there is no gate");
  CHECK_IDLE(.limit_gate = 1, "gate_limit is 7, but there is no gate");
  CHECK_IDLE(.group_layout = TILEPIPE_GROUPS_MASKED, "but counts is null");
  CHECK_IDLE(.group_alignment = 128, "but counts is null");
  CHECK_IDLE(.clear_padding = 1, "but counts is null");
  CHECK_IDLE(.custom_type = "Cap", "custom_source is null");
  CHECK_IDLE(.power_of_two_scales = 1, "both must be block-scaled FP8");
  // A program from before that member has no room for it.
  options = (tilepipe_gemm_options){
      offsetof(tilepipe_gemm_options, power_of_two_scales), .alpha = &alpha, .bias = &bias_tensor,
      .activation = TILEPIPE_ACTIVATION_RELU, .power_of_two_scales = 1};
  CHECK(tilepipe_gemm(device, NULL, operands, operands + 1, operands + 2, &options) == TILEPIPE_OK);
}

// Two matrices of one token each, by INT4 weights that the library has reordered.
static void runs_a_prepared_layer(tilepipe_device* device) {
  const DLDataType f16 = {kDLFloat, 16, 1};
  const DLDataType u8 = {kDLUInt, 8, 1};
  uint16_t x[2][2] = {{0x3c00, 0x4000}, {0x4200, 0}};  // 1, 2; 3, 0
  uint8_t nibbles = 0x7b;                              // 3, -1
  float scale = 0.5F;
  float y[2] = {0};
  const DLTensor values = tensor(&nibbles, u8, 2, (int64_t[]){1, 1}, NULL);
  const DLTensor scales = tensor(&scale, kF32, 2, (int64_t[]){1, 1}, NULL);
  const tilepipe_operand stored = {sizeof stored, &values, &scales,
                                   .format = TILEPIPE_FORMAT_INT4_ROW};
  const tilepipe_weight* weight = NULL;
  CHECK(tilepipe_prepare(device, NULL, &stored, &weight) == TILEPIPE_OK && weight->operand->packed);
  DLTensor in = tensor(x, f16, 3, (int64_t[]){2, 1, 2}, NULL);
  DLTensor out = tensor(y, kF32, 3, (int64_t[]){2, 1, 1}, NULL);
  CHECK(tilepipe_linear(device, NULL, &in, weight->operand, &out, NULL) == TILEPIPE_OK);
  CHECK(y[0] == 0.5F && y[1] == 4.5F);

  const tilepipe_weight* again = NULL;
  CHECK_REFUSED(tilepipe_prepare(device, NULL, weight->operand, &again), TILEPIPE_INVALID_ARGUMENT,
                "prepared already");
  const tilepipe_linear_options fp8 = {sizeof fp8, .token_format = TILEPIPE_FORMAT_FP8_ROW};
  CHECK_REFUSED(tilepipe_linear(device, NULL, &in, &stored, &out, &fp8), TILEPIPE_INVALID_ARGUMENT,
                "these tokens need 512");
  float more[4];
  in = tensor(x, f16, 3, (int64_t[]){2, 2, 2}, (int64_t[]){0, 2, 1});
  out = tensor(more, kF32, 3, (int64_t[]){2, 2, 1}, NULL);
  CHECK_REFUSED(tilepipe_linear(device, NULL, &in, &stored, &out, NULL), TILEPIPE_INVALID_ARGUMENT,
                "its rows must be evenly spaced");
  tilepipe_weight_free(weight);
}

// The file has FP8's 2 and -1 in one row, with the scale 0.25 in the name that compressed-tensors
// uses.
static void reads_a_checkpoint(tilepipe_device* device, const char* path) {
  static const char kHeader[] =
      "{\"l.weight_scale\":{\"dtype\":\"F32\",\"shape\":[1,1],\"data_offsets\":[0,4]},"
      "\"l.weight\":{\"dtype\":\"F8_E4M3\",\"shape\":[1,2],\"data_offsets\":[4,6]}}";
  const uint64_t length = sizeof kHeader - 1;
  FILE* file = fopen(path, "wb");
  CHECK(file != NULL && fwrite(&length, 8, 1, file) == 1 && fwrite(kHeader, length, 1, file) == 1 &&
        fwrite("\x00\x00\x80\x3e\x40\xb8", 6, 1, file) == 1 && fclose(file) == 0);

  tilepipe_checkpoint* checkpoint = NULL;
  const tilepipe_weight* weight = NULL;
  const tilepipe_weight* raw = NULL;
  const tilepipe_read_options options = {sizeof options, .raw = 1};
  CHECK(tilepipe_checkpoint_open(path, &checkpoint) == TILEPIPE_OK);
  CHECK(strcmp(tilepipe_checkpoint_name(checkpoint, 0), "l.weight") == 0);
  CHECK(tilepipe_checkpoint_name(checkpoint, 1) == NULL);
  CHECK_REFUSED(tilepipe_checkpoint_read(checkpoint, "w", NULL, &weight), TILEPIPE_NOT_FOUND,
                "has no tensor 'w'");
  CHECK(tilepipe_checkpoint_read(checkpoint, "l.weight", NULL, &weight) == TILEPIPE_OK);
  CHECK(tilepipe_checkpoint_read(checkpoint, "l.weight", &options, &raw) == TILEPIPE_OK);
  tilepipe_checkpoint_close(checkpoint);
  CHECK(remove(path) == 0);
  CHECK(strcmp(weight->format, "fp8-row") == 0 && weight->warning == NULL && weight->shape[1] == 2);
  CHECK(raw->operand->format == TILEPIPE_FORMAT_PLAIN && raw->operand->scales == NULL);

  float values[2] = {0};
  const DLTensor out = tensor(values, kF32, 2, (int64_t[]){1, 2}, NULL);
  tilepipe_operand operand = *weight->operand;
  CHECK(tilepipe_dequantize(device, NULL, &operand, &out) == TILEPIPE_OK);
  CHECK(values[0] == 0.5F && values[1] == -0.25F);
  operand.group_size = 64;
  CHECK_REFUSED(tilepipe_dequantize(device, NULL, &operand, &out), TILEPIPE_INVALID_ARGUMENT,
                "fp8-row has no groups");
  // A program from before that member has no room for it.
  operand.size = offsetof(tilepipe_operand, zero_points);
  CHECK(tilepipe_dequantize(device, NULL, &operand, &out) == TILEPIPE_OK);
  tilepipe_weight_free(weight);
  tilepipe_weight_free(raw);
}

static void quantises_to_fp8(tilepipe_device* device) {
  float x[4] = {896, -2, 0, 4};
  unsigned char values[4] = {0};
  float scale = 0;
  int64_t shape[] = {1, 4};
  const DLTensor x_tensor = tensor(x, kF32, 2, shape, NULL);
  const DLTensor values_tensor = tensor(values, kE4m3, 2, shape, NULL);
  const DLTensor scales_tensor = tensor(&scale, kF32, 2, (int64_t[]){1, 1}, NULL);
  tilepipe_operand out = {sizeof out, .values = &values_tensor, .scales = &scales_tensor,
                          .format = TILEPIPE_FORMAT_FP8_1X128};
  CHECK(tilepipe_quantize(device, NULL, &x_tensor, &out, NULL) == TILEPIPE_OK);
  CHECK(scale == 2 && memcmp(values, "\x7e\xb8\x00\x40", 4) == 0);  // 448, -1, 0 and 2

  out.k = 3;
  CHECK_REFUSED(tilepipe_quantize(device, NULL, &x_tensor, &out, NULL), TILEPIPE_INVALID_ARGUMENT,
                "out.k is 3; for fp8-1x128 it must be 0, or the 4");
  out.k = 4;
  CHECK(tilepipe_quantize(device, NULL, &x_tensor, &out, NULL) == TILEPIPE_OK);
  out.interleaved_scales = 1;
  CHECK_REFUSED(tilepipe_quantize(device, NULL, &x_tensor, &out, NULL), TILEPIPE_INVALID_ARGUMENT,
                "out.interleaved_scales is set, but fp8-1x128 is not microscaled");
  out.interleaved_scales = 0;
  out.format = TILEPIPE_FORMAT_PLAIN;
  CHECK_REFUSED(tilepipe_quantize(device, NULL, &x_tensor, &out, NULL), TILEPIPE_INVALID_ARGUMENT,
                "out has scales, but its format is plain");
  out.format = 99;
  CHECK_REFUSED(tilepipe_quantize(device, NULL, &x_tensor, &out, NULL), TILEPIPE_INVALID_ARGUMENT,
                "out.format is 99");
  out.format = TILEPIPE_FORMAT_NVFP4;
  CHECK_REFUSED(tilepipe_quantize(device, NULL, &x_tensor, &out, NULL), TILEPIPE_INVALID_ARGUMENT,
                "out.tensor_scale is null");
  CHECK_REFUSED(tilepipe_quantize(device, NULL, &x_tensor, NULL, NULL), TILEPIPE_INVALID_ARGUMENT,
                "out is null");
}

static void takes_structs_of_a_later_release(tilepipe_device* device) {
  float out[2] = {10, 20};
  int32_t index[3] = {1, 0, 1};
  float source[3] = {1, 2, 3};
  const DLTensor out_tensor = tensor(out, kF32, 1, (int64_t[]){2}, NULL);
  const DLTensor index_tensor = tensor(index, kI32, 1, (int64_t[]){3}, NULL);
  const DLTensor source_tensor = tensor(source, kF32, 1, (int64_t[]){3}, NULL);
  struct {
    tilepipe_scatter_add_options known;
    int64_t added;
  } later = {{sizeof later, .alpha = NULL}, 0};
#define SCATTER() \
  tilepipe_scatter_add(device, NULL, &out_tensor, &index_tensor, &source_tensor, &later.known)
  CHECK(SCATTER() == TILEPIPE_OK && out[0] == 12 && out[1] == 24);
  index[1] = 2;
  CHECK_REFUSED(SCATTER(), TILEPIPE_OUT_OF_RANGE, "skipped 1 index");
  later.added = 1;
  CHECK_REFUSED(SCATTER(), TILEPIPE_UNIMPLEMENTED, "it needs a later library");
  later.known.size = 0;
  CHECK_REFUSED(SCATTER(), TILEPIPE_INVALID_ARGUMENT, "options.size is 0");
  CHECK(tilepipe_device_check(device) == TILEPIPE_OK);
}

static void refuses_bad_tensors(tilepipe_device* device) {
  float data[8] = {0};
  const DLTensor good = tensor(data, kF32, 2, (int64_t[]){2, 4}, NULL);
  DLTensor x;
#define CHECK_BAD(change, text) \
  x = good;                     \
  change;                       \
  CHECK_REFUSED(tilepipe_prune(device, NULL, &x, &good), TILEPIPE_INVALID_ARGUMENT, text)
  CHECK_BAD(x.data = NULL, "x has the shape [2, 4] and null data");
  CHECK_BAD(x.shape = NULL, "x has 2 dimensions and a null shape");
  CHECK_BAD(x.ndim = -1, "x has -1 dimensions");
  CHECK_BAD(x.dtype.lanes = 4, "x has the DLPack type 2, of 32 bits and 4 lanes");
  CHECK_BAD(x.device.device_type = kDLCUDA, "x is on GPU 0; for sim:sm90 it must be on the CPU");
  CHECK_BAD(x.shape = ((int64_t[]){-2, 4}), "x is no tensor");
  CHECK_BAD(x.shape = ((int64_t[]){INT64_MAX, 4}), "x is no tensor");
  CHECK_BAD(x.strides = ((int64_t[]){INT64_MIN, 1}), "it must lie within 2^48 bytes");
  CHECK_REFUSED(tilepipe_prune(device, NULL, NULL, &good), TILEPIPE_INVALID_ARGUMENT, "x is null");
  CHECK_REFUSED(tilepipe_prune(NULL, NULL, &good, &good), TILEPIPE_INVALID_ARGUMENT,
                "device is null");
  CHECK_REFUSED(tilepipe_prune(device, data, &good, &good), TILEPIPE_INVALID_ARGUMENT,
                "the simulator cannot use the CUDA stream");
}

static void describes_formats_and_activations(void) {
  const tilepipe_format_info* nvfp4 = tilepipe_describe_format(TILEPIPE_FORMAT_NVFP4);
  CHECK(strcmp(nvfp4->name, "nvfp4") == 0 && nvfp4->packing == 2 && nvfp4->block_cols == 16 &&
        nvfp4->has_tensor_scale);
  CHECK(tilepipe_describe_format(TILEPIPE_FORMAT_FP8_128X128)->block_rows == 128);
  CHECK(tilepipe_describe_format(TILEPIPE_FORMAT_SPARSE)->two_of_four);
  CHECK(tilepipe_describe_format(-1) == NULL && tilepipe_describe_format(1000) == NULL);
  CHECK(strcmp(tilepipe_activation_name(TILEPIPE_ACTIVATION_GELU_TANH), "gelu_tanh") == 0);
  CHECK(tilepipe_activation_name(-1) == NULL && tilepipe_activation_name(1000) == NULL);
}

static const char kAddText[] =
    ".version 8.7 .target sm_90 .address_size 64\n"
    ".entry add(.param .u64 x, .param .s32 n) { .reg .b32 r; .reg .b64 d;\n"
    "ld.param.u64 d, [x]; ld.param.s32 r, [n]; mad.wide.s32 d, r, 4, d;\n"
    "red.global.add.s32 [d], 1; }";

static void launches_ptx(tilepipe_device* device) {
  tilepipe_ptx_kernel* kernel = NULL;
  CHECK_REFUSED(tilepipe_ptx_load(device, ".version\n;", "add", &kernel), TILEPIPE_INVALID_ARGUMENT,
                "line 2 of the PTX");
  CHECK_REFUSED(tilepipe_ptx_load(device, NULL, "add", &kernel), TILEPIPE_INVALID_ARGUMENT,
                "text is null");
  CHECK(tilepipe_ptx_load(device, kAddText, "add", &kernel) == TILEPIPE_OK);
  CHECK(tilepipe_ptx_param_bytes(kernel, 1) == 4 && tilepipe_ptx_param_bytes(kernel, 2) == -1);

  int32_t counts[3] = {0};
  int32_t index = 1;
  const DLTensor two = tensor(counts, kI32, 1, (int64_t[]){2}, NULL);
  const tilepipe_ptx_argument x = {sizeof x, .tensor = &two};
  tilepipe_ptx_argument n = {sizeof n, .bytes = &index, .byte_count = sizeof index};
  const tilepipe_ptx_argument* arguments[] = {&x, &n};
  const tilepipe_ptx_shape shape = {sizeof shape, .grid = {2, 3}, .block = {5}};
  CHECK(tilepipe_ptx_launch(device, NULL, kernel, &shape, arguments, 2) == TILEPIPE_OK);
  index = 2;
  CHECK_REFUSED(tilepipe_ptx_launch(device, NULL, kernel, &shape, arguments, 2), TILEPIPE_ABORTED,
                "the PTX:4");
  CHECK(counts[0] == 0 && counts[1] == 30 && counts[2] == 0);
  const char* json = "";
  CHECK(tilepipe_device_take(device, TILEPIPE_TAKE_REPORTS, &json) == TILEPIPE_OK);
  CHECK(strstr(json, "\"errors\": 1") != NULL && strstr(json, "out-of-bounds") != NULL);
  CHECK_REFUSED(tilepipe_device_take(device, 3, &json), TILEPIPE_INVALID_ARGUMENT, "what is 3");

  CHECK_REFUSED(tilepipe_ptx_launch(device, NULL, kernel, &shape, arguments, 1),
                TILEPIPE_INVALID_ARGUMENT, "the launch has 1 arguments; add takes 2");
  CHECK_REFUSED(tilepipe_ptx_launch(NULL, NULL, kernel, &shape, arguments, 2),
                TILEPIPE_INVALID_ARGUMENT, "device is null");
  n.tensor = &two;
  CHECK_REFUSED(tilepipe_ptx_launch(device, NULL, kernel, &shape, arguments, 2),
                TILEPIPE_INVALID_ARGUMENT, "argument 1 must have either bytes or a tensor");
  tilepipe_ptx_close(kernel);
}

// A program that was built before the options grew.
static void takes_the_first_device_options(void) {
  const tilepipe_device_options options = {offsetof(tilepipe_device_options, trace),
                                           .loop_limit = -1};
  tilepipe_device* device = NULL;
  CHECK(tilepipe_device_open("sim:sm90", &options, &device) == TILEPIPE_OK);
  tilepipe_device_close(device);
}

int main(void) {
  CHECK(tilepipe_abi_version() == TILEPIPE_ABI_VERSION && strchr(tilepipe_version(), '.') != NULL);
  CHECK(strcmp(tilepipe_last_error(), "") == 0);
  tilepipe_set_deterministic_mode(1);
  CHECK(tilepipe_use_deterministic_mode() == 1);
  tilepipe_set_deterministic_mode(0);
  CHECK(tilepipe_use_deterministic_mode() == 0);

  describes_formats_and_activations();
  takes_the_first_device_options();

  tilepipe_device* device = NULL;
  CHECK_REFUSED(tilepipe_device_open("cpu", NULL, &device), TILEPIPE_INVALID_ARGUMENT,
                "the device is 'cpu'");
  CHECK_REFUSED(tilepipe_device_open(NULL, NULL, &device), TILEPIPE_INVALID_ARGUMENT,
                "name is null");
  tilepipe_device_close(device);
  const tilepipe_device_options options = {sizeof options, .sms = 4};
  CHECK(tilepipe_device_open("sim:sm90", &options, &device) == TILEPIPE_OK);
  CHECK(strcmp(tilepipe_device_name(device), "sim:sm90") == 0);

  multiplies_into_a_view(device);
  quantises_to_fp8(device);
  runs_a_prepared_layer(device);
  reads_a_checkpoint(device, "capi_test.safetensors");
  takes_structs_of_a_later_release(device);
  refuses_bad_tensors(device);
  tilepipe_device_close(device);

  // A build without the CUDA Toolkit has no such device.
  const tilepipe_code opened = tilepipe_device_open("ptx:sm90", &options, &device);
  CHECK(opened == TILEPIPE_OK || opened == TILEPIPE_NOT_FOUND);
  if (opened == TILEPIPE_OK) {
    CHECK(strcmp(tilepipe_device_name(device), "ptx:sm90") == 0);
    multiplies_into_a_view(device);
    quantises_to_fp8(device);
    launches_ptx(device);
    CHECK(tilepipe_device_check(device) == TILEPIPE_OK);
  }
  tilepipe_device_close(device);
  printf("capi: %d passed, %d failed\n", passed, failed);
  return failed != 0;
}
