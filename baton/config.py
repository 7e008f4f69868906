"""The cluster's configuration."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from baton.settings import File, Integer, Real, Section, Size, Text, parse_yaml, read_file

Role = Literal["prefill", "decode"]

TINY_MODEL = "tiny-v4"
MAX_REPLICAS = 4096
WILDCARDS = ("0.0.0.0", "::")

_OWNED_ENGINE_KEYS = {
    "model": "set the top-level `model` instead",
    "kv_transfer_config": "Baton sets up its own connector",
    "scheduler_cls": "Baton relies on vLLM's own scheduler",
    "kv_cache_memory_bytes": "set the pool's `pool_bytes` instead",
    **dict.fromkeys(
        ("distributed_executor_backend", "nnodes", "node_rank", "master_addr", "master_port"),
        "Baton starts the engine's processes itself",
    ),
    **{
        f"data_parallel_{name}": "set data_parallel_size, and Baton places the ranks"
        for name in ("rank", "start_rank", "size_local", "address", "rpc_port", "backend", "external_lb")
    },
}
# Each with the one value that leaves the feature off.
_UNSUPPORTED_ENGINE_KEYS = {
    "pipeline_parallel_size": (1, "above 1 is not supported; use data_parallel_size to span nodes"),
    "prefill_context_parallel_size": (1, "above 1 is not supported"),
    "decode_context_parallel_size": (1, "above 1 is not supported"),
    "data_parallel_hybrid_lb": (False, "is not supported; Baton's router balances the ranks"),
    "enable_elastic_ep": (False, "is not supported; `baton scale` adds and removes whole groups"),
    "enable_fault_tolerance": (False, "is not supported; Baton replaces a whole group"),
    "enable_lora": (False, "is not supported"),
}
_OWNED_VARIABLES = (
    "BATON_SECRET",
    "BATON_PLATFORM",
    "VLLM_ALLOW_INSECURE_SERIALIZATION",
    "CUDA_VISIBLE_DEVICES",
)
_MAX_DRAFT_TOKENS = 8
_MTP = "{method: mtp, num_speculative_tokens: 1}"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class PoolConfig(Section):
    replicas: Integer = Field(default=1, ge=1, le=MAX_REPLICAS, description="Its workers, or groups of them.")
    pool_bytes: Size | None = Field(
        default=None, gt=0, description="The cache pool of each rank. Unset: 512MiB, or a GPU's free memory."
    )
    gpu_share: Real = Field(
        default=1, ge=0.01, le=1, description="The part of a GPU that a worker takes. Below 1, engines share."
    )
    engine: dict[str, Any] = Field(default={}, description="vLLM engine arguments, with underscores.")
    env: dict[str, Text] = Field(default={}, description="Environment variables of its workers.")
    node_labels: dict[str, Text] = Field(default={}, description="Ray labels that its nodes must have.")
    gpu: Text | None = Field(default=None, description="Its GPUs' model, or their memory, for the check.")

    @property
    def ranks(self) -> int:
        """The tensor-parallel ranks of one worker."""
        return self.engine.get("tensor_parallel_size", 1)

    @property
    def group_size(self) -> int:
        """The workers that step together, one for each data-parallel rank."""
        return self.engine.get("data_parallel_size", 1)

    @property
    def draft_tokens(self) -> int:
        return (self.engine.get("speculative_config") or {}).get("num_speculative_tokens", 0)

    @property
    def gpus(self) -> float:
        """What one worker reserves on a cluster with GPUs."""
        return self.ranks * self.gpu_share

    @classmethod
    def _unknown_key(cls, key: str) -> str:
        message = super()._unknown_key(key)
        return message if message.endswith("?") else f"{message} (vLLM's arguments go under `engine`)"

    @field_validator("engine")
    @classmethod
    def _check_engine(cls, written: dict[str, Any]) -> dict[str, Any]:
        engine: dict[str, Any] = {}
        for spelling, value in written.items():
            key = spelling.lstrip("-").replace("-", "_")
            if key in engine:
                raise ValueError(f"{key} is given twice")
            if key in _OWNED_ENGINE_KEYS:
                raise ValueError(f"{key} cannot be set here; {_OWNED_ENGINE_KEYS[key]}")
            if key in _UNSUPPORTED_ENGINE_KEYS:
                off, refusal = _UNSUPPORTED_ENGINE_KEYS[key]
                if value not in (off, None):
                    raise ValueError(f"{key} {refusal}")
            engine[key] = value
        for key in ("tensor_parallel_size", "data_parallel_size"):
            if type(ranks := engine.get(key, 1)) is not int or not 1 <= ranks <= 1024:
                raise ValueError(f"{key} should be an integer from 1 to 1024, not {ranks!r:.60}")
        if engine.get("speculative_config") is not None:
            _check_speculation(engine["speculative_config"])
        return engine

    @field_validator("env")
    @classmethod
    def _check_env(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if name in _OWNED_VARIABLES:
                raise ValueError(f"{name} cannot be set here; Baton sets it")
            if not re.fullmatch(r"\w+", name, re.ASCII) or "\0" in value:
                raise ValueError("should be `NAME: value` pairs, with letters, digits and _ in each name")
        return env

    @model_validator(mode="after")
    def _check_sharing(self) -> Self:
        if self.gpu_share < 1 and self.ranks > 1:
            raise ValueError(f"gpu_share below 1 needs tensor_parallel_size 1, not {self.ranks}")
        if self.gpu_share < 1 and self.group_size > 1:
            raise ValueError(f"gpu_share below 1 needs data_parallel_size 1, not {self.group_size}")
        return self


def _check_speculation(settings: Any) -> None:
    if not isinstance(settings, dict) or settings.get("method") not in ("mtp", "deepseek_mtp"):
        raise ValueError(f"speculative_config supports the model's own MTP layer only; write {_MTP}")
    tokens = settings.get("num_speculative_tokens")
    if type(tokens) is not int or not 1 <= tokens <= _MAX_DRAFT_TOKENS:
        raise ValueError(f"speculative_config needs num_speculative_tokens from 1 to {_MAX_DRAFT_TOKENS}")


class DecodeConfig(PoolConfig):
    max_stall_s: Real = Field(
        default=1, gt=0, description="The longest that a retracted stream waits while the store has room."
    )
    checkpoint_tokens: Integer = Field(
        default=256, ge=0, multiple_of=256, description="Tokens between a stream's checkpoints. 0: none."
    )


class StoreConfig(Section):
    bytes: Size = Field(
        default=ByteSize(1 << 30), ge=0, description="Host memory on each node with a worker. 0: no store."
    )


class RouterConfig(Section):
    replicas: Integer = Field(default=1, ge=1, le=64, description="How many routers.")
    share_ports: bool = Field(default=False, description="Routers listen on the same two ports.")
    host: str = Field(default="127.0.0.1", min_length=1, description="The address that both ports bind.")
    node_labels: dict[str, Text] = Field(
        default={}, description="Ray labels that the routers' nodes must have."
    )
    grpc_port: Integer = Field(default=50051, ge=0, le=65535, description="0 picks a free port.")
    http_port: Integer = Field(default=8000, ge=0, le=65535, description="0 picks a free port.")
    drain_s: Real = Field(default=30, ge=0, description="How long running streams may go on after a stop.")
    max_queued_requests: Integer = Field(
        default=4096, ge=1, description="Past this, new requests are refused."
    )
    max_queued_tokens: Integer = Field(
        default=16 << 20, ge=1, description="The same for their prompts' tokens."
    )
    tenant_weights: dict[str, Annotated[Real, Field(gt=0)]] = Field(
        default={}, description="Each tenant's share of a busy cluster. Others have 1."
    )
    cache_groups: dict[str, str] = Field(
        default={}, description="By tenant. Those of one group share cached prefixes."
    )
    slow_reader_s: Real = Field(
        default=10, gt=0, description="How long a stream keeps its blocks while its client is not reading."
    )

    @model_validator(mode="after")
    def _check_ports(self) -> Self:
        if self.grpc_port == self.http_port != 0:
            raise ValueError(f"grpc_port and http_port are both {self.grpc_port}")
        if self.node_labels and self.host not in WILDCARDS:
            raise ValueError(
                "node_labels needs host 0.0.0.0 or ::, or the routers stay where `baton up` runs"
            )
        if self.share_ports:
            return self
        taken = f"{self.replicas} routers take {self.replicas} consecutive ports of each kind"
        if self.grpc_port and self.http_port and abs(self.grpc_port - self.http_port) < self.replicas:
            raise ValueError(f"{taken}, so grpc_port and http_port must be at least that far apart")
        if max(self.grpc_port, self.http_port) + self.replicas - 1 > 65535:
            raise ValueError(f"{taken}, and the last would be above 65535")
        return self


class AccessConfig(Section):
    keys_file: File | None = Field(default=None, description="Keys, tenants and quotas. Reloads by itself.")
    allow_anonymous: bool = Field(default=False, description="Serve without keys, even off loopback.")
    max_streams: Integer = Field(default=8192, ge=1, description="Open streams of one tenant.")

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if self.keys_file and self.allow_anonymous:
            raise ValueError("set keys_file or allow_anonymous, not both")
        return self


class TlsConfig(Section):
    """PEM files, for both ports. They reload by themselves."""

    cert_file: File = Field(description="The router's certificate, then any intermediate ones.")
    key_file: File = Field(description="Its private key, without a password.")
    client_ca_file: File | None = Field(default=None, description="Clients need a certificate from these.")


class RedisConfig(Section):
    """No message here repeats its input, which may hold a password."""

    url: SecretStr = Field(description="redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS.")

    @classmethod
    def _unknown_key(cls, key: str) -> str:
        return "the only key here is url"

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: SecretStr) -> SecretStr:
        try:
            parts = urlsplit(url.get_secret_value())
            sound = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
            sound = sound and re.fullmatch(r"/?\d*", parts.path) and "@" not in parts.query + parts.fragment
        except ValueError:
            sound = False
        if not sound:
            raise ValueError(
                "should be like redis://:PASSWORD@HOST:6379/0, with the password percent-encoded"
            )
        return url


class HealthConfig(Section):
    suspect_s: Real = Field(default=7, ge=1, description="Without progress for this long, streams move on.")
    kill_s: Real = Field(default=300, ge=1, description="Without progress for this long, it is replaced.")
    outage_s: Real = Field(
        default=600, ge=0, description="How long open streams wait for a pool that has no worker."
    )
    start_s: Real = Field(default=600, ge=1, description="The limit on each short phase of a start.")
    load_s: Real = Field(default=3600, ge=1, description="The limit on loading weights.")
    compile_s: Real = Field(default=7200, ge=1, description="The limit on compiling, and on warming up.")


class TracingConfig(Section):
    endpoint: str = Field(pattern=r"^https?://\S+$", description="An OTLP collector's gRPC address.")
    sample: Real = Field(default=1, ge=0, le=1, description="The part of the requests that is traced.")


class Config(Section):
    model: str = Field(default=TINY_MODEL, min_length=1, description="A hub id, a folder or tiny-v4.")
    aliases: list[Annotated[str, Field(min_length=1)]] = Field(
        default=[], description="Further names that requests may give for the model."
    )
    layers: Integer | None = Field(
        default=None, ge=1, description="Cuts V4 to this depth, with dummy weights."
    )
    kernel_cache: File | None = Field(default=None, description="Each node's folder for compiled kernels.")
    log_format: Annotated[Literal["text", "json"], BeforeValidator(lambda name: str(name).lower())] = "text"
    prefill: PoolConfig = PoolConfig()
    decode: DecodeConfig = DecodeConfig()
    store: StoreConfig = StoreConfig()
    router: RouterConfig = RouterConfig()
    health: HealthConfig = HealthConfig()
    redis: RedisConfig | None = None
    access: AccessConfig = AccessConfig()
    tls: TlsConfig | None = None
    tracing: TracingConfig | None = None

    @property
    def pools(self) -> dict[Role, PoolConfig]:
        return {"prefill": self.prefill, "decode": self.decode}

    @model_validator(mode="after")
    def _check_drafts(self) -> Self:
        if self.prefill.draft_tokens != self.decode.draft_tokens:
            raise ValueError(
                f"prefill.engine.speculative_config drafts {self.prefill.draft_tokens} tokens and decode's"
                f" {self.decode.draft_tokens}; give both the same, since the draft layer's cache moves too"
            )
        return self

    @model_validator(mode="after")
    def _check_exposure(self) -> Self:
        if not (is_loopback(self.router.host) or self.access.keys_file or self.access.allow_anonymous):
            raise ValueError(
                f"router.host {self.router.host!r:.60} is not loopback, so set `access: {{keys_file: FILE}}`,"
                " or `access: {allow_anonymous: true}` to serve anyone who can reach it"
            )
        return self


def load_config(path: str | os.PathLike[str]) -> Config:
    """Reads a YAML file, or raises `ConfigError`."""
    return parse_yaml(Path(path), read_file(Path(path)), Config)
