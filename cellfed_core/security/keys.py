"""Tokens and certificates. Each role has a separate file, which contains only that role's secrets."""

import datetime
import json
import math
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from platformdirs import user_state_path

from cellfed_core.common.portability import rename_with_retry
from cellfed_core.errors import CellfedError
from cellfed_core.security.invitations import Invitation, parse_invitation
from cellfed_core.storage.formats import FORMAT_VERSION
from cellfed_core.storage.locks import acquire_lock
from cellfed_core.storage.run_directory import read_document
from cellfed_core.tracing.writer import CENTRAL_NODE_NAME, MANAGER_NODE_NAME

Role = Literal["central", "manager", "subnode"]
SERVER_NAMES: dict[Role, str] = {"central": CENTRAL_NODE_NAME, "manager": MANAGER_NODE_NAME}
ROLE_FILES = {"central": "keys.json", "manager": "keys.json", "subnode": "keys.json", "redis": "redis.conf"}
REDIS_NAME = "redis"
VALID_YEARS = 10


def get_state_directory() -> Path:
    """Return CELLFED_STATE, or else the platform's user state directory for cellfed."""
    return Path(os.environ.get("CELLFED_STATE") or user_state_path("cellfed"))


def get_keys_directory() -> Path:
    """Return CELLFED_KEYS, or else `keys` in the state directory."""
    return Path(os.environ.get("CELLFED_KEYS") or get_state_directory() / "keys")


class Keys:
    """One role's tokens and certificates, by name."""

    def __init__(self, role: Role, path: Path | None = None) -> None:
        """Load the keys of `role` from `path`, a keys directory or file. Default keys are generated on first use."""
        if path is None and not (get_keys_directory() / role / "keys.json").exists():
            generate_keys(get_keys_directory())
        path = path or get_keys_directory()
        self.path = path / role / "keys.json" if path.is_dir() else path
        if not self.path.exists():
            raise CellfedError(f"the {role} keys are missing: {self.path} does not exist")
        self._entries = read_document(self.path)

    def __getitem__(self, name: str) -> str:
        if name not in self._entries:
            raise CellfedError(f"{self.path} has no {name}; it belongs to another role")
        return str(self._entries[name])

    @property
    def invited_subnode_id(self) -> str:
        """The subnode id that these keys were issued for; empty if they contain the shared join token."""
        return str(self._entries.get("subnode", ""))

    def parse_invitation(self, token: str) -> Invitation | None:
        """Return the invitation in `token`, or None if these keys did not sign it."""
        return parse_invitation(token, self["operator_token"])

    def create_invitation(self, subnode_id: str = "", max_rows: int | None = None) -> str:
        """Return a subnode key file as JSON: the authority's certificate and a join token.

        With `subnode_id`, the token is valid only for that id and limits its weight to `max_rows`.
        """
        entries = {name: self[name] for name in ("authority", "join_token")}
        if subnode_id:
            token = Invitation(subnode_id, max_rows, time.time()).create_token(self["operator_token"])
            entries |= {"subnode": subnode_id, "join_token": token}
        return json.dumps({"format_version": FORMAT_VERSION, **entries}, indent=2)


def get_validity_error(certificate: str) -> str | None:
    """Return an error message if the system clock is outside the validity period of `certificate`, or else None."""
    from cryptography import x509

    parsed_certificate, now = x509.load_pem_x509_certificate(certificate.encode()), datetime.datetime.now(datetime.UTC)
    if now < parsed_certificate.not_valid_before_utc:
        return (
            f"the keys are not valid before {parsed_certificate.not_valid_before_utc:%F}, "
            f"and the system clock reads {now:%F}"
        )
    if now > parsed_certificate.not_valid_after_utc:
        return f"the keys expired on {parsed_certificate.not_valid_after_utc:%F}, and the system clock reads {now:%F}"
    return None


def write_secret(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, with owner-only permissions."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with os.fdopen(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
        file.write(text)
    rename_with_retry(temporary_path, path)


def list_roles_without_keys(directory: Path) -> list[str]:
    """Return the roles that have no key file in `directory`."""
    return [role for role, name in ROLE_FILES.items() if not (directory / role / name).exists()]


def generate_keys(directory: Path) -> None:
    """Generate all roles' keys in `directory`, unless any role has keys.

    The authority's private key is discarded, so no further certificates can be signed.
    """
    lock_path = directory / "central" / "lock"  # in a container, only the roles' directories are writable
    if _has_keys(directory) and not lock_path.exists():
        return
    for path in (directory, lock_path.parent):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock_path.open("ab") as lock_file:
        acquire_lock(lock_file, math.inf)
        if not _has_keys(directory):
            for name, text in _generate_key_files().items():
                write_secret(directory / name, text)
    with suppress(OSError):  # Another process removed `lock_path` or, on Windows, has it open and will remove it.
        lock_path.unlink()


def _has_keys(directory: Path) -> bool:
    return len(list_roles_without_keys(directory)) < len(ROLE_FILES)


def _generate_key_files() -> dict[str, str]:
    authority, identities = _generate_certificates([CENTRAL_NODE_NAME, MANAGER_NODE_NAME, REDIS_NAME])
    names = ("join_token", "operator_token", "management_token", "redis_password")
    tokens = {name: secrets.token_hex(24) for name in names}

    def format_document(entries: dict[str, str]) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, "authority": authority, **entries}, indent=2)

    return {
        "redis/redis.conf": f"requirepass {tokens['redis_password']}\n",
        "redis/certificate.pem": identities[REDIS_NAME]["certificate"],
        "redis/private_key.pem": identities[REDIS_NAME]["private_key"],
        "redis/authority.pem": authority,
        "subnode/keys.json": format_document({"join_token": tokens["join_token"]}),
        "manager/keys.json": format_document(
            {"management_token": tokens["management_token"], **identities[MANAGER_NODE_NAME]}
        ),
        # Written last, since this file marks key generation as complete.
        "central/keys.json": format_document({**tokens, **identities[CENTRAL_NODE_NAME]}),
    }


def _generate_certificates(names: list[str]) -> tuple[str, dict[str, dict[str, str]]]:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    pem, signer = serialization.Encoding.PEM, ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)

    def build_name(name: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])

    def sign_certificate(name: str, key: ec.EllipticCurvePrivateKey) -> str:
        is_authority = key is signer
        usage = x509.KeyUsage(True, False, False, False, False, is_authority, is_authority, False, False)
        builder = (
            x509.CertificateBuilder(
                build_name("cellfed"), build_name(name), key.public_key(), x509.random_serial_number()
            )
            .not_valid_before(now - datetime.timedelta(days=2))
            .not_valid_after(now + datetime.timedelta(days=365 * VALID_YEARS))
            .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        )
        return builder.sign(signer, hashes.SHA256()).public_bytes(pem).decode()

    def create_identity(name: str) -> dict[str, str]:
        key = ec.generate_private_key(ec.SECP256R1())
        private_key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return {"certificate": sign_certificate(name, key), "private_key": private_key_pem.decode()}

    return sign_certificate("cellfed", signer), {name: create_identity(name) for name in names}
