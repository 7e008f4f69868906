"""vLLM's serving layer, set up once for both front doors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.chat_completion.stream_processor import ChatStreamProcessor
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.tokenize.protocol import TokenizeRequest
from vllm.entrypoints.serve.tokenize.serving import ServingTokenization
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.exceptions import VLLMNotFoundError, VLLMValidationError
from vllm.inputs import EngineInput
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.sampling_params import RequestOutputKind, SamplingParams

from engine import limits, v4_parser
from engine.frontend import Frontend
from engine.private_logs import keep_requests_out_of_logs


class Plan(NamedTuple):
    """What the front end needs to stream an answer."""

    prompt: EngineInput
    sampling: SamplingParams
    options: dict[str, Any]
    # For a chat: makes what parses one choice.
    new_processor: Callable[[], ChatStreamProcessor] | None


class Serving:
    def __init__(self, frontend: Frontend, aliases: Sequence[str]) -> None:
        keep_requests_out_of_logs()
        name = frontend.model_config.served_model_name
        self.names = list(dict.fromkeys([name, *aliases]))
        self.models = OpenAIServingModels(frontend, [BaseModelPath(alias, name) for alias in self.names])
        reasoning = frontend.vllm_config.structured_outputs_config.reasoning_parser
        is_v4 = reasoning == v4_parser.NAME
        parsers = {
            "reasoning_parser": reasoning,
            "tool_parser": v4_parser.NAME if is_v4 else None,
            "enable_auto_tools": is_v4,
        }
        renderer = _Renderer(frontend.model_config, frontend.renderer, request_logger=None, **parsers)
        common = {"online_renderer": renderer, "request_logger": None, "enable_prompt_tokens_details": True}
        self.tokenization = ServingTokenization(self.models, renderer)
        self.completions = OpenAIServingCompletion(frontend, self.models, **common)
        self.chat = OpenAIServingChat(frontend, self.models, "assistant", **common, **parsers)
        self.messages = AnthropicServingMessages(frontend, self.models, "assistant", **common, **parsers)
        self.responses = OpenAIServingResponses(frontend, self.models, **common, **parsers)
        self.responses.enable_store = False  # It would be one router's, and every tenant's.
        if is_v4:
            self.chat.parser_cls = self.messages.parser_cls = self.responses.parser = v4_parser.V4Parser
        self._renderer = renderer

    async def render(self, request: Any) -> EngineInput:
        """`request` is vLLM's model of a chat or of a completion with one prompt."""
        if missing := await self.completions._check_model(request):
            raise VLLMNotFoundError(missing.error.message)
        is_chat = isinstance(request, ChatCompletionRequest)
        result = await (self._renderer.render_chat if is_chat else self._renderer.render_completion)(request)
        if isinstance(result, ErrorResponse):
            raise VLLMValidationError(result.error.message)
        (prompt,) = result[1] if is_chat else result
        return prompt

    async def plan(self, request: Any) -> Plan:
        """The steps that vLLM takes for such a request over HTTP, short of starting it."""
        chat, prompt = self.chat, await self.render(request)
        token_ids, is_chat = prompt["prompt_token_ids"], isinstance(request, ChatCompletionRequest)
        max_tokens = get_max_tokens(
            chat.model_config.max_model_len,
            request.max_completion_tokens if is_chat else request.max_tokens,
            len(token_ids),
            chat.default_sampling_params,
            chat.override_max_tokens,
        )
        sampling = request.to_sampling_params(max_tokens, chat.default_sampling_params)
        sampling.output_kind = RequestOutputKind.DELTA
        if not is_chat:
            return Plan(prompt, sampling, {}, None)
        template = chat._effective_chat_template_kwargs(request)

        def new_processor() -> ChatStreamProcessor:
            parser = chat.parser_cls and chat._make_parser(request, chat.renderer.tokenizer, template)
            return ChatStreamProcessor(
                request, parser, enable_auto_tools=chat.enable_auto_tools, parser_cls=chat.parser_cls
            )

        options = {}
        if sampling.structured_outputs:
            options = chat._engine_reasoning_kwargs(request, new_processor().parser, template, token_ids)
        return Plan(prompt, sampling, options, new_processor)


class _Renderer(OnlineRenderer):
    """Every endpoint's request passes through one of these two methods."""

    async def preprocess_chat(
        self, request: Any, messages: list[Any], tool_dicts: list[dict[str, Any]] | None = None, **rest: Any
    ) -> Any:
        limits.check_options(request)
        limits.check_chat(messages, tool_dicts)
        conversation, prompts = await super().preprocess_chat(request, messages, tool_dicts, **rest)
        return conversation, self._with_room(request, prompts)

    async def preprocess_completion(self, request: Any, *args: Any, **rest: Any) -> Any:
        limits.check_options(request)
        return self._with_room(request, await super().preprocess_completion(request, *args, **rest))

    def _with_room(self, request: Any, prompts: list[EngineInput]) -> list[EngineInput]:
        """vLLM would blame `max_tokens` for a prompt that just fills the context."""
        most = self.model_config.max_model_len
        is_full = any(len(prompt["prompt_token_ids"]) >= most for prompt in prompts)
        if is_full and not isinstance(request, TokenizeRequest):
            raise VLLMValidationError(
                f"the prompt leaves no room for an answer in a context of {most} tokens"
            )
        return prompts
