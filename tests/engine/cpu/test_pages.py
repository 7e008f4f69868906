import numpy as np
import pytest
import torch

from engine.cpu.pages import AttentionPages, IndexerPages

ROWS = 4
SLOTS = np.array([9, 0, 7])


@pytest.fixture
def pool():
    """Three blocks of three layers. The tests use the middle layer, a strided view."""
    return torch.full((3, 3, 2400), 0xFF, dtype=torch.uint8)


def random_keys(dims):
    magnitudes = torch.tensor([[1e-3], [1.0], [1e4]])
    return (torch.randn(len(SLOTS), dims, generator=torch.Generator().manual_seed(0)) * magnitudes).bfloat16()


def through_fp8(groups):
    scale = (groups.double().abs().amax(dim=-1, keepdim=True) / 448).log2().ceil().exp2()
    return (groups / scale).to(torch.float8_e4m3fn).double() * scale


def test_attention_keys_lose_only_fp8_rounding(pool):
    pages, keys = AttentionPages(pool[:, 1], ROWS), random_keys(512)
    pages.write(SLOTS, keys.float())
    read = torch.empty(keys.shape, dtype=torch.float64)
    pages.read(SLOTS, read)
    assert torch.equal(read[:, :448], through_fp8(keys[:, :448].unflatten(1, (7, 64))).flatten(1))
    assert torch.equal(read[:, 448:], keys[:, 448:].double())


def test_indexer_keys_lose_only_fp8_rounding(pool):
    pages, keys = IndexerPages(pool[:, 1], ROWS), random_keys(128)
    pages.write(SLOTS, keys.float())
    assert torch.equal(pages.read(SLOTS).double(), through_fp8(keys))


def test_every_finite_fp8_value_is_read_exactly(pool):
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes.view(torch.float8_e4m3fn).float().nan_to_num().view(2, 128)
    pages = IndexerPages(pool[:, 1], ROWS)
    pages.write(SLOTS[:2], values)
    assert torch.equal(pages.read(SLOTS[:2]), values)


def test_a_page_is_its_data_rows_then_its_scale_rows(pool):
    expected = pool.clone()
    AttentionPages(pool[:, 1], ROWS).write(np.array([2 * ROWS + 1]), torch.full((1, 512), 896.0))
    page = expected[2, 1]
    page[576:][:448] = 0x7E  # 448 in FP8
    page[576:][448:576] = torch.full((64,), 896.0).bfloat16().view(torch.uint8)
    page[ROWS * 576 + 8 :][:8] = torch.tensor([127 + 1] * 7 + [0])
    assert torch.equal(pool, expected)
