"""Images in every layout, and the rows whose images cannot be given to the target."""

import base64
import io
import sys
import tracemalloc
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from asyncdflash.config import DataConfig
from asyncdflash.data.read import images
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.store.prompts import prompt_key
from asyncdflash.errors import InputError, RunError
from asyncdflash.generate.endpoint import sendable
from tests.pictures import asking, draw, png, url
from tests.runs import write_rows

PNG = png(0)
BASE64 = base64.b64encode(PNG).decode()
TEXT = {"type": "text", "text": "What?"}


def user(*parts, **more):
    return {"messages": [{"role": "user", "content": [*parts, TEXT]}], **more}


@pytest.fixture
def read(tmp_path):
    folder = tmp_path / "data"
    (folder / "pictures").mkdir(parents=True)
    for place in folder / "pictures/a b.png", tmp_path / "outside.png":
        place.write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "outside.png")

    def call(*rows, path=None, **settings):
        path = path or write_rows(folder / "rows.jsonl", rows)
        call.counts = Counts()
        data = DataConfig(paths=[str(path)], **{"images": True} | settings)
        return [*read_conversations(data, call.counts)]

    call.reasons = lambda: {reason.name: one.count for reason, one in call.counts.reasons.items()}
    return call


@pytest.mark.parametrize(
    "row",
    [
        user({"type": "image_url", "image_url": {"url": url(PNG), "detail": "low"}}),
        user({"type": "image_url", "image_url": "file://pictures/a b.png"}),
        user({"type": "image", "image": "pictures/a b.png"}),
        user({"type": "image", "source": {"type": "base64", "media_type": "x", "data": BASE64}}),
        user({"image": {"format": "png", "source": {"bytes": BASE64}}}),
        user({"type": "image"}, images=["pictures/a b.png"]),
        {"model": "m", "input": user({"type": "input_image", "image_url": url(PNG)})["messages"]},
        {"contents": [{"parts": [{"inlineData": {"data": BASE64}}, {"text": "What?"}]}]},
        {"messages": [{"role": "user", "content": "What?", "images": [BASE64]}]},
        {"conversations": [{"from": "human", "value": "<image>\nWhat?"}], "image": "./link2.png"},
        {"question": "What?", "image": url(PNG)},
    ],
)
def test_every_layout_gives_the_same_request_and_is_read_back_from_its_row(read, row, tmp_path):
    (tmp_path / "data/link2.png").symlink_to("pictures/a b.png")
    (one,) = read(row)
    assert sendable(one.messages) == [asking("What?", PNG)]
    assert (read.counts.images, read.reasons(), read.counts.unread) == (1, {}, {})
    assert read(one.as_row())[0].messages == one.messages


def test_a_parquet_files_image_column(read, tmp_path):
    cells = [[{"bytes": png(n), "path": "gone.png"}, {"bytes": PNG, "path": None}] for n in (1, 2)]
    table = pyarrow.table({"problem": ["Is <image> like <image>?"] * 2, "images": cells})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    first, second = read(path=tmp_path / "rows.parquet")
    parts = sendable(second.messages)[0]["content"]
    shown = [one.get("text") or one["image_url"]["url"] for one in parts]
    assert shown == ["Is ", url(png(2)), " like ", url(PNG), "?"]
    assert prompt_key(first) != prompt_key(second)


