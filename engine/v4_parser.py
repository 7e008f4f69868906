"""vLLM's parser of DeepSeek-V4's reasoning and DSML calls, made to give one result however the text is split.

As vLLM serves it, a stream and a whole answer take different ways through it, and they differ when an answer
is cut short, spells a marker in pieces or quotes one in an argument. Here both take the stream's way, and by
their text alone. The parser is given each DSML tag whole, so half a tag or a stray one never becomes text.
"""

import re
from collections.abc import Sequence
from typing import Any, Self

from vllm.entrypoints.generate.base.protocol import DeltaMessage, FunctionCall
from vllm.parser.deepseek_v4 import DSML_THINK_END, DSML_THINK_START, DeepSeekV4Parser
from vllm.parser.engine.events import EventType, SemanticEvent
from vllm.parser.engine.parser_engine_config import ParserState
from vllm.tool_parsers.deepseekv4_engine_tool_parser import DeepSeekV4EngineToolParser

NAME = "deepseek_v4"
_DSML = "｜DSML｜"
_TAG = re.compile(rf"(</?{_DSML}[^<>\n]{{0,300}}>)")
_UNFINISHED_TAG = re.compile(r"</?(?:｜(?:D(?:S(?:M(?:L(?:｜[^<>\n]{0,300})?)?)?)?)?)?\Z")
_PROSE = (ParserState.CONTENT, ParserState.REASONING)


class V4Parser(DeepSeekV4Parser):
    tool_parser_cls = DeepSeekV4EngineToolParser  # vLLM returns calls only if there is one.
    # The end of the text, while it may become a tag.
    _held: str
    _deferred_content: str
    # Tokens that have been looked at, and those of them that were reasoning.
    _counted: int
    _thought: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._knows_prompt = False
        self._reset()

    @property
    def reasoning_parser(self) -> Self:
        """With one, vLLM tells the engine to hold a grammar back until the reasoning ends."""
        return self

    def prepare_structured_tag(self, tag: str | None, tool_server: None) -> str | None:
        return tag

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._prompt_closes_reasoning, self._knows_prompt = self.is_reasoning_end(prompt_token_ids), True
        self._reset()

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        if prompt_token_ids and not self._knows_prompt:
            self.set_prompt_token_ids(prompt_token_ids)
        text, self._held = self._held + delta_text, ""
        if text and not finished and self._is_plain(text):
            if self._engine.state is ParserState.CONTENT and self._content_has_nonws:
                return DeltaMessage(content=text)
            if self._engine.state is ParserState.REASONING and request.include_reasoning:
                return DeltaMessage(reasoning=text)
        if "<" in text and (tag := _UNFINISHED_TAG.search(text)):
            text, self._held = text[: tag.start()], tag.group()
        self._is_last = finished
        return super().parse_delta(text, [], request, finished=finished)

    def parse(
        self, model_output: str, request: Any, *_: object, **__: object
    ) -> tuple[str | None, str | None, list[FunctionCall] | None]:
        self._reset()
        delta = self.parse_delta(model_output, [], request, finished=True) or DeltaMessage()
        calls = [
            FunctionCall(id=call.id, name=call.function.name, arguments=call.function.arguments or "")
            for call in delta.tool_calls
        ]
        return delta.reasoning, delta.content, calls or None

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        """`token_ids` are all of the answer's so far."""
        start, end, dsml = map(self.vocab.get, (DSML_THINK_START, DSML_THINK_END, _DSML))
        special = self.model_tokenizer.all_special_ids
        for token in token_ids[self._counted :]:
            if token in (start, end):
                self._is_thinking = token == start
            elif self._is_thinking and token == dsml and self._tool_slots:  # The call began a token ago.
                self._is_thinking, self._thought = False, max(self._thought - 1, 0)
            elif self._is_thinking and token not in special:
                self._thought += 1
        self._counted = len(token_ids)
        return self._thought

    def _reset(self, initial_state: ParserState | None = None) -> None:
        super()._reset(initial_state)
        self._held, self._is_last = "", False
        self._is_thinking = self._engine.state is ParserState.REASONING
        self._counted = self._thought = 0

    def _feed(self, text: str, _: Sequence[int]) -> list[SemanticEvent]:
        engine, events = self._engine, []
        for place, piece in enumerate(_TAG.split(text) if _DSML in text else (text,)):
            is_tag = place % 2
            if piece and not (is_tag and engine.state in _PROSE and not self._opens_call(piece)):
                events += engine.feed(piece, ())
        if self._is_last and self._held in ("<", "</") and engine.state in _PROSE:  # It may be no tag at all.
            events += engine.feed(self._held, ())
        return events

    def _events_to_delta(self, events: list[SemanticEvent], finished: bool = False) -> DeltaMessage | None:
        """Text that was held back goes first. vLLM passes it over in a delta that has a call."""
        if self._deferred_content:
            events = [SemanticEvent(EventType.TEXT_CHUNK, self._deferred_content), *events]
            self._deferred_content = ""
        return super()._events_to_delta(events, finished)

    def _strip_trailing_reasoning(self, delta: DeltaMessage | None) -> DeltaMessage | None:
        """White space that ends the reasoning stays held back, since the model may reason again."""
        return super()._strip_trailing_reasoning(delta) if delta and delta.reasoning else delta

    def _is_plain(self, text: str) -> bool:
        """Nothing is held back, nor would any of this be. Most tokens are so, and can skip the parser."""
        deferred = self._deferred_reasoning if self._engine.state is ParserState.REASONING else ""
        is_holding = self._engine._lexer.buffer or deferred or self._deferred_content
        return not (is_holding or "<" in text or text[-1].isspace())

    def _opens_call(self, tag: str) -> bool:
        config = self.parser_engine_config
        return any(
            tag.startswith(config.terminals[terminal])
            for state, terminal in config.transitions
            if state is self._engine.state
        )
