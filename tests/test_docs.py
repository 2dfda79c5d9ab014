import re

import pytest

from asyncdflash.config import load_config
from asyncdflash.config.load import known_keys
from tests.runs import ROOT


def test_the_config_page_lists_exactly_the_keys():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/config.md").read_text(), re.M)
    assert sorted(re.findall(r"`(.*?)`", " ".join(rows))) == sorted(known_keys())


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda p: p.name)
def test_every_shipped_config_loads_and_its_data_exists(path):
    config = load_config(path)
    assert config.target.model
    assert all((ROOT / data).exists() for data in config.data.paths)


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page.name, link)
