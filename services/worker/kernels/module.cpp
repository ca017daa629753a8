// The kernels as Python sees them.
//
// Memory crosses as plain addresses, since converting a tensor takes longer than a small kernel runs. The only
// caller, tokenbus_worker.backends.cpu, owns that memory and answers for its shapes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>

#include <functional>
#include <utility>

#include "attention.h"
#include "linear.h"
#include "sample.h"

namespace nb = nanobind;

namespace {

using Address = uintptr_t;
template <size_t COUNT>
using Numbers = std::array<int64_t, COUNT>;

template <class T = float>
T* at(Address address) { return reinterpret_cast<T*>(address); }

Rows as_rows(Numbers<2> n) { return {at(n[0]), n[1]}; }
Cache as_cache(Numbers<5> n) { return {at<Half>(n[0]), at<Half>(n[1]), n[2], n[3], n[4]}; }

Batch as_batch(Numbers<8> n) {
    return {n[0], n[1], at<int32_t>(n[2]), at<int32_t>(n[3]), at<int32_t>(n[4]), at<int32_t>(n[5]), at<int32_t>(n[6]), n[7]};
}

template <class Work>
void with_matrix(Numbers<5> n, const Work& work) {
    switch (n[0]) {
        case 0: return work(Matrix<float>{at(n[1]), at(n[2]), n[3], n[4]});
        case 1: return work(Matrix<Half>{at<Half>(n[1]), at(n[2]), n[3], n[4]});
        default: return work(Matrix<BFloat>{at<BFloat>(n[1]), at(n[2]), n[3], n[4]});
    }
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

bool has_avx2() {
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // no CPU has these without F16C
#else
    return false;
#endif
}

}  // namespace

#define DEFINE_MODULE(name, variable) NB_MODULE(name, variable)
DEFINE_MODULE(MODULE_NAME, module) {
    module.attr("PANEL") = PANEL;
    module.attr("PIECE_COLUMNS") = PIECE_COLUMNS;
    module.def("has_avx2", has_avx2);
    nb::class_<Recording>(module, "Recording").def(nb::init<>());
    nb::class_<Engine>(module, "Engine")
        .def(nb::init<int>())
        .def("record", [](Engine& engine, Recording* recording) { engine.recording = recording; },
             nb::arg("recording").none())
        .def("replay", [](Engine& engine, const Recording& recording) {
            nb::gil_scoped_release released;
            for (auto& kernel : recording.kernels) kernel(engine.pool);
        })
        .def("pack", [](Engine& engine, Address rows, long outputs, Numbers<5> packed) {
            with_matrix(packed, [&](auto matrix) {
                engine.submit([=](Pool& pool) { pack(pool, at<void>(rows), outputs, matrix); });
            });
        })
        .def("embed", [](Engine& engine, Numbers<8> batch, Numbers<5> packed, long first, long end, Numbers<2> out) {
            with_matrix(packed, [&](auto matrix) {
                engine.submit([=](Pool& pool) { embed(pool, as_batch(batch), matrix, first, end, as_rows(out)); });
            });
        })
        .def("linear", [](Engine& engine, Numbers<2> x, long rows, Numbers<5> packed, Numbers<2> out) {
            with_matrix(packed, [&](auto matrix) {
                engine.submit([=](Pool& pool) { linear(pool, as_rows(x), rows, matrix, as_rows(out)); });
            });
        })
        .def("norm", [](Engine& engine, Numbers<2> residual, Numbers<2> update, long rows, long width, Address weight,
                        float epsilon, Numbers<2> out) {
            engine.submit([=](Pool& pool) {
                norm(pool, as_rows(residual), as_rows(update), rows, width, at(weight), epsilon, as_rows(out));
            });
        })
        .def("activate", [](Engine& engine, Numbers<2> x, long rows, long width, Numbers<2> out) {
            engine.submit([=](Pool& pool) { activate(pool, as_rows(x), rows, width, as_rows(out)); });
        })
        .def("rotate_and_store", [](Engine& engine, Numbers<8> batch, Numbers<2> qkv, Address angles,
                                    Address query_scale, Address key_scale, float epsilon, Numbers<5> cache) {
            Rotation rotation{at(angles), at(query_scale), at(key_scale), epsilon};
            engine.submit([=](Pool& pool) {
                rotate_and_store(pool, as_batch(batch), as_rows(qkv), rotation, as_cache(cache));
            });
        })
        .def("attend", [](Engine& engine, Numbers<8> batch, Numbers<2> qkv, Numbers<5> cache, float scale,
                          Numbers<2> out) {
            Attention attention(as_batch(batch), as_rows(qkv), as_cache(cache), scale, as_rows(out));
            engine.submit([=](Pool& pool) { attention.run(pool); });
        })
        .def("sample", [](Engine& engine, Numbers<2> logits, long rows, long vocabulary, Address draws, Address out) {
            engine.submit([=](Pool& pool) {
                sample(pool, as_rows(logits), rows, vocabulary, at<Draw>(draws), at<int32_t>(out));
            });
        });
}
