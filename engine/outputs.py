"""A step's outputs, one for each token."""

from collections.abc import Iterable
from typing import NamedTuple

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists


class Output(NamedTuple):
    """One request's part of a step."""

    core: EngineCoreOutput
    logprobs: LogprobsLists | None


def split_step(step: EngineCoreOutputs) -> Iterable[Output]:
    """One for each token, so that what a client is sent depends on the tokens alone."""
    for index, output in enumerate(step.outputs):
        rows = step.packed_logprobs and step.packed_logprobs.slice_request(index)
        last = len(output.new_token_ids) - 1
        if last > 0:  # Accepted drafts, or an adopted stream's backlog.
            for number, token in enumerate(output.new_token_ids[:last]):
                yield Output(EngineCoreOutput(output.request_id, [token]), _row(rows, number))
            output.new_token_ids = output.new_token_ids[last:]
        yield Output(output, _row(rows, max(last, 0)))


def _row(rows: LogprobsLists | None, number: int) -> LogprobsLists | None:
    return rows and rows.slice_request(number, 1)._replace(cu_num_generated_tokens=[0])
