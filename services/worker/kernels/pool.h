// The threads that share a kernel's pieces.
//
// A run ends when its pieces are done, not when every thread has turned up as at an OpenMP barrier. The other
// services share these cores, so a helper that has lost its core must cost no more than the piece that it holds.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

class Pool {
public:
    explicit Pool(int threads) : shares(threads) {
        for (int thread = 1; thread < threads; thread++) helpers.emplace_back([this, thread] { help(thread); });
    }

    ~Pool() {
        closing = true;
        announce();
        for (auto& helper : helpers) helper.join();
    }

    long size() const { return shares.size(); }

    // Calls `work(piece)` once for each piece. One caller at a time.
    template <class Work>
    void run(long pieces, const Work& work) {
        if (pieces <= 1 || helpers.empty()) {
            for (long piece = 0; piece < pieces; piece++) work(piece);
            return;
        }
        job = &work;
        call = [](const void* job, long piece) { (*static_cast<const Work*>(job))(piece); };
        unfinished.store(pieces, std::memory_order_relaxed);
        for (long thread = 0; thread < size(); thread++) {
            Range range{uint32_t(pieces * thread / size()), uint32_t(pieces * (thread + 1) / size())};
            shares[thread].range.store(range, std::memory_order_release);
        }
        announce();
        take_part(0);
        for (int spins = 0; unfinished.load(std::memory_order_acquire);) relax(++spins);
    }

private:
    struct alignas(8) Range { uint32_t begin, end; };
    struct alignas(64) Share { std::atomic<Range> range; };
    static constexpr auto AWAKE = std::chrono::milliseconds(2);  // spans the gap between two steps

    static void relax(int spins) {
        if (spins % 256 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }

    void announce() {
        runs++;
        if (sleepers) runs.notify_all();
    }

    // A thread walks its own share forwards, which keeps its reads in one stream, then the others' backwards.
    // `job` is read only after a piece is claimed, and the run cannot end while a piece is held.
    void take_part(long thread) {
        long finished = 0;
        for (long other = 0; other < size(); other++) {
            auto& share = shares[(thread + other) % size()].range;
            for (Range left = share.load(); left.begin < left.end;) {
                Range rest = other ? Range{left.begin, left.end - 1} : Range{left.begin + 1, left.end};
                if (!share.compare_exchange_weak(left, rest)) continue;
                call(job, other ? rest.end : left.begin);
                finished++;
                left = rest;
            }
        }
        if (finished) unfinished.fetch_sub(finished, std::memory_order_release);
    }

    void help(long thread) {
        for (uint32_t seen = 0; !closing;) {
            auto bedtime = std::chrono::steady_clock::now() + AWAKE;
            for (int spins = 1; runs == seen; spins++) {
                relax(spins);
                if (spins % 256 || std::chrono::steady_clock::now() < bedtime) continue;
                sleepers++;
                runs.wait(seen);
                sleepers--;
            }
            seen = runs;
            take_part(thread);
        }
    }

    std::vector<Share> shares;
    std::vector<std::thread> helpers;
    const void* job = nullptr;
    void (*call)(const void*, long) = nullptr;
    alignas(64) std::atomic<long> unfinished = 0;
    alignas(64) std::atomic<uint32_t> runs = 0;
    std::atomic<int> sleepers = 0;
    std::atomic<bool> closing = false;
};
