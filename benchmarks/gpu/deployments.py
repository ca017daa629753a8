"""The servers that are timed: each one's shape, flags, loads and aims, and which of them share the GPU."""

from dataclasses import dataclass, replace

from benchmarks.gpu.workloads import CROWD, ONE_LONG_CONTEXT, ONE_STREAM, PREFILL, SHORT_CONTEXTS, Workload
from benchmarks.model_shapes import FP8_BLOCKS, GPT_OSS_20B, LLAMA_8B, QWEN3_06B, QWEN3_5_27B, QWEN3_30B_A3B, ModelShape

DETERMINISTIC_COST_AIM = 0.15
SMALL_CACHE_TOKENS = 8192
CROWD_CACHE_TOKENS = 200_000  # CROWD holds about 180,000 at its peak, so nothing is preempted.
MAX_TOTAL_TOKENS = 32768
FP8_PER_TENSOR = {"quant_method": "fp8", "activation_scheme": "dynamic"}
TINY_SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


@dataclass(frozen=True)
class Timing:
    workload: Workload
    aim: float | None = None  # on one H100
    baseline: str | None = None  # the name of the result to compare with
    cost_aim: float | None = None


@dataclass(frozen=True)
class Deployment:
    name: str
    shape: ModelShape
    timings: tuple[Timing, ...]
    kv_cache_tokens: int = SMALL_CACHE_TOKENS  # Without it, a server would take all of the GPU's free memory.
    extra_flags: str = ""

    def result_name(self, timing: Timing) -> str:
        return f"{self.name}/{timing.workload.name}"

    def flags(self, rehearsal_backend: str | None) -> str:
        on_cpu = "--device cpu --dtype float16 --max-batch-tokens 32 --threads 1"
        device_flags = {
            None: "--device cuda:0 --backend triton --dtype bfloat16",
            "triton": f"{on_cpu} --backend triton --cuda-graphs 2 --cuda-graph-tokens 16",
            "cpu": f"{on_cpu} --backend cpu --speculate 0",
        }
        flags = [
            device_flags[rehearsal_backend],
            "--load-format random",
            "--recovery-timeout 1",  # A worker's crash fails the load, and does not pass as a slow figure.
            f"--kv-cache-tokens {self.kv_cache_tokens}",
            f"--max-total-tokens {min(self.kv_cache_tokens, MAX_TOTAL_TOKENS)}",
            self.extra_flags,
        ]
        return " ".join(flags)

    def deterministic(self) -> "Deployment":
        """The same with --deterministic, on the loads that have an aim."""
        timings = tuple(
            Timing(timing.workload, baseline=self.result_name(timing), cost_aim=DETERMINISTIC_COST_AIM)
            for timing in self.timings
            if timing.aim
        )
        extra_flags = f"{self.extra_flags} --deterministic"
        return replace(self, name=f"{self.name}-deterministic", timings=timings, extra_flags=extra_flags)

    def shallow(self) -> "Deployment":
        """It compiles the same kernels for its layers, in about 5 GiB."""
        shape = with_layers(self.shape, 2) | {"vocab_size": 32768}
        return replace(self, shape=shape, kv_cache_tokens=min(self.kv_cache_tokens, MAX_TOTAL_TOKENS))

    def tiny(self) -> "Deployment":
        """For a rehearsal."""
        shape = {key: TINY_SIZES.get(key, value) for key, value in with_layers(self.shape, 2).items()}
        timings = tuple(replace(timing, workload=timing.workload.tiny()) for timing in self.timings)
        return replace(self, shape=shape, timings=timings, kv_cache_tokens=512)


def with_layers(shape: ModelShape, num_layers: int) -> ModelShape:
    """The shape's last layers. The last two have every kind of layer in these shapes."""
    shape = shape | {"num_hidden_layers": num_layers}
    if "layer_types" in shape:
        shape["layer_types"] = shape["layer_types"][-num_layers:]
    return shape


def _quantized_llama(name: str, shape: ModelShape, prefill_aim: float | None, extra_flags: str = "") -> Deployment:
    timings = (
        Timing(PREFILL, prefill_aim, baseline="llama-8b/prefill-4096"),
        Timing(ONE_STREAM, baseline="llama-8b/one-stream"),
    )
    return Deployment(f"llama-8b-{name}", shape, timings, extra_flags=extra_flags)


LLAMA = Deployment(
    "llama-8b",
    LLAMA_8B,
    (
        Timing(ONE_STREAM, aim=170),
        Timing(PREFILL, aim=110),
        Timing(CROWD, aim=7500),
        Timing(SHORT_CONTEXTS),
        Timing(ONE_LONG_CONTEXT, baseline="llama-8b/short-contexts"),
    ),
    CROWD_CACHE_TOKENS,
)
LLAMA_FP8 = _quantized_llama("fp8", LLAMA_8B | {"quantization_config": FP8_PER_TENSOR}, prefill_aim=75)
LLAMA_FP8_BLOCKS = _quantized_llama("fp8-blocks", LLAMA_8B | {"quantization_config": FP8_BLOCKS}, prefill_aim=75)
LLAMA_INT4 = _quantized_llama("int4", LLAMA_8B, prefill_aim=None, extra_flags="--quantize int4")
QWEN3 = Deployment("qwen3-0.6b", QWEN3_06B, (Timing(CROWD, aim=22000),), CROWD_CACHE_TOKENS)
QWEN3_FP8_CACHE = Deployment(
    "qwen3-0.6b-fp8-cache",
    QWEN3_06B,
    (Timing(CROWD, baseline="qwen3-0.6b/256-requests"),),
    CROWD_CACHE_TOKENS,
    "--kv-cache-dtype fp8",
)
QWEN3_MOE = Deployment("qwen3-30b-a3b", QWEN3_30B_A3B, (Timing(ONE_STREAM, aim=200), Timing(PREFILL)))
GPT_OSS = Deployment("gpt-oss-20b", GPT_OSS_20B, (Timing(ONE_STREAM, aim=200), Timing(PREFILL)))
QWEN3_5 = Deployment(
    "qwen3.5-27b-16-layers",  # of 64, which would need the GPU to themselves
    with_layers(QWEN3_5_27B, 16),
    (Timing(PREFILL), Timing(ONE_STREAM)),
    extra_flags="--max-batch-size 8",  # which bounds the state cache
)

# A part's servers start together, and must fit in 79 GiB. The sums are GiB by arithmetic: the weights, the KV cache,
# and 4 for the CUDA context, the largest step and the graphs.
DEPLOYMENTS = {
    "dense": [LLAMA, QWEN3],  # 44 + 27
    "moe": [QWEN3_MOE],  # 62
    "quantized": [LLAMA_FP8, LLAMA_FP8_BLOCKS, LLAMA_INT4, QWEN3_FP8_CACHE],  # 14 + 14 + 11 + 16
    "hybrid": [GPT_OSS, GPT_OSS.deterministic(), QWEN3_5],  # 18 + 18 + 22
    "dense-deterministic": [LLAMA.deterministic(), QWEN3.deterministic()],  # 44 + 27
    "moe-deterministic": [QWEN3_MOE.deterministic()],  # 62
}
