"""The keys and the certificates in force, kept up to date with their files."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from baton.config import Config
from baton.settings import ConfigError, read_file
from router.keys import Holder, Keys
from router.meter import Meter
from router.tls import Identity, ServerTls

logger = logging.getLogger(__name__)


POLL_S = 0.5
MAX_FILE_BYTES = 1 << 20


class Watched[T]:
    """Hands `use` what some files say: now, or it raises `ConfigError`, and after each sound change.

    Contents are compared, so it does not matter how a file is replaced.
    """

    def __init__(self, paths: Sequence[Path], parse: Callable[..., T], use: Callable[[T], None]) -> None:
        self._paths, self._parse, self._use = paths, parse, use
        self._seen = self._tried = self._read()
        self.is_sound = True
        use(self._parsed())

    async def poll(self) -> None:
        seen, self._seen = self._seen, await asyncio.to_thread(self._read)
        if seen != self._seen or seen == self._tried:  # A file that is being written is left until it rests.
            return
        self._tried = seen
        try:
            self._use(await asyncio.to_thread(self._parsed))
        except Exception as error:
            self.is_sound = False
            cause = error if isinstance(error, ConfigError) else f"{self._paths[0]}: {type(error).__name__}"
            logger.error("Keeping the last good file: %s", cause)
        else:
            self.is_sound = True
            logger.warning("Reloaded %s", ", ".join(map(str, self._paths)))

    def _read(self) -> list[bytes] | str:
        try:
            return [read_file(path, MAX_FILE_BYTES) for path in self._paths]
        except ConfigError as error:
            return str(error)

    def _parsed(self) -> T:
        if isinstance(self._tried, str):
            raise ConfigError(self._tried)
        return self._parse(*self._tried)


class Credentials:
    """Raises `ConfigError` if a file is bad from the start."""

    def __init__(self, config: Config, meter: Meter) -> None:
        self._meter = meter
        # By the key's digest. None if the cluster has no keys.
        self.holders: dict[bytes, Holder] | None = None
        self.tls: ServerTls | None = None
        self.files: dict[str, Watched[Keys] | Watched[Identity]] = {}
        if path := config.access.keys_file:
            self.files["keys"] = Watched([path], lambda content: Keys.parse(path, content), self._use_keys)
        if tls := config.tls:
            paths = [tls.cert_file, tls.key_file, *filter(None, [tls.client_ca_file])]
            self.tls = ServerTls()
            self.files["tls"] = Watched(paths, lambda *contents: Identity.parse(tls, *contents), self.tls.use)

    async def keep_fresh(self) -> None:
        while self.files:
            await asyncio.sleep(POLL_S)
            for watched in self.files.values():
                await watched.poll()

    def _use_keys(self, keys: Keys) -> None:
        self.holders = keys.holders()
        self._meter.limit(keys.tenants)
