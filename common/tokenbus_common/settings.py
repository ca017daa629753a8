"""Every setting, in frozen groups. A field's declaration gives its flag, its variable and its help."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from tokenbus_common.images.hosts import parse_hosts

DEFAULT_DISK_CACHE_GIB = 16

Port = Annotated[int, Field(ge=1, le=65535)]
Seconds = Annotated[float, Field(gt=0, le=86400)]
Phase = Literal["prefill", "decode", "both"]
ToolFormatName = Literal[
    "hermes",
    "qwen3_xml",
    "glm45",
    "glm47",
    "gemma4",
    "lfm2",
    "mistral",
    "mistral_call_id",
    "mistral_args",
    "deepseek_v3",
    "deepseek_v31",
    "kimi_k2",
    "granite3",
    "phi4_mini",
    "harmony",
    "llama3",
    "pythonic",
]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class ProcessSettings(Settings):
    json_output: bool = False
    """Log JSON lines."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least important level to log."""
    health_file: Path | None = None
    """A file to touch at every heartbeat while the service is ready, for container health checks."""
    load_timeout: Seconds = 1800.0
    """Seconds that a process may spend on loading or graph capture, downloads aside, before it ends itself as stuck."""


class ConfigSettings(Settings):
    config: Path | None = None
    """A TOML file of flags and models. This process then supervises its service for each model of the file."""
    only: tuple[str, ...] = ()
    """The name of a model in --config for which to run this service. It may repeat. Default: every model."""

    @model_validator(mode="after")
    def _check_only(self) -> Self:
        if self.only and not self.config:
            raise ValueError("--only needs --config")
        return self


class BusSettings(Settings):
    bus: str | None = None
    """The scheduler's address: tcp://HOST:PORT, which takes PORT + 1 too, or ipc://FOLDER."""
    bus_key: Path | None = None
    """The bus.key file from `tokenbus keygen`. It encrypts the bus, and only its holders can join."""
    insecure_bus: bool = False
    """Allow a bus beyond loopback with no key: whoever reaches it can read and alter every request."""


class ModelCopy(Settings):
    """Where a member finds the model. A setting that is left out comes from the scheduler."""

    model: str | None = None
    """This host's copy of the model: a Hub id, a folder or a GGUF file. Default: the scheduler's."""
    revision: str | None = None
    """The Hub branch, tag or commit. Default: the scheduler's."""
    download_dir: Path | None = None
    """The folder for Hub downloads. Default: the scheduler's if this host has it, else huggingface_hub's cache."""


class ModelSource(ModelCopy):
    """A ModelCopy for the members that may run the model's own code: tokenizers and workers."""

    trust_remote_code: bool = False
    """Run the Python code that comes with the model. Every host needs this flag itself."""


