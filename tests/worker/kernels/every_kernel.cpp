// Runs every kernel that a NEON build uses on seeded inputs, and prints the results for cross_check.py.
#include <cstdio>
#include <random>

#include "attention/paged_attention.h"
#include "attention/rope.h"
#include "linear/linear.h"
#include "ops/activation.h"
#include "ops/causal_conv1d.h"
#include "ops/gated_delta_rule.h"
#include "ops/moe.h"
#include "ops/norm.h"
#include "ops/sampling.h"
#include "ops/selective_scan.h"

static ThreadPool pool(2);
static std::mt19937 generator;

// The seed depends only on the size, because compilers evaluate a call's arguments in different orders.
template <class T>
T* make_array(long size, auto make_element) {
    generator.seed(size);
    T* elements = new (std::align_val_t(CACHE_LINE_BYTES)) T[size];
    std::generate_n(elements, size, make_element);
    return elements;
}

template <class T>
T* zeros(long size) {
    return make_array<T>(size, [] { return T{}; });
}

// Exact in fp16.
float random_fp32() {
    return int(generator() % 255 - 127) / 64.0f;
}

Float16 random_fp16() {
    Float16 lanes[NUM_LANES];
    convert_to(lanes, broadcast(random_fp32()));
    return lanes[0];
}

float* random_floats(long size) {
    return make_array<float>(size, random_fp32);
}

Rows random_rows(long num_rows, long width) {
    return {.data = random_floats(num_rows * width), .stride = width};
}

// One sequence from position 0 on, whose blocks are in order.
Batch prefill_batch(long num_tokens) {
    int32_t* ascending = make_array<int32_t>(num_tokens, [next = 0]() mutable { return next++; });
    return {
        .num_tokens = num_tokens,
        .slots = zeros<int32_t>(num_tokens),
        .positions = ascending,
        .rope_offsets = zeros<int32_t>(num_tokens),
        .state_slots = zeros<int32_t>(num_tokens),
        .token_ids = ascending,
        .block_tables = ascending,
        .slot_stride = 0,
    };
}

void print(const char* name, Rows x, long num_rows) {
    std::printf("%s", name);
    for (long i = 0; i < num_rows * x.stride; i++) {
        std::printf(" %.9g", x.data[i]);
    }
    std::puts("");
}

constexpr long NUM_MATRICES = 2;
constexpr long OUT_FEATURES = 128;
constexpr long IN_FEATURES = 700;

void run_matrix_kernels(const char* name, const auto& stack, const UnpackedWeight& source) {
    for (long matrix_index = 0; matrix_index < NUM_MATRICES; matrix_index++) {
        pack_weight(pool, source, stack.select(matrix_index));
    }
    for (long num_rows : {1, 2, 3, 5, 19}) {
        Rows out = random_rows(num_rows, OUT_FEATURES);
        linear(pool, random_rows(num_rows, IN_FEATURES), num_rows, stack, out);
        print(name, out, num_rows);
    }

    constexpr long NUM_TOKENS = 2;
    constexpr long TOP_K = 2;
    int32_t matrix_indices[NUM_TOKENS * TOP_K] = {1, -1, 0, 1};
    Rows out = random_rows(NUM_TOKENS * TOP_K, OUT_FEATURES);
    grouped_linear(pool, random_rows(NUM_TOKENS, IN_FEATURES), TOP_K, matrix_indices, NUM_TOKENS * TOP_K, stack, out);
    print(name, out, NUM_TOKENS * TOP_K);

    int32_t token_ids[NUM_TOKENS] = {3, 77};
    Rows embeddings = random_rows(NUM_TOKENS, IN_FEATURES);
    embed(pool, token_ids, NUM_TOKENS, stack, /*first_index=*/0, /*end_index=*/OUT_FEATURES, /*scale=*/2, embeddings);
    print(name, embeddings, NUM_TOKENS);
}

