from kvtransfer.names import BodyNames

TOKENS = list(range(20))


def names(tokens=TOKENS, model=b"model", salt=None):
    return BodyNames(model, salt, 4).up_to(tokens, len(tokens))


def test_a_name_covers_all_tokens_up_to_its_blocks_end():
    changed = names([*TOKENS[:9], 99, *TOKENS[10:]])
    assert [a == b for a, b in zip(names(), changed, strict=True)] == [True, True, False, False, False]


def test_other_models_and_salts_share_no_name():
    everything = names() + names(model=b"other") + names(salt="a") + names(salt="\ud800")
    assert len(set(everything)) == 20


def test_a_chain_grows_with_its_request():
    chain = BodyNames(b"model", None, 4)
    assert [chain.up_to(TOKENS, position) for position in (3, 11, 20, 8)] == [
        [],
        names()[:2],
        names(),
        names()[:2],
    ]
