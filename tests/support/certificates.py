"""A certificate authority for tests."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from baton import Tls
from baton.secret import private_pem


class Authority:
    def __init__(self, folder, name):
        self._folder, self._key = folder, ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        self.file = folder / f"{name}.pem"
        signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
        powers = [x509.BasicConstraints(True, None), signs_certificates]
        self.file.write_bytes(self._sign(self._name, self._key, powers, days=1))

    def issue(self, name, days=1):
        """Writes a certificate for 127.0.0.1 and its key, and returns both paths."""
        key = ec.generate_private_key(ec.SECP256R1())
        loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        cert_file, key_file = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        cert_file.write_bytes(self._sign(x509.Name.from_rfc4514_string(f"CN={name}"), key, [loopback], days))
        key_file.write_bytes(private_pem(key))
        return cert_file, key_file

    def _sign(self, subject, key, critical, days):
        now = datetime.now(UTC)
        times = now - timedelta(9), now + timedelta(days)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), *times
        )
        for extension in critical:
            builder = builder.add_extension(extension, critical=True)
        # Python's default context insists on both.
        own = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        issuers = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        builder = builder.add_extension(own, critical=False).add_extension(issuers, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def ssl_context(tls: Tls):
    """The same client for HTTP."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(tls.ca_file)
    if tls.cert_file:
        context.load_cert_chain(tls.cert_file, tls.key_file)
    return context
