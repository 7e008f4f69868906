"""Baton's configuration, API stubs and Python client."""

from baton.client import AsyncClient, BatonError, Client

__all__ = ["AsyncClient", "BatonError", "Client"]
