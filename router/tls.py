"""TLS for both ports. Each new connection gets the certificate that is in force."""

import os
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from baton.config import TlsConfig
from baton.memory_file import memory_file
from baton.secret import private_pem
from baton.settings import ConfigError

PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Identity:
    """One set of files, as each port's library wants it."""

    for_grpc: grpc.ServerCertificateConfiguration
    for_http: ssl.SSLContext

    @classmethod
    def parse(cls, config: TlsConfig, cert: bytes, key: bytes, client_ca: bytes = b"") -> Self:
        """Raises `ConfigError`. gRPC would only find a fault when a client connects."""
        chain, private_key = _certificates(config.cert_file, cert), _private_key(config.key_file, key)
        if private_key.public_key() != chain[0].public_key():
            raise ConfigError(
                f"{config.key_file}: not the key of the first certificate in {config.cert_file}"
            )
        if (end := chain[0].not_valid_after_utc) < datetime.now(UTC):
            raise ConfigError(f"{config.cert_file}: the certificate expired on {end:%Y-%m-%d}")
        cert, key = _joined(chain), private_pem(private_key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with os.fdopen(memory_file("identity"), "wb", buffering=0) as file:  # `ssl` takes only a path.
            file.write(key + cert)
            try:
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
            except ssl.SSLError as error:
                raise ConfigError(f"{config.cert_file}: OpenSSL refuses it ({error.reason})") from None
        if config.client_ca_file:
            client_ca = _joined(_certificates(config.client_ca_file, client_ca))
            context.load_verify_locations(cadata=client_ca.decode())
            context.verify_mode = ssl.CERT_REQUIRED
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return cls(grpc.ssl_server_certificate_configuration([(key, cert)], client_ca or None), context)


class ServerTls:
    def use(self, identity: Identity) -> None:
        self._identity = identity

    def for_grpc(self) -> grpc.ServerCredentials:
        given = self._identity

        def news() -> Any:
            nonlocal given
            last, given = given, self._identity
            return None if given is last else given.for_grpc

        is_mutual = given.for_http.verify_mode == ssl.CERT_REQUIRED
        return grpc.dynamic_ssl_server_credentials(given.for_grpc, news, is_mutual)

    def for_http(self) -> ssl.SSLContext:
        """The event loop keeps one context for good, so this one passes each connection on."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        vars(context)["wrap_bio"] = lambda *args, **kwargs: self._identity.for_http.wrap_bio(*args, **kwargs)
        return context


def _certificates(path: Path, content: bytes) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(content)
    except ValueError:
        raise ConfigError(f"{path}: should have a certificate in PEM form") from None


def _private_key(path: Path, content: bytes) -> rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(content, None)
    except TypeError:
        raise ConfigError(f"{path}: the private key should have no password") from None
    except (ValueError, UnsupportedAlgorithm):
        raise ConfigError(f"{path}: should have a private key in PEM form") from None
    if not isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey):
        raise ConfigError(f"{path}: gRPC needs an RSA or ECDSA key")
    return key


def _joined(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(PEM) for certificate in certificates)
