"""Marks stay with nbgpu's code, whatever it is called and wherever it lives."""

import sys

from nbgpu._marks import FETCH, IGNORED, THREAD_WAIT, marked
from nbgpu._one_off import one_off
from nbgpu._record.lines import stages
from nbgpu._record.lines.places import _MARKS, locate
from nbgpu._user_code.source import capture


def stage():
    return locate(capture(sys._getframe(1))).stage


@marked(IGNORED)
class Bookkeeping:
    def method(self):
        return stage()

    @property
    def attribute(self):
        return stage()

    @classmethod
    @one_off()
    def decorated(cls):
        return stage()

    @marked(FETCH)
    def fetch(self, call):
        return call()


def test_a_class_passes_its_mark_to_every_kind_of_method():
    each = Bookkeeping()
    assert [each.method(), each.attribute, each.decorated()] == [IGNORED] * 3
    with one_off():  # the decorator's own code, which others share, is not marked
        assert one_off()(stage)() != IGNORED


def test_a_methods_own_mark_wins():
    assert Bookkeeping().fetch(lambda: stage()) == stages.ITEM
    assert Bookkeeping().fetch(marked(THREAD_WAIT)(lambda: stage())) == THREAD_WAIT


def test_no_mark_depends_on_one_of_nbgpus_own_names():
    assert not [name for name in _MARKS if name.startswith("nbgpu")]


def test_importing_a_debugger_is_not_debugging():
    names = {"__name__": "pdb", "stage": stage}
    exec("def command(): return stage()\non_import = command()", names)
    assert names["on_import"] != stages.DEBUGGER
    assert names["command"]() == stages.DEBUGGER
