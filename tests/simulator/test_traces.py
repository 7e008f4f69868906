import lzma

import pytest

from deploy.simulator import traces
from deploy.simulator.scenario import Request
from deploy.simulator.traces import TraceError, read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CSV = HEADER + "2024-01-01 23:59:59.5000000,300,20\n2024-01-02 00:00:01.0000000,4000,7\n"
JSONL = (
    '{"timestamp": 500, "input_length": 300, "output_length": 20, "note": [0]}\n'
    '{"timestamp": 2000, "input_length": 4000, "output_length": 7}\n'
)
REQUESTS = [Request(0, 300, 20), Request(1.5, 4000, 7)]


def read(tmp_path, content, name="trace", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(tmp_path / name, **options)


@pytest.mark.parametrize("text", [CSV, JSONL], ids=["csv", "jsonl"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        str.upper,
        str.rstrip,
    ],
)
def test_both_formats_as_people_save_them(tmp_path, text, save):
    assert read(tmp_path, save(text)) == REQUESTS
    assert read(tmp_path, lzma.compress(save(text).encode()), "trace.XZ") == REQUESTS


@pytest.mark.parametrize(
    "text",
    [
        "My trace\n\n" + CSV.replace(",", ";") + ";;\n",
        'Generated Tokens,note,timestamp,context_tokens\n7,"a, b",2024-01-02T01:00:01+01:00,4000.0\n'
        "20,,2024-01-01T23:59:59.5Z,300\n",
    ],
)
def test_a_spreadsheets_csv(tmp_path, text):
    assert read(tmp_path, text) == REQUESTS


def test_speed(tmp_path):
    assert [request.arrival_s for request in read(tmp_path, CSV, speed=3)] == [0, 0.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no requests"),
        (HEADER, "no requests"),
        ("a,b\n1,2\n", "neither JSON objects nor a header with TIMESTAMP"),
        (CSV.encode("utf-16"), "not UTF-8"),
        (CSV + "\n01/02/2024,5,5\n", "line 5: TIMESTAMP should be like .* not '01/02/2024'"),
        (CSV + "2024-01-02,5\n", "line 4: the row has 2 cells"),
        (CSV + "2024-01-02,1,500,5\n", "line 4: the row has 4 cells"),
        (CSV + "2024-01-02,1.000,5\n", "line 4: ContextTokens should be .* not '1.000'"),
        (CSV + "2024-01-02,5,0\n", "line 4: GeneratedTokens should be from 1"),
        (CSV + "2027-01-02,5,5\n", "span more than 366 days"),
        (JSONL + '{"timestamp": 1,\n', "line 3: each line should be one JSON object"),
        ("[1]", "line 1: each line should be one JSON object"),
        ("[" * 100_000, "line 1: each line should be one JSON object"),
        ('{"timestamp": 1, "input_length": 5}', "line 1: output_length is missing"),
        (JSONL.replace("2000", "NaN"), "line 2: timestamp should be a number"),
        (JSONL.replace("300", "true"), "line 1: input_length should be"),
        (JSONL.replace("4000", "1e99"), "line 2: input_length should be from 1 to 16777216"),
        ("x" * (2 << 20), "line 1: a line may have at most"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_an_error_names_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(TraceError, match=message):
        read(tmp_path, content)


def test_files_that_cannot_be_read_whole(tmp_path, monkeypatch):
    with pytest.raises(TraceError, match="No such file"):
        read_trace(tmp_path / "absent")
    with pytest.raises(TraceError, match=r"not a whole \.xz file"):
        read(tmp_path, lzma.compress(CSV.encode())[:-9], "cut.xz")
    monkeypatch.setattr(traces, "MAX_LINES", 2)
    with pytest.raises(TraceError, match="at most 2 lines"):
        read(tmp_path, CSV)
