from types import SimpleNamespace

import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsLists

from engine.outputs import split_step
from router import observer
from router.figures import Figures
from router.meter import Meter
from router.stream import Stream


def router(seat, clock, *ledgers, streams=0):
    meter = Meter(seat=seat, clock=lambda: clock.now_s)
    meter.figures.gauges = lambda: {"streams": streams}
    meter.read(ledgers)
    meter.open()
    return meter


def test_every_router_reports_the_same_totals_and_a_replacement_carries_on():
    clock = SimpleNamespace(now_s=100)
    first, second = router(0, clock, streams=2), router(1, clock, streams=3)
    first.figures.totals["refusals"], second.figures.totals["refusals"] = 1, 10
    second.figures.retired["retractions"] = 7
    for _ in range(2):  # Ledgers come by two ways.
        clock.now_s += 1
        ledgers = [first.write(), second.write()]
        first.read(ledgers), second.read(ledgers)
    third = router(1, clock, *ledgers)
    assert [one.figures.total("refusals") for one in (first, second, third)] == [11, 11, 11]
    assert third.figures.retired == {"retractions": 7} and not first.figures.retired
    assert first.figures.readings("streams", since_s=101) == [2, 3]
    assert first.figures.readings("streams", since_s=103) == [2]


def test_a_gap_counts_as_a_stall_unless_the_client_caused_it(monkeypatch):
    clock, figures = SimpleNamespace(now_s=0), Figures()
    monkeypatch.setattr(observer, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    watcher, (stalled, unread) = observer.Observer(figures, None), (Stream(name, 1, 99, 0) for name in "ab")
    for stream in (stalled, unread):
        watcher.first_token(stream)
    clock.now_s = 3
    watcher.tick({unread})
    assert watcher.longest_stall_s == 3 and not figures.total("stall/sum")
    for stream in (stalled, unread):
        stream.output.append(5)
    watcher.tick(())
    assert watcher.longest_stall_s == 0 and figures.total("stall/sum") == 3


def test_accepted_drafts_are_delivered_one_by_one_with_their_logprobs_and_the_end():
    outputs = [
        EngineCoreOutput("a", [5]),
        EngineCoreOutput("b", [6, 7, 8], finish_reason=FinishReason.LENGTH),
    ]
    ids = np.arange(5, 9)[:, None]
    step = EngineCoreOutputs(outputs=outputs, packed_logprobs=LogprobsLists(ids, -ids, ids[:, 0], [0, 1]))
    assert [
        (o.core.new_token_ids, o.logprobs.logprobs.tolist(), o.core.finished) for o in split_step(step)
    ] == [([token], [[-token]], token == 8) for token in range(5, 9)]
