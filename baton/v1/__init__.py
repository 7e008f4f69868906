"""Stubs that `proto/generate` writes from `proto/baton/v1`."""
