"""The cluster's key: one PEM file whose certificate is the authority, the server and the client."""

import base64
import datetime
import hashlib
import os
import re
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from feedline.pipeline.errors import ServiceError

SERVER_NAME = "feedline"
"""Every certificate has this name: holding the key is what counts, not the host."""

_BLOCK = r"-----BEGIN {0}-----\s+([A-Za-z0-9+/=\s]+?)\s+-----END {0}-----"


@dataclass(frozen=True, repr=False)
class Key:
    path: Path
    private: bytes
    certificate: bytes
    fingerprint: str

    def __repr__(self) -> str:
        return f"{self.path} (fingerprint {self.fingerprint})"


def default_path() -> Path:
    named = os.environ.get("FEEDLINE_CREDENTIALS")
    path = Path(named) if named else platformdirs.user_config_path("feedline") / "cluster.pem"
    return path.expanduser().absolute()


def load(path: Path | None = None) -> Key:
    path = path or default_path()
    try:
        text, mode = path.read_text("utf-8-sig", errors="replace"), path.stat().st_mode
    except FileNotFoundError:
        raise ServiceError(
            f"There is no cluster key at {path}. Copy the dispatcher's key there, or name it in "
            "FEEDLINE_CREDENTIALS. A dispatcher makes one, and so does `feedline keygen`."
        ) from None
    except OSError as error:
        raise ServiceError(
            f"Cannot read the cluster key {path}: {error.strerror}. It must be a file that this "
            "user can read."
        ) from None
    if mode & stat.S_IRWXO:
        raise ServiceError(
            f"Every user has access to the cluster key. Run: chmod 600 {path} (for a Kubernetes "
            "Secret, set defaultMode: 0440 and an fsGroup)"
        )
    private, certificate = (
        re.search(_BLOCK.format(k), text) for k in ("PRIVATE KEY", "CERTIFICATE")
    )
    if not private or not certificate or len("".join(certificate[1].split())) % 4:
        raise ServiceError(
            f"{path} is not a whole cluster key: it needs a private key and a certificate. Copy "
            "it again, or make one with `feedline keygen`."
        )
    digest = hashlib.sha256(base64.b64decode(certificate[1] + "==")).hexdigest()[:16]
    return Key(path, f"{private[0]}\n".encode(), f"{certificate[0]}\n".encode(), digest)


def create(path: Path) -> bool:
    """Makes a key, unless one is there. Of processes that race, all end up with the same."""
    if os.path.exists(path):  # Path.exists would raise in a folder that is closed to this user.
        return False
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
            draft.write(_generate())
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    except OSError as error:
        if os.path.exists(path):
            return False
        raise ServiceError(
            f"Cannot write a cluster key to {path}: {error.strerror}. Name another place in "
            "FEEDLINE_CREDENTIALS."
        ) from None
    return True


def load_or_create() -> Key:
    create(default_path())
    return load()


def _generate() -> bytes:
    # Slow to import, and most processes only ever read a key.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    private = ec.generate_private_key(ec.SECP256R1())  # gRPC rejects Ed25519.
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, SERVER_NAME)])
    certificate = (
        x509.CertificateBuilder(name, name, private.public_key(), x509.random_serial_number())
        # Valid whatever the clocks say, and never expiring in the middle of a run.
        .not_valid_before(datetime.datetime(2000, 1, 1))
        .not_valid_after(datetime.datetime(9999, 12, 31))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(private, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    secret = private.private_bytes(pem, pkcs8, serialization.NoEncryption())
    return secret + certificate.public_bytes(pem)
