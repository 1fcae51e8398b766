"""Files from the hub: one revision a launch, and an error is never a missing file."""

from pathlib import Path

import huggingface_hub
import pytest
from local_hub import local_hub

from pretrained.hub import download, find_file, full_name, list_files
from util import UserError


@pytest.fixture
def hub(monkeypatch):
    with local_hub(monkeypatch) as server:
        yield server


def publish(hub, text, names=("config.json", "chat_template.jinja", "model.safetensors")):
    for name in names:
        Path(text, name).parent.mkdir(parents=True, exist_ok=True)
        Path(text, name).write_text(f"{text} {name}")
    return hub.publish("org/tiny", text)


def version_of(name, repo="org/tiny", repo_type="model"):
    return download(repo, name, repo_type).read_text().split()[0]


@pytest.mark.parametrize("status", [403, 429, 503])
def test_an_error_is_not_a_missing_file(hub, status):
    publish(hub, "old")
    assert version_of("config.json") == version_of("model.safetensors") == "old"
    hub.failing["chat_template.jinja"] = status
    with pytest.raises(UserError, match=str(status)):
        find_file("org/tiny", "chat_template.jinja")
    hub.failing.clear()
    assert version_of("chat_template.jinja") == "old"


@pytest.mark.parametrize("in_a_new_launch", [False, True])
def test_a_repo_that_is_updated_under_a_partial_cache_gives_one_revision(hub, in_a_new_launch):
    old = publish(hub, "old")
    assert version_of("config.json") == "old"
    new = publish(hub, "new")
    if in_a_new_launch:
        hub.new_launch()
    assert version_of("chat_template.jinja") == version_of("config.json") == "old"
    assert full_name("org/tiny") == f"org/tiny@{old}"
    assert version_of("config.json", f"org/tiny@{new}") == "new"


def test_a_tag_picks_a_revision_and_a_wrong_name_is_told_apart(hub):
    hub.refs["org/tiny", "v1"] = publish(hub, "old")
    publish(hub, "new")
    assert (version_of("config.json", "org/tiny@v1"), version_of("config.json")) == ("old", "new")
    with pytest.raises(UserError, match="has no revision v2"):
        find_file("org/tiny@v2", "config.json")
    with pytest.raises(UserError, match="neither a local path nor on the hub"):
        find_file("org/other", "config.json")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_second_launch_asks_the_hub_nothing(hub, is_mirror):
    hub.is_mirror = is_mirror
    publish(hub, "old")
    for _ in range(2):
        hub.new_launch()
        assert version_of("config.json") == "old" and find_file("org/tiny", "absent.json") is None
    assert not hub.requests


def test_with_no_connection_only_a_cache_that_has_the_weights_is_taken_as_whole(hub, monkeypatch):
    publish(hub, "old")
    hub.publish("org/part", "old")
    for repo, name in [("org/tiny", "config.json"), ("org/tiny", "model.safetensors"), ("org/part", "config.json")]:
        huggingface_hub.hf_hub_download(repo, name)
    hub.stop()
    assert version_of("config.json") == "old" and find_file("org/tiny", "absent.json") is None
    with pytest.raises(UserError, match="cannot get org/part"):
        find_file("org/part", "chat_template.jinja")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.new_launch()
    assert find_file("org/part", "chat_template.jinja") is None


def test_a_listing_is_of_the_revision_that_is_downloaded_and_works_offline(hub):
    names = ["README.md", "data/train.jsonl"]
    publish(hub, "old", names)
    hub.failing["api"] = 503
    with pytest.raises(UserError, match="503"):
        list_files("org/tiny", "dataset")
    hub.failing.clear()
    assert list_files("org/tiny", "dataset") == names
    publish(hub, "new", [*names, "data/more.jsonl"])
    assert version_of(names[1], repo_type="dataset") == "old"
    hub.stop()
    hub.new_launch()
    assert list_files("org/tiny", "dataset") == names and version_of(names[1], repo_type="dataset") == "old"
    with pytest.raises(UserError, match="cannot get"):
        download("org/tiny", names[0], "dataset")
