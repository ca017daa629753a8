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

Rows as_rows(Numbers<2> n) { return {at(n[0]), n[1]}; }

Batch as_batch(Numbers<7> n) {
    auto ints = [&](int index) { return at<int32_t>(n[index]); };
    return {n[0], ints(1), ints(2), ints(3), ints(4), ints(5), n[6]};
}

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

    template <class Kernel>
    void submit(const Kernel& kernel) {
        if (recording) return recording->kernels.push_back(kernel);
        nb::gil_scoped_release released;
        kernel(pool);
    }

    Pool pool;
    Recording* recording = nullptr;
};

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

}  // namespace

#define DEFINE_MODULE(name, variable) NB_MODULE(name, variable)
DEFINE_MODULE(MODULE_NAME, module) {
    module.attr("PANEL") = PANEL;
    module.attr("PIECE_COLUMNS") = PIECE_COLUMNS;
    module.attr("SLAB_DEPTH") = Compact::DEPTH;
    module.def("best_instruction_set", best_instruction_set);
    nb::class_<Recording>(module, "Recording").def(nb::init<>());
    nb::class_<Engine>(module, "Engine")
        .def(nb::init<int>())
        .def("record", [](Engine& engine, Recording* recording) { engine.recording = recording; },
             nb::arg("recording").none())
        .def("replay", [](Engine& engine, const Recording& recording) {
            nb::gil_scoped_release released;
            for (auto& kernel : recording.kernels) kernel(engine.pool);
        })
        .def("survey", [](Engine& engine, Numbers<4> from, Numbers<8> packed, long choice) {
            engine.submit([=](Pool& pool) { survey(pool, as_source(from), as_compact(packed)[choice]); });
        })
        .def("pack", [](Engine& engine, Numbers<4> from, Numbers<8> packed, long choice) {
            with_matrix(packed, [&](auto stack) {
                engine.submit([=](Pool& pool) { pack(pool, as_source(from), stack[choice]); });
            });
        })
        .def("tokens", [](Engine& engine, Numbers<7> numbers, Address out) {
            engine.submit([=, batch = as_batch(numbers)](Pool&) {
                for (long row = 0; row < batch.rows; row++) at<int32_t>(out)[row] = batch.token(row);
            });
        })
        .def("embed", [](Engine& engine, Address indices, long rows, Numbers<8> packed, long first, long end, float scale,
                         Numbers<2> out) {
            with_matrix(packed, [&](auto matrix) {
                engine.submit([=](Pool& pool) {
                    embed(pool, at<int32_t>(indices), rows, matrix, first, end, scale, as_rows(out));
                });
            });
        })
        .def("linear", [](Engine& engine, Numbers<2> x, long rows, Numbers<8> packed, Numbers<2> out) {
            with_matrix(packed, [&](auto matrix) {
                engine.submit([=](Pool& pool) { linear(pool, as_rows(x), rows, matrix, as_rows(out)); });
            });
        })
        .def("linear_by_choice", [](Engine& engine, Numbers<2> x, long uses, Address choices, long rows, Numbers<8> packed,
                                    Numbers<2> out) {
            with_matrix(packed, [&](auto stack) {
                engine.submit([=](Pool& pool) {
                    linear_by_choice(pool, as_rows(x), uses, at<int32_t>(choices), rows, stack, as_rows(out));
                });
            });
        })
        .def("route", [](Engine& engine, Numbers<2> logits, long rows, long experts, long count, bool normalize,
                         Address choices, Address weights) {
            engine.submit([=](Pool& pool) {
                route(pool, as_rows(logits), rows, experts, count, normalize, at<int32_t>(choices), at(weights));
            });
        })
        .def("blend", [](Engine& engine, Numbers<2> x, Address weights, long rows, long width, long count, Numbers<2> out) {
            engine.submit([=](Pool& pool) { blend(pool, as_rows(x), at(weights), rows, count, width, as_rows(out)); });
        })
        .def("add", [](Engine& engine, Numbers<2> x, Numbers<2> update, long rows, long width) {
            engine.submit([=](Pool& pool) { add(pool, as_rows(x), as_rows(update), rows, width); });
        })
        .def("norm", [](Engine& engine, Numbers<2> residual, Numbers<2> update, long rows, long width, Address weight,
                        Address bias, float epsilon, Numbers<2> out) {
            engine.submit([=](Pool& pool) {
                norm(pool, as_rows(residual), as_rows(update), rows, width, {at(weight), at(bias), epsilon}, as_rows(out));
            });
        })
        .def("activate", [](Engine& engine, Numbers<2> x, Numbers<2> factor, long rows, long width, int kind, Numbers<2> out) {
            engine.submit([=](Pool& pool) {
                activate(pool, as_rows(x), as_rows(factor), rows, width, Activation(kind), as_rows(out));
            });
        })
        .def("rotate_and_store", [](Engine& engine, Numbers<7> batch, Numbers<2> qkv, Numbers<2> angles,
                                    Address query_scale, Address key_scale, float epsilon, Numbers<7> memory) {
            Rotation rotation{at(angles[0]), angles[1], at(query_scale), at(key_scale), epsilon};
            with_cache(memory, [&](auto cache) {
                engine.submit([=](Pool& pool) { rotate_and_store(pool, as_batch(batch), as_rows(qkv), rotation, cache); });
            });
        })
        .def("attend", [](Engine& engine, Numbers<7> batch, Numbers<2> qkv, Numbers<7> memory, float scale, long window,
                          float softcap, Numbers<2> out) {
            with_cache(memory, [&](auto cache) {
                Attention attention(as_batch(batch), as_rows(qkv), cache, {scale, window, softcap}, as_rows(out));
                engine.submit([=](Pool& pool) { attention.run(pool); });
            });
        })
        .def("convolve", [](Engine& engine, Numbers<7> batch, Numbers<2> x, Numbers<5> n, Numbers<2> out) {
            Convolution layer{at(n[0]), at(n[1]), n[2], n[3], at(n[4])};
            engine.submit([=](Pool& pool) { convolve(pool, as_batch(batch), as_rows(x), layer, as_rows(out)); });
        })
        .def("recur", [](Engine& engine, Numbers<7> batch, Numbers<2> qkv, Numbers<2> gates, Numbers<7> n, Numbers<2> out) {
            Delta layer{at(n[0]), at(n[1]), n[2], n[3], n[4], n[5], at(n[6])};
            engine.submit([=](Pool& pool) { recur(pool, as_batch(batch), as_rows(qkv), as_rows(gates), layer, as_rows(out)); });
        })
        .def("restrict", [](Engine& engine, Numbers<2> logits, Address rows, long count, long vocabulary,
                            Numbers<2> allowed) {
            engine.submit([=](Pool& pool) {
                pool.run(count, [&](long i) {
                    float* row = as_rows(logits)[at<int64_t>(rows)[i]];
                    restrict_row(row, vocabulary, at<uint32_t>(allowed[0] + i * allowed[1]));
                });
            });
        })
        .def("sample", [](Engine& engine, Numbers<2> logits, long rows, long vocabulary, Address draws, Address out) {
            engine.submit([=](Pool& pool) {
                sample(pool, as_rows(logits), rows, vocabulary, at<Draw>(draws), at<int32_t>(out));
            });
        });
}
