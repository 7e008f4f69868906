"""A private Ray cluster's folder, by which a later `baton up` or `baton down` finds it.

Only its user can enter it, since it holds Ray's token. Locks say who is alive, so nothing in it goes
stale. The cluster lasts while a supervisor holds its lock, or while `serving` lists router addresses.
"""

import fcntl
import hashlib
import os
import secrets
import stat
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from deploy import lifeline
from deploy.errors import DeployError

Holder = Literal["supervisor", "keeper"]


def cluster_name(config_file: Path | None) -> str:
    """A cluster is known by the path of its file. Links are not followed, since a mount may repoint them."""
    path = os.fsencode(os.path.abspath(config_file)) if config_file else b""  # noqa: PTH100
    return f"baton-{hashlib.sha256(path).hexdigest()[:16]}"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ray_address = path / "ray-address"
        self.keeper_pid = path / "keeper-pid"
        self.keeper_log = path / "keeper.log"
        self.token = path / "token"
        self.head_state = path / "head"
        self._serving = path / "serving"

    @classmethod
    def claim(cls, name: str) -> Self:
        """For the supervisor, until its process ends."""
        folder = cls(_root() / name)
        folder.path.mkdir(mode=0o700, exist_ok=True)
        # A keeper that is ending looks at this lock, and holds it from then on.
        deadline = time.monotonic() + 2
        while not folder.hold("supervisor"):
            if time.monotonic() > deadline:
                raise DeployError("this file's cluster has a supervisor already: another `baton up` runs it")
            time.sleep(0.1)
        if not folder.is_kept():
            folder.release()
            folder.token.touch(mode=0o600)
            folder.token.write_text(secrets.token_hex(32))
        return folder

    @classmethod
    def serving(cls, grpc_address: str) -> Self | None:
        """The running cluster that has a router at this address."""
        wanted = set(lifeline.spellings(grpc_address))
        for folder in map(cls, _root().iterdir()):
            with suppress(OSError):
                if (
                    wanted & set(map(lifeline.spelling, folder._serving.read_text().split()))
                    and folder.is_kept()
                ):
                    return folder
        return None

    def hold(self, holder: Holder) -> bool:
        """Takes the lock until this process ends, if it is free."""
        return self._lock(holder, fcntl.LOCK_EX) is not None

    def is_kept(self) -> bool:
        if (descriptor := self._lock("keeper", fcntl.LOCK_SH)) is not None:
            os.close(descriptor)
        return descriptor is None

    def wait_for_end(self) -> None:
        while self.is_kept():
            time.sleep(0.05)

    def retain(self, grpc_addresses: Iterable[str]) -> None:
        self._serving.write_text(" ".join(grpc_addresses))

    def is_retained(self) -> bool:
        return self._serving.exists()

    def release(self) -> None:
        self._serving.unlink(missing_ok=True)

    def _lock(self, holder: Holder, mode: int) -> int | None:
        # The keeper's lock is on the folder itself, which also keeps systemd from cleaning it away.
        if holder == "keeper":
            descriptor = os.open(self.path, os.O_RDONLY)
        else:
            descriptor = os.open(self.path / holder, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor


def _root() -> Path:
    root = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).absolute() / f"baton-{os.getuid()}"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise DeployError(f"cannot create {root}: {error.strerror}") from None
    found = root.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise DeployError(f"{root} must be a folder that only you can enter; remove it, or set RAY_TMPDIR")
    return root