def test_a_hub_data_sets_image_column(read, monkeypatch):
    rows = [{"question": "What?", "image": {"bytes": PNG, "path": None}}]  # as it is, undecoded
    split = SimpleNamespace(features=rows[0], decode=lambda enable: [] if enable else rows)
    datasets = SimpleNamespace(load_dataset=lambda *_, **__: {"train": split})
    monkeypatch.setitem(sys.modules, "datasets", datasets)
    assert sendable(read(path="owner/name")[0].messages) == [asking("What?", PNG)]


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (user({"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a"}}), "IMAGE_URL"),
        (user(image="gone.png"), "IMAGE_MISSING"),
        (user(image="../outside.png"), "IMAGE_OUTSIDE"),
        (user(image="link.png"), "IMAGE_OUTSIDE"),
        (user({"type": "image", "image": "rows.jsonl"}), "NOT_AN_IMAGE"),
        (user(image=url(PNG[:-60])), "NOT_AN_IMAGE"),
        (user({"type": "input_audio", "input_audio": {"data": BASE64}}), "NOT_AN_IMAGE"),
        (user(video="film.mp4"), "NOT_AN_IMAGE"),
        (user(image=url(saved(Image.new("1", (8000, 8000)), "PNG"))), "IMAGE_TOO_LARGE"),
        (user(image=url(saved(Image.new("1", (402, 2)), "PNG"))), "IMAGE_TOO_LARGE"),
        (user({"type": "image"}), "IMAGE_ASTRAY"),
        (user({"type": "image"}, images=[BASE64, BASE64]), "IMAGE_ASTRAY"),
        ({"text": "A caption.", "image": BASE64}, "IMAGE_ASTRAY"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_that_cannot_be_seen_is_skipped_and_many_stop_the_run(read, row, reason):
    assert len(read(*[{"prompt": "Plain?"}] * 97, *[row] * 3)) == 97
    assert read.reasons() == {reason: 3}
    with pytest.raises(InputError, match=r"(?s)of 3 of 3 rows.*line 1.*data\.images=false"):
        read(*[row] * 3)
    (blind,) = read(row, images=False)
    assert read.reasons() == {"MEDIA": 1} and not images.markers_in(blind.messages)


def test_a_name_with_half_a_character_is_a_missing_file(read, tmp_path):
    (path := tmp_path / "data/half.jsonl").write_text(r'{"prompt": "What?", "image": "\ud800.png"}')
    assert (read(path=path), read.reasons()) == ([], {"IMAGE_MISSING": 1})


def test_a_rows_images_have_a_limit_in_bytes(read, tmp_path):
    (tmp_path / "data/large.bmp").write_bytes(saved(Image.new("RGB", (1500, 1500)), "BMP"))
    assert len(read(user(images=["large.bmp"]), user(images=["large.bmp"] * 2))) == 1
    assert read.reasons() == {"IMAGE_TOO_LARGE": 1}


def test_a_named_folder_opens_and_a_target_with_no_sight_gets_no_image(read, tmp_path):
    rows = user(image="outside.png"), user(image=str(tmp_path / "outside.png"))
    assert len(read(*rows, image_folder=str(tmp_path))) == 2
    assert read(*rows, images=None) == [] and read.reasons() == {"NO_SIGHT": 2}
    for setting in None, True:  # An agent's log names a container so.
        assert read(user(image="python:3.11-slim"), images=setting) and not read.reasons()
    assert read(user(image="000123")) == [] and read.reasons() == {"IMAGE_MISSING": 1}


def test_a_picture_stands_upright_on_white_and_a_changed_file_is_noticed(read, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / "data/turned.jpg"
    path.write_bytes(saved(draw(5, (80, 40))[0], "JPEG", exif=exif))
    clear = url(saved(Image.new("RGBA", (8, 8)), "PNG"))
    turned, clear = images.markers_in(read(user(images=[path.name, clear]))[0].messages)
    assert images.picture(turned[1]).size == (int(turned[2]), int(turned[3])) == (40, 80)
    assert images.picture(clear[1]).getpixel((0, 0)) == (255, 255, 255)
    path.write_bytes(PNG)
    with pytest.raises(RunError, match=r"turned\.jpg has changed"):
        images.picture(turned[1])


def test_memory_does_not_grow_with_the_images(tmp_path):
    rows = (user(image=url(saved(draw(n, (200, 200))[0], "BMP"))) for n in range(200))
    data = DataConfig(paths=[str(path := write_rows(tmp_path / "rows.jsonl", rows))], images=True)
    tracemalloc.start()
    keys = {prompt_key(one) for one in [*read_conversations(data, None)]}
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(keys) == 200 and held < path.stat().st_size / 20
