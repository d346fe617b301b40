"""A change is noticed however the changed code is reached, also in a process that has not imported it."""

import importlib
from pathlib import Path

import pytest

from pipeline.runs.code_digests import changed_code, code_digests

PAYS = "def pay():\n    return 1\n"


@pytest.mark.parametrize(
    ("name", "source", "changed"),
    [
        ("Env", "from rew import *\nclass Env:\n    def step(self): return pay()", "rew.py: pay"),
        ("Env", "class Env:\n    def step(self):\n        from rew import pay as p\n        return p()", "rew.py: pay"),
        ("Env", "import pk.deep\nclass Env:\n    def step(self): return pk.deep.pay()", "deep.py: pay"),
        ("Env", "from pk import deep as d\nclass Env:\n    def step(self): return d.pay()", "deep.py: pay"),
        ("Env", "W = {}\nW['alive'] = 1\nclass Env:\n    def step(self): return W['alive']", "shop.py: W"),
        ("Env", "if True:\n    W = 1\nclass Env:\n    def step(self): return W", "shop.py: W"),
        ("<lambda>", "import rew\nregister(lambda **kwargs: rew.pay())", "rew.py: pay"),
        ("Env", "import rew\nOTHER = 1\nclass Env:\n    def step(self): return self.pay()", None),
    ],
)
def test_a_change_is_found_through_any_form_of_import(name, source, changed, monkeypatch):
    Path("pk").mkdir()
    files = {"shop.py": source, "rew.py": PAYS, "pk/deep.py": PAYS}
    monkeypatch.syspath_prepend(Path.cwd())
    digests = []
    for number in "12":
        for file, text in files.items():
            Path(file).write_text(text.replace("1", number))
        importlib.invalidate_caches()
        digests.append(code_digests({"env": {"id": f"shop:{name}"}}, None))
    assert changed_code(*digests) == ({"env.id": [changed]} if changed else {})
