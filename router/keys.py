"""The keys file: whose each key is, and each tenant's quota."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from baton.settings import MIN_KEY_CHARS, Integer, Section, parse_yaml

MAX_TENANT_BYTES = 128
MAX_KEY_CHARS = 512
_HASHED = "sha256:"

Purpose = Literal["tenant", "metrics", "admin"]


def digest(key: str) -> bytes:
    """Keys are looked up by this, so the time that a look-up takes says nothing about them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _digests(written: Any) -> list[bytes]:
    """Of a list of keys, or of a single one."""
    found = []
    for number, key in enumerate(written if isinstance(written, list) else [written], 1):
        if not isinstance(key, str):
            raise ValueError(f"key {number} should be text; put it in quotes")
        if (key := key.strip()).lower().startswith(_HASHED):
            if not re.fullmatch(r"[0-9a-fA-F]{64}", key[len(_HASHED) :]):
                raise ValueError(f"key {number} should have 64 hexadecimal digits after {_HASHED}")
            found.append(bytes.fromhex(key[len(_HASHED) :]))
        elif re.fullmatch(f"[!-~]{{{MIN_KEY_CHARS},{MAX_KEY_CHARS}}}", key):
            found.append(digest(key))
        else:
            size = f"{MIN_KEY_CHARS} to {MAX_KEY_CHARS}"
            raise ValueError(f"key {number} should have {size} ASCII characters, and no space")
    return found


def _check_name(name: str) -> str:
    if not 0 < len(name.encode()) <= MAX_TENANT_BYTES:
        raise ValueError(f"a tenant's name has 1 to {MAX_TENANT_BYTES} bytes")
    return name


Digests = Annotated[list[bytes], BeforeValidator(_digests)]
Limit = Annotated[Integer, Field(ge=1, le=10**15)]


class Tenant(Section):
    keys: Digests = Field(default=[])
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    max_streams: Limit | None = None
    min_priority: Integer = Field(default=0, ge=-(2**31), lt=2**31)


@dataclass(frozen=True)
class Holder:
    purpose: Purpose
    tenant: str = ""


class Keys(Section):
    admin_keys: Digests = Field(default=[])
    metrics_keys: Digests = Field(default=[])
    tenants: dict[Annotated[str, AfterValidator(_check_name)], Tenant] = Field(default={})

    @classmethod
    def parse(cls, path: Path, content: bytes) -> Self:
        """Raises `ConfigError`, whose message repeats no key."""
        return parse_yaml(path, content, cls, secret=True)

    def holders(self) -> dict[bytes, Holder]:
        """By the key's digest."""
        lists = [(Holder("admin"), self.admin_keys), (Holder("metrics"), self.metrics_keys)]
        lists += [(Holder("tenant", name), tenant.keys) for name, tenant in self.tenants.items()]
        found: dict[bytes, Holder] = {}
        for holder, keys in lists:
            for key in keys:
                if (first := found.setdefault(key, holder)) != holder:
                    places = (repr(h.tenant) if h.tenant else f"{h.purpose}_keys" for h in (first, holder))
                    raise ValueError(f"one key stands under both {' and '.join(places)}")
        return found

    @model_validator(mode="after")
    def _check_holders(self) -> Self:
        if not self.holders():
            raise ValueError("the file has no key")
        return self
