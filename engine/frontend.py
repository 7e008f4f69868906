"""vLLM's `AsyncLLM` with a cluster in the place of its engine.

Rendering, request checks, `n` > 1, detokenizing, stop strings and logprobs are all vLLM's own, and so
is any serving layer on top.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput
from vllm.renderers import renderer_from_config
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.outputs import LogprobsLists


class Backend(Protocol):
    def check_admission(self, count: int) -> None:
        """Raise if this many new requests cannot be taken now."""

    async def add_request_async(self, request: EngineCoreRequest) -> None: ...

    async def abort_requests_async(self, request_ids: list[str]) -> None: ...


class Output(NamedTuple):
    """One request's part of a step."""

    core: EngineCoreOutput
    logprobs: LogprobsLists | None


def split_step(step: EngineCoreOutputs) -> Iterable[Output]:
    for index, output in enumerate(step.outputs):
        rows = step.packed_logprobs and step.packed_logprobs.slice_request(index)
        yield Output(output, rows._replace(cu_num_generated_tokens=[0]) if rows else None)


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
        self.renderer = renderer_from_config(config)
        self.input_processor = InputProcessor(config, self.renderer)
        self.output_processor = OutputProcessor(self.renderer.tokenizer, collect_stats=False)
        self.engine_core = backend
        self.log_requests = False
        self.output_handler = None
        self._supported_tasks = ("generate",)
        self._dp_lora_manager = _NoAdapters()

    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        self.engine_core.check_admission(n)

    def check_prompt(self, prompt: EngineInput) -> None:
        """Refuse a bad length or token id now. vLLM would do so only once a streamed reply has begun."""
        self.input_processor._validate_model_inputs(None, prompt)

    def shutdown(self, timeout: float | None = None) -> None:
        """The workers are not ours to stop."""

    def deliver(self, outputs: Iterable[Output]) -> list[str]:
        """Hand tokens to their clients. Returns the requests that a stop string or an error has ended."""
        stopped = []
        for output in outputs:
            try:
                processed = self.output_processor.process_outputs(
                    [output.core], packed_logprobs=output.logprobs
                )
                stopped += processed.reqs_to_abort
            except Exception as error:  # The step's other streams must still get their tokens.
                self.fail(output.core.request_id, error)
                stopped.append(output.core.request_id)
        return stopped

    def replay(self, request_id: str, token_ids: list[int]) -> str:
        """Bring a new request's text to where these tokens had brought it, and return that text."""
        if token_ids and max(token_ids) >= self.model_config.get_vocab_size():
            raise VLLMValidationError(f"token id {max(token_ids)} is outside the vocabulary")
        detokenizer = self.output_processor.request_states[request_id].detokenizer
        if detokenizer.update(token_ids, False):
            raise VLLMValidationError("the answer has already reached a stop string")
        return detokenizer.get_next_output_text(False, True)

    def fail(self, request_id: str, error: Exception) -> None:
        if state := self.output_processor.request_states.get(request_id):
            state.queue.put(error)

    def unread(self, request_id: str) -> object | None:
        """What a client has not taken yet. It stays the same object, and grows, until it is taken."""
        state = self.output_processor.request_states.get(request_id)
        return state and state.queue.output

    async def _add_request(self, request: EngineCoreRequest, *args: object) -> None:
        try:
            await super()._add_request(request, *args)
        except Exception:  # vLLM's own engine never refuses, so it would keep the request's state.
            self.output_processor.abort_requests([request.request_id], internal=True)
            raise

    def _run_output_handler(self) -> None:
        """Outputs are pushed to `deliver`."""
