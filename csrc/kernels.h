// The arguments of each kernel, and the table that one instruction set fills in.
//
// Every field is eight bytes wide, so a call is a flat array of words: ops/cpu.py passes them in field order, and the
// tests send the same words to kernels that run under an emulator. ops/reference.py defines what each op computes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace outrider {

using Int = std::int64_t;

constexpr Int kPageSize = 16;  // slots in a page of the KV cache
constexpr Int kGroup = 64;     // inputs that share an integer's scale; every format pads its inputs to a multiple of it
constexpr Int kMaxHeadDim = 576;   // the latent and the rotary key of DeepSeek's attention
constexpr Int kMaxAxes = 5;        // of an `Operand`
constexpr Int kStateColumns = 32;  // a scan's state is [heads, value_width / this, key_width, this]

// clang-format off
enum Type : Int {
    kFloat32, kBFloat16, kFloat16, kInt8, kInt4, kInt64, kBool,
    // The types of block_types.h
    kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ4_K, kQ5_K, kQ6_K, kIQ4_NL, kIQ4_XS, kMXFP4, kAffine4, kAffine4Wide, kAffine8,
};
// clang-format on

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }

struct DescribeArgs {
    Int* out;  // outputs in a panel, whether int8 sums are 16 bits wide, whether inputs are rounded to bfloat16
};

// Row i of `source` becomes column first + i / run * period + i % run, which lets gate and up rows share a panel.
struct PackArgs {
    const void* source;
    Int source_type, num_outputs, num_inputs;
    Int first, run, period;
    const float* balance;  // optional, [num_inputs]: multiplies each row first
    char* packed;          // zeroed
    Int type, num_threads;
};

// Row `rows[i]` of a matrix in a block type becomes column `columns[i]`.
struct RepackArgs {
    const std::uint8_t* source;
    Int type, row_bytes, num_inputs;
    const Int *rows, *columns;
    Int num_rows;
    char* packed;
    Int num_threads;
};

struct DecodeRowsArgs {
    const std::uint8_t* source;
    Int type, row_bytes, num_inputs, table_rows;
    const Int* rows;
    Int num_rows;
    float* out;
    Int num_threads;
};

struct LinearArgs {
    const float* x;
    Int num_rows, num_inputs;
    const float* gain;  // optional: RMS-normalise x first
    double eps;
    const float* balance;       // optional, [num_inputs]: then multiplies each row
    const std::int32_t* order;  // optional, [num_inputs]: the input that each of the weights' columns takes
    const char* packed;
    Int type;
    const float* bias;  // optional, in packed column order
    Int gated;          // SwiGLU: the first half of each panel gates the second
    float* out;
    Int num_outputs, out_stride, accumulate, num_threads;
};

// Each row goes through the `top_k` matrices that it has chosen from a stack.
struct ExpertsArgs {
    const float* x;  // [num_rows, num_inputs] if `one_input`, and else [num_rows, top_k, num_inputs]
    Int num_rows, top_k, one_input, num_inputs;
    const Int* chosen;  // [num_rows, top_k]; an expert outside the stack gives zeros
    Int chosen_stride, first_expert, num_experts;
    const float* balance;  // optional: [num_inputs] if `one_input`, and else [num_experts, num_inputs]
    const char* packed;
    Int type;
    const float* bias;  // optional, [num_experts, packed columns]
    Int gated;
    const float* shares;  // optional, [num_rows, top_k]: a row's results are weighted and summed, in that order
    float* out;
    Int num_outputs;
    Int* num_touched;  // optional: the number of distinct experts is added to it
    Int num_threads;
};

// A strided tensor of float32, int64 or bool, or without `data` one number.
struct Operand {
    void* data;
    Int type;
    double value;
    Int strides[kMaxAxes];
};

// clang-format off
enum MapFunction : Int {
    kCopy, kPlus, kMinus, kTimes, kOver, kMinimum, kMaximum, kLess, kAtMost, kEqual, kWhere, kAbs, kExp, kSigmoid, kSilu,
    kTanh, kErf, kGelu, kGeluTanh, kSqrt, kRsqrt, kSoftplus, kExpm1, kLog, kLog1p, kCos, kSin, kPow,
};
// clang-format on

// An elementwise function, computed in float32.
struct MapArgs {
    Int function, num_inputs, sizes[kMaxAxes];
    Operand operands[4];  // the output, then the inputs
    Int num_threads;
};

enum AlongFunction : Int { kDot, kGreatest, kTopK, kGather, kScatter };

// A function along the last axis. `sizes` are the input's.
struct AlongArgs {
    Int function, out_length, sizes[kMaxAxes];
    Operand operands[3];  // the output, the input, and the other factor or the indices
    Int num_threads;
};

// One token's effect on a state. Buffer 0 is the sequence's own state, and the others last only for the call.
struct RecurrentStep {
    std::int32_t row;         // -1 repeats an earlier pass's step from the log, and gives no output
    std::int32_t log_row;     // -1 if the step is not logged
    std::int32_t source;      // the buffer with the parent's state
    std::int32_t target;      // the buffer for the new state, or -1
    std::int32_t saved_slot;  // the slot that then gets a copy of buffer 0, or -1
};

