from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtransfer.layout import Footprint
from router.forecast import HISTORY, REFIT_ANSWERS, Forecast
from router.stream import Stream

FOOTPRINT = Footprint(256, 26)


def growth(history, streams):
    forecast = Forecast()
    forecast.growth_blocks([], FOOTPRINT)
    for length in history:
        forecast.observe(length)
    return forecast.growth_blocks(streams, FOOTPRINT)


def stream(output=0, max_output=1 << 20, prompt=256):
    return Stream("", prompt, prompt + max_output, 0, output=array("I", [0]) * output)


@pytest.mark.parametrize("length", [1000, 3000, 4000, 20_000])
def test_it_foresees_answers_as_long_as_the_last_ones(length):
    blocks = 20 * length / 256
    assert blocks <= growth([length] * 500, [stream()] * 20) <= 1.35 * blocks


def test_max_tokens_caps_it_and_does_not_raise_it():
    assert growth([9000] * 500, [stream(max_output=1024)] * 20) == 20 * 4
    assert growth([100] * 500, [stream()] * 20) == 0


def test_streams_near_their_end_make_room_for_young_ones():
    assert growth([2000] * 500, [stream(1900)] * 10 + [stream()] * 10) == 0


def test_it_forgets_old_answers():
    assert growth([9000] * HISTORY + [10] * (HISTORY + REFIT_ANSWERS), [stream()] * 20) == 0


@given(
    st.lists(st.integers(1, 200_000), max_size=20),
    st.lists(st.tuples(st.integers(0, 200_000), st.integers(1, 50_000)), max_size=8),
)
def test_it_never_exceeds_what_the_limits_allow(history, sizes):
    streams = [stream(output, output + left) for output, left in sizes]
    most = sum(FOOTPRINT.blocks(s.max_tokens) - FOOTPRINT.blocks(s.tokens) for s in streams)
    assert 0 <= growth(history, streams) <= most
