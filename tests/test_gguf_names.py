"""How users name a GGUF file: by its path, by its folder, or on the hub, which is a server of ours on loopback."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import litert_executor as lx
from litert_executor.api import loading
from litert_executor.store import gguf_names
from tests.gguf_files import FOLDER, SPLIT
from tests.test_hub_commits import hub  # noqa: F401 - a fixture
from tests.tiny import STORED


@pytest.fixture
def conversions(cache, monkeypatch):
    """Replaces the converter by a copy of a finished bundle, and lists what it was asked for."""
    sources = []

    def copy(source, output, options):
        sources.append(source)
        shutil.copy(STORED / "format_2.litertlm", output)

    monkeypatch.setattr(loading, "convert_checkpoint", copy)
    return sources


@pytest.fixture
def folder(tmp_path):
    """Has a split file, an mmproj file and a config.json, as a repository of GGUF files may."""
    folder = tmp_path / "model"
    folder.mkdir()
    for name in SPLIT:
        shutil.copy(FOLDER / name, folder)
    (folder / "mmproj-F16.gguf").touch()
    (folder / "config.json").write_text("{}")
    return folder


def test_file_is_converted_again_only_when_a_part_changes(conversions, folder):
    lx.load(folder / SPLIT[0]).close()
    lx.load(folder).close()
    assert conversions == [str(folder / SPLIT[0])]
    os.utime(folder / SPLIT[1], (0, 0))
    lx.load(folder).close()
    assert len(conversions) == 2


def test_file_without_a_suffix_is_known_by_its_content_and_a_link_keeps_its_name(conversions, tmp_path):
    blob = shutil.copy(FOLDER / "llama.gguf", tmp_path / "sha256-1f")
    (tmp_path / "link.gguf").symlink_to(blob)
    for path in (blob, tmp_path / "link.gguf"):
        lx.load(path).close()
    assert conversions == [str(blob), str(tmp_path / "link.gguf")]


def test_mistakes_are_named(folder):
    with pytest.raises(lx.OptionError, match="part of the checkpoint"):
        lx.convert(folder / SPLIT[0], folder / SPLIT[1])
    with pytest.raises(lx.OptionError, match="only a hub name has revisions"):
        lx.load(folder / SPLIT[0], revision="v2")
    with pytest.raises(lx.OptionError, match=r"Did you mean .*mmproj-F16\.gguf"):
        lx.load(folder / "mmproj-f16.gguf")
    with pytest.raises(lx.ConversionError, match="is not a GGUF file"):
        lx.load(folder / "mmproj-F16.gguf")
    (folder / "other.gguf").touch()
    with pytest.raises(lx.OptionError, match=rf"holds 2 GGUF files.*\n.*other.gguf\n.*{SPLIT[0]}$"):
        lx.load(folder)


def test_type_chooses_among_a_repositorys_files():
    files = ["m-Q4_K.gguf", "m-IQ4_K.gguf", "m-Q4_K_M.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf"]
    files += ["Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "model.safetensors"]
    chosen = [gguf_names.model_among(files, "owner/m", kind) for kind in ("q4_k", "F16", "Q8_0", None)]
    assert chosen == ["m-Q4_K.gguf", "m.f16.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", None]
    with pytest.raises(lx.OptionError, match=r"no GGUF files of the type Q5_0.*\n(.*\n)*  owner/m/m-BF16.gguf"):
        gguf_names.model_among(files, "owner/m", "Q5_0")


FIND = """
import json, sys
from converters.checkpoint.source import find_checkpoint
from litert_executor.api.conversion import checkpoint_source
sources = [find_checkpoint(checkpoint_source(name)) for name in sys.argv[1:]]
print(json.dumps([[source.hub_file, source.revision, source.gguf.config["model_type"]] for source in sources]))
assert "torch" not in sys.modules
"""


def test_hub_names_find_all_parts_and_then_also_offline(hub, folder):  # noqa: F811
    hub.push("owner/one", folder)
    shutil.copy(FOLDER / "llama.gguf", folder / "llama-Q8_0.gguf")
    hub.push("owner/two", folder)
    split = [f"owner/one/{SPLIT[0]}", hub.heads["owner/one"], "qwen3"]
    single = ["owner/two/llama-Q8_0.gguf", hub.heads["owner/two"], "llama"]
    names = ["owner/one", "owner/two:q8_0", "owner/two/llama-Q8_0.gguf"]
    for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
        printed = subprocess.check_output([sys.executable, "-c", FIND, *names], env=hub.environment | variables)
        assert json.loads(printed) == [split, single, single]


@pytest.mark.extended
def test_file_on_the_hub_is_converted_again_when_main_has_moved(hub, folder):  # noqa: F811
    hub.push("owner/model", folder)
    tokens, is_converted = hub.generate("owner/model")
    assert is_converted and hub.generate("owner/model") == (tokens, False)
    hub.push("owner/model", folder)
    assert hub.generate("owner/model") == (tokens, True)
