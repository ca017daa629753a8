// Runs every kernel that a NEON build uses on seeded inputs, and prints the results for cross_check.py.
#include <cstdio>
#include <random>

#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "recurrent.h"
#include "sample.h"

static Pool pool(2);
static std::mt19937 generator;

template <class T>
T* filled(long count, auto make) {
    generator.seed(count);  // compilers evaluate arguments in different orders
    T* values = new (std::align_val_t(64)) T[count];
    std::generate_n(values, count, make);
    return values;
}

float draw() { return int(generator() % 255 - 127) / 64.0f; }  // exact in every type
Rows noise(long rows, long width) { return {filled<float>(rows * width, draw), width}; }

Half half(float value) {
    Half lanes[WIDTH];
    narrow(splat(value), lanes);
    return lanes[0];
}

void print(const char* name, Rows x, long rows) {
    std::printf("%s", name);
    for (long i = 0; i < rows * x.stride; i++) std::printf(" %g", x.data[i]);
    std::puts("");
}

constexpr long OUTPUTS = 128, INPUTS = 700, COLUMNS = 704, GROUP = 32;

void multiply_by(const char* name, const auto& stack, auto source) {
    for (long choice : {0, 1}) pack(pool, source(), stack[choice]);
    for (long rows : {1, 2, 3, 5, 19}) {
        Rows out = noise(rows, OUTPUTS);
        linear(pool, noise(rows, INPUTS), rows, stack, out);
        print(name, out, rows);
    }
    int32_t choices[] = {1, -1, 0, 1}, tokens[] = {3, 77};
    Rows out = noise(4, OUTPUTS), embedded = noise(2, INPUTS);
    linear_by_choice(pool, noise(2, INPUTS), 2, choices, 4, stack, out);
    embed(pool, tokens, 2, stack, 0, OUTPUTS, 2, embedded);
    print(name, out, 4), print(name, embedded, 2);
}

template <class Weight>
void dense(const char* name, auto make) {
    Dense<Weight> stack{filled<Weight>(2 * OUTPUTS * INPUTS, make), noise(1, OUTPUTS).data, OUTPUTS, INPUTS};
    multiply_by(name, stack, [&] { return Source{filled<Weight>(OUTPUTS * INPUTS, make), nullptr, nullptr, OUTPUTS}; });
}

template <class Code>
void coded(const char* name, int mask) {
    constexpr long GROUPS = OUTPUTS * COLUMNS / GROUP;
    char* memory = filled<char>(4 * OUTPUTS * COLUMNS, [] { return 0; });
    multiply_by(name, Coded<Code>{memory, nullptr, OUTPUTS, INPUTS, COLUMNS, GROUP, nullptr}, [&] {
        void* halves = filled<Half>(GROUPS, [] { return half(draw()); });
        void* scales = IS_INTEGER<Code> ? halves : noise(1, GROUPS).data;
        return Source{filled<uint8_t>(OUTPUTS * COLUMNS, [&] { return generator() & mask; }), scales, halves, OUTPUTS};
    });
}

Batch one_sequence(int32_t rows) {
    auto counting = filled<int32_t>(rows, [next = 0]() mutable { return next++; });
    auto zeros = filled<int32_t>(rows, [] { return 0; });
    return {rows, zeros, counting, zeros, counting, counting, 0};
}

template <class Element>
void attend(const char* name, Focus focus) {
    constexpr long ROWS = 280, SIZE = 40, CELLS = 18 * 48 * BLOCK;
    auto memory = [] { return filled<Element>(CELLS, [] { return Element{}; }); };
    Cache<Element> cache{memory(), memory(), noise(18, 2 * BLOCK).data, 3, 1, SIZE};
    Rows qkv = noise(ROWS, 5 * SIZE), out = noise(ROWS, 3 * SIZE);
    Batch batch = one_sequence(ROWS);
    rotate_and_store(pool, batch, qkv, {noise(ROWS, 36).data, 36, noise(1, SIZE).data, nullptr, 1e-6}, cache);
    Attention(batch, qkv, cache, focus, out).run(pool);
    print(name, out, ROWS);
}

int main() {
    dense<float>("fp32", draw);
    dense<Half>("fp16", [] { return half(draw()); });
    dense<BFloat>("bf16", [] { return BFloat{uint16_t(std::bit_cast<uint32_t>(draw()) >> 16)}; });
    coded<Integer<4>>("int4", 0xf), coded<Integer<8>>("int8", 0xff), coded<Float8>("fp8", 0xf7);
    attend<Half>("attend", {0.1, 1000, 0}), attend<int8_t>("attend-int8", {0.1, 70, 2});
    attend<Fp8>("attend-fp8", {0.1, 9, 0});

    Rows out = noise(9, 45);
    for (float* bias : {(float*)nullptr, noise(1, 45).data})
        norm(pool, noise(9, 45), noise(9, 45), 9, 45, {noise(1, 45).data, bias, 1e-5}, out), print("norm", out, 9);
    for (int kind = IDENTITY; kind <= GELU_TANH; kind++)
        activate(pool, noise(9, 46), noise(9, 47), 9, 45, Activation(kind), out), print("activate", out, 9);
    convolve(pool, one_sequence(9), noise(9, 45), {noise(3, 45).data, nullptr, 3, 45, noise(2, 45).data}, out);
    print("convolve", out, 9);
    float rate = 0.5;
    recur(pool, one_sequence(9), noise(9, 85), noise(9, 2), {&rate, &rate, 1, 1, 20, 45, noise(20, 45).data}, out);
    print("recur", out, 9);
    int32_t choices[18];
    Rows weights = noise(1, 18);
    route(pool, noise(9, 45), 9, 45, 2, true, choices, weights.data);
    blend(pool, noise(18, 45), weights.data, 9, 2, 45, out);
    add(pool, out, noise(9, 45), 9, 45);
    print("blend", out, 9);

    uint32_t allowed[] = {0x9abcdef1, 0x1234};
    int64_t first = 0;
    restrict_rows(pool, out, &first, 1, 45, allowed, 2);
    for (long i = 0; i < 45; i++) out[0][i] = std::isinf(out[0][i]);
    print("restrict", out, 1);

    Draw draws[] = {{0, 0, 1, 0, 0}, {1, 0, 1, 0, 0.3}, {0.7, 40, 1, 0, 0.6}, {0.2, 0, 0.8, 0.1, 0.9}};
    int32_t tokens[4];
    sample(pool, noise(4, 1001), 4, 1001, draws, tokens);
    std::printf("sample %d %d %d %d\n", tokens[0], tokens[1], tokens[2], tokens[3]);
}
