from deploy.logs import first_error


def test_finds_the_first_error_that_is_not_a_warning(tmp_path):
    log = tmp_path / "decode-0.log"
    log.write_bytes(
        b"WARNING [cuda.py:1] ImportError: no libcuda\n"
        b"\xff progress\n"
        b"(Worker pid=5) ERROR [executor.py:9]     raise ValueError(message)\n"
        b"(Worker pid=5) ERROR [executor.py:9] torch.OutOfMemoryError: tried 2 GiB\n"
        b"Exception: initialization failed\n"
    )
    assert first_error(log) == "OutOfMemoryError: tried 2 GiB"


def test_a_log_on_another_node_has_no_error(tmp_path):
    assert first_error(tmp_path / "absent.log") is None
