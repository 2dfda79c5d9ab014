import os
import time

import filelock
import orjson
import pytest

from asyncdflash_cache import Cache, Remote, key_of
from asyncdflash_cache.signing import generate_keys
from tests.cache.bundles import FIELDS, FILES, KEY, OTHER, build, contents, served, write


@pytest.fixture
def command(cli, builder, monkeypatch):
    """A `cache` command, whose default folder is the builder's."""
    monkeypatch.setenv("ASYNCDFLASH_CACHE_DIR", str(builder.root))
    return lambda *arguments: cli("cache", *arguments)


def age(cache, fields, days):
    then = time.time() - days * 86400
    os.utime(cache.path(key_of(fields)), (then, then))


def test_list_and_show(command, builder):
    age(build(builder.root, OTHER), OTHER, 2)
    assert [one["key"] for one in command("list", "--json").json] == [KEY, key_of(OTHER)]
    assert "2 bundles" in command("list").out
    shown = command("show", KEY[:6], "--json").json
    assert (shown["key"], shown["fields"], shown["files"]) == (KEY, FIELDS, 2)
    assert "drafter.hidden_size  576" in command("show", KEY).out


def test_an_absent_cache_is_empty_and_stays_absent(command, tmp_path):
    for name in ("list", "verify"):
        assert command(name, "--json", "--dir", tmp_path / "none").json == []
    assert command("prune", "--json", "--dir", tmp_path / "none").json["removed"] == []
    assert not (tmp_path / "none").exists()


def test_a_prefix_must_name_one_bundle(command, builder):
    twin = next(one for n in range(999) if key_of(one := {"n": str(n)})[0] == KEY[0])
    build(builder.root, twin)
    for prefix, reason in ((KEY[0], "give more of the key"), ("../x", "no bundle '../x'")):
        shown = command("show", prefix)
        assert shown.status == 2 and reason in shown.err


def test_a_damaged_bundle_is_named_never_pushed_and_can_be_pruned(command, builder, tmp_path):
    build(builder.root, OTHER)
    assert command("verify").status == 0
    builder.path(KEY).write_bytes(builder.path(KEY).read_bytes()[:-1])
    checked = command("verify", "--json")
    assert checked.status == 1 and KEY in checked.err
    assert {one["key"]: one["ok"] for one in orjson.loads(checked.out)} == {
        KEY: False,
        key_of(OTHER): True,
    }
    assert command("push", tmp_path / "out").status == 1
    assert set(contents(tmp_path / "out")) == {f"{key_of(OTHER)}.bundle", "index.json"}
    assert command("prune", "--key", KEY[:8], "--json").json["removed"] == [KEY]


def test_a_future_bundle_is_listed_and_never_pushed_over(command, builder, store):
    future = b"asyncdflash-bundle 7\n"
    (store / f"{KEY}.bundle").write_bytes(future)
    assert "version 7" in command("push", store).err
    assert (store / f"{KEY}.bundle").read_bytes() == future
    builder.path(KEY).write_bytes(future)
    assert "version 7" in command("list").out


def test_prune_goes_by_last_use(command, builder):
    aged = {days: {"days": str(days)} for days in (40, 35, 20, 10)}
    for days, fields in aged.items():
        age(build(builder.root, fields, {"x": os.urandom(10**5)}), fields, days)
    served(builder, aged[35])
    assert command("prune", "--dry-run", "--json").json["removed"] == [key_of(aged[40])]
    assert command("prune", "--json").json["removed"] == [key_of(aged[40])]
    assert command("prune", "--max-gb", 0.00025, "--json").json["removed"] == [key_of(aged[20])]
    assert command("prune", "--max-age-days", 5, "--json").json["removed"] == [key_of(aged[10])]
    assert set(builder.keys()) == {KEY, key_of(aged[35])}


def test_prune_takes_tokenised_data_before_any_bundle(command, builder):
    def place(name):
        """A store's name is a hash, which here spells the test's word for it."""
        word, suffix = name.split(".")
        return builder.tokens / f"{word.rjust(16).encode().hex()}.{suffix}"

    builder.tokens.mkdir()
    days = {"old.tokens": 40, "left.partial": 40, "busy.partial": 40, "a.tokens": 2, "b.tokens": 1}
    for name, count in days.items():
        place(name).write_bytes(bytes(10**6))
        os.utime(place(name), (time.time() - count * 86400, 0))

    def left():
        return {bytes.fromhex(path.stem).decode().strip() for path in builder.tokens.iterdir()}

    with filelock.FileLock(place("busy.lock")):
        assert "would remove 2.0 MB of tokenised data" in command("prune", "--dry-run").out
        assert len(left()) == 5
        assert command("prune", "--json").json["token_stores_removed"] == 2
        assert left() == {"busy", "a", "b"}
        assert command("prune", "--max-gb", 0.0025, "--json").json["removed"] == []
        assert left() == {"busy", "b"}
        command("prune", "--key", KEY)
        assert left() == {"busy", "b"}


def test_keygen_guards_the_private_key(command, tmp_path):
    made = command("keygen", tmp_path / "ci.v2", "--json").json
    assert made["private_key"] == str(tmp_path / "ci.v2.key")
    assert os.stat(made["private_key"]).st_mode & 0o777 == 0o600
    before = contents(tmp_path)
    assert command("keygen", tmp_path / "ci.v2").status == 2 and contents(tmp_path) == before
    os.chmod(made["private_key"], 0o640)
    pushed = command("push", tmp_path / "out", "--sign", made["private_key"])
    assert pushed.status == 2 and "chmod 600" in pushed.err
    os.unlink(made["private_key"])
    assert command("keygen", tmp_path / "ci.v2").status == 2
    assert not os.path.exists(made["private_key"])


