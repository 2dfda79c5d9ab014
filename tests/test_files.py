import os
import stat

import orjson
import pytest

from asyncdflash.files import (
    create,
    expanded,
    mode_like,
    restrict,
    write_atomically,
    write_json,
)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("of_file", "of_its_folder", "expected"),
    [
        (0o644, 0o755, 0o666),
        (0o444, 0o711, 0o666),
        (0o600, 0o755, 0o600),
        (0o640, 0o755, 0o660),
        (0o604, 0o755, 0o600),
        (0o644, 0o700, 0o600),
        (0o644, 0o750, 0o660),
    ],
)
def test_the_mode_lets_in_only_those_who_can_read_all_the_data(
    tmp_path, of_file, of_its_folder, expected
):
    (tmp_path / "data").mkdir()
    data, public, link = tmp_path / "data/chats.jsonl", tmp_path / "public", tmp_path / "link"
    for path, mode in ((data, of_file), (public, 0o644), (data.parent, of_its_folder)):
        path.touch()
        path.chmod(mode)
    link.symlink_to(data)
    assert mode_like([public, link, "a hub name"], tmp_path / "not/yet") == expected


def test_a_group_other_than_the_datas_is_kept_out(tmp_path, monkeypatch):
    (data := tmp_path / "chats.jsonl").touch()
    data.chmod(0o640)
    monkeypatch.setattr(os, "getegid", lambda: data.stat().st_gid + 1)
    assert mode_like([data], tmp_path) == 0o600
    tmp_path.chmod(0o2770)  # Its files get its group, which is the data's.
    assert mode_like([data], tmp_path) == 0o660


def test_a_file_takes_the_mode_whatever_was_there(tmp_path):
    path = tmp_path / "answers"
    for write in (lambda: create(path, 0o600).close(), lambda: write_atomically(path, b"", 0o600)):
        path.touch()
        path.chmod(0o644)
        write()
        assert mode_of(path) == 0o600


def test_restricting_only_takes_access_away(tmp_path):
    tmp_path.chmod(0o755)
    restrict(tmp_path, 0o660)
    restrict(tmp_path, 0o666)
    restrict(tmp_path / "absent", 0o600)
    assert mode_of(tmp_path) == 0o750


def test_a_name_that_is_not_utf_8_is_stored_as_text_and_found_again(tmp_path):
    latin, literal = tmp_path / os.fsdecode(b"caf\xe9"), tmp_path / r"th\xe9"
    literal.mkdir()
    write_json(tmp_path / "stored", {str(latin): (str(latin), str(literal), "café")})
    ((key, values),) = orjson.loads((tmp_path / "stored").read_bytes()).items()
    assert key.endswith(r"caf\xe9")
    assert [*map(str, map(expanded, values))] == [str(latin), str(literal), "café"]
