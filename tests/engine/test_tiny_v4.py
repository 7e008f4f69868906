from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.tokenizers import deepseek_v4_encoding as encoding
from vllm.tokenizers.deepseek_v4 import DeepseekV4Tokenizer

from engine import tiny_v4
from engine.models import resolve_model


@pytest.fixture(scope="module")
def tokenizer():
    return DeepseekV4Tokenizer.from_pretrained(resolve_model("tiny-v4"))


def test_every_build_has_the_same_bytes(tmp_path):
    tiny_v4.build(tmp_path)
    cached = Path(resolve_model("tiny-v4"))
    assert {file.name for file in tmp_path.iterdir()} == {file.name for file in cached.iterdir()}
    assert [
        file.name for file in cached.iterdir() if file.read_bytes() != (tmp_path / file.name).read_bytes()
    ] == []


@settings(deadline=None)
@given(text=st.text())
def test_any_text_round_trips(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_every_id_that_the_model_can_sample_decodes(tokenizer):
    assert len(tokenizer) == tiny_v4.VOCABULARY
    assert all(tokenizer.decode([token]) for token in range(tiny_v4.VOCABULARY))


def test_the_prompt_encoders_markers_are_single_tokens(tokenizer):
    assert tokenizer.encode(encoding.bos_token + encoding.eos_token) == [0, 1]
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (0, 1)
    for marker in (
        encoding.USER_SP_TOKEN,
        encoding.ASSISTANT_SP_TOKEN,
        encoding.LATEST_REMINDER_SP_TOKEN,
        encoding.thinking_start_token,
        encoding.thinking_end_token,
        encoding.dsml_token,
        *encoding.DS_TASK_SP_TOKENS.values(),
    ):
        [token] = tokenizer.encode(marker)
        assert tokenizer.decode([token], skip_special_tokens=True) == marker


def test_chat_is_encoded_in_v4s_format(tokenizer):
    tokens = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], thinking=False)
    pieces = tokenizer.convert_ids_to_tokens(tokens)
    assert pieces == [tiny_v4.BOS, "<｜User｜>", "hi", "<｜Assistant｜>", "</think>"]
