"""vLLM's `AsyncLLM` with a cluster in the place of its engine.

Rendering, request checks, `n` > 1, detokenizing, stop strings and logprobs are all vLLM's own, and so
is any serving layer on top.
"""

import asyncio
import copy
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, Protocol

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput
from vllm.outputs import RequestOutput
from vllm.renderers import renderer_from_config
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from engine import limits, v4_parser
from engine.outputs import Output
from engine.v4_renderer import V4Renderer

# How many tokens of a resumed answer are gone through before other streams get a turn.
REPLAY_TOKENS = 256
# Otherwise a prompt that is no chat would count as unfinished reasoning, and its grammar would never apply.
_NOT_THINKING = {"chat_template_kwargs": {"thinking": False}}

# Called with None when a request is accepted, or with why it is not. vLLM starts a stream before that.
on_verdict = ContextVar[Callable[[Exception | None], None]]("on_verdict", default=lambda error: None)


class Backend(Protocol):
    def check_admission(self, count: int) -> None:
        """Raise if this many new requests cannot be taken now."""

    async def add_request_async(self, request: EngineCoreRequest) -> None: ...

    async def abort_requests_async(self, request_ids: list[str]) -> None: ...


class Steps:
    """A request's outputs until they are taken. Unlike vLLM's own collector, it keeps them apart."""

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id
        self.output: list[RequestOutput] = []
        self._error: Exception | None = None
        self._news = asyncio.Event()

    def put(self, output: RequestOutput | Exception) -> None:
        if isinstance(output, Exception):
            self._error = output
        else:
            self.output.append(output)
        self._news.set()

    async def take(self) -> list[RequestOutput]:
        while not self.output:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        outputs, self.output = self.output, []
        return outputs


class _NoAdapters:
    async def ensure_loaded(self, adapter: None) -> None:
        pass


class Frontend(AsyncLLM):
    errored = False

    def __init__(self, config: VllmConfig, backend: Backend) -> None:
        self.vllm_config, self.model_config = config, config.model_config
        self.scheduler_config, self.observability_config = (
            config.scheduler_config,
            config.observability_config,
        )
        if self.model_config.tokenizer_mode == v4_parser.NAME:
            self.renderer = V4Renderer(config, cached_tokenizer_from_config(self.model_config))
        else:
            self.renderer = renderer_from_config(config)
        self.input_processor = InputProcessor(config, self.renderer)
        self.input_processor.structured_outputs_config = None  # `_check_grammar` does that, off the loop.
        self.output_processor = OutputProcessor(self.renderer.tokenizer, collect_stats=False)
        self.engine_core = backend
        self.log_requests = False
        self.output_handler = None
        self._supported_tasks = ("generate",)
        self._dp_lora_manager = _NoAdapters()

    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        self.engine_core.check_admission(n)

    async def add_request(
        self, request_id: str, prompt: EngineInput, params: SamplingParams, **options: Any
    ) -> RequestOutputCollector:
        try:
            reasoning = options.pop("reasoning_parser_kwargs", None)
            if params.structured_outputs:
                await asyncio.to_thread(self._check_grammar, params)
                options["reasoning_parser_kwargs"] = reasoning or _NOT_THINKING
            collector = await super().add_request(request_id, prompt, params, **options)
        except Exception as error:
            on_verdict.get()(error)
            raise
        on_verdict.get()(None)
        return collector

    async def start(
        self, request_id: str, prompt: EngineInput, params: SamplingParams, **options: Any
    ) -> Steps:
        """`request_id` must be unique. The caller aborts `Steps.request_id` if it leaves early."""
        collector = await self.add_request(request_id, prompt, params, **options)
        steps, processor = Steps(collector.request_id), self.output_processor
        if collector.output:
            steps.put(collector.output)
        for choice in processor.external_req_ids[request_id]:
            processor.request_states[choice].queue = steps
        return steps

    def choice_index(self, request_id: str) -> int:
        return self.output_processor.request_states[request_id].request_index

    def shutdown(self, timeout: float | None = None) -> None:
        """The workers are not ours to stop."""

    def deliver(self, outputs: Iterable[Output]) -> tuple[list[str], list[str]]:
        """Hand tokens to their clients. Returns the requests ended by a stop string, and by an error."""
        stopped, failed = [], []
        for output in outputs:
            try:
                processed = self.output_processor.process_outputs(
                    [output.core], packed_logprobs=output.logprobs
                )
                stopped += processed.reqs_to_abort
            except Exception as error:  # The step's other streams must still get their tokens.
                self.fail(output.core.request_id, error)
                failed.append(output.core.request_id)
        return stopped, failed

    async def replay(self, request_id: str, token_ids: list[int]) -> list[str]:
        """Bring a new request to where these tokens had brought it. Returns the text that went with each."""
        if token_ids and max(token_ids) >= self.model_config.get_vocab_size():
            raise VLLMValidationError(f"token id {max(token_ids)} is outside the vocabulary")
        detokenizer, texts = self.output_processor.request_states[request_id].detokenizer, []
        for token in token_ids:
            if detokenizer.update([token], False):
                raise VLLMValidationError("the answer has already reached a stop string")
            texts.append(detokenizer.get_next_output_text(False, True))
            if not len(texts) % REPLAY_TOKENS:
                await asyncio.sleep(0)
        return texts

    def fail(self, request_id: str, error: Exception) -> None:
        if state := self.output_processor.request_states.get(request_id):
            state.queue.put(error)

    def unread(self, request_id: str) -> object | None:
        """What a client has not taken yet. It stays the same object, and grows, until it is taken."""
        state = self.output_processor.request_states.get(request_id)
        return state and state.queue.output

    def _check_grammar(self, params: SamplingParams) -> None:
        """Also chooses the grammar's backend, in a copy, since the prompts of one request share theirs."""
        form = params.structured_outputs = copy.copy(params.structured_outputs)
        limits.check_grammar(form)
        config = self.vllm_config.structured_outputs_config
        params._validate_structured_outputs(self.model_config, config, self.renderer.tokenizer)

    async def _add_request(self, request: EngineCoreRequest, *args: object) -> None:
        try:
            await super()._add_request(request, *args)
        except BaseException:  # vLLM's own engine never refuses, so it would keep the request's state.
            self.output_processor.abort_requests([request.request_id], internal=True)
            raise

    def _run_output_handler(self) -> None:
        """Outputs are pushed to `deliver`."""
