"""The test's side of `tap`."""

import json
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

DEADLY_SEED = 666


class TapControl:
    def __init__(self, folder):
        self.folder = Path(folder)

    @contextmanager
    def switch(self, name):
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    @contextmanager
    def recording(self):
        """Yields a list that holds the records afterwards."""
        records = []
        for old in self.folder.glob("*.jsonl"):  # Not at the end: a move that is being hashed writes late.
            old.unlink()
        with self.switch("record"):
            yield records
        for path in self.folder.glob("*.jsonl"):
            records += map(json.loads, path.read_text().splitlines())

    def is_holding(self):
        held = self.folder / "held"
        was_there = held.exists()
        held.unlink(missing_ok=True)
        return was_there

    def damage(self, where, group):
        (self.folder / "order").write_text(json.dumps({"where": where, "group": group}))
        (self.folder / "order").rename(self.folder / "damage")


def compare_bytes(records):
    """How many landed blocks equal the source's, by kind of move, and how many are "different"."""
    offered = {(r["block"], r["sha256"]) for r in records if r["event"] == "offered"}
    landed = (r for r in records if r["event"] != "offered")
    return Counter(r["event"] if (r["block"], r["sha256"]) in offered else "different" for r in landed)


def compare_offered(records):
    """Leaves out the blocks that were saved before the recording began."""
    offered = {record["block"] for record in records if record["event"] == "offered"}
    return compare_bytes([record for record in records if record["block"] in offered])