class ModelSettings(Settings):
    revision: str | None = None
    """The Hub branch, tag or commit. Default: main."""
    download_dir: Path | None = None
    """The folder for Hub downloads. Default: huggingface_hub's cache."""
    served_model_name: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """The name by which clients know the model. Default: MODEL as it was given."""
    lora_adapters: str | None = None
    """NAME=PATH,... of LoRA adapters in peft's format, each a folder or a Hub id. A request's `model` picks one."""
    max_loras: Annotated[int, Field(ge=1, le=64)] | None = None
    """Slots for adapters in each worker, so that --config can change adapters with no restart. Default: none."""
    max_lora_rank: Annotated[int, Field(ge=1, le=512)] | None = None
    """The largest LoRA rank that a slot of --max-loras takes. Default: 16."""
    max_expert_lora_rank: Annotated[int, Field(ge=0, le=512)] | None = None
    """The same for a MoE model's experts, which take most of a slot's memory; 0 for none. Default: --max-lora-rank."""
    rope_scaling: Literal["linear", "dynamic", "llama3", "yarn"] | None = None
    """The RoPE scaling that extends the context by --rope-factor. It overrides config.json."""
    rope_factor: Annotated[float, Field(ge=1, le=1024)] | None = None
    """The RoPE scaling factor. Without --rope-scaling, it applies to the scaling in config.json, or else to linear."""
    load_format: Literal["safetensors", "random"] = "safetensors"
    """`random` uses random weights, for measuring speed from a config.json alone."""
    max_input_tokens: PositiveInt | None = None
    """The longest prompt. Default: one less than --max-total-tokens."""
    max_total_tokens: Annotated[int, Field(ge=2)] | None = None
    """The most tokens of a prompt and its reply together. Default: the model's context length."""
    max_images: Annotated[int, Field(ge=0, le=1024)] = 100
    """The most images in one prompt, for a model that sees. With 0, its vision encoder is not loaded."""
    max_image_tokens: Annotated[int, Field(ge=16, le=65536)] | None = None
    """For Qwen's models: scale a larger image down to this many tokens. Default: the model's own limit."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    tool_call_format: ToolFormatName | None = None
    """How the model writes tool calls. Default: what its chat template shows, or else hermes."""
    generation_config: Literal["auto", "none"] = "auto"
    """`auto` takes the sampling defaults from the model's generation_config.json. `none` keeps OpenAI's."""

    @model_validator(mode="after")
    def _check_rope_flags(self) -> Self:
        if self.rope_scaling and not self.rope_factor:
            raise ValueError("--rope-scaling needs --rope-factor")
        return self


class SharedSettings(Settings):
    """The settings that the scheduler sends to every member in its Welcome."""

    max_batch_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The most sequences that one worker group runs at once. Default: 64 on a CPU, 256 on a GPU."""
    max_batch_tokens: Annotated[int, Field(ge=1, le=262144)] | None = None
    """The most tokens in one step. Default: 256 on a CPU, 8192 on a GPU."""
    member_timeout: Annotated[float, Field(ge=0.5, le=3600)] = 4.0
    """Seconds after which a frozen or unreachable process counts as lost. One that may be only busy gets 30 more."""
    step_timeout: Seconds = 120.0
    """Seconds that a ready process may spend on one step or message before it ends itself as stuck."""
    watermark_gamma: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The share of the vocabulary that a watermark favours at each token."""
    watermark_delta: Annotated[float, Field(gt=0, le=100)] = 2.0
    """The bias that a watermark adds to the logits of the favoured tokens."""
    otlp_endpoint: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    """Where every service sends its traces, by OTLP over HTTP, such as http://collector:4318."""
    otlp_service_name: str = "tokenbus"
    """The service's name in those traces."""


class GatewaySettings(Settings):
    host: str = "127.0.0.1"
    """The interface for HTTP and the SDK."""
    port: Port = 8000
    """The HTTP port."""
    zmq_port: Port = 5555
    """The SDK's port."""
    metrics_port: Port | None = None
    """A further port with only /metrics, /live, /ready and /health, in plain HTTP and with no key."""
    sdk_key: Path | None = None
    """The sdk.key file from `tokenbus keygen`. It encrypts the SDK's port; clients need sdk.pub."""
    max_concurrent_requests: PositiveInt = 2048
    """The most open requests of one gateway. Further ones get 429."""
    max_concurrent_requests_per_key: PositiveInt | None = None
    """The most open requests in one gateway of each --api-key, and of each tenant with no limit of its own."""
    api_key: Annotated[tuple[str, ...], Field(repr=False)] = ()
    """A key that clients must present. It may repeat, and each key has a prefix cache of its own."""
    allowed_origin: tuple[str, ...] = ()
    """An origin whose web pages may call this server, or * for all. It may repeat."""
    allowed_media_domains: tuple[str, ...] = ()
    """A host from which the gateway may download a prompt's images. It may repeat. Default: only data: URLs."""
    allow_priority: bool = False
    """Let requests set their own `priority`."""
    strict_fields: bool = False
    """Refuse an HTTP request that has an unknown field or a hosted tool. Default: name it in X-Tokenbus-Ignored."""
    ssl_certfile: Path | None = None
    """A PEM certificate chain, which turns HTTP into HTTPS."""
    ssl_keyfile: Path | None = None
    """The certificate's private key, unless that is in --ssl-certfile."""
    recovery_timeout: Seconds = 120.0
    """Seconds that a request waits for a missing service before it fails."""
    graceful_termination_timeout: Annotated[float, Field(ge=0, le=86400)] = 90.0
    """Seconds that open requests get to finish after SIGTERM."""

    @model_validator(mode="after")
    def _check_dependent_flags(self) -> Self:
        if not all(self.api_key):
            raise ValueError("--api-key must not be empty")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        parse_hosts(self.allowed_media_domains)
        return self


