import pytest

from baton.config import Config, load_config
from baton.settings import MAX_FILE_BYTES, ConfigError

SAMPLE = """\
model: tiny-v4
prefill: {replicas: 1, pool_bytes: 512MiB, engine: {max_model_len: 4096}}
decode:
  replicas: 2
  pool_bytes: 24MiB  # no prefill here
store: {bytes: 1GiB}
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "cluster.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_reads_a_file_however_it_was_saved(load, encoding, newline):
    config = load(SAMPLE.replace("\n", newline).encode(encoding))
    assert (config.decode.replicas, config.decode.pool_bytes) == (2, 24 << 20)
    assert config.prefill.engine == {"max_model_len": 4096}


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "prefill:\ndecode:\n  engine:\nstore: {}\n"])
def test_empty_means_default(load, text):
    assert load(text) == Config()


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("24MiB", 24 << 20),
        ("24 mib", 24 << 20),
        ("1GB", 10**9),
        ("1.5GiB", 3 << 29),
        ("4096", 4096),
        ("0", 0),
    ],
)
def test_sizes(load, size, count):
    assert load(f"store:\n  bytes: {size}").store.bytes == count


@pytest.mark.parametrize(
    "size", ["1,024MiB", "1,5GB", "1e9", "24M", "1GiB each", "lots", "yes", "-1", ".inf"]
)
def test_a_doubtful_size_is_refused(load, size):
    with pytest.raises(ConfigError, match=r"store\.bytes: "):
        load(f"store:\n  bytes: {size}")


def test_engine_keys_may_be_spelled_as_flags(load):
    pool = load("decode: {engine: {tensor-parallel-size: 2, --enforce-eager: true}}").decode
    assert pool.engine == {"tensor_parallel_size": 2, "enforce_eager": True}
    assert pool.gpus == 2


def test_a_merged_key_may_be_overridden(load):
    config = load("prefill: &pool {replicas: 2, pool_bytes: 1MiB}\ndecode: {<<: *pool, replicas: 3}")
    assert (config.decode.replicas, config.decode.pool_bytes) == (3, 1 << 20)


def test_an_unsupported_feature_may_be_turned_off(load):
    load("decode: {engine: {data_parallel_size: 1, enable_lora: false, speculative_config: null}}")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("decode: {replica: 2}", "decode: unknown key 'replica'; did you mean 'replicas'?"),
        ("zzz: 1", "the keys here are model, aliases, layers"),
        ("decode: {max_model_len: 9}", "vLLM's arguments go under `engine`"),
        ("redis: {url: x}", "redis.url: should be like redis://"),
        ("redis: {}", "redis.url: is required"),
        ("router: {host: 0.0.0.0}", "is not loopback, so set `access: {keys_file: FILE}`"),
        ("router: {host: example.test}", "is not loopback"),
        ("access: {keys_file: k, allow_anonymous: true}", "not both"),
        ("tls: {cert_file: c}", "tls.key_file: is required"),
        ("aliases: ['']", "aliases.0: "),
        ("router: {replicas: 3, grpc_port: 7000, http_port: 7002}", "at least that far apart"),
        ("router: {replicas: 2, grpc_port: 65535}", "above 65535"),
        ("model: a\nstore:\nmodel: b", "line 3: 'model' is given twice, first on line 1"),
        ("decode: {engine: {max-model-len: 1, max_model_len: 2}}", "max_model_len is given twice"),
        ("decode: {replicas: 0}", "decode.replicas: should be greater than or equal to 1"),
        ("decode: {replicas: yes}", "decode.replicas: should be a number"),
        ("decode: {max_stall_s: .nan}", "decode.max_stall_s: should be a finite number"),
        ("decode: 2", "decode: should be `key: value` pairs"),
        ("- model", "should be `key: value` pairs"),
        ("decode:\n\treplicas: 2", "line 2"),
        ("model: 2026-13-45", "month"),
        ("router: {grpc_port: 8000}", "grpc_port and http_port are both 8000"),
        ("decode: {gpu_share: 0.5, engine: {tensor_parallel_size: 2}}", "needs tensor_parallel_size 1"),
        ("decode: {engine: {tensor_parallel_size: two}}", "tensor_parallel_size should be an integer"),
        ("decode: {engine: {model: x}}", "decode.engine: model cannot be set here"),
        ("decode: {engine: {kv-cache-memory-bytes: 1}}", "`pool_bytes`"),
        ("decode: {engine: {data_parallel_size: 0}}", "data_parallel_size should be an integer from 1"),
        ("decode: {engine: {data_parallel_rank: 1}}", "Baton places the ranks"),
        ("decode: {engine: {speculative_config: {method: mtp}}}", "needs num_speculative_tokens from 1 to 8"),
        ("decode: {engine: {speculative_config: {method: ngram}}}", "own MTP layer only; write"),
        (
            "decode: {engine: {speculative_config: {method: mtp, num_speculative_tokens: 1}}}",
            "give both the same",
        ),
        ("decode: {env: {BATON_SECRET: x}}", "BATON_SECRET cannot be set here"),
        ("decode: {env: {UCX_X: no}}", "decode.env.UCX_X: should be in quotes"),
        ("router: {node_labels: {pool: router}}", "node_labels needs host 0.0.0.0"),
        ("model:\xa0a\nstore: {}", "no-break space"),
        (b"model: caf\xe9", "not UTF-8"),
        pytest.param("[" * 1000, "nested too deeply", id="deep"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "at most 256 KiB", id="large"),
    ],
)
def test_an_error_is_one_line_with_the_file_and_the_cause(load, content, expected):
    with pytest.raises(ConfigError) as caught:
        load(content)
    message = str(caught.value)
    assert "cluster.yaml" in message and expected in message and "\n" not in message


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "redis: 'redis://:sesame@h'",
        "redis:redis://:sesame@h",
        "redis: {'redis://:sesame@h'}",
        "redis: {url: ['redis://:sesame@h']}",
        "redis: {url: 'http://:sesame@h'}",
        "redis: {url: 'redis://user:sesame/x@h'}",
        "redis: {url: 'redis://sesame:12?x@h'}",
        "{redis: {url: 'redis://:sesame@h'}, decod: {}}",
    ],
)
def test_no_error_repeats_a_password(tmp_path, text):
    (path := tmp_path / "cluster.yaml").write_text(text)
    with pytest.raises(ConfigError) as error:
        load_config(path)
    assert "sesame" not in str(error.value)


def test_a_printed_config_hides_the_password():
    config = Config(redis={"url": "rediss://user:sesame@h:6380/2"})
    assert "sesame" not in repr(config) + config.model_dump_json()
