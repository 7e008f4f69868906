"""The names by which workers will know a prompt's blocks."""

import json
from collections.abc import Mapping

from vllm.v1.engine import EngineCoreRequest

from baton.v1.worker_pb2 import WorkerInfo
from kvtransfer.names import BodyNames, model_name
from prefill.policy import last_boundary


class Naming:
    def __init__(self, cache_groups: Mapping[str, str]) -> None:
        self._groups = cache_groups
        self._model, self._block_tokens = b"", 1

    def learn(self, worker: WorkerInfo) -> None:
        """All workers are alike in this."""
        self._model, self._block_tokens = model_name(worker.fingerprint), worker.block_tokens

    def name(self, request: EngineCoreRequest, tenant: str) -> list[bytes]:
        """Salts the request for its tenant, and returns the names of the blocks that its prefill may skip."""
        owner = ["group", self._groups[tenant]] if tenant in self._groups else ["tenant", tenant]
        request.cache_salt = json.dumps([*owner, request.cache_salt])
        if request.sampling_params.skip_reading_prefix_cache:
            return []
        tokens, size = request.prompt_token_ids, self._block_tokens
        return BodyNames(self._model, request.cache_salt, size).up_to(
            tokens, last_boundary(len(tokens), size)
        )