def test_bad_input_is_named(command, store, team, tmp_path):
    for arguments, reason in (
        (("push", store, "--sign", team.pub), "team.pub is not an unencrypted Ed25519 private"),
        (("pull", store, "--trust", team.key), "team.key is not an Ed25519 public key"),
        (("pull", store, "--trust", tmp_path / "gone.pub"), "gone.pub"),
        (("pull", tmp_path / "gone"), "gone is not a folder"),
        (("pull", store, "--key", "zz"), "no bundle 'zz'"),
        (("pull", store, "--timeout", 0), "timeout"),
        (("push", ""), "the remote is empty"),
        (("push", store, "--dir", tmp_path / "gone"), "holds no bundle"),
        (("prune", "--max-gb", "nan"), "--max-gb"),
        (("list", "--dir", team.pub), "is a file"),
    ):
        outcome = command(*arguments)
        assert outcome.status == 2 and reason in outcome.err, arguments


def test_a_pulled_bundle_goes_onward_with_its_signatures(command, store, team, tmp_path):
    relay, mirror = ("--dir", tmp_path / "relay"), tmp_path / "mirror"
    site_key, site_pub = generate_keys(str(tmp_path / "site"))
    assert command("pull", f"file://{store}", "--trust", team.pub, *relay).status == 0
    assert command("push", mirror, *relay).status == 0
    assert served(Cache(tmp_path / "a"), FIELDS, Remote(str(mirror), [team.pub], False, 9)) == FILES
    # The builder's own copy is unsigned, so the team's signature must come from the mirror.
    assert command("push", mirror, "--sign", site_key).status == 0
    for pub in (team.pub, site_pub):
        remote = Remote(str(mirror), [pub], False, 60)
        assert served(Cache(tmp_path / pub.stem), FIELDS, remote) == FILES


def test_a_later_build_replaces_a_signed_one_only_if_signed(command, store, team, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        tomorrow = time.time() + 86400
        patch.setattr(time, "time", lambda: tomorrow)
        later = ("--json", "--dir", build(tmp_path / "later", FIELDS, {"x": b"later"}).root)
    assert command("push", store, *later).json[0]["result"] == "present"
    assert command("push", store, "--sign", team.key, *later).json[0]["result"] == "pushed"
    assert command("push", store, "--sign", team.key, "--json").json[0]["result"] == "present"


def test_another_signers_build_is_replaced_only_on_request(command, store, team, tmp_path):
    site_key, site_pub = generate_keys(str(tmp_path / "site"))
    own = build(tmp_path / "own", FIELDS, {"x": b"own"})
    push, before = ("push", store, "--sign", site_key, "--dir", own.root), contents(store)
    refused = command(*push)
    assert contents(store) == before
    assert refused.status == 1 and "--replace" in refused.err
    assert command(*push, "--replace").status == 0
    remote = Remote(str(store), [site_pub], False, 60)
    assert served(Cache(tmp_path / "reader"), FIELDS, remote) == {"x": b"own"}


@pytest.mark.parametrize("slip", ["s3:/bucket/a", "server:bundles", "me:sesame@127.0.0.1/a"])
def test_a_mistyped_url_is_not_taken_for_a_folder(command, slip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pushed = command("push", slip)
    assert pushed.status == 2 and "sesame" not in pushed.err and not os.path.exists(slip)
    assert command("push", f"./{slip}").status == 0 and os.path.exists(f"{slip}/{KEY}.bundle")


def test_pruning_and_pushing_leave_the_files_of_others(command, builder, store):
    names = ["bundles/a.bundle", "locks/mine", f"locks/{KEY}.use", "tokens/a.tokens", "scratch/a"]
    theirs = dict.fromkeys(names, b"mine")
    for path in write(builder.root, theirs):
        os.utime(path, (0, 0))
    (store / "index.json").write_bytes(b'{"mine": 1}')
    assert command("push", store).status == 2 and contents(store)["index.json"] == b'{"mine": 1}'
    assert command("prune", "--max-gb", 0).status == 0 and contents(builder.root) == theirs


def test_a_filesystem_that_needs_a_rename(command, team, tmp_path):
    url = f"memory://{tmp_path.name}/bundles"
    assert command("push", url, "--sign", team.key).status == 0
    assert served(Cache(tmp_path / "reader"), FIELDS, Remote(url, [team.pub], False, 60)) == FILES


@pytest.mark.parametrize("name", ["list", "show", "verify", "prune", "keygen", "push", "pull"])
def test_help_has_an_example(command, name):
    assert f"Example:\n    asyncdflash cache {name}" in command(name, "--help").out


def test_no_command_imports_torch(builder, tmp_path, spawn, monkeypatch):
    monkeypatch.setenv("ASYNCDFLASH_CACHE_DIR", str(builder.root))
    script = """
        from asyncdflash_cli.main import run
        assert run(["cache", "push", "--help"]) == 0
        assert not {"fsspec", "cryptography"} & set(sys.modules)
        os.chdir(sys.argv[1])
        for line in (
            "list", f"show {KEY}", "verify", "keygen k", "push out --sign k.key",
            "prune --max-gb 0", "pull out --trust k.pub",
        ):
            assert run(["cache", *line.split()]) == 0
        assert not {"torch", "transformers"} & set(sys.modules)
    """
    process = spawn(script, tmp_path)
    process.communicate()
    assert process.returncode == 0
