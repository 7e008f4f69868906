from baton.v1.admin_pb2 import Finding
from deploy import doctor


def test_a_move_that_was_never_compared_shows_no_difference():
    moved = {"transport": "cuda_ipc", "bytes": 1, "seconds": 1, "blocks": 2, "exact_blocks": 2}
    assert doctor.row(Finding(**moved))["logprob_difference"] == "-"
    assert doctor.row(Finding(**moved, logprob_difference=0))["logprob_difference"] == "0"
