from baton.v1.worker_pb2 import Load, WorkerInfo
from router.forecast import Forecast
from router.placement import BACKLOG_STEPS, Placement
from router.stream import Stream


class Fixed(Forecast):
    """Each stream grows by the same number of blocks."""

    def __init__(self, blocks):
        self.blocks, self.calls = blocks, 0

    def growth_blocks(self, streams, footprint):
        self.calls += 1
        return self.blocks * len(streams)


def cluster(forecast, role, **loads):
    placement = Placement(forecast)
    for name, load in loads.items():
        sizes = {"block_tokens": 100, "window_blocks": 9, "max_requests": 8, "batch_tokens": 1000}
        placement.join(WorkerInfo(id=name, role=role, **sizes), load)
    return placement


def place(placement, spared=0):
    """A stream of ten blocks."""
    stream = Stream("", 100, 10_000, 0)
    if worker := placement.decoder(stream, spared):
        placement.bind(worker, stream)
    return worker


def test_it_counts_what_it_has_asked_for_since_the_last_report():
    placement = cluster(Fixed(0), "decode", a=Load(room_blocks=25), b=Load(room_blocks=20))
    assert [place(placement) for _ in range(4)] == ["a", "b", "a", None]


def test_the_roomiest_decoders_can_be_spared():
    placement = cluster(Fixed(0), "decode", a=Load(room_blocks=25), b=Load(room_blocks=20))
    assert [place(placement, spared) for spared in (2, 1)] == [None, "b"]


def test_the_new_streams_growth_counts_but_an_empty_decoder_takes_any_stream():
    placement = cluster(Fixed(20), "decode", a=Load(room_blocks=50))
    assert [place(placement), place(placement)] == ["a", None]


def test_other_routers_streams_grow_too_and_their_end_makes_room():
    placement = cluster(Fixed(20), "decode", a=Load(running=3, room_blocks=60))
    assert place(placement) is None
    placement.report("a", Load(running=1, room_blocks=60))
    assert place(placement) == "a"


def test_a_placement_forecasts_one_decoder_and_a_step_none():
    forecast = Fixed(30)
    placement = cluster(forecast, "decode", **{f"d{n}": Load(running=1, room_blocks=50) for n in range(200)})
    assert place(placement) is None and forecast.calls == 200
    placement.report("d7", Load(running=1, room_blocks=49))
    placement.report("d8", Load(running=1, room_blocks=90))
    assert place(placement) == "d8" and forecast.calls == 201


def test_a_short_prompt_prefers_an_idle_prefill_worker_and_passes_a_long_one():
    placement = cluster(
        Fixed(0), "prefill", busy=Load(backlog_tokens=90_000, long_tokens=90_000), idle=Load()
    )
    assert placement.prefiller(False) == placement.prefiller(True) == "idle"
    placement.report("idle", Load(backlog_tokens=BACKLOG_STEPS * 1000))
    assert (placement.prefiller(False), placement.prefiller(True)) == ("busy", None)
    placement.report("busy", Load(running=8))
    assert placement.prefiller(False) is None
