"""A client's side of TLS."""

import os
from dataclasses import dataclass
from pathlib import Path

import grpc

PemFile = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca_file`, the public authorities are trusted. The other two are for mutual TLS."""

    ca_file: PemFile = None
    cert_file: PemFile = None
    key_file: PemFile = None

    def credentials(self) -> grpc.ChannelCredentials:
        if bool(self.cert_file) != bool(self.key_file):  # gRPC would abort the process.
            raise ValueError("mutual TLS needs both a certificate and its private key")
        return grpc.ssl_channel_credentials(
            _pem(self.ca_file, "CERTIFICATE"),
            _pem(self.key_file, "PRIVATE KEY"),
            _pem(self.cert_file, "CERTIFICATE"),
        )


def _pem(path: PemFile, label: str) -> bytes | None:
    if not path:
        return None
    try:
        text = Path(path).read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    if f"{label}-----" not in text or "ENCRYPTED" in text:
        raise ValueError(f"{path}: should have a {label.lower()} in PEM form, without a password")
    return text.encode()
