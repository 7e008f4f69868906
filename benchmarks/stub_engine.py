"""Makes a stock vLLM engine recite a script. Name `stub_engine.Extension` as its worker extension."""

import queue
from contextlib import suppress

from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc

from stub_model import Reciter


class Extension:
    """vLLM imports it in the engine's process, before the engine's loop starts."""


def _recite(core: EngineCoreProc) -> None:
    reciter = Reciter(core.vllm_config.model_config.model)

    def send(outputs: list) -> None:
        finished = {output.request_id for output in outputs if output.finished}
        core.output_queue.put((0, EngineCoreOutputs(outputs=outputs, finished_requests=finished or None)))

    while core._handle_shutdown():
        if reciter.wait_s() == 0:
            send(reciter.step())
        with suppress(queue.Empty):
            kind, message = core.input_queue.get(timeout=reciter.wait_s())
            if kind == EngineCoreRequestType.ADD:
                request = message[0]
                reciter.begin(request.request_id, 0, request.max_tokens)
                send([reciter.say(request.request_id)])
            elif kind == EngineCoreRequestType.ABORT:
                for name in message:
                    reciter.end(name)
            else:
                core._handle_client_request(kind, message)
    raise SystemExit


EngineCoreProc.run_busy_loop = _recite
