"""How a command reaches a router: its address, a key and TLS."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import grpc
import typer

from baton.client import DEFAULT_ADDRESS, BatonError, Client
from baton.tls import Tls
from deploy.terminal import fail

Command = Callable[..., None]


@dataclass(frozen=True, repr=False)
class Target:
    address: str
    api_key: str | None
    key_variable: str
    tls: Tls | bool

    @contextmanager
    def connected(self) -> Iterator[Client]:
        """Ends the command with a message if a call fails."""
        address = self.address
        try:
            with self._client() as client:
                yield client
        except ValueError as error:
            fail(str(error))
        except BatonError as error:
            if error.code == grpc.StatusCode.UNAVAILABLE and "failed to connect" in error.message:
                if is_silence(error):
                    advice = "Start one with `baton up`, or give its gRPC --address."
                    fail(f"no cluster answers at {address}\n{advice}")
                cause = error.message.rpartition("last error: ")[2]
                fail(f"cannot connect: {cause}\nCheck that the --tls options suit the router at {address}.")
            if error.code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
                fail(f"{error}\nGive a key with --api-key, or in {self.key_variable}.")
            if error.code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND):
                fail(error.message)
            fail(f"{address}: {error}")

    def _client(self) -> Client:
        """Raises `ValueError` for a bad option."""
        host, _, port = self.address.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ValueError(f"--address must be HOST:PORT, like {DEFAULT_ADDRESS}, not {self.address!r}")
        return Client(self.address, api_key=self.api_key, tls=self.tls)


def is_silence(error: BatonError) -> bool:
    """Nothing listens, or it is frozen. A router that turns a key or a handshake down is neither."""
    causes = ("refused", "timed out", "unreachable", "no route", "deadline")
    return any(cause in error.message.lower() for cause in causes)


def targeted(*key_variables: str) -> Callable[[Command], Command]:
    """Gives a command these options in place of its `target`. The first variable that is set has the key."""

    def file(name: str, meaning: str) -> Any:
        return typer.Option(metavar="FILE", envvar=f"BATON_TLS_{name}", help=meaning)

    def build(
        *,
        address: Annotated[
            str, typer.Option(metavar="HOST:PORT", envvar="BATON_ADDRESS", help="The router's gRPC address.")
        ] = DEFAULT_ADDRESS,
        api_key: Annotated[
            str | None,
            typer.Option(
                metavar="KEY", envvar=list(key_variables), help="Safer in the variable: `ps` shows it."
            ),
        ] = None,
        tls: Annotated[
            bool, typer.Option("--tls", envvar="BATON_TLS", help="Use TLS, as each option below does too.")
        ] = False,
        tls_ca: Annotated[
            Path | None, file("CA", "The authorities to trust, if not the public ones.")
        ] = None,
        tls_cert: Annotated[Path | None, file("CERT", "This client's certificate, for mutual TLS.")] = None,
        tls_key: Annotated[Path | None, file("KEY", "That certificate's private key.")] = None,
    ) -> Target:
        files = tls_ca, tls_cert, tls_key
        return Target(address, api_key, key_variables[0], Tls(*files) if any(files) else tls)

    options = inspect.signature(build).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def run(**arguments: Any) -> None:
            target = build(**{name: arguments.pop(name) for name in options})
            command(target=target, **arguments)

        own = [one for name, one in inspect.signature(command).parameters.items() if name != "target"]
        vars(run)["__signature__"] = inspect.Signature([*own, *options.values()])
        return run

    return decorate
