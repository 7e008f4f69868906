"""Runs V4's hash routing with the int64 expert indices that DeepEP asks for. Needs one GPU, and no DeepEP."""

import itertools

import torch
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import fused_topk_bias

VOCABULARY, CHOSEN, SCALE = 129_280, 6, 1.5
WIDTHS = (torch.int32, torch.int64)

torch.manual_seed(0)
torch.set_default_device("cuda")
for experts, tokens, table_type, token_type, index_type in itertools.product(
    (256, 384), (1, 8192), WIDTHS, WIDTHS, WIDTHS
):
    table = torch.randint(experts, (VOCABULARY, CHOSEN), dtype=table_type)
    ids, logits = torch.randint(VOCABULARY, (tokens,), dtype=token_type), torch.randn(tokens, experts)
    arguments = (logits, logits, "sqrtsoftplus", None, CHOSEN, True, index_type, ids, table, SCALE)
    case = f"{experts} experts, {tokens} tokens, table {table_type}, ids {token_type}, out {index_type}:"
    try:
        weights, chosen = fused_topk_bias(*arguments)
    except RuntimeError as error:
        print(case, "refused:", str(error).splitlines()[0])
        assert table_type == torch.int64, "the model's table is int32"
        continue
    affinity = torch.nn.functional.softplus(logits).sqrt().gather(1, table[ids].long())
    assert chosen.dtype == index_type and torch.equal(chosen.long(), table[ids].long()), case
    torch.testing.assert_close(
        weights, SCALE * affinity / affinity.sum(1, keepdim=True), atol=1e-4, rtol=1e-3
    )
    print(case, "right")