void run_fp32() {
    Fp32Weight stack{
        .panels = zeros<float>(NUM_MATRICES * OUT_FEATURES * IN_FEATURES),
        .bias = random_floats(OUT_FEATURES),
        .out_features = OUT_FEATURES,
        .in_features = IN_FEATURES,
    };
    float* weights = random_floats(OUT_FEATURES * IN_FEATURES);
    run_matrix_kernels("linear-fp32", stack, {.data = weights, .out_features = OUT_FEATURES});
}

void run_int12() {
    Int12Weight stack{
        .data = zeros<char>(NUM_MATRICES * OUT_FEATURES * IN_FEATURES * 2),
        .bias = random_floats(OUT_FEATURES),
        .out_features = OUT_FEATURES,
        .in_features = IN_FEATURES,
    };
    Float16* weights = make_array<Float16>(OUT_FEATURES * IN_FEATURES, random_fp16);
    run_matrix_kernels("linear-int12", stack, {.data = weights, .out_features = OUT_FEATURES});
}

constexpr long GROUP_SIZE = 32;
constexpr Columns COLUMNS{.count = round_up(IN_FEATURES, GROUP_SIZE), .in_features = IN_FEATURES};
constexpr long NUM_CODES = OUT_FEATURES * COLUMNS.count;

uint8_t* random_codes(uint8_t mask) {
    return make_array<uint8_t>(NUM_CODES, [&] { return generator() & mask; });
}

void run_quantized(const char* name, CodeType code_type, int code_bits) {
    QuantizedFormat format{
        .code_type = code_type,
        .scale_type = ScaleType::FP16,
        .offset_type = OffsetType::ZERO,
        .group_size = GROUP_SIZE,
        .codebook = random_codes(code_type == CodeType::WIDE_CODEBOOK ? 0xff : 0x1f),
        .value_unit = 1,
    };
    QuantizedWeight stack{nullptr, nullptr, OUT_FEATURES, IN_FEATURES, COLUMNS, format};
    stack.data = zeros<char>(NUM_MATRICES * OUT_FEATURES * stack.row_bytes());
    Float16* params = make_array<Float16>(NUM_CODES / GROUP_SIZE, random_fp16);
    uint8_t* codes = random_codes((1 << code_bits) - 1);
    run_matrix_kernels(name, stack, {.data = codes, .scales = params, .offsets = params, .out_features = OUT_FEATURES});
}

void run_fp8() {
    constexpr uint8_t WITHOUT_NANS = 0xf7;
    Fp8Weight stack{nullptr, nullptr, OUT_FEATURES, IN_FEATURES, COLUMNS, GROUP_SIZE};
    stack.data = zeros<char>(NUM_MATRICES * OUT_FEATURES * stack.row_bytes());
    float* scales = random_floats(NUM_CODES / GROUP_SIZE);
    UnpackedWeight source{.data = random_codes(WITHOUT_NANS), .scales = scales, .out_features = OUT_FEATURES};
    run_matrix_kernels("linear-fp8", stack, source);
}

template <class Element>
void run_attention(const char* name, AttentionParams params) {
    constexpr long NUM_TOKENS = 280;  // more than one split
    constexpr long NUM_HEADS = 3;
    constexpr long HEAD_DIM = 40;
    constexpr long ROTARY_DIM = 36;
    constexpr long NUM_POSITIONS = round_up(NUM_TOKENS, BLOCK_SIZE);
    constexpr long CACHE_SIZE = NUM_POSITIONS * round_up(HEAD_DIM, PANEL_WIDTH);
    KVCache<Element> cache{
        .keys = zeros<Element>(CACHE_SIZE),
        .values = zeros<Element>(CACHE_SIZE),
        .scales = random_floats(2 * NUM_POSITIONS),
        .num_heads = NUM_HEADS,
        .num_kv_heads = 1,
        .head_dim = HEAD_DIM,
    };
    RopeParams rope{
        .cos_sin_cache = random_floats(NUM_TOKENS * ROTARY_DIM),
        .rotary_dim = ROTARY_DIM,
        .q_norm_weight = random_floats(HEAD_DIM),
        .k_norm_weight = nullptr,
        .epsilon = 1e-6,
    };
    Batch batch = prefill_batch(NUM_TOKENS);
    Rows qkv = random_rows(NUM_TOKENS, (NUM_HEADS + 2) * HEAD_DIM);
    Rows out = random_rows(NUM_TOKENS, NUM_HEADS * HEAD_DIM);
    rope_and_cache(pool, batch, qkv, /*has_kv=*/true, rope, cache);
    PagedAttention(batch, qkv, cache, params, out).run(pool);
    print(name, out, NUM_TOKENS);
}

