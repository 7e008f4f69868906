"""Reads YAML files of settings, with errors that name the key and repeat no secret."""

import difflib
import os
import re
import reprlib
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

MAX_FILE_BYTES = 256 << 10
MIN_KEY_CHARS = 16

_SIZE = re.compile(r"\s*\d*\.?\d+\s*([kmgtp]i?b|b)?\s*", re.IGNORECASE)


class ConfigError(ValueError):
    """A configuration file cannot be used. The message names the file, the key and the cause."""


def _not_boolean(value: Any) -> Any:
    """YAML reads `yes` and `off` as booleans, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Real = Annotated[float, BeforeValidator(_not_boolean)]


def _size(value: Any) -> Any:
    """Pydantic reads a size from the start of a text, so it would take "1,024MiB" for one byte."""
    if isinstance(value, bool) or (isinstance(value, str) and not _SIZE.fullmatch(value)):
        raise ValueError(f"should be a size such as 512MiB or 1.5GB, not {value!r:.60}")
    return value


Size = Annotated[ByteSize, BeforeValidator(_size)]


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    """The routers have working folders of their own."""
    return Path((info.context or {}).get("folder", ""), os.path.expanduser(path)).absolute()  # noqa: PTH111


File = Annotated[Path, AfterValidator(_beside_the_file)]


def _number_as_text(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be in quotes, since YAML reads it as true or false")
    return str(value) if isinstance(value, int | float) else value


Text = Annotated[str, BeforeValidator(_number_as_text)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        """Refuses unknown keys. A key with nothing after it takes its default."""
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise ValueError(cls._unknown_key(str(key)))
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def _unknown_key(cls, key: str) -> str:
        if close := difflib.get_close_matches(key.lower(), cls.model_fields, n=1, cutoff=0.7):
            return f"unknown key {key[:60]!r}; did you mean {close[0]!r}?"
        return f"unknown key {key[:60]!r}; the keys here are {', '.join(cls.model_fields)}"


def read_file(path: Path, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise ConfigError(f"{path}: the file can have at most {max_bytes >> 10} KiB")
    return content


def parse_yaml[Model: BaseModel](
    path: Path, content: bytes, model: type[Model], secret: bool = False
) -> Model:
    """Raises `ConfigError`. If `secret`, its message repeats no value, and no name that could be a key."""
    data = _plain_data(path, content, secret)
    try:
        return model.model_validate({} if data is None else data, context={"folder": path.parent})
    except ValidationError as error:
        raise ConfigError(f"{path}: {_describe(error.errors()[0], secret)}") from None


def _plain_data(path: Path, content: bytes, secret: bool) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if "\N{NO-BREAK SPACE}".encode() in content:
            cause += " (the file has a no-break space, which YAML does not take for a space)"
        raise ConfigError(f"{path}{line}: {_without_keys(cause) if secret else cause}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path}: not UTF-8 text (at position {error.position}: {error.reason})") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply") from None
    except ValueError as error:  # A value that YAML takes for a date or a number, and that is none.
        raise ConfigError(f"{path}: {_without_keys(str(error)) if secret else error}") from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would keep the last value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in mapping.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in lines:
                problem = f"{key.value!r:.60} is given twice, first on line {lines[key.value]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return mapping


def _without_keys(message: str) -> str:
    """Hides every word that is long enough for a key, unless it is the name of a setting."""
    names = {name for section in Section.__subclasses__() for name in section.model_fields}
    long_word = rf"\S{{{MIN_KEY_CHARS},}}"
    return re.sub(
        long_word, lambda word: word[0] if word[0].strip("',?") in names else "(not shown)", message
    )


def _describe(error: ErrorDetails, secret: bool) -> str:
    is_url = isinstance(error["input"], str) and "://" in error["input"]
    hidden = secret or is_url or not {"redis", "access", "tls", "env"}.isdisjoint(error["loc"][:2])
    got = "a value that is not shown" if hidden else reprlib.repr(error["input"])
    if error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        cause = "is required"
    elif error["type"] in ("model_type", "dict_type"):
        cause = f"should be `key: value` pairs, not {got}"
    else:
        cause = f"{error['msg'].removeprefix('Input ')} (got {got})"
    shown = _without_keys if secret else str
    key, cause = ".".join(shown(str(part)) for part in error["loc"]), shown(cause)
    return f"{key}: {cause}" if key else cause
