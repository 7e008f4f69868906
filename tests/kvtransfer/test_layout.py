import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvtransfer.layout import Group, Layout

V4 = Layout(
    64, (Group(64, 127, 40), Group(64, 127, 32), Group(256, 0, 64), Group(4, 7, 48), Group(8, 127, 24))
)


def test_a_window_reaches_back_127_tokens():
    window = V4.groups[0]
    assert [window.live(position) for position in (1, 64, 190, 191, 193)] == [
        range(1),
        range(1),
        range(3),
        range(1, 3),
        range(1, 4),
    ]


@given(st.sampled_from([Group(4, 7, 1, 4), Group(8, 127, 1, 128)]), st.integers(1, 600))
def test_a_compressors_live_blocks_are_those_that_it_will_still_read(group, position):
    readers = [token for token in range(position, position + 128) if not (token + 1) % group.stride_tokens]
    read = {token for reader in readers for token in range(max(reader - group.reach_tokens, 0), position)}
    assert set(group.live(position)) == {token // group.block_tokens for token in read}


@given(st.integers(1, 3))
def test_the_footprint_is_the_most_that_each_group_ever_holds(unsettled):
    def held(group, position):
        return group.held(position + unsettled).stop - group.held(position).start

    most = sum(max(held(group, position) for position in range(1, 600)) for group in V4.windows)
    assert V4.footprint(unsettled).blocks(257) == 2 + most


def test_neighbouring_body_blocks_become_one_span():
    assert V4.spans([(5, 1, 2), (3, 7, 2), (4, 0, 2), (6, 2, 0), (7, 3, 0)]) == [
        (192, 448, 64),
        (256, 0, 64 + 64 + 40),
        (448, 192, 40),
    ]


@given(st.permutations(range(12)), st.lists(st.integers(0, 4), min_size=12, max_size=12), st.booleans())
def test_spans_copy_each_blocks_width_and_nothing_else(rows, groups, in_order):
    copies = list(zip(range(12), sorted(rows) if in_order else rows, groups, strict=True))
    source = np.arange(1, 12 * 64 + 1).reshape(12, 64)
    expected, got = np.zeros_like(source), np.zeros(source.size, dtype=source.dtype)
    for source_row, row, group in copies:
        width = V4.groups[group].width_bytes
        expected[row, :width] = source[source_row, :width]
    for span in V4.spans(copies):
        got[span.written] = source.reshape(-1)[span.read]
    assert np.array_equal(got.reshape(12, 64), expected)
