"""Judges what `baton doctor` has found."""

from collections.abc import Sequence

from baton.v1.admin_pb2 import Finding
from kvtransfer.network import TCP


def row(finding: Finding) -> dict[str, object]:
    measured, compared = bool(finding.transport), finding.HasField("logprob_difference")
    return {
        "move": finding.move,
        "from": finding.source,
        "to": finding.destination,
        "tokens": finding.prompt_tokens,
        "transport": finding.transport or "-",
        "MB": f"{finding.bytes / 1e6:.1f}" if measured else "-",
        "GB/s": f"{finding.bytes / finding.seconds / 1e9:.2f}" if measured else "-",
        "exact": f"{finding.exact_blocks}/{finding.blocks}" if measured else "-",
        "as_undisturbed": f"{finding.repeated_blocks}/{finding.blocks}" if compared else "-",
        "logprob_difference": f"{finding.logprob_difference:.3g}" if compared else "-",
    }


def problems(findings: Sequence[Finding], tolerance: float, allow_tcp: bool) -> list[str]:
    found = []
    for one in findings:
        what = f"the {one.move} of {one.prompt_tokens} tokens from {one.source}"
        what += f" to {one.destination}" if one.destination not in ("", one.source) else ""
        if one.error:
            found.append(f"{what} did not end: {one.error}")
        if one.exact_blocks < one.blocks:
            found.append(f"{what} left {one.blocks - one.exact_blocks} blocks unlike their source")
        if not one.logprob_difference <= tolerance:
            found.append(f"{what} changed the logprobs by {one.logprob_difference:.3g}, above {tolerance:g}")
    pairs = sorted({f"{one.source} to {one.destination}" for one in findings if one.transport == TCP})
    if pairs and not allow_tcp:
        found.append(
            f"cache bytes FELL BACK TO TCP from {', '.join(pairs)}\n"
            "Give the workers /dev/infiniband and IPC_LOCK, and check UCX_TLS and UCX_NET_DEVICES."
            " If there is no RDMA here, add --allow-tcp."
        )
    return found
