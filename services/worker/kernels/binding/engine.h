// Running kernels from Python, one by one or as a captured graph.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <utility>
#include <vector>

#include "runtime/thread_pool.h"

// A kernel with all its arguments but the thread pool.
using KernelCall = std::function<void(ThreadPool&)>;

// The CPU's counterpart of a CUDA graph: kernel calls that are replayed on the same memory.
struct Graph {
    std::vector<KernelCall> calls;
};

class Engine {
public:
    explicit Engine(int num_threads) : pool(num_threads) {}

    // Runs the call at once or, during a capture, only appends it to the graph.
    void launch(KernelCall call) {
        if (capturing) {
            capturing->calls.push_back(std::move(call));
            return;
        }
        nanobind::gil_scoped_release without_gil;
        call(pool);
    }

    // The caller keeps the graph alive until `end_capture`.
    void begin_capture(Graph& graph) { capturing = &graph; }

    void end_capture() { capturing = nullptr; }

    void replay(const Graph& graph) {
        nanobind::gil_scoped_release without_gil;
        for (const KernelCall& call : graph.calls) {
            call(pool);
        }
    }

    // Calls `work`, and returns the number of tasks in each loop that the threads shared meanwhile.
    std::vector<long> count_tasks(nanobind::callable work) {
        pool.task_counts.emplace();
        work();
        return *std::exchange(pool.task_counts, std::nullopt);
    }

private:
    ThreadPool pool;
    Graph* capturing = nullptr;
};
