"""vLLM's renderer for DeepSeek-V4, which tokenizes with fastokens, in pieces.

In one piece, a million tokens would hold the GIL while they are converted, and fastokens would use every
core, with a cache for each.
"""

import re
from collections.abc import Iterator
from typing import Any

from fastokens import Tokenizer
from vllm.renderers import TokenizeParams
from vllm.renderers.deepseek_v4 import DeepseekV4Renderer
from vllm.utils.async_utils import make_async

PIECE_CHARS = 8192
SHORT_MESSAGES = 64
# No token of V4's spans the end of a word, nor the end of a run of Chinese characters.
_CUT = re.compile("(?<=[^\\W\\d_]) |(?<=[\u4e00-\u9fa5])[\u3002\uff0c]")


class V4Renderer(DeepseekV4Renderer):
    def __init__(self, *args: Any) -> None:
        """A short prompt is rendered on the event loop, so that it never waits for a thread."""
        super().__init__(*args)
        if self.tokenizer is None:
            return
        self._encoder = Tokenizer.from_json_str(self.tokenizer.backend_tokenizer.to_str())
        self._encoder.encode("The first call builds its tables.")
        template_aside = make_async(self._apply_chat_template, self._executor)
        tokenize_aside = make_async(self._tokenize_text_prompt, self._executor)

        async def template(**arguments: Any) -> Any:
            if len(arguments["messages"]) > SHORT_MESSAGES:
                return await template_aside(**arguments)
            return self._apply_chat_template(**arguments)

        async def tokenize(prompt: dict[str, Any], params: TokenizeParams) -> Any:
            if len(prompt["prompt"]) > PIECE_CHARS:
                return await tokenize_aside(prompt, params)
            return self._tokenize_text_prompt(prompt, params)

        self._apply_chat_template_async, self._tokenize_text_prompt_async = template, tokenize

    def _tokenize_prompt(self, prompt: dict[str, Any], params: TokenizeParams) -> dict[str, Any]:
        is_framed = params.add_special_tokens and self._encoder.num_special_tokens_to_add(False)
        if is_framed or params.truncate_prompt_tokens is not None or params.return_token_offsets:
            return super()._tokenize_prompt(prompt, params)
        token_ids: list[int] = []
        most = params.max_input_tokens
        for piece in _pieces(prompt["prompt"]):
            token_ids += self._encoder.encode(piece).ids
            if most is not None and len(token_ids) > most:  # One too many is enough to refuse it.
                del token_ids[most + 1 :]
                break
        return self._build_tokens_prompt(token_ids, prompt)


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        cut = _CUT.search(text, start + PIECE_CHARS)
        end = cut.start() if cut else len(text)
        yield text[start:end]
        start = end
