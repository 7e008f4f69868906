"""The GPU-free platform."""


def register() -> str | None:
    return None
