"""Ed25519 keys and signatures. Key files are the PEM that openssl reads and writes.

cryptography is imported on use, so that a hit on an unsigned local bundle does not pay for it.
"""

import hashlib
import os
from pathlib import Path

from asyncdflash_cache.errors import InputError

Signatures = dict[bytes, bytes]  # each under the public key that made it

_CURE = "`asyncdflash cache keygen NAME` writes a pair"


def fingerprint(public: bytes) -> str:
    """Give a public key a short name, for people to read. Trust always compares the whole key."""
    return hashlib.sha256(public).hexdigest()[:16]


def is_signature(signature: bytes, message: bytes, public: bytes) -> bool:
    """Whether this is that key's signature of the message."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


class Signer:
    """A private key, read from a file to which only its owner has access."""

    def __init__(self, path: Path) -> None:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        path = Path(os.path.expanduser(path))
        try:
            key = load_pem_private_key(_read(path), password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise InputError(
                f"{path} is not an unencrypted Ed25519 private key: sign with NAME.key ({_CURE})"
            )
        # A pipe, as in `--sign <(...)`, has no mode worth checking.
        if path.is_file() and path.stat().st_mode & 0o077:
            raise InputError(f"others have access to the private key: run `chmod 600 {path}`")
        self._key = key

    def sign(self, message: bytes) -> Signatures:
        """Sign the message."""
        return {self._key.public_key().public_bytes_raw(): self._key.sign(message)}


def read_public_key(path: Path) -> bytes:
    """Return the raw bytes of the Ed25519 public key in a PEM file."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    try:
        key = load_pem_public_key(_read(Path(os.path.expanduser(path))))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(f"{path} is not an Ed25519 public key: trust NAME.pub ({_CURE})")
    return key.public_bytes_raw()


def generate_keys(name: str) -> tuple[Path, Path]:
    """Write `NAME.key` and `NAME.pub`, both or neither, and never over an existing file."""
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    if not os.path.basename(name):
        raise InputError(f"{name!r} does not end in a name: try `cache keygen team`")
    key = Ed25519PrivateKey.generate()
    pem = formats.Encoding.PEM
    secret = key.private_bytes(pem, formats.PrivateFormat.PKCS8, formats.NoEncryption())
    shared = key.public_key().public_bytes(pem, formats.PublicFormat.SubjectPublicKeyInfo)
    private, public = (Path(os.path.expanduser(f"{name}.{end}")) for end in ("key", "pub"))
    created: list[Path] = []
    for path, content, mode in ((private, secret, 0o600), (public, shared, 0o644)):
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                created.append(path)
                file.write(content)
        except OSError as error:
            for ours in created:
                ours.unlink()
            raise InputError(
                f"cannot write {path}: {error.strerror}. Choose another name or folder"
            ) from None
    return private, public


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(2**16)
    except OSError as error:
        raise InputError(f"cannot read the key file {path}: {error.strerror} ({_CURE})") from None
