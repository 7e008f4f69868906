"""What a request may not ask for, by name. vLLM would ignore some of it, and its engine would die of some."""

import json
import re
from collections.abc import Iterator
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers.chat_utils import has_non_text_content
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample import logit_bias

MAX_CHOICES = 128
MAX_SCHEMA_BYTES = 512 << 10
MAX_NESTING = 64

_GUIDED = ("json", "regex", "choice", "grammar", "decoding_backend", "whitespace_pattern")
_REFUSED = {
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), "the cluster moves caches by itself"),
    **dict.fromkeys(("vllm_xargs", "logits_processors"), "the workers run no extensions"),
    **dict.fromkeys(("prompt_embeds", "audio"), "only text and token ids are served"),
    **dict.fromkeys(("functions", "function_call"), "use tools and tool_choice"),
    **{f"guided_{kind}": "use structured_outputs or response_format" for kind in _GUIDED},
    "use_beam_search": "use n",
    "watermarking": "no watermark is applied",
    "return_weight_versions": "the weights never change",
    "web_search_options": "the cluster runs no tools",
}
# In JSON text, a quote within a string is escaped, so this finds only keys.
_REMOTE_REFERENCE = re.compile(r'"\$(?:ref|dynamicRef|recursiveRef)": "(?!#)')


def check_options(request: Any) -> None:
    """`request` is one of vLLM's request models."""
    given = vars(request) | request.model_extra
    for name, advice in _REFUSED.items():
        if given.get(name):
            raise VLLMValidationError(f"{name} is not supported: {advice}", parameter=name)
    choices = given.get("n") or 1
    if given.get("best_of") not in (None, choices):
        raise VLLMValidationError("best_of is not supported: use n", parameter="best_of")
    if isinstance(choices, int) and choices > MAX_CHOICES:
        raise VLLMValidationError(f"n is {choices}, but may be at most {MAX_CHOICES}", parameter="n")


def check_chat(messages: list[Any], tools: list[dict[str, Any]] | None) -> None:
    for message in messages:
        if isinstance(message, dict) and isinstance(message.get("content"), Iterator):  # Pydantic's.
            message["content"] = list(message["content"])
    if has_non_text_content(messages):  # vLLM would download a multimodal model's media.
        problem = "a message may hold only text: image_url, audio, video and file parts are not supported"
        raise VLLMValidationError(problem, parameter="messages")
    if tools:
        _check_size("tools", tools)


def check_sampling(params: SamplingParams) -> None:
    """Takes them as an engine would get them. Its sampler raises past these sizes."""
    stops = len(params.all_stop_token_ids) if params.min_tokens else 0
    for name, count, most in (
        ("stop_token_ids", stops, logit_bias.MAX_NUM_STOP_TOKEN_IDS),
        ("logit_bias", len(params.logit_bias or ()), logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("allowed_token_ids", len(params.allowed_token_ids or ()), logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS),
    ):
        if count > most:
            raise VLLMValidationError(f"{name} has {count} tokens, but may have {most}", parameter=name)


def check_grammar(form: Any) -> None:
    """`form` is a `StructuredOutputsParams`."""
    name = "structured_outputs"
    _check_size(name, [form.regex, form.choice, form.grammar, form.whitespace_pattern])
    for schema in filter(None, (form.json, form.structural_tag)):
        text = _check_size(name, parse_json(name, schema) if isinstance(schema, str) else schema)
        if _REMOTE_REFERENCE.search(text):
            raise VLLMValidationError("a $ref may point only into its own schema", parameter=name)


def parse_json(name: str, text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        raise VLLMValidationError(f"{name} is not JSON: {error}", parameter=name) from None
    check_nesting(name, value)
    return value


def check_nesting(name: str, value: Any) -> None:
    level = [[value]]
    for _ in range(MAX_NESTING + 1):
        members = (one.values() if isinstance(one, dict) else one for one in level)
        if not (level := [member for some in members for member in some if type(member) in (dict, list)]):
            return
    raise _too_deep(name)


def _too_deep(name: str) -> VLLMValidationError:
    return VLLMValidationError(f"{name} may nest at most {MAX_NESTING} levels deep", parameter=name)


def _check_size(name: str, value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    if (size := len(text.encode(errors="replace"))) > MAX_SCHEMA_BYTES:
        problem = f"{name} has {size} bytes, but may have at most {MAX_SCHEMA_BYTES >> 10} KiB"
        raise VLLMValidationError(problem, parameter=name)
    return text
