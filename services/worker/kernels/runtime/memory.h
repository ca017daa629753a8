// Views of activations, and the temporary memory of a thread.
#pragma once

#include <cstdint>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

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

// Makes AddressSanitizer report any access to `buffer` outside the `size` elements from `first` on. In an ordinary
// build this does nothing.
template <class T>
void restrict_access(const std::vector<T>& buffer, const T* first, size_t size) {
#ifdef __SANITIZE_ADDRESS__
    ASAN_POISON_MEMORY_REGION(buffer.data(), buffer.capacity() * sizeof(T));
    ASAN_UNPOISON_MEMORY_REGION(first, size * sizeof(T));
#endif
}

// `size` elements that begin at a cache line and belong to the calling thread. They stay valid until that thread's
// next call with the same `Tag` and `T`.
template <class Tag, class T = float>
T* thread_scratch(size_t size) {
    thread_local std::vector<T> buffer;
    restrict_access(buffer, buffer.data(), buffer.capacity());  // growing the buffer reads all of it
    if (buffer.size() < size + CACHE_LINE_BYTES) buffer.resize(size + CACHE_LINE_BYTES);
    size_t padding_bytes = -reinterpret_cast<uintptr_t>(buffer.data()) % CACHE_LINE_BYTES;
    T* scratch = buffer.data() + padding_bytes / sizeof(T);
    restrict_access(buffer, scratch, size);
    return scratch;
}
