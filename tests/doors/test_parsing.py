"""V4's answers parse alike however they are split or cut short, and its prompts tokenize alike in pieces."""

import json

import pytest
from dsml import CALLS, QUESTION, REASONING, TEXT, TOOLS, TWO_CALLS, markup
from hypothesis import given, settings
from hypothesis import strategies as st

EOS = "<｜end▁of▁sentence｜>"


@pytest.fixture(scope="module")
def parse(shared):
    """Takes a text, which is parsed whole, or its pieces, which are streamed."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    from engine.v4_parser import V4Parser

    request = ChatCompletionRequest(messages=QUESTION, tools=TOOLS)

    def parse(answer):
        parser = V4Parser(shared.tokenizer, request.tools)
        if isinstance(answer, str):
            reasoning, text, calls = parser.parse(answer, request)
            return reasoning or "", text or "", [[call.name, call.arguments] for call in calls or ()]
        reasoning, text, calls = "", "", {}
        for number, piece in enumerate(answer, 1):
            if delta := parser.parse_delta(piece, [], request, finished=number == len(answer)):
                reasoning, text = reasoning + (delta.reasoning or ""), text + (delta.content or "")
                for call in delta.tool_calls:
                    calls.setdefault(call.index, [call.function.name, ""])[1] += call.function.arguments or ""
        return reasoning, text, list(calls.values())

    return parse


def as_generated(calls):
    return [[name, json.dumps(arguments, ensure_ascii=False)] for name, arguments in calls]


def test_two_calls_split_at_every_position(parse):
    expected = (REASONING, f"{TEXT}\n\n", as_generated(CALLS))
    assert parse(TWO_CALLS) == parse(list(TWO_CALLS)) == expected
    for cut in range(len(TWO_CALLS)):
        assert parse([TWO_CALLS[:cut], TWO_CALLS[cut:]]) == expected


def test_an_answer_cut_short_at_every_position_leaks_no_markup(parse):
    for cut in range(1, len(TWO_CALLS)):
        whole = parse(TWO_CALLS[:cut])
        assert whole == parse([*TWO_CALLS[:cut], ""])
        assert "｜" not in str(whole)


@pytest.mark.parametrize(
    "value", ["def f(x):\n\treturn x < 1 > '\"\\'\n" * 400, "a <think> b </think> c", "", " 7 "]
)
def test_an_argument_arrives_as_generated(parse, value):
    calls = [("weather", {"city": value})]
    answer = f"</think>{markup(calls)}{EOS}"
    pieces = [answer[start : start + 7] for start in range(0, len(answer), 7)]
    assert parse(answer) == parse(pieces) == ("", "", as_generated(calls))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("It never ends", ("It never ends", "", [])),
        (f"Hm.{markup(CALLS)}", ("Hm.", "", as_generated(CALLS))),
        (f"</think>a{EOS}b </｜DSML｜invoke>c<｜DSML｜other>", ("", "ab c", [])),
        ("</think>1 <", ("", "1 <", [])),
        (f"</think> <{markup(CALLS).strip()}", ("", " <", as_generated(CALLS))),
        ("a </think>b<think>c </think>d", ("a c", "bd", [])),
    ],
)
def test_unusual_answers(parse, answer, expected):
    assert parse(answer) == parse(list(answer)) == expected


FRAGMENTS = [
    *("<think>", "</think>", EOS, "a", " ", "\n\n", "<", ">", '"', "1", "{", "</", "｜DSML｜"),
    *(
        "<｜DSML｜tool_calls>",
        "</｜DSML｜tool_calls>",
        '<｜DSML｜invoke name="weather">',
        "</｜DSML｜invoke>",
    ),
    *('<｜DSML｜parameter name="city" string="true">', '<｜DSML｜parameter name="days" string="false">'),
    "</｜DSML｜parameter>",
]


@settings(max_examples=300)
@given(fragments=st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=14), size=st.integers(1, 9))
def test_any_jumble_of_markup_streams_as_it_parses(parse, fragments, size):
    answer = "".join(fragments)
    assert parse([answer[start : start + size] for start in range(0, len(answer), size)]) == parse(answer)


@given(text=st.lists(st.text() | st.sampled_from([*FRAGMENTS, "杭州", "\u3002", "it's", "  "])).map("".join))
def test_a_prompt_in_pieces_has_the_tokens_of_the_whole(shared, text):
    from vllm.renderers import TokenizeParams

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine.v4_renderer.PIECE_CHARS", 1)
        prompt = shared.cluster.frontend.renderer._tokenize_prompt({"prompt": text}, TokenizeParams(None))
    assert prompt["prompt_token_ids"] == shared.tokenizer.encode(text)


def test_every_character_has_the_tokens_that_vllm_gives_it(shared):
    from vllm.renderers import TokenizeParams

    characters = map(chr, (*range(0xD800), *range(0xE000, 0x20000)))
    text = "".join(f"a{one}{one} 1{one}." for one in characters)
    prompt = shared.cluster.frontend.renderer._tokenize_prompt({"prompt": text}, TokenizeParams(None))
    assert prompt["prompt_token_ids"] == shared.tokenizer.encode(text)
