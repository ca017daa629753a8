// The extension module: the constants, structs and kernels that tokenbus_worker.backends.cpu uses.
//
// The folders, each of which includes only those above it:
//   isa/        the few operations that differ between instruction sets
//   runtime/    the thread pool, scratch memory and the batch
//   simd/       vector arithmetic, storage types and the GEMM micro-kernel
//   ops/        norms, activations, MoE routing, recurrent layers and sampling
//   linear/     linear layers and embeddings, in each weight format
//   attention/  rope, the KV cache and paged attention
//   binding/    the way from Python to a kernel
#include "binding/bind.h"
#include "binding/dispatch.h"
#include "ops/activation.h"
#include "ops/causal_conv1d.h"
#include "ops/gated_delta_rule.h"
#include "ops/gather_token_ids.h"
#include "ops/matrix_ids.h"
#include "ops/moe.h"
#include "ops/norm.h"
#include "ops/sampling.h"
#include "ops/selective_scan.h"
#include "runtime/cpu_features.h"

namespace {

void bind_enums(nb::module_& module) {
    nb::enum_<WeightType>(module, "WeightType")
        .value("FP32", WeightType::FP32)
        .value("INT12", WeightType::INT12)
        .value("QUANTIZED", WeightType::QUANTIZED)
        .value("FP8", WeightType::FP8);
    nb::enum_<CodeType>(module, "CodeType")
        .value("INT2", CodeType::INT2)
        .value("INT3", CodeType::INT3)
        .value("INT4", CodeType::INT4)
        .value("INT5", CodeType::INT5)
        .value("INT6", CodeType::INT6)
        .value("INT8", CodeType::INT8)
        .value("NARROW_CODEBOOK", CodeType::NARROW_CODEBOOK)
        .value("WIDE_CODEBOOK", CodeType::WIDE_CODEBOOK);
    nb::enum_<ScaleType>(module, "ScaleType")
        .value("FP16", ScaleType::FP16)
        .value("FP32", ScaleType::FP32)
        .value("E8M0", ScaleType::E8M0)
        .value("INT8", ScaleType::INT8);
    nb::enum_<OffsetType>(module, "OffsetType")
        .value("NONE", OffsetType::NONE)
        .value("ZERO", OffsetType::ZERO)
        .value("MIN", OffsetType::MIN);
    nb::enum_<KVCacheType>(module, "KVCacheType")
        .value("FP16", KVCacheType::FP16)
        .value("INT16", KVCacheType::INT16)
        .value("INT8", KVCacheType::INT8)
        .value("FP8", KVCacheType::FP8);
    nb::enum_<Activation>(module, "Activation")
        .value("IDENTITY", Activation::IDENTITY)
        .value("SILU", Activation::SILU)
        .value("SIGMOID", Activation::SIGMOID)
        .value("RELU", Activation::RELU)
        .value("GELU", Activation::GELU)
        .value("GELU_TANH", Activation::GELU_TANH)
        .value("SWIGLU_OAI", Activation::SWIGLU_OAI);
}

// clang-format off
void bind_structs(nb::module_& module) {
    bind_struct(module, "Rows",
        field("data", &Rows::data),
        field("stride", &Rows::stride));
    bind_struct(module, "BatchArgs",
        field("num_tokens", &Batch::num_tokens),
        field("slots", &Batch::slots),
        field("positions", &Batch::positions),
        field("rope_offsets", &Batch::rope_offsets),
        field("state_slots", &Batch::state_slots),
        field("token_ids", &Batch::token_ids),
        field("block_tables", &Batch::block_tables),
        field("slot_stride", &Batch::slot_stride));
    bind_struct(module, "UnpackedWeight",
        field("data", &UnpackedWeight::data),
        field("scales", &UnpackedWeight::scales),
        field("offsets", &UnpackedWeight::offsets),
        field("super_scales", &UnpackedWeight::super_scales),
        field("super_mins", &UnpackedWeight::super_mins),
        field("out_features", &UnpackedWeight::out_features),
        field("is_bf16", &UnpackedWeight::is_bf16));
    bind_struct(module, "QuantizedFormat",
        field("code_type", &QuantizedFormat::code_type),
        field("scale_type", &QuantizedFormat::scale_type),
        field("offset_type", &QuantizedFormat::offset_type),
        field("group_size", &QuantizedFormat::group_size),
        field("codebook", &QuantizedFormat::codebook),
        field("value_zero", &QuantizedFormat::value_zero),
        field("value_unit", &QuantizedFormat::value_unit),
        field("has_precise_inputs", &QuantizedFormat::has_precise_inputs));
    bind_struct(module, "MatrixArgs",
        field("type", &MatrixArgs::type),
        field("weight", &MatrixArgs::weight),
        field("bias", &MatrixArgs::bias),
        field("out_features", &MatrixArgs::out_features),
        field("in_features", &MatrixArgs::in_features),
        field("num_columns", &MatrixArgs::num_columns),
        field("input_perm", &MatrixArgs::input_perm),
        field("format", &MatrixArgs::format));
    bind_struct(module, "KVCacheArgs",
        field("type", &KVCacheArgs::type),
        field("keys", &KVCacheArgs::keys),
        field("values", &KVCacheArgs::values),
        field("scales", &KVCacheArgs::scales),
        field("num_heads", &KVCacheArgs::num_heads),
        field("num_kv_heads", &KVCacheArgs::num_kv_heads),
        field("head_dim", &KVCacheArgs::head_dim));
    bind_struct(module, "NormParams",
        field("weight", &NormParams::weight),
        field("bias", &NormParams::bias),
        field("epsilon", &NormParams::epsilon));
    bind_struct(module, "RopeParams",
        field("cos_sin_cache", &RopeParams::cos_sin_cache),
        field("rotary_dim", &RopeParams::rotary_dim),
        field("q_norm_weight", &RopeParams::q_norm_weight),
        field("k_norm_weight", &RopeParams::k_norm_weight),
        field("v_norm_weight", &RopeParams::v_norm_weight),
        field("epsilon", &RopeParams::epsilon),
        field("q_scales", &RopeParams::q_scales));
    bind_struct(module, "AttentionParams",
        field("scale", &AttentionParams::scale),
        field("sliding_window", &AttentionParams::sliding_window),
        field("softcap", &AttentionParams::softcap),
        field("sinks", &AttentionParams::sinks),
        field("is_bidirectional", &AttentionParams::is_bidirectional));
    bind_struct(module, "RoutingParams",
        field("num_experts", &RoutingParams::num_experts),
        field("top_k", &RoutingParams::top_k),
        field("renormalize", &RoutingParams::renormalize),
        field("has_sigmoid_scores", &RoutingParams::has_sigmoid_scores),
        field("selection_bias", &RoutingParams::selection_bias),
        field("expert_scales", &RoutingParams::expert_scales),
        field("num_groups", &RoutingParams::num_groups),
        field("top_k_groups", &RoutingParams::top_k_groups));
    bind_struct(module, "Conv1dParams",
        field("weight", &Conv1dParams::weight),
        field("bias", &Conv1dParams::bias),
        field("kernel_size", &Conv1dParams::kernel_size),
        field("num_channels", &Conv1dParams::num_channels),
        field("states", &Conv1dParams::states));
    bind_struct(module, "DeltaNetParams",
        field("decay_rates", &DeltaNetParams::decay_rates),
        field("dt_bias", &DeltaNetParams::dt_bias),
        field("num_key_heads", &DeltaNetParams::num_key_heads),
        field("num_value_heads", &DeltaNetParams::num_value_heads),
        field("key_dim", &DeltaNetParams::key_dim),
        field("value_dim", &DeltaNetParams::value_dim),
        field("states", &DeltaNetParams::states));
    bind_struct(module, "ScanParams",
        field("decay_rates", &ScanParams::decay_rates),
        field("dt_bias", &ScanParams::dt_bias),
        field("skip", &ScanParams::skip),
        field("num_heads", &ScanParams::num_heads),
        field("state_dim", &ScanParams::state_dim),
        field("head_dim", &ScanParams::head_dim),
        field("states", &ScanParams::states));
}

void bind_kernels(nb::class_<Engine>& engine) {
    bind_kernel(engine, "pack_weight", dispatch::pack_weight,
        "source", "stack", "matrix_index");
    bind_kernel(engine, "gather_token_ids", gather_token_ids,
        "batch", "token_ids");
    bind_kernel(engine, "embed", dispatch::embed,
        "indices", "num_rows", "matrix", "first_index", "end_index", "scale", "out");
    bind_kernel(engine, "linear", dispatch::linear,
        "x", "num_rows", "matrix", "out");
    bind_kernel(engine, "grouped_linear", dispatch::grouped_linear,
        "x", "top_k", "matrix_indices", "num_rows", "stack", "out");
    bind_kernel(engine, "head_matrix_ids", head_matrix_ids,
        "adapter_indices", "num_rows", "num_heads", "ids");
    bind_kernel(engine, "expert_lora_ids", expert_lora_ids,
        "adapter_indices", "expert_ids", "num_rows", "top_k", "num_experts", "ids");
    bind_kernel(engine, "select_experts", select_experts,
        "logits", "num_rows", "params", "topk_ids", "topk_weights");
    bind_kernel(engine, "moe_combine", moe_combine,
        "x", "topk_weights", "num_rows", "top_k", "width", "out");
    bind_kernel(engine, "add", add,
        "x", "update", "num_rows", "width", "update_scale", "sum_scale");
    bind_kernel(engine, "norm", norm,
        "residual", "update", "num_rows", "width", "params", "out");
    bind_kernel(engine, "activate", activate,
        "x", "factor", "num_rows", "width", "activation", "out");
    bind_kernel(engine, "rope_and_cache", dispatch::rope_and_cache,
        "batch", "qkv", "has_kv", "rope", "cache");
    bind_kernel(engine, "paged_attention", dispatch::paged_attention,
        "batch", "qkv", "cache", "params", "out");
    bind_kernel(engine, "causal_conv1d", causal_conv1d,
        "batch", "x", "params", "out");
    bind_kernel(engine, "gated_delta_rule", gated_delta_rule,
        "batch", "qkv", "gates", "params", "out");
    bind_kernel(engine, "selective_scan", selective_scan,
        "batch", "xbc", "dt", "params", "out");
    bind_kernel(engine, "apply_token_bitmask", apply_token_bitmask,
        "logits", "row_indices", "num_rows", "vocab_size", "bitmask", "bitmask_stride");
    bind_kernel(engine, "sample", sample,
        "logits", "num_rows", "vocab_size", "params", "token_ids");
}
// clang-format on

}  // namespace

// NB_MODULE pastes its first argument, so MODULE_NAME must be expanded by another macro first.
#define DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

DEFINE_MODULE(MODULE_NAME, module) {
    module.attr("PANEL_WIDTH") = PANEL_WIDTH;
    module.attr("BLOCK_N") = BLOCK_N;
    module.def("best_instruction_set", best_instruction_set);
    bind_enums(module);
    bind_structs(module);
    module.def("row_bytes", dispatch::row_bytes, nb::arg("matrix"));

    nb::class_<Graph>(module, "Graph").def(nb::init<>());
    nb::class_<Engine> engine(module, "Engine");
    engine.def(nb::init<int>(), nb::arg("num_threads"));
    engine.def("begin_capture", &Engine::begin_capture);
    engine.def("end_capture", &Engine::end_capture);
    engine.def("replay", &Engine::replay);
    engine.def("count_tasks", &Engine::count_tasks);
    bind_kernels(engine);
}
