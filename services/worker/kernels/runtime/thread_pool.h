// The work-stealing thread pool that runs a kernel's tasks.
//
// A loop ends when its tasks are done, and does not wait for every thread as an OpenMP barrier would. The other
// services share these cores, so a thread that has been descheduled must delay no more than the task that it holds.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/memory.h"

class ThreadPool {
public:
    // The calling thread is thread 0, and counts towards `num_threads`.
    explicit ThreadPool(int num_threads) : queues(num_threads) {
        for (int thread = 1; thread < num_threads; thread++) {
            workers.emplace_back([this, thread] { worker_loop(thread); });
        }
    }

    ~ThreadPool() {
        is_stopping = true;
        wake_workers();
        for (auto& worker : workers) {
            worker.join();
        }
    }

    long num_threads() const { return queues.size(); }

    // While this is set, each loop that the threads share appends its number of tasks.
    std::optional<std::vector<long>> task_counts;

    // Calls `body(task)` once for each task below `num_tasks`. Only one thread may call this at a time.
    template <class Body>
    void parallel_for(long num_tasks, const Body& body) {
        if (num_tasks <= 1 || workers.empty()) {
            for (long task = 0; task < num_tasks; task++) {
                body(task);
            }
            return;
        }
        if (task_counts) task_counts->push_back(num_tasks);
        current_body = &body;
        call_body = [](const void* erased_body, long task) { (*static_cast<const Body*>(erased_body))(task); };
        num_unfinished.store(num_tasks, std::memory_order_relaxed);
        for (long thread = 0; thread < num_threads(); thread++) {
            uint32_t begin = num_tasks * thread / num_threads();
            uint32_t end = num_tasks * (thread + 1) / num_threads();
            queues[thread].tasks.store({begin, end}, std::memory_order_release);
        }
        wake_workers();
        run_tasks(0);
        for (int num_spins = 1; num_unfinished.load(std::memory_order_acquire) != 0; num_spins++) {
            spin_once(num_spins);
        }
    }

private:
    struct alignas(8) TaskRange {
        uint32_t begin;
        uint32_t end;
    };

    struct alignas(CACHE_LINE_BYTES) TaskQueue {
        std::atomic<TaskRange> tasks;
    };

    static constexpr auto SPIN_DURATION = std::chrono::milliseconds(2);  // longer than the gap between two steps
    static constexpr int SPINS_PER_YIELD = 256;

    static void spin_once(int num_spins) {
        if (num_spins % SPINS_PER_YIELD == 0) return std::this_thread::yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }

    void wake_workers() {
        generation++;
        if (num_sleeping != 0) generation.notify_all();
    }

    // A thread empties its queue from the front, which keeps its reads of memory sequential, and then steals from the
    // back of the other queues. `current_body` is read only after a task is claimed, and is valid then, because a loop
    // cannot end while one of its tasks is unfinished.
    void run_tasks(long thread) {
        for (long offset = 0; offset < num_threads(); offset++) {
            long num_finished = 0;
            bool is_stealing = offset != 0;
            auto& queue = queues[(thread + offset) % num_threads()].tasks;
            TaskRange tasks = queue.load();
            while (tasks.begin < tasks.end) {
                TaskRange rest =
                    is_stealing ? TaskRange{tasks.begin, tasks.end - 1} : TaskRange{tasks.begin + 1, tasks.end};
                if (!queue.compare_exchange_weak(tasks, rest)) continue;
                call_body(current_body, is_stealing ? rest.end : tasks.begin);
                num_finished++;
                tasks = rest;
            }
            // Reported for each queue, so that the loop's end does not wait for a search through the empty ones.
            if (num_finished != 0) num_unfinished.fetch_sub(num_finished, std::memory_order_release);
        }
    }

    // Spins for SPIN_DURATION, and then sleeps.
    void wait_for_next_generation(uint32_t seen_generation) {
        auto spin_deadline = std::chrono::steady_clock::now() + SPIN_DURATION;
        for (int num_spins = 1; generation == seen_generation; num_spins++) {
            spin_once(num_spins);
            bool should_sleep = num_spins % SPINS_PER_YIELD == 0 && std::chrono::steady_clock::now() >= spin_deadline;
            if (should_sleep) {
                num_sleeping++;
                generation.wait(seen_generation);
                num_sleeping--;
            }
        }
    }

    void worker_loop(long thread) {
        uint32_t seen_generation = 0;
        while (!is_stopping) {
            wait_for_next_generation(seen_generation);
            seen_generation = generation;
            run_tasks(thread);
        }
    }

    std::vector<TaskQueue> queues;  // one for each thread
    std::vector<std::thread> workers;
    const void* current_body = nullptr;
    void (*call_body)(const void* body, long task) = nullptr;
    alignas(CACHE_LINE_BYTES) std::atomic<long> num_unfinished = 0;
    alignas(CACHE_LINE_BYTES) std::atomic<uint32_t> generation = 0;  // counts the calls of wake_workers
    std::atomic<int> num_sleeping = 0;
    std::atomic<bool> is_stopping = false;
};

// Calls `body(row)` for each row, in tasks that are large enough to be worth another thread's time.
// `cost_per_row` is roughly the number of values that a row touches.
template <class Body>
void parallel_for_rows(ThreadPool& pool, long num_rows, long cost_per_row, const Body& body) {
    constexpr long MIN_TASK_COST = 4096;
    long rows_per_task = ceil_div(MIN_TASK_COST, cost_per_row);
    pool.parallel_for(ceil_div(num_rows, rows_per_task), [&](long task) {
        for (long row = task * rows_per_task; row < std::min(num_rows, (task + 1) * rows_per_task); row++) {
            body(row);
        }
    });
}
