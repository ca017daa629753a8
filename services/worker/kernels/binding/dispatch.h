// The entry points of the kernels that are templates over a storage type, which Python names at run time.
#pragma once

#include "attention/paged_attention.h"
#include "attention/rope.h"
#include "linear/linear.h"

enum class WeightType { FP32, INT12, QUANTIZED, FP8 };

// A packed matrix, or a stack of them. The struct of each format in linear/ says what its fields hold.
struct MatrixArgs {
    WeightType type;
    char* weight;
    float* bias;
    long out_features;  // padded to a multiple of BLOCK_N
    long in_features;

    // For QUANTIZED and FP8. The latter reads only the format's group size.
    long num_columns;
    const int32_t* input_perm;
    QuantizedFormat format;

    // Calls `body` with the struct of this matrix's format.
    void visit(const auto& body) const {
        Columns columns{num_columns, in_features, input_perm};
        switch (type) {
            case WeightType::FP32:
                return body(Fp32Weight{reinterpret_cast<float*>(weight), bias, out_features, in_features});
            case WeightType::INT12:
                return body(Int12Weight{weight, bias, out_features, in_features});
            case WeightType::QUANTIZED:
                return body(QuantizedWeight{weight, bias, out_features, in_features, columns, format});
            case WeightType::FP8:
                return body(Fp8Weight{weight, bias, out_features, in_features, columns, format.group_size});
        }
    }
};

enum class KVCacheType { FP16, INT16, INT8, FP8 };

// One layer's KV cache. KVCache says what the fields hold.
struct KVCacheArgs {
    KVCacheType type;
    void* keys;
    void* values;
    float* scales;
    long num_heads;
    long num_kv_heads;
    long head_dim;

    template <class Element>
    KVCache<Element> as() const {
        return {static_cast<Element*>(keys), static_cast<Element*>(values), scales, num_heads, num_kv_heads, head_dim};
    }

    // Calls `body` with the KVCache of this cache's type.
    void visit(const auto& body) const {
        switch (type) {
            case KVCacheType::FP16:
                return body(as<Float16>());
            case KVCacheType::INT16:
                return body(as<int16_t>());
            case KVCacheType::INT8:
                return body(as<int8_t>());
            case KVCacheType::FP8:
                return body(as<Float8>());
        }
    }
};

namespace dispatch {

inline long row_bytes(MatrixArgs matrix) {
    long num_bytes = 0;
    matrix.visit([&](auto typed) { num_bytes = typed.row_bytes(); });
    return num_bytes;
}

inline void pack_weight(ThreadPool& pool, UnpackedWeight source, MatrixArgs stack, long matrix_index) {
    stack.visit([&](auto typed) { ::pack_weight(pool, source, typed.select(matrix_index)); });
}

inline void embed(ThreadPool& pool, const int32_t* indices, long num_rows, MatrixArgs matrix, long first_index,
                  long end_index, float scale, Rows out) {
    matrix.visit([&](auto typed) { ::embed(pool, indices, num_rows, typed, first_index, end_index, scale, out); });
}

inline void linear(ThreadPool& pool, Rows x, long num_rows, MatrixArgs matrix, Rows out) {
    matrix.visit([&](auto typed) { ::linear(pool, x, num_rows, typed, out); });
}

inline void grouped_linear(ThreadPool& pool, Rows x, long top_k, const int32_t* matrix_indices, long num_rows,
                           MatrixArgs stack, Rows out) {
    stack.visit([&](auto typed) { ::grouped_linear(pool, x, top_k, matrix_indices, num_rows, typed, out); });
}

inline void rope_and_cache(ThreadPool& pool, Batch batch, Rows qkv, bool has_kv, RopeParams rope, KVCacheArgs cache) {
    cache.visit([&](auto typed) { ::rope_and_cache(pool, batch, qkv, has_kv, rope, typed); });
}

inline void paged_attention(ThreadPool& pool, Batch batch, Rows qkv, KVCacheArgs cache, AttentionParams params,
                            Rows out) {
    cache.visit([&](auto typed) { PagedAttention(batch, qkv, typed, params, out).run(pool); });
}

}  // namespace dispatch
