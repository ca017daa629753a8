// The columns of a quantized matrix, which are its inputs, padded to whole groups and perhaps reordered.
#pragma once

#include "linear/matrix.h"

struct Columns {
    long count;
    long in_features;
    const int32_t* input_perm;  // [matrix][count], or null where the columns are in the order of the inputs

    Columns select(long matrix_index) const {
        return {count, in_features, input_perm ? input_perm + matrix_index * count : nullptr};
    }

    // The input that a column multiplies, or -1 for padding.
    long input_index(long column) const {
        if (input_perm && column < count) return input_perm[column];
        return column < in_features ? column : -1;
    }

    // The inputs of `size` columns from `first` on: a part of `x` if they stand there in order, and else `buffer`.
    const float* gather(const float* x, long first, long size, float* buffer) const {
        if (!input_perm && first + size <= in_features) return x + first;
        for (long k = 0; k < size; k++) {
            long input = input_index(first + k);
            buffer[k] = input < 0 ? 0 : x[input];
        }
        return buffer;
    }
};