class TenantSettings(Settings):
    """A table of the config file. Its limits hold in each gateway."""

    keys: Annotated[tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...], Field(repr=False)] = ()
    keys_file: Path | None = None
    """A file with one key on each line, such as a mounted secret."""
    max_concurrent_requests: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    weight: Annotated[float, Field(ge=0.01, le=100)] = 1
    """The tenant's share of a busy model, in proportion to the other tenants' weights."""


class RecordSettings(Settings):
    record: Path | None = None
    """A folder in which each scheduler writes what it is told, for `tokenbus replay`. The files hold the prompts."""
    record_size: Annotated[float, Field(gt=0, le=1024)] = 1
    """GiB at which a record stops."""


class WorkerSettings(Settings):
    device: str | None = None
    """cpu, cuda (a free GPU), cuda:INDEX, or a plug-in's name. Default: the best one present."""
    backend: Literal["cpu", "triton", "reference"] | None = None
    """The kernels to run the model with. Default: those made for the device."""
    disable_custom_kernels: bool = False
    """The same as --backend reference."""
    deterministic: bool = False
    """Give a request the same text under any load, from the prefix cache and after a recovery, or refuse to start.
    It makes the triton backend batch-invariant, as the cpu backend always is."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of the weights. `auto` keeps the checkpoint's."""
    quantize: Literal["int8", "int4"] | None = None
    """Quantize the weights to this type while loading them, with no calibration data."""
    weight_cache_dir: Path | None = None
    """The folder in which the cpu backend keeps packed weights for later starts. Default: ~/.cache/tokenbus."""
    weight_cache_size: Annotated[float, Field(ge=0, le=65536)] = 32
    """GiB that those weights may take, over all models; 0 turns the weight cache off."""
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = "auto"
    """The type of the KV cache. `auto` has 16 bits on a CPU, and the weights' type on a GPU."""
    swap_space: Annotated[float, Field(ge=0, le=65536)] = 0
    """GiB of host memory for CPU offload, in which each worker process keeps evicted and preempted KV blocks."""
    disk_cache: Path | None = None
    """A folder in which KV blocks outlive eviction and the server. They are as secret as the prompts."""
    disk_cache_size: Annotated[float, Field(gt=0, le=65536)] | None = None
    """GiB of --disk-cache for each model, shared evenly by the workers that this command starts. Default: 16."""
    phase: Phase = "both"
    """The work that the scheduler prefers to give this worker. A prefill worker hands a sequence to a decode worker."""
    transfer_host: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]+$", max_length=253)] | None = None
    """The name or address at which other workers fetch KV blocks from this one. Default: that towards the scheduler."""
    transfer_port: Annotated[int, Field(ge=1, le=65000)] | None = None
    """The first of the 64 ports among which each worker process takes one for that. Default: any free port."""
    drain_timeout: Annotated[float, Field(ge=0, le=3600)] = 20
    """Seconds that a worker takes after SIGTERM to hand its sequences over and to finish writing its disk cache."""
    speculate: Annotated[int, Field(ge=0, le=16)] | None = None
    """Speculative decoding: the most draft tokens for a sequence in one step, from n-gram lookup or --draft-model.
    Default: 4 on the cpu backend, for a model that can take drafts, and else 0."""
    draft_model: str | None = None
    """A smaller model with the same tokenizer that drafts for --speculate: a Hub id, a folder or a GGUF file."""
    multi_step_time: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The most seconds for which a CPU worker goes on decoding before it sends the tokens; 0 sends each step's."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """CPU threads of each worker process. Default: its share of the cores."""
    numa_node: Annotated[int, Field(ge=0)] | None = None
    """Run on this NUMA node's cores, and so in its memory. Default: `serve` spreads CPU workers over the nodes."""
    kv_cache_tokens: Annotated[int, Field(ge=16)] | None = None
    """The size of each group's KV cache. Default: about 2 GiB on a CPU, the free memory on a GPU."""
    cuda_graphs: Annotated[str, Field(pattern=r"^\d{1,4}(,\d{1,4})*$")] | None = None
    """The batch sizes at which decoding is captured as a graph, such as 1,2,4,8; 0 for none."""
    cuda_graph_tokens: Annotated[int, Field(ge=0, le=16384)] | None = None
    """The most tokens of a step with prefill that the triton backend replays from a graph. Default: 2048 on a GPU."""
    cuda_memory_fraction: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The share of a GPU's memory that its worker may use."""
    gpu_lock_dir: Path = Path("/tmp")
    """The folder in which the workers of one host claim their GPUs."""

    @property
    def disk_cache_gib(self) -> float:
        return self.disk_cache_size or DEFAULT_DISK_CACHE_GIB

    @model_validator(mode="after")
    def _check_conflicting_flags(self) -> Self:
        if self.disk_cache_size and not self.disk_cache:
            raise ValueError("--disk-cache-size needs --disk-cache")
        if self.draft_model and not self.speculate:
            raise ValueError("--draft-model needs --speculate")
        if self.disable_custom_kernels and self.backend not in (None, "reference"):
            raise ValueError(f"--disable-custom-kernels contradicts --backend {self.backend}")
        return self


