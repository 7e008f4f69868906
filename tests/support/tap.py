"""Watches and disturbs moves inside real engines.

Load it with `engine: {worker_extension_cls: tap.Tap}` and this folder on PYTHONPATH. It is steered by
files in the folder that BATON_TAP names:

    record   while it exists, log a SHA-256 of each block that is offered or has landed
    hold     while it exists, copies into a pool do not end
    poison   while it exists, a GPU's blocks are filled with NaN before a move, as the CPU's always are
    damage   {"where": "transit" | "retraction" | "boundary" | "unnoticed", "group": N}: spoil a block, once
    hang-PID while it exists, that engine's steps do not end, though its port answers
    deadly   while it exists, an engine dies over a request that has the seed `DEADLY_SEED`
    nan-PID  while it exists, that engine's pool is filled with NaN before each step

The hashes are of vLLM's own tensor for each layer, so they owe nothing to Baton's idea of the layout.
"""

import hashlib
import json
import os
import threading
import time
from pathlib import Path

import torch
from tapping import DEADLY_SEED

from engine.connector import BatonConnector
from engine.core import Engine
from engine.destination import PoolDestination
from kvtransfer.rank import LocalRank

FOLDER = Path(os.environ["BATON_TAP"])
connector = None
layers = {}
copying = threading.local()


class Tap:
    """vLLM imports this in every rank, which is all that is needed."""


def wrap(owner, name):
    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args: wrapper(original, *args))

    return install


def log(event, blocks, rows):
    if not (FOLDER / "record").exists():
        return
    config = connector._kv_cache_config
    lines = []
    for block, row in zip(blocks, rows, strict=True):
        names = sorted(config.kv_cache_groups[block.group].kv_cache_specs)
        pages = [layers[name].unflatten(0, (config.num_blocks, -1))[row] for name in names]
        data = torch.cat([page.contiguous().view(torch.uint8).flatten() for page in pages]).cpu().numpy()
        digest = hashlib.sha256(data).hexdigest()
        key = f"{block.group}/{block.index}/{block.checksum:x}"
        record = {"event": event, "pid": os.getpid(), "block": key, "sha256": digest}
        lines.append(json.dumps({**record, "index": block.index, "named": bool(block.name)}) + "\n")
    with (FOLDER / f"{os.getpid()}.jsonl").open("a") as file:
        file.write("".join(lines))


def take_damage(where, job):
    """The row to spoil, if this copy is the one."""
    try:
        order = json.loads((FOLDER / "damage").read_text())
        rows = [row for block, row in zip(job.blocks, job.rows, strict=True) if block.group == order["group"]]
        if order["where"] != where or not rows:
            return None
        (FOLDER / "damage").unlink()
    except FileNotFoundError:
        return None
    return rows[-1]


@wrap(BatonConnector, "register_kv_caches")
def remember(original, self, caches):
    global connector
    connector = self
    layers.update(caches)
    original(self, caches)


@wrap(LocalRank, "checksum")
async def offer(original, self, part):
    part = await original(self, part)
    log("offered", part.blocks, [block.row for block in part.blocks])
    return part


@wrap(LocalRank, "__init__")
def spoil_in_transit(original, self, memory, layout):
    original(self, memory, layout)

    @wrap(memory, "checksums")
    def checksums(original, blocks):
        if (job := getattr(copying, "job", None)) and (row := take_damage("transit", job)) is not None:
            connector.rows[row, 1000] ^= 1
            connector.rows[row, 1000].item()  # Wait for the GPU.
        return original(blocks)


@wrap(LocalRank, "_copy")
def copy(original, self, job):
    if job.outward:
        original(self, job)
        is_partial = any(b.group == connector.layout.body_group and not b.name for b in job.blocks)
        if (row := take_damage("retraction" if is_partial else "boundary", job)) is not None:
            self._mapped[job.peer][row * connector.layout.row_bytes + 1000] ^= 1
        return
    while (FOLDER / "hold").exists():
        (FOLDER / "held").touch()
        time.sleep(0.01)
    copying.job = job
    try:
        with torch.inference_mode():
            original(self, job)
            if (row := take_damage("unnoticed", job)) is not None:
                connector.rows[row] = 0
    finally:
        copying.job = None
    log("restored" if job.peer in self._mapped else "handed off", job.blocks, job.rows)


@wrap(Engine, "_step")
def step(original, self):
    while (FOLDER / f"hang-{os.getpid()}").exists():
        time.sleep(0.01)
    if (FOLDER / f"nan-{os.getpid()}").exists():
        connector.rows.numpy()[1:] = 0xFF
    if (FOLDER / "deadly").exists() and any(map(is_deadly, self.scheduler.requests.values())):
        os._exit(1)
    return original(self)


def is_deadly(request):
    """From its fifth token on, in either pool."""
    return request.sampling_params.seed == DEADLY_SEED and request.num_output_tokens >= 5


@wrap(PoolDestination, "_allocate")
def poison(original, self, *arguments):
    """Fill fresh blocks with NaN, so that what they held before cannot stand in for a missing copy."""
    rows = original(self, *arguments)
    if (
        rows is not None
        and hasattr(connector, "rows")
        and (not connector.rows.is_cuda or (FOLDER / "poison").exists())
    ):
        (position, tail), fresh = arguments, list(self._missing.values())
        for number, group in enumerate(connector.layout.groups if tail else ()):
            unread = range(group.held(position).start, group.live(position).start)
            fresh += self._engine.pool.rows(self._request.request_id, number, unread)
        with torch.inference_mode():
            connector.rows[fresh] = 0xFF
            connector.rows[0, 0].item()  # Wait for the GPU.
    return rows
