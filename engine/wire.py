"""vLLM's requests and outputs as the frames that worker messages carry. Never pickle."""

from collections.abc import Sequence

import msgspec
import numpy as np
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

# These keep state during a call, so only an event loop uses them.
_encoder = MsgpackEncoder()
_outputs = MsgpackDecoder(EngineCoreOutputs, share_mem=False)


def encode_request(request: EngineCoreRequest) -> list[bytes]:
    """Without its id, which holds the client's own text, and its priority, which is the router's affair."""
    tokens = np.asarray(request.prompt_token_ids, dtype=np.int32)
    bare = msgspec.structs.replace(
        request, prompt_token_ids=tokens, request_id="", external_req_id=None, priority=0
    )
    try:
        return _frames(bare)
    except (OverflowError, UnicodeEncodeError):
        raise VLLMValidationError("an option has an integer past 64 bits, or half a surrogate pair") from None


def decode_request(frames: Sequence[bytes]) -> EngineCoreRequest:
    """Any thread may call this."""
    return MsgpackDecoder(EngineCoreRequest, share_mem=False).decode(list(frames))


def encode_outputs(outputs: EngineCoreOutputs) -> list[bytes]:
    return _frames(outputs)


def decode_outputs(frames: Sequence[bytes]) -> EngineCoreOutputs:
    return _outputs.decode(list(frames))


def _frames(message: object) -> list[bytes]:
    return [bytes(frame) for frame in _encoder.encode(message)]
