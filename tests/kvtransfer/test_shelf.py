import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.v1.transfer_pb2 import Block, Part
from kvtransfer.errors import StoreFullError
from kvtransfer.shelf import STALE_S, Shelf


def snapshot(body, tail=1, checksum=0):
    return [Block(name=name.encode(), checksum=checksum) for name in body] + [Block() for _ in range(tail)]


def save(shelf, blocks):
    rows, fresh = shelf.claim(blocks)
    for block, row in zip(blocks, rows, strict=True):
        block.row = row
    shelf.publish(blocks)
    return rows, fresh


def test_a_second_save_copies_only_what_is_new():
    shelf = Shelf(8)
    shelf.release(save(shelf, snapshot("ab"))[0])
    assert list(save(shelf, snapshot("abc"))[1]) == [2, 3]


def test_other_bytes_under_the_same_name_are_not_shared():
    shelf = Shelf(8)
    save(shelf, snapshot("a"))
    assert list(save(shelf, snapshot("a", checksum=1))[1]) == [0, 1]


def test_a_continuation_is_dropped_before_its_prefix():
    shelf = Shelf(3)
    shelf.release(save(shelf, snapshot("abc", tail=0))[0])
    shelf.release(save(shelf, snapshot("", tail=1))[0])
    assert list(save(shelf, snapshot("abc", tail=0))[1]) == [2]


def test_a_claim_that_does_not_fit_takes_nothing():
    shelf = Shelf(3)
    shelf.release(save(shelf, snapshot("ab"))[0])
    with pytest.raises(StoreFullError):
        shelf.claim(snapshot("ab", tail=2))
    assert shelf.held_rows == 0 and list(save(shelf, snapshot("ab"))[1]) == [2]


def with_checkpoints(rows, **times_s):
    shelf = Shelf(rows)
    for name, time_s in times_s.items():
        keep(shelf, name, time_s)
    return shelf


def keep(shelf, name, time_s):
    rows, _ = save(shelf, blocks := snapshot(name))
    shelf.keep(name, Part(blocks=blocks), time_s)
    shelf.release(rows)


def test_a_checkpoint_replaces_its_namesake_and_shares_its_body():
    shelf = with_checkpoints(3, a=0)
    keep(shelf, "a", 1)
    assert shelf.held_rows == 2
    shelf.drop("a")
    assert shelf.held_rows == 0 and shelf.checkpoint("a") is None


def test_checkpoints_yield_to_a_retracted_stream_oldest_first():
    shelf = with_checkpoints(5, a=0, b=1)
    keep(shelf, "a", 2)
    save(shelf, snapshot("x"))
    assert shelf.checkpoint("a") and not shelf.checkpoint("b")


def test_only_stale_checkpoints_yield_to_a_new_one():
    shelf = with_checkpoints(2, a=0)
    with pytest.raises(StoreFullError):
        shelf.claim(snapshot("x"), checkpoint_s=STALE_S - 1)
    shelf.claim(snapshot("x"), checkpoint_s=STALE_S)
    assert not shelf.checkpoint("a")


@given(st.lists(st.tuples(st.sampled_from(["", "a", "ab", "abc", "xy"]), st.integers(0, 3)) | st.none()))
def test_held_rows_keep_their_contents_and_all_come_back(steps):
    shelf, contents, held = Shelf(9), {}, []
    for number, step in enumerate(steps):
        if step is None:
            shelf.release(list(held.pop(0)) if held else [])
            continue
        blocks = snapshot(*step)
        try:
            rows, fresh = save(shelf, blocks)
        except StoreFullError:
            continue
        meant = [block.name or (number, position) for position, block in enumerate(blocks)]
        contents.update({row: meant[position] for position, row in fresh.items()})
        held.append(dict(zip(rows, meant, strict=True)))
        assert all(contents[row] == content for one in held for row, content in one.items())
    for one in held:
        shelf.release(list(one))
    assert len(shelf.claim(snapshot("", tail=9))[1]) == 9


def keep_prefix(shelf, body, checkpoint=""):
    rows, _ = save(shelf, blocks := snapshot(body))
    if checkpoint:
        shelf.keep(checkpoint, Part(blocks=blocks), 0)
    shelf.keep_prefix(Part(blocks=blocks), checkpoint)
    shelf.release(rows)


def test_prefixes_yield_by_last_use_and_before_any_checkpoint():
    news = []
    shelf = Shelf(8, lambda name, kept: kept or news.append(name))
    keep_prefix(shelf, "a", checkpoint="stream")
    for body in "bcd":
        keep_prefix(shelf, body)
    assert shelf.prefix(b"b")
    with pytest.raises(StoreFullError):
        shelf.claim(snapshot("", tail=9))
    assert news == []
    shelf.claim(snapshot("", tail=4))
    assert news == [b"a", b"c", b"d"] and shelf.checkpoint("stream")


def test_an_answer_leaves_its_last_checkpoint_as_a_prefix_and_any_that_was_used():
    shelf = Shelf(20)
    for body in ("a", "ab", "abc", "abcd"):
        keep_prefix(shelf, body, checkpoint="stream")
        shelf.prefix(b"b")
    shelf.drop("stream")
    assert [name for name in "abcd" if shelf.prefix(name.encode())] == ["b", "d"]
    assert shelf.held_rows == 4 + 2
