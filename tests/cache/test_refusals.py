"""Every way in which a remote bundle can be bad."""

import io
import tarfile
from dataclasses import replace

import orjson
import pytest

from asyncdflash_cache import Cache, Remote, key_of
from asyncdflash_cache.bundle import Bundle
from asyncdflash_cache.errors import Refused
from asyncdflash_cache.signing import Signer, generate_keys
from tests.cache.bundles import FIELDS, FILES, KEY, OTHER, build, contents, served, warnings


def signed(bundle, key):
    return bundle.with_signatures(Signer(key).sign(bundle.signed))


def unsigned(good, _):
    return replace(good, signatures={}).encode()


def wrongly_signed(good, team):
    stranger, _ = generate_keys(str(team.key.with_name("stranger")))
    return signed(Bundle.parse(KEY, unsigned(good, team)), stranger).encode()


def renamed(good, team):
    other = Bundle.around(OTHER, good.inflate()[0], good.manifest.files)
    return signed(other, team.key).encode()


def relabelled(good, team):
    """Another key's signed bundle, with a manifest rewritten to match this key."""
    other = Bundle.parse(key_of(OTHER), renamed(good, team))
    return good.with_signatures(other.signatures).encode()


def other_payload(good, _):
    forged = Bundle.around(FIELDS, bytes(10240), 0)
    return forged.with_signatures(good.signatures).encode()


def flipped(good, _):
    return good.encode()[:-1] + bytes([good.payload[-1] ^ 1])


def stating(**wrong):
    """Signed by a trusted key, with these wrong values in its manifest."""

    def make(good, team):
        lines = b"asyncdflash-bundle 1\n%b\n" % orjson.dumps(replace(good.manifest, **wrong))
        return signed(replace(good, signed=lines), team.key).encode()

    return make


def members(*names, kind=tarfile.REGTYPE):
    """Signed by a trusted key, so that the archive's own checks are all that is left."""

    def make(_, team):
        tar = io.BytesIO()
        with tarfile.open(fileobj=tar, mode="w") as archive:
            for name in ("harmless", *names):
                member = tarfile.TarInfo(name.format(tmp=team.key.parent))
                if name != "harmless":
                    member.type, member.linkname = kind, "harmless"
                archive.addfile(member)
        bundle = Bundle.around(FIELDS, tar.getvalue(), 2)
        return signed(bundle, team.key).encode()

    return make


CASES = {
    "unsigned": (unsigned, "unsigned:"),
    "wrongly signed": (wrongly_signed, "untrusted key"),
    "renamed": (renamed, "renamed"),
    "relabelled": (relabelled, "is invalid"),
    "other payload": (other_payload, "is invalid"),
    "bit-flipped": (flipped, "does not match its checksum"),
    "truncated": (lambda good, _: good.encode()[:-9], "truncated"),
    "future": (lambda *_: b"asyncdflash-bundle 2\nanything", "version 2"),
    "error page": (lambda *_: b"<html>\nSign in\n", "does not start as a bundle"),
    "parent": (members("../../../escaped"), "not a plain file inside it"),
    "absolute": (members("{tmp}/escaped"), "not a plain file inside it"),
    "symlink": (members("x", kind=tarfile.SYMTYPE), "not a plain file inside it"),
    "hard link": (members("x", kind=tarfile.LNKTYPE), "not a plain file inside it"),
    "pipe": (members("x", kind=tarfile.FIFOTYPE), "not a plain file inside it"),
    "file and folder": (members("x", "x/y"), "not a plain file inside it"),
    "odd date": (stating(created="today"), "impossible number"),
    "odd fields": (stating(fields=[1]), "header cannot be read"),
    "bomb": (stating(unpacked_bytes=512), "stated size"),
    "huge": (stating(unpacked_bytes=2**31), "too large"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_bad_bundle_is_refused_by_name(case, store, team, tmp_path, cli, caplog):
    spoil, reason = CASES[case]
    path = store / f"{KEY}.bundle"
    path.write_bytes(spoil(Bundle.parse(KEY, path.read_bytes()), team))
    cache = Cache(tmp_path / "reader")

    pulled = cli("cache", "pull", store, "--trust", team.pub, "--dir", cache.root)
    assert pulled.status == 1 and KEY in pulled.err and reason in pulled.err

    with cache.open(FIELDS, Remote(str(store), [team.pub], False, 60)) as entry:
        assert not entry.found and contents(entry.folder) == {}
        assert reason in entry.why_not
    assert [reason in line for line in warnings(caplog)] == [True]
    assert cache.keys() == [] and not (tmp_path / "escaped").exists()

    waived = cli("cache", "pull", store, "--allow-unsigned", "--dir", cache.root)
    assert (waived.status == 0) == (case in ("unsigned", "wrongly signed"))


def test_nothing_is_decompressed_before_it_is_trusted(store, tmp_path, monkeypatch):
    monkeypatch.setattr(Bundle, "inflate", lambda _: 1 / 0)
    assert served(Cache(tmp_path / "reader"), FIELDS, Remote(str(store), [], False, 60)) is None


def test_no_flipped_bit_and_no_cut_goes_unnoticed(store):
    content = (store / f"{KEY}.bundle").read_bytes()
    header_bytes = len(Bundle.parse_header(KEY, content).encode())
    for at, byte in enumerate(content):
        bits = range(8) if at < header_bytes else [at % 8]
        flips = [content[:at] + bytes([byte ^ 1 << bit]) + content[at + 1 :] for bit in bits]
        for spoilt in (*flips, content[:at], content + content[at:]):
            with pytest.raises(Refused):
                Bundle.parse(KEY, spoilt)


def test_one_bad_bundle_does_not_stop_the_rest(store, team, tmp_path, cli):
    other = build(tmp_path / "other", OTHER)
    cli("cache", "push", store, "--dir", other.root)
    reader = Cache(tmp_path / "reader")
    assert cli("cache", "pull", store, "--trust", team.pub, "--dir", reader.root).status == 1
    assert reader.keys() == [KEY] and served(reader) == FILES
