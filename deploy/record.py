"""A cluster's roster and its supervisor's claim, in the key-value store of Ray's head.

They last exactly as long as Ray knows the actors that they describe, whatever becomes of Redis.
"""

import time
from typing import Any

import ray
from ray._private.state import jobs
from ray.experimental import internal_kv as kv

from deploy.errors import DeployError
from deploy.roster import Roster

_ROSTER = b"roster"
# Ray takes a moment to notice that a killed supervisor's job has ended.
_CLAIM_S = 3


def load() -> Roster | None:
    saved = kv._internal_kv_get(_ROSTER, namespace=_namespace())
    return Roster.model_validate_json(saved) if saved else None


def save(roster: Roster) -> None:
    kv._internal_kv_put(_ROSTER, roster.model_dump_json(), namespace=_namespace())


def delete() -> None:
    kv._internal_kv_del(_ROSTER, namespace=_namespace())


def claim() -> None:
    """Makes this job the cluster's only supervisor until it ends, or raises.

    Each job names itself as the last one's successor, and only the first to do so succeeds.
    """
    deadline = time.monotonic() + _CLAIM_S
    own = ray.get_runtime_context().get_job_id()
    while True:
        last = _last_claimant()
        if job := _running_job(last):
            if time.monotonic() > deadline:
                where = f"process {job['DriverPid']} on {job['DriverIPAddress']}"
                raise DeployError(f"this file's cluster has a supervisor already: {where}")
            time.sleep(0.2)
        elif not kv._internal_kv_put(f"after/{last}", own, overwrite=False, namespace=_namespace()):
            return


def is_claimed() -> bool:
    return _running_job(_last_claimant()) is not None


def _last_claimant() -> str:
    job = ""
    while successor := kv._internal_kv_get(f"after/{job}", namespace=_namespace()):
        job = successor.decode()
    return job


def _running_job(job_id: str) -> dict[str, Any] | None:
    return next((job for job in jobs() if job["JobID"] == job_id and not job["IsDead"]), None)


def _namespace() -> bytes:
    return ray.get_runtime_context().namespace.encode()
