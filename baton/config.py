"""The cluster's configuration, as `baton up` reads it."""

from typing import Any, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field

Role = Literal["prefill", "decode"]

TINY_MODEL = "tiny-v4"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class PoolConfig(Section):
    replicas: int = Field(1, ge=1, le=4096)
    pool_bytes: ByteSize | None = Field(None, gt=0)
    gpu_share: float = Field(1, gt=0, le=1)
    engine: dict[str, Any] = {}


class DecodeConfig(PoolConfig):
    max_stall_s: float = Field(1, gt=0)


class StoreConfig(Section):
    bytes: ByteSize = Field(ByteSize(1 << 30), ge=0)


class RouterConfig(Section):
    host: str = "127.0.0.1"
    grpc_port: int = Field(50051, ge=0, le=65535)
    http_port: int = Field(8000, ge=0, le=65535)
    drain_s: float = Field(30, ge=0)


class Config(Section):
    model: str = Field(TINY_MODEL, min_length=1)
    prefill: PoolConfig = PoolConfig()
    decode: DecodeConfig = DecodeConfig()
    store: StoreConfig = StoreConfig()
    router: RouterConfig = RouterConfig()
