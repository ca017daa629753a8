// The kernels as Python sees them.
//
// Memory crosses as plain addresses, since converting a tensor takes longer than a small kernel runs. The only
// caller, tokenbus_worker.backends.cpu, owns that memory and answers for its shapes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>

#include <functional>
#include <utility>

#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "recurrent.h"
#include "sample.h"

namespace nb = nanobind;

namespace {

using Address = uintptr_t;
template <size_t COUNT>
using Numbers = std::array<int64_t, COUNT>;

template <class T = float>
T* at(Address address) { return reinterpret_cast<T*>(address); }

// A kernel's argument as Python passes it, and its reading.
template <class T>
struct Wire {
    using Numeric = T;
    static T read(T value) { return value; }
};

template <class T>
struct Wire<T*> {
    using Numeric = Address;
    static T* read(Address address) { return at<T>(address); }
};

template <>
struct Wire<Rows> {
    using Numeric = Numbers<2>;
    static Rows read(Numeric n) { return {at(n[0]), n[1]}; }
};

template <>
struct Wire<Batch> {
    using Numeric = Numbers<7>;
    static Batch read(Numeric n) {
        auto ints = [&](int index) { return at<int32_t>(n[index]); };
        return {n[0], ints(1), ints(2), ints(3), ints(4), ints(5), n[6]};
    }
};

Compact as_compact(Numbers<8> n) {
    return {at<char>(n[1]), at(n[2]), n[3], n[4], at<Compact::Head>(n[5]), at<Compact::Patch>(n[6])};
}

Source as_source(Numbers<4> n) { return {at<void>(n[0]), at<void>(n[1]), at<void>(n[2]), n[3]}; }

// The first number is the type, as tokenbus_worker.backends.cpu.arguments counts them.
template <class Work>
void with_matrix(Numbers<8> n, const Work& work) {
    auto dense = [&]<class Weight>(Weight) { work(Dense<Weight>{at<Weight>(n[1]), at(n[2]), n[3], n[4]}); };
    auto coded = [&]<class Code>(Code) {
        work(Coded<Code>{at<char>(n[1]), at(n[2]), n[3], n[4], n[5], n[6], at<int32_t>(n[7])});
    };
    switch (n[0]) {
        case 0: return dense(float{});
        case 1: return dense(Half{});
        case 2: return dense(BFloat{});
        case 3: return coded(Integer<4>{});
        case 4: return coded(Integer<8>{});
        case 5: return coded(Float8{});
        default: return work(as_compact(n));
    }
}

template <class Work>
void with_cache(Numbers<7> n, const Work& work) {
    auto of = [&]<class Element>(Element) {
        work(Cache<Element>{at<Element>(n[1]), at<Element>(n[2]), at(n[3]), n[4], n[5], n[6]});
    };
    n[0] == 0 ? of(Half{}) : n[0] == 1 ? of(int8_t{}) : of(Fp8{});
}

struct Recording { std::vector<std::function<void(Pool&)>> kernels; };

// Runs each kernel at once or, while there is a recording, only adds it to that.
struct Engine {
    explicit Engine(int threads) : pool(threads) {}

    void submit(std::function<void(Pool&)> kernel) {
        if (recording) return recording->kernels.push_back(std::move(kernel));
        nb::gil_scoped_release released;
        kernel(pool);
    }

    Pool pool;
    Recording* recording = nullptr;
};

// Makes a kernel a method of Engine.
template <class... Arguments>
void offer(nb::class_<Engine>& engine, const char* name, void (*kernel)(Pool&, Arguments...)) {
    engine.def(name, [kernel](Engine& engine, typename Wire<Arguments>::Numeric... numbers) {
        engine.submit([=](Pool& pool) { kernel(pool, Wire<Arguments>::read(numbers)...); });
    });
}

// The fastest build that this CPU runs.
const char* best_instruction_set() {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "portable";  // with these comes F16C
    bool wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    return wide ? "avx512" : "avx2";
#elif defined(__aarch64__)
    return "neon";
#else
    return "portable";
#endif
}

// Compact weights are used only where they were measured to gain: with AVX-512 on Zen 5, which is the first of AMD's
// cores with VP2INTERSECT. On Zen 4 a lone stream ran a fifth slower with them than on AVX2 with whole weights.
bool compact_pays() {
#if defined(__AVX512F__)
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
#else
    return false;
#endif
}

}  // namespace