class RankSettings(Settings):
    rank: Annotated[int, Field(ge=0)] = 0
    """This process's rank in a group whose ranks are started one by one."""
    world_size: PositiveInt = 1
    """The number of ranks in that group."""
    master_addr: str = "127.0.0.1"
    """The host of rank 0."""
    master_port: Port = 29500
    """The port on which rank 0 hosts the group's rendezvous."""

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.rank >= self.world_size:
            raise ValueError(f"--rank must be less than --world-size, which is {self.world_size}")
        return self


class ProfileSettings(Settings):
    output: Path = Path("trace.json.gz")
    """Where to write the trace, which is gzipped if the name ends in .gz."""
    steps: Annotated[int, Field(ge=1, le=1000)] = 20
    """The steps to record."""
    timeout: Annotated[float, Field(gt=0, le=3600)] = 60.0
    """Seconds after which the trace ends, even with fewer steps."""
    worker: str | None = None
    """The worker's id, as `tokenbus status` shows it. Default: rank 0 of the busiest group."""


class Replicas(Settings):
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    """Worker groups, each with a copy of the model. 0 leaves them to other hosts.
    Default: one, or on a CPU as many as give each NUMA node a worker process, if the model fits."""
    prefill_workers: Annotated[int, Field(ge=0, le=256)] = 0
    """Further groups, which compute long prompts and hand them to those of --workers for decoding."""
    tensor_parallel: Annotated[int, Field(ge=1, le=64)] = 1
    """Ranks in each group, one process and one device each."""
    tokenizers: Annotated[int, Field(ge=1, le=256)] = 1
    """Tokenizer processes."""
    detokenizers: Annotated[int, Field(ge=1, le=256)] = 1
    """Detokenizer processes."""

    @property
    def has_workers(self) -> bool:
        return self.workers != 0 or self.prefill_workers > 0
