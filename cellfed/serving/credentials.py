"""The bearer token and the TLS certificate of a model server."""

import datetime
import ipaddress
import os
import secrets
import socket
import ssl
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from cellfed_core.errors import CellfedError
from cellfed_core.security.keys import VALID_YEARS, get_state_directory, write_secret
from cellfed_core.storage.locks import acquire_lock
from cellfed_core.transport.addresses import split_address, uses_tls

TOKEN_VARIABLE = "CELLFED_SERVING_TOKEN"
MIN_TOKEN_LENGTH = 16


class Credentials(NamedTuple):
    """An empty `token` and no `directory` mean plain HTTP without authentication."""

    token: str = ""
    directory: Path | None = None
    """Contains `certificate.pem` and `private_key.pem`."""


def load_credentials(address: str, directory: Path | None = None) -> Credentials:
    """Return the credentials for listening on `address`. Files that `directory` lacks are generated.

    On loopback without a `directory` there is no TLS, and a token only if `CELLFED_SERVING_TOKEN` is set.
    """
    token = os.environ.get(TOKEN_VARIABLE, "")
    if not (uses_tls(address) or directory):
        return Credentials(token and _validate_token(token, TOKEN_VARIABLE))
    directory = directory or get_state_directory() / "serving"
    certificate_path, key_path = directory / "certificate.pem", directory / "private_key.pem"
    token_path = directory / "token"
    if not (certificate_path.exists() and (token or token_path.exists())):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (directory / "lock").open("ab") as lock:
            acquire_lock(lock, timeout_s=10.0)
            if not (token or token_path.exists()):
                write_secret(token_path, secrets.token_hex(24))
            if not (certificate_path.exists() or key_path.exists()):
                _write_self_signed_certificate(certificate_path, key_path, split_address(address)[0].strip("[]"))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate_path, key_path, password=lambda: "")
    except OSError as error:
        raise CellfedError(f"{directory} needs a matching certificate.pem and private_key.pem: {error}") from None
    source = TOKEN_VARIABLE if token else str(token_path)
    return Credentials(_validate_token(token or token_path.read_text(encoding="utf-8").strip(), source), directory)


def _validate_token(token: str, source: str) -> str:
    if len(token) < MIN_TOKEN_LENGTH:
        raise CellfedError(f"the token in {source} must have at least {MIN_TOKEN_LENGTH} characters")
    return token


def _write_self_signed_certificate(certificate_path: Path, key_path: Path, host: str) -> None:
    def build_alternative_name(name: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ipaddress.ip_address(name))
        except ValueError:
            return x509.DNSName(name.encode("idna").decode())

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "cellfed model server")])
    hosts = sorted({"localhost", "127.0.0.1", "::1", socket.gethostname(), host} - {"0.0.0.0", "::"})
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=2))
        .not_valid_after(now + datetime.timedelta(days=365 * VALID_YEARS))
        .add_extension(x509.SubjectAlternativeName(list(map(build_alternative_name, hosts))), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_secret(key_path, key_pem.decode())
    write_secret(certificate_path, certificate.public_bytes(pem).decode())
