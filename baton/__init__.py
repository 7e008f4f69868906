"""Baton's configuration, API stubs and Python client."""

from baton.choices import Choice, collect
from baton.client import AsyncClient, BatonError, Client
from baton.tls import Tls

__all__ = ["AsyncClient", "BatonError", "Choice", "Client", "Tls", "collect"]