// The shape of the remaining kernels' outputs. The width is no multiple of a vector's.
constexpr long NUM_ROWS = 9;
constexpr long WIDTH = 45;

void run_norm(const float* bias) {
    NormParams params{.weight = random_floats(WIDTH), .bias = bias, .epsilon = 1e-5};
    Rows out = random_rows(NUM_ROWS, WIDTH);
    norm(pool, random_rows(NUM_ROWS, WIDTH), random_rows(NUM_ROWS, WIDTH + 1), NUM_ROWS, WIDTH, params, out);
    print("norm", out, NUM_ROWS);
}

void run_activations() {
    using enum Activation;
    Rows x = random_rows(NUM_ROWS, WIDTH + 1);
    Rows factor = random_rows(NUM_ROWS, WIDTH + 2);
    Rows out = random_rows(NUM_ROWS, WIDTH);
    for (Activation activation : {IDENTITY, SILU, SIGMOID, RELU, GELU, GELU_TANH, SWIGLU_OAI}) {
        activate(pool, x, factor, NUM_ROWS, WIDTH, activation, out);
        print("activate", out, NUM_ROWS);
    }
}

void run_causal_conv1d() {
    constexpr long KERNEL_SIZE = 3;
    Conv1dParams params{
        .weight = random_floats(KERNEL_SIZE * WIDTH),
        .bias = nullptr,
        .kernel_size = KERNEL_SIZE,
        .num_channels = WIDTH,
        .states = random_floats((KERNEL_SIZE - 1) * WIDTH),
    };
    Rows out = random_rows(NUM_ROWS, WIDTH);
    causal_conv1d(pool, prefill_batch(NUM_ROWS), random_rows(NUM_ROWS, WIDTH), params, out);
    print("causal_conv1d", out, NUM_ROWS);
}

void run_gated_delta_rule() {
    constexpr long KEY_DIM = 20;
    float decay_rate = 0.5;
    float dt_bias = 0.5;
    DeltaNetParams params{
        .decay_rates = &decay_rate,
        .dt_bias = &dt_bias,
        .num_key_heads = 1,
        .num_value_heads = 1,
        .key_dim = KEY_DIM,
        .value_dim = WIDTH,
        .states = random_floats(KEY_DIM * WIDTH),
    };
    Rows qkv = random_rows(NUM_ROWS, 2 * KEY_DIM + WIDTH);
    Rows gates = random_rows(NUM_ROWS, 2);
    Rows out = random_rows(NUM_ROWS, WIDTH);
    gated_delta_rule(pool, prefill_batch(NUM_ROWS), qkv, gates, params, out);
    print("gated_delta_rule", out, NUM_ROWS);
}

void run_selective_scan() {
    constexpr long STATE_DIM = 20;
    float half = 0.5;
    ScanParams params{
        .decay_rates = &half,
        .dt_bias = &half,
        .skip = &half,
        .num_heads = 1,
        .state_dim = STATE_DIM,
        .head_dim = WIDTH,
        .states = random_floats(STATE_DIM * WIDTH),
    };
    Rows xbc = random_rows(NUM_ROWS, WIDTH + 2 * STATE_DIM);
    Rows dt = random_rows(NUM_ROWS, 1);
    Rows out = random_rows(NUM_ROWS, WIDTH);
    selective_scan(pool, prefill_batch(NUM_ROWS), xbc, dt, params, out);
    print("selective_scan", out, NUM_ROWS);
}

