"""Changes to a framework are undone in one way, and a framework that has changed is named."""

import types

import pytest

from paceline._support.internals import Framework, FrameworkChangedError
from paceline._support.patches import Patches


class Trainer:
    def save(self):
        return "saved"


def test_patches_are_undone_last_first_and_leave_no_attribute():
    trainer = Trainer()
    trainer.rate = 1
    with Patches() as patches:
        patches.set(trainer, "save", lambda: "held")
        patches.set(trainer, "rate", 2)
        patches.set(trainer, "rate", 3)
        assert (trainer.save(), trainer.rate) == ("held", 3)
    assert (trainer.save(), vars(trainer)) == ("saved", {"rate": 1})


def test_they_are_undone_after_an_error_and_when_their_owner_is_freed():
    with pytest.raises(KeyError), Patches() as patches:
        patches.set(Trainer, "save", lambda self: "held")
        raise KeyError
    assert Trainer().save() == "saved"
    patches.set(Trainer, "save", lambda self: "held")
    del patches
    assert Trainer().save() == "saved"


def test_a_later_patch_by_other_code_stays():
    trainer = Trainer()
    with Patches() as patches:
        patches.set(trainer, "save", lambda: "held")
        trainer.save = lambda: "theirs"
    assert trainer.save() == "theirs"


@pytest.mark.parametrize(
    ("reach", "difference"),
    [
        (lambda numpy, owner: numpy.get(owner, "loop._fetcher"), "Trainer has no _fetcher"),
        (lambda numpy, owner: numpy.set(owner.loop, "_folder", ""), "Trainer has no _folder"),
        (lambda numpy, owner: numpy.module("numpy._gone"), "there is no module numpy._gone"),
    ],
)
def test_a_private_part_that_is_gone_is_named_with_the_frameworks_version(reach, difference):
    owner = types.SimpleNamespace(loop=Trainer())
    with pytest.raises(FrameworkChangedError, match=rf"numpy \(\d.*\), in which {difference}\."):
        reach(Framework("not-installed", "numpy"), owner)
    assert vars(owner.loop) == {}