struct RecurrentSequence {
    std::int32_t slot, first_step, end_step, num_buffers;  // not counting buffer 0
};

// What a pass does to one recurrent layer. A slot holds all layers' states, and a row of the log all layers' entries.
struct RecurrentPlan {
    const RecurrentSequence* sequences;
    Int num_sequences;
    const RecurrentStep* steps;
    float* states;
    Int state_stride, state_offset;
    float* log;
    Int log_stride, log_offset;
};

struct ConvolveArgs {
    const float* x;
    Int row_stride, num_channels, width;
    const float* weights;  // [width, num_channels]
    const float* bias;     // optional
    RecurrentPlan plan;
    float* out;
    Int num_threads;
};

struct ScanArgs {
    const float *queries, *keys;  // [num_rows, num_key_heads, key_width]
    const float* values;          // [num_rows, num_heads, value_width]
    Int query_stride, key_stride, value_stride;
    const float* decays;  // [num_rows, num_heads, decay_width], which is 1 or key_width
    const float* rates;   // [num_rows, num_heads]
    Int num_heads, num_key_heads, key_width, value_width, decay_width;
    Int delta_rule;  // whether what the state already gives for the key is subtracted from the value
    RecurrentPlan plan;
    float* out;
    Int num_threads;
};

struct NormArgs {
    const float* x;
    Int num_rows, width;
    const float* gain;
    double eps;
    float* out;
    Int num_threads;
};

struct RopeAnglesArgs {
    const std::int32_t* positions;
    Int num_rows;
    const float* frequencies;
    Int num_frequencies;
    double factor;
    float* out;  // [num_rows, 2, num_frequencies]: cosines, then sines
};

// One layer of the cache: [num_kv_heads, num_pages, 2, kPageSize * width], width being head_dim rounded up to 16.
// Keys are stored [width, slot] and values [slot, width], so that neither product needs a sum across lanes.
// kv_cache.h has the layout of int8.
struct CacheLayer {
    void* data;
    Int type, num_kv_heads, head_dim;
    Int head_stride, page_stride, value_offset;  // of the first three axes, in elements
};

struct RopeAndStoreArgs {
    float* qkv;  // [num_rows, num_heads + 2 * num_kv_heads, head_dim]; the queries are rotated in place
    Int num_rows, num_heads;
    const float* angles;
    const float* query_gain;  // optional, with key_gain
    const float* key_gain;
    double eps;
    const std::int32_t* slots;
    CacheLayer cache;
    Int num_threads;
};

struct StoreArgs {
    const float* keys;  // [num_rows, num_kv_heads, head_dim], as are the values
    const float* values;
    Int num_rows, key_stride, value_stride;
    const std::int32_t* slots;
    CacheLayer cache;
    Int num_threads;
};

struct AttendArgs {
    const float* queries;
    Int row_stride, num_heads, num_sequences;
    const std::int32_t* row_starts;   // [num_sequences + 1]
    const std::int32_t* node_starts;  // likewise; a sequence's rows are the last of its nodes
    const std::int32_t* positions;    // [num_nodes]
    const std::int32_t* parents;      // [num_nodes], counted within the sequence
    const std::int32_t* floors;       // [num_sequences]: the first position that may be seen
    const std::int32_t* page_starts;
    const std::int32_t* pages;
    double scale;
    Int window;          // 0 sees everything
    Int both_ways;       // the nodes are a chain, and each sees all of it
    double cap;          // if not 0, a score becomes cap * tanh(score / cap)
    const float* sinks;  // optional, [num_heads]: a score that takes its share of the softmax and has no value
    CacheLayer cache;
    float* out;
    Int num_threads;
};

struct MoveSlotsArgs {
    const std::int32_t* moves;  // [num_moves, 2]: from, to; applied in order
    Int num_moves;
    CacheLayer cache;  // all layers, their heads counted together
    Int num_threads;
};

struct SampleArgs {
    const float* logits;
    Int vocab_size;
    double temperature;
    Int top_k;
    double top_p, min_p;
    Int key, position;
    Int* token;  // -1 if no logit is finite
};

struct TopTokensArgs {
    const float* logits;
    Int num_rows, vocab_size, count;
    std::int32_t* tokens;
    float* logprobs;
    float* normalizers;
    Int num_threads;
};

// Reads memory as fast as it can be read: the speed limit of plain decoding.
struct StreamArgs {
    const char* data;
    Int num_bytes;
    Int* checksums;  // [num_threads]
    Int num_threads;
};

struct Kernel {
    const char* name;
    std::size_t num_words;
    void (*run)(const void* words);
};

struct KernelSet {
    const Kernel* kernels;
    std::size_t size;
};

// Aligned memory that belongs to the calling thread and stays valid until its next call with the same `slot`.
void* scratch(int slot, std::size_t bytes);

}  // namespace outrider
