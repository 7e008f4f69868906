"""Starting and stopping, with a real model where one is needed."""

import asyncio
import socket

import grpc
import pytest
from running import eventually, running, start

from baton import AsyncClient, BatonError

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.slow
async def test_smollm2_answers_in_words_and_a_stop_lets_it_finish(tmp_path):
    with running(tmp_path, {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}) as cluster:
        with cluster.counting() as counts:
            responses = list(cluster.client.generate(QUESTION, temperature=0, max_tokens=40))
        assert "Paris" in "".join(response.text for response in responses)
        assert counts["transfer_bytes"] > 0

        async with AsyncClient(cluster.grpc) as client:
            stream = client.generate("Once upon a time", max_tokens=100, ignore_eos=True)
            await anext(stream)
            await client.shutdown()
            await eventually(lambda: cluster.http.get("/health").status_code == 503)
            with pytest.raises(BatonError, match="stopping") as refusal:
                await anext(client.generate("Too late"))
            assert refusal.value.code == grpc.StatusCode.UNAVAILABLE
            assert [response async for response in stream][-1].usage.completion_tokens == 100
        assert await asyncio.to_thread(cluster.process.wait, 60) == 0


def failure(folder, config):
    with start(folder, config) as process:
        try:
            assert process.stdout.readline() == "" and process.wait() == 1
        finally:
            process.terminate()
    return (folder / "stderr").read_text()


@pytest.mark.slow
def test_unlike_pools_are_refused_by_the_field(tmp_path):
    config = {"decode": {"engine": {"hf_overrides": {"rms_norm_eps": 1e-5}}}}
    assert "prefill-0 and decode-0 differ in config.rms_norm_eps" in failure(tmp_path, config)


@pytest.mark.slow
def test_a_misspelt_engine_argument_is_named(tmp_path):
    message = failure(tmp_path, {"prefill": {"engine": {"max_num_seq": 4}}})
    assert "prefill.engine.max_num_seq is not a vLLM engine argument; did you mean max_num_seqs?" in message


@pytest.mark.slow
def test_a_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "router.grpc_port" in failure(tmp_path, {"router": {"grpc_port": taken.getsockname()[1]}})