void run_moe() {
    constexpr long NUM_EXPERTS = 45;
    constexpr long TOP_K = 2;
    int32_t topk_ids[NUM_ROWS * TOP_K];
    float topk_weights[NUM_ROWS * TOP_K];
    Rows logits = random_rows(NUM_ROWS, NUM_EXPERTS);
    Rows out = random_rows(NUM_ROWS, WIDTH);
    RoutingParams routing{
        .num_experts = NUM_EXPERTS, .top_k = TOP_K, .renormalize = true, .num_groups = 5, .top_k_groups = 2};
    select_experts(pool, logits, NUM_ROWS, routing, topk_ids, topk_weights);
    moe_combine(pool, random_rows(NUM_ROWS * TOP_K, WIDTH), topk_weights, NUM_ROWS, TOP_K, WIDTH, out);
    add(pool, out, random_rows(NUM_ROWS, WIDTH), NUM_ROWS, WIDTH, /*update_scale=*/0.5, /*sum_scale=*/2);
    print("moe", out, NUM_ROWS);
}

void run_apply_token_bitmask() {
    uint32_t bitmask[] = {0x9abcdef1, 0x1234};
    int64_t row_indices[] = {0};
    Rows logits = random_rows(1, WIDTH);
    apply_token_bitmask(pool, logits, row_indices, std::size(row_indices), WIDTH, bitmask, std::size(bitmask));
    for (long token = 0; token < WIDTH; token++) {
        logits[0][token] = std::isinf(logits[0][token]);
    }
    print("apply_token_bitmask", logits, 1);
}

void run_sample() {
    constexpr long VOCAB_SIZE = 1001;
    SamplingParams params[] = {
        {.temperature = 0, .top_p = 1},
        {.temperature = 1, .top_p = 1, .uniform = 0.3},
        {.temperature = 0.7, .top_k = 40, .top_p = 1, .uniform = 0.6},
        {.temperature = 0.2, .top_p = 0.8, .min_p = 0.1, .uniform = 0.9},
    };
    constexpr long NUM_SEQS = std::size(params);
    int32_t token_ids[NUM_SEQS];
    sample(pool, random_rows(NUM_SEQS, VOCAB_SIZE), NUM_SEQS, VOCAB_SIZE, params, token_ids);
    std::printf("sample");
    for (int32_t token_id : token_ids) {
        std::printf(" %d", token_id);
    }
    std::puts("");
}

int main() {
    run_fp32();
    run_int12();
    run_quantized("linear-int3", CodeType::INT3, 3);
    run_quantized("linear-int4", CodeType::INT4, 4);
    run_quantized("linear-int6", CodeType::INT6, 6);
    run_quantized("linear-int8", CodeType::INT8, 8);
    run_quantized("linear-narrow-codebook", CodeType::NARROW_CODEBOOK, 4);
    run_quantized("linear-wide-codebook", CodeType::WIDE_CODEBOOK, 4);
    run_fp8();
    run_attention<Float16>("attention-fp16", {.scale = 0.1, .sliding_window = 1000});
    run_attention<int16_t>("attention-int16", {.scale = 0.1, .sliding_window = 1000});
    run_attention<int8_t>("attention-int8", {.scale = 0.1, .sliding_window = 70, .softcap = 2});
    run_attention<Float8>("attention-fp8", {.scale = 0.1, .sliding_window = 9});
    run_norm(/*bias=*/nullptr);
    run_norm(/*bias=*/random_floats(WIDTH));
    run_activations();
    run_causal_conv1d();
    run_gated_delta_rule();
    run_selective_scan();
    run_moe();
    run_apply_token_bitmask();
    run_sample();
}
