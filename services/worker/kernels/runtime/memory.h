// Views of activations, and the temporary memory of a thread.
#pragma once

#include <cstdint>
#include <vector>

constexpr int CACHE_LINE_BYTES = 64;

constexpr long ceil_div(long dividend, long divisor) {
    return (dividend + divisor - 1) / divisor;
}

constexpr long round_up(long value, long multiple) {
    return ceil_div(value, multiple) * multiple;
}

// A view of a row-major matrix of floats. An optional argument that is absent has null data.
struct Rows {
    float* data;
    long stride;

    float* operator[](long row) const { return data + row * stride; }
    Rows starting_at(long row, long column = 0) const { return {(*this)[row] + column, stride}; }
};

// `size` elements that begin at a cache line and belong to the calling thread. They stay valid until that thread's
// next call with the same `Tag` and `T`.
template <class Tag, class T = float>
T* thread_scratch(size_t size) {
    thread_local std::vector<T> buffer;
    if (buffer.size() < size + CACHE_LINE_BYTES) buffer.resize(size + CACHE_LINE_BYTES);
    size_t padding_bytes = -reinterpret_cast<uintptr_t>(buffer.data()) % CACHE_LINE_BYTES;
    return buffer.data() + padding_bytes / sizeof(T);
}
