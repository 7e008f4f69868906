"""The cluster's secret, by which its processes know each other.

Each derives the same key and certificate from it, and trusts no other. Mutual TLS then does the rest:
the secret never travels, and the check is made once for a connection instead of once for a call.
"""

import functools
import hmac
import os
import secrets
from datetime import UTC, datetime

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

# In the environment, so that a worker's ranks inherit it.
VARIABLE = "BATON_SECRET"
NAME = "baton.internal"

# A process that no supervisor has started trusts only itself and its children.
os.environ[VARIABLE] = os.environ.get(VARIABLE) or secrets.token_hex(32)


def derive(key: bytes) -> str:
    """From the key that the supervisor keeps, which it does not reveal."""
    return hmac.digest(key, b"internal ports", "sha256").hex()


def for_channel() -> grpc.ChannelCredentials:
    key, certificate = _identity(os.environ[VARIABLE])
    return grpc.ssl_channel_credentials(certificate, key, certificate)


def for_server() -> grpc.ServerCredentials:
    key, certificate = _identity(os.environ[VARIABLE])
    return grpc.ssl_server_credentials([(key, certificate)], certificate, require_client_auth=True)


def private_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


@functools.cache
def _identity(secret: str) -> tuple[bytes, bytes]:
    curve = ec.SECP256R1()
    number = int.from_bytes(hmac.digest(secret.encode(), b"private key", "sha512"))
    key = ec.derive_private_key(number % (curve.group_order - 1) + 1, curve)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, NAME)])
    always = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, *always)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(NAME)]), critical=False)
        .sign(key, hashes.SHA256(), ecdsa_deterministic=True)
    )
    return private_pem(key), certificate.public_bytes(serialization.Encoding.PEM)
