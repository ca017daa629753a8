// Filling a QuantizedWeight from row-major tensors, and reading one of its rows back.
#pragma once

#include "linear/quantized/weight.h"

// Copies one output's parameters for one chunk into their lane.
inline void pack_params(const UnpackedWeight& source, const QuantizedWeight& matrix, long n, long chunk) {
    const QuantizedFormat& format = matrix.format;
    const ChunkLayout& layout = matrix.layout(chunk);
    char* packed = matrix.chunk_data(n, chunk);
    auto copy = [&](const void* from, long first, long count, long element_bytes, long to) {
        for (long i = 0; from && i < count; i++) {
            const char* element = static_cast<const char*>(from) + (first + i) * element_bytes;
            char* lane = packed + to + (i * NUM_LANES + n % NUM_LANES) * element_bytes;
            for (long byte = 0; byte < element_bytes; byte++) {
                lane[byte] = element[byte];
            }
        }
    };
    long super_block = n * matrix.num_chunks + chunk;
    copy(source.super_scales, super_block, 1, sizeof(Float16), 0);
    copy(source.super_mins, super_block, 1, sizeof(Float16), NUM_LANES * sizeof(Float16));

    long groups_per_row = matrix.columns.count / format.group_size;
    long first_group = chunk * matrix.full_chunk.num_groups;
    long num_groups = std::min(layout.num_groups, groups_per_row - first_group);
    copy(source.scales, n * groups_per_row + first_group, num_groups, format.scale_bytes(), layout.scales);
    copy(source.offsets, n * groups_per_row + first_group, num_groups, format.offset_bytes(), layout.offsets);
}

// `codes` is [size_n][stride], of which `size_k` columns are read. The packets must be zeroed.
template <class Codes>
void pack_codes(const uint8_t* codes, long stride, long size_n, long size_k, VecU16* packets) {
    using Dot = typename Codes::template Dot<PACKET_COLUMNS>;
    alignas(CACHE_LINE_BYTES) uint8_t unpacked[CHUNK_COLUMNS / COLUMNS_PER_VEC][sizeof(VecU8)] = {};
    for (long lane = 0; lane < size_n; lane++) {
        for (long vec = 0; vec < size_k / COLUMNS_PER_VEC; vec++) {
            for (long k = 0; k < COLUMNS_PER_VEC; k++) {
                unpacked[vec][Dot::byte_index(lane, k)] = codes[lane * stride + vec * COLUMNS_PER_VEC + k];
            }
        }
    }
    for (long packet = 0; packet < ceil_div(size_k, PACKET_COLUMNS); packet++) {
        Codes::pack(reinterpret_cast<const VecU8*>(unpacked[packet * VECS_PER_PACKET]), packets + packet * Codes::BITS);
    }
}

// The matrix's memory must be zeroed.
inline void pack_weight(ThreadPool& pool, const UnpackedWeight& source, const QuantizedWeight& matrix) {
    long num_columns = matrix.columns.count;
    auto pack = visit_codes(matrix.format.code_type, [](auto codes) { return pack_codes<decltype(codes)>; });
    pool.parallel_for(ceil_div(source.out_features, NUM_LANES), [&](long strip) {
        long first_n = strip * NUM_LANES;
        long size_n = std::min<long>(NUM_LANES, source.out_features - first_n);
        for (long chunk = 0; chunk < matrix.num_chunks; chunk++) {
            for (long n = first_n; n < first_n + size_n; n++) {
                pack_params(source, matrix, n, chunk);
            }
            long first_k = chunk * CHUNK_COLUMNS;
            auto codes = static_cast<const uint8_t*>(source.data) + first_n * num_columns + first_k;
            auto packets = reinterpret_cast<VecU16*>(matrix.chunk_data(first_n, chunk) + matrix.layout(chunk).packets);
            pack(codes, num_columns, size_n, std::min(CHUNK_COLUMNS, num_columns - first_k), packets);
        }
    });
}

// One chunk, with a byte for each value and floats for its parameters.
struct UnpackedChunk {
    VecU8 values[CHUNK_COLUMNS / COLUMNS_PER_VEC];
    ChunkParams params;
};

template <class Codes>
NOINLINE void unpack_chunk(const QuantizedWeight& matrix, long n, long chunk, VecU8 codebook, UnpackedChunk& out) {
    const ChunkLayout& layout = matrix.layout(chunk);
    const char* packed = matrix.chunk_data(n, chunk);
    decode_params(matrix.format, layout, packed, out.params);
    auto packets = reinterpret_cast<const VecU16*>(packed + layout.packets);
    for (long packet = 0, num_packets = layout.num_columns / PACKET_COLUMNS; packet < num_packets; packet++) {
#pragma GCC unroll 8
        for (int vec = 0; vec < VECS_PER_PACKET; vec++) {
            out.values[packet * VECS_PER_PACKET + vec] = Codes::values(packets + packet * Codes::BITS, vec, codebook);
        }
    }
}

inline void read_weight_row(const QuantizedWeight& matrix, long n, float* out) {
    long lane = n % NUM_LANES;
    UnpackedChunk unpacked;
    for (long chunk = 0; chunk < matrix.num_chunks; chunk++) {
        auto byte_index = visit_codes(matrix.format.code_type, [&]<class Codes>(Codes) {
            unpack_chunk<Codes>(matrix, n, chunk, matrix.format.codebook_vector(), unpacked);
            return Codes::template Dot<PACKET_COLUMNS>::byte_index;
        });
        for (long k = 0; k < matrix.layout(chunk).num_columns; k++) {
            long input = matrix.columns.input_index(chunk * CHUNK_COLUMNS + k);
            const GroupParams& params = unpacked.params[k / matrix.format.group_size];
            float value = unpacked.values[k / COLUMNS_PER_VEC][byte_index(lane, k % COLUMNS_PER_VEC)];
            float offset = matrix.format.has_offsets() ? params.offset[lane] : 0;
            if (input >= 0) out[input] = params.scale[lane] * (value - matrix.format.common_zero()) + offset;
        }
    }
}