#define DEFINE_MODULE(name, variable) NB_MODULE(name, variable)
DEFINE_MODULE(MODULE_NAME, module) {
    module.attr("PANEL") = PANEL;
    module.attr("PIECE_COLUMNS") = PIECE_COLUMNS;
    module.attr("SLAB_DEPTH") = Compact::DEPTH;
    module.def("best_instruction_set", best_instruction_set);
    module.def("compact_pays", compact_pays);
    nb::class_<Recording>(module, "Recording").def(nb::init<>());
    nb::class_<Engine> engine(module, "Engine");
    engine.def(nb::init<int>());
    engine.def("record", [](Engine& engine, Recording* into) { engine.recording = into; }, nb::arg("into").none());
    engine.def("replay", [](Engine& engine, const Recording& recording) {
        nb::gil_scoped_release released;
        for (auto& kernel : recording.kernels) kernel(engine.pool);
    });

    offer(engine, "add", add);
    offer(engine, "route", route);
    offer(engine, "blend", blend);
    offer(engine, "restrict", restrict_rows);
    offer(engine, "sample", sample);
    offer(engine, "survey", +[](Pool& pool, Numbers<4> source, Numbers<8> packed, long choice) {
        survey(pool, as_source(source), as_compact(packed)[choice]);
    });
    offer(engine, "pack", +[](Pool& pool, Numbers<4> source, Numbers<8> packed, long choice) {
        with_matrix(packed, [&](auto stack) { pack(pool, as_source(source), stack[choice]); });
    });
    offer(engine, "tokens", +[](Pool&, Batch batch, int32_t* out) {
        for (long row = 0; row < batch.rows; row++) out[row] = batch.token(row);
    });
    offer(engine, "embed", +[](Pool& pool, int32_t* indices, long rows, Numbers<8> packed, long first, long end,
                               float scale, Rows out) {
        with_matrix(packed, [&](auto matrix) { embed(pool, indices, rows, matrix, first, end, scale, out); });
    });
    offer(engine, "linear", +[](Pool& pool, Rows x, long rows, Numbers<8> packed, Rows out) {
        with_matrix(packed, [&](auto matrix) { linear(pool, x, rows, matrix, out); });
    });
    offer(engine, "linear_by_choice", +[](Pool& pool, Rows x, long uses, int32_t* choices, long rows, Numbers<8> packed,
                                          Rows out) {
        with_matrix(packed, [&](auto stack) { linear_by_choice(pool, x, uses, choices, rows, stack, out); });
    });
    offer(engine, "norm", +[](Pool& pool, Rows residual, Rows update, long rows, long width, float* weight, float* bias,
                              float epsilon, Rows out) {
        norm(pool, residual, update, rows, width, {weight, bias, epsilon}, out);
    });
    offer(engine, "activate", +[](Pool& pool, Rows x, Rows factor, long rows, long width, int kind, Rows out) {
        activate(pool, x, factor, rows, width, Activation(kind), out);
    });
    offer(engine, "rotate_and_store", +[](Pool& pool, Batch batch, Rows qkv, Rows angles, float* query_scale,
                                          float* key_scale, float epsilon, Numbers<7> memory) {
        Rotation rotation{angles.data, angles.stride, query_scale, key_scale, epsilon};
        with_cache(memory, [&](auto cache) { rotate_and_store(pool, batch, qkv, rotation, cache); });
    });
    offer(engine, "attend", +[](Pool& pool, Batch batch, Rows qkv, Numbers<7> memory, float scale, long window,
                                float softcap, Rows out) {
        with_cache(memory, [&](auto cache) { Attention(batch, qkv, cache, {scale, window, softcap}, out).run(pool); });
    });
    offer(engine, "convolve", +[](Pool& pool, Batch batch, Rows x, Numbers<5> n, Rows out) {
        convolve(pool, batch, x, {at(n[0]), at(n[1]), n[2], n[3], at(n[4])}, out);
    });
    offer(engine, "recur", +[](Pool& pool, Batch batch, Rows qkv, Rows gates, Numbers<7> n, Rows out) {
        recur(pool, batch, qkv, gates, {at(n[0]), at(n[1]), n[2], n[3], n[4], n[5], at(n[6])}, out);
    });
}
