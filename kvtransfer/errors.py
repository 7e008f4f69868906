"""The ways in which a move fails. None harms the source."""


class MoveError(Exception):
    """The snapshot did not arrive."""


class DamagedError(MoveError):
    """Bytes arrived that fail their checksums."""


class StoreFullError(MoveError):
    """The store has no room, even without its cached blocks."""
