// The packed layout of weight matrices whose codes are integers or indices into a codebook.
//
// However a format stores a group's parameters, they decode to a scale and an offset, and a weight is
// scale * (value - common_zero) + offset. So one kernel serves them all. A format has either that zero or offsets.
#pragma once

#include "linear/columns.h"
#include "linear/quantized/codes.h"

// A chunk is a super-block of one strip: the parameters of its groups, and then its packets.
constexpr long CHUNK_COLUMNS = 256;
constexpr long MIN_GROUP_SIZE = 16;

enum class ScaleType { FP16, FP32, E8M0, INT8 };  // INT8 scales are multiples of their super-block's fp16 scale
enum class OffsetType { NONE, ZERO, MIN };        // a zero is fp16, and a min has the scale's type

// How a tokenbus_worker.weights.quantization.weight.QuantizedWeight is to be read.
struct QuantizedFormat {
    CodeType code_type;
    ScaleType scale_type;
    OffsetType offset_type;
    long group_size;
    const uint8_t* codebook;  // 16 values, or null
    int32_t value_zero;       // the zero of every group, with OffsetType::NONE
    float value_unit;         // a factor of every scale
    bool has_precise_inputs;  // whether inputs get 16 bits where they would get 8

    bool has_offsets() const { return offset_type != OffsetType::NONE; }
    int32_t common_zero() const { return has_offsets() ? 0 : value_zero; }

    long scale_bytes() const { return scale_type == ScaleType::FP32 ? 4 : scale_type == ScaleType::FP16 ? 2 : 1; }

    long offset_bytes() const {
        if (!has_offsets()) return 0;
        return offset_type == OffsetType::ZERO ? sizeof(Float16) : scale_bytes();
    }

    long num_super_scales() const { return scale_type != ScaleType::INT8 ? 0 : offset_type == OffsetType::MIN ? 2 : 1; }

    VecU8 codebook_vector() const {
        VecU8 table{};
        for (size_t i = 0; codebook && i < sizeof table; i += 16) {
            std::memcpy(reinterpret_cast<char*>(&table) + i, codebook, 16);
        }
        return table;
    }
};

// Where the parts of a chunk begin, in bytes: [super scale | super min | scales | zeros or mins | padding | packets].
// Each parameter has NUM_LANES entries.
struct ChunkLayout {
    long num_columns;
    long num_groups;
    long scales;
    long offsets;
    long packets;
    long end;

    ChunkLayout(const QuantizedFormat& format, long chunk_columns) {
        long code_bits = visit_codes(format.code_type, [](auto codes) { return codes.BITS; });
        num_columns = chunk_columns;
        num_groups = num_columns / format.group_size;
        scales = format.num_super_scales() * NUM_LANES * sizeof(Float16);
        offsets = scales + num_groups * NUM_LANES * format.scale_bytes();
        packets = round_up(offsets + num_groups * NUM_LANES * format.offset_bytes(), sizeof(VecU8));
        end = packets + num_columns * NUM_LANES * code_bits / 8;
    }
};

struct QuantizedWeight {
    char* data;   // [out_features / NUM_LANES][chunk]
    float* bias;  // [out_features], or null
    long out_features;
    long in_features;
    Columns columns;
    QuantizedFormat format;

    // The columns are padded to whole packets, and only the last chunk can be short.
    long num_chunks = ceil_div(columns.count, CHUNK_COLUMNS);
    ChunkLayout full_chunk{format, CHUNK_COLUMNS};
    ChunkLayout last_chunk{format, round_up(columns.count, PACKET_COLUMNS) - (num_chunks - 1) * CHUNK_COLUMNS};

    const ChunkLayout& layout(long chunk) const { return chunk + 1 < num_chunks ? full_chunk : last_chunk; }
    long strip_bytes() const { return (num_chunks - 1) * full_chunk.end + last_chunk.end; }
    long row_bytes() const { return strip_bytes() / NUM_LANES; }

    // One chunk of the strip that holds output `n`.
    char* chunk_data(long n, long chunk) const { return data + n / NUM_LANES * strip_bytes() + chunk * full_chunk.end; }

    QuantizedWeight select(long matrix_index) const {
        QuantizedWeight matrix = *this;
        matrix.data = chunk_data(matrix_index * out_features, 0);
        matrix.columns = columns.select(matrix_index);
        return matrix;
    }
};

struct GroupParams {
    VecF32 scale;
    VecF32 offset;  // not set for a format without offsets
};

using ChunkParams = GroupParams[CHUNK_COLUMNS / MIN_GROUP_SIZE];

// Vector `i` of the fp16 parameters at `from`.
INLINE VecF32 load_fp16_params(const char* from, long i) {
    return fp16_to_fp32(load<HalfVecU16>(from + i * sizeof(HalfVecU16)));
}

// `load_scale(parameters, group)` reads the scales or the mins of one group.
INLINE void decode_groups(const QuantizedFormat& format, const ChunkLayout& layout, const char* chunk,
                          const auto& load_scale, VecF32 super_scale, VecF32 super_min, GroupParams* params) {
    const char* scales = chunk + layout.scales;
    const char* offsets = chunk + layout.offsets;
    OffsetType offset_type = format.offset_type;
    VecF32 scale_factor = super_scale * format.value_unit;
    VecF32 min_factor = -super_min;
    for (long group = 0, num_groups = layout.num_groups; group < num_groups; group++) {
        VecF32 scale = load_scale(scales, group) * scale_factor;
        params[group].scale = scale;
        if (offset_type == OffsetType::MIN) {
            params[group].offset = load_scale(offsets, group) * min_factor;
        } else if (offset_type == OffsetType::ZERO) {
            params[group].offset = -scale * load_fp16_params(offsets, group);
        }
    }
}

NOINLINE inline void decode_params(const QuantizedFormat& format, const ChunkLayout& layout, const char* chunk,
                                   GroupParams* params) {
    auto fp16 = [](const char* from, long i) { return load_fp16_params(from, i); };
    auto fp32 = [](const char* from, long i) { return load(from + i * sizeof(VecF32)); };
    auto int8 = [](const char* from, long i) { return to_float(load_i8_as_i32(from + i * NUM_LANES)); };
    auto e8m0 = [](const char* from, long i) {
        return (VecF32)(((VecU32)load_i8_as_i32(from + i * NUM_LANES) & 0xff) << 23);
    };
    VecF32 one = broadcast(1);
    switch (format.scale_type) {
        case ScaleType::FP16:
            return decode_groups(format, layout, chunk, fp16, one, one, params);
        case ScaleType::FP32:
            return decode_groups(format, layout, chunk, fp32, one, one, params);
        case ScaleType::E8M0:
            return decode_groups(format, layout, chunk, e8m0, one, one, params);
        case ScaleType::INT8:
            VecF32 super_min = format.offset_type == OffsetType::MIN ? fp16(chunk, 1) : one;
            return decode_groups(format, layout, chunk, int8, fp16(chunk, 0), super_min, params);
    }
}
