"""The options by which a command reaches a router: its address, a key and TLS."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.client import DEFAULT_ADDRESS, Client
from baton.tls import Tls

Command = Callable[..., None]


@dataclass(frozen=True, repr=False)
class Target:
    address: str
    api_key: str | None
    key_variable: str
    tls: Tls | bool

    def client(self) -> Client:
        """Raises `ValueError` for a bad option."""
        host, _, port = self.address.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ValueError(f"--address must be HOST:PORT, like {DEFAULT_ADDRESS}, not {self.address!r}")
        return Client(self.address, api_key=self.api_key, tls=self.tls)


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
