import os

import pytest

import litert_executor as lx
from tests import command

PACKAGE = """
import litert_executor as lx

class Same(lx.Drafter):
    def propose(self, sequence, budget):
        return lx.DraftTree.chain([sequence[-1]] * budget)
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package as pip leaves it."""
    (tmp_path / "their_drafters.py").write_text(PACKAGE)
    record = tmp_path / "theirs-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
    points = [
        "same = their_drafters:Same",
        "lost = no_such_module:X",
        "odd = builtins:dict",
        "none = their_drafters:Same",
    ]
    (record / "entry_points.txt").write_text("\n".join(["[litert_executor.drafters]", *points]))
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_registered_drafter_is_used_by_its_name_but_replaces_none_of_ours(grouped, llm, installed):
    result = llm.generate([5], max_tokens=20, drafter="same", ignore_eos=True)
    assert (result.tokens, list(result.stats.acceptance_by_drafter)) == (grouped.greedy([5], 20), ["same"])
    assert not llm.generate([5], max_tokens=20, drafter="none").stats.acceptance_by_drafter
    flags = ["--drafter", "same", "--regex", "[a-z]a{20}[a-z]*", "--show-drafts"]
    command.run("generate", grouped.bundle, "a", *flags, env=os.environ | {"PYTHONPATH": str(installed)})


@pytest.mark.parametrize(
    ("name", "cause"), [("lost", "no_such_module"), ("odd", "no `propose`"), ("sane", "lost, none, odd, same")]
)
def test_broken_or_unknown_drafter_is_named(llm, installed, name, cause):
    with pytest.raises(lx.Error, match=cause):
        llm.stream([5], drafter=name)
