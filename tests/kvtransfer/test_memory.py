import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvtransfer.memory import HostMemory, checksum_weights

ROW = 4096


def block():
    return np.random.default_rng(0).integers(0, 256, (1, ROW), dtype=np.uint8)


def checksum(rows, width=ROW):
    return HostMemory(rows).checksums([(0, width)])[0]


def test_the_checksum_is_the_documented_sum():
    rows = block()
    pairs = zip(rows[0].view(np.uint32).tolist(), checksum_weights(ROW).tolist(), strict=True)
    assert checksum(rows) == sum(word * weight for word, weight in pairs) % 2**64


@given(st.sets(st.integers(0, ROW * 8 - 1), min_size=1, max_size=4))
def test_flipped_bits_change_it(bits):
    rows = block()
    for bit in bits:
        rows[0, bit // 8] ^= 1 << bit % 8
    assert checksum(rows) != checksum(block())


def test_moved_bytes_change_it_and_bytes_past_the_width_do_not():
    assert checksum(np.roll(block(), 576)) != checksum(block())
    rows = block()
    rows[0, 1024:] = 0
    assert checksum(rows, 1024) == checksum(block(), 1024)
