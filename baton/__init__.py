"""Baton's configuration, API stubs and Python client."""

from baton.client import AsyncClient, BatonError, Client
from baton.tls import Tls

__all__ = ["AsyncClient", "BatonError", "Client", "Tls"]
