"""Baton's configuration, API stubs and Python client."""
