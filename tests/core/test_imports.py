"""Imports that are put off."""

import subprocess
import sys
from importlib import import_module

import pytest

from rlexp.core.imports import deferred


@pytest.fixture
def heavy(tmp_path, monkeypatch):
    """A package that says when it is imported."""
    (tmp_path / "heavy.py").write_text("print('imported')\nVALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("heavy", None)


def test_a_package_is_imported_once_and_only_when_it_is_read(heavy, capsys):
    with deferred("heavy", "not_installed"):
        import heavy as stand_in

        with pytest.raises(ImportError):
            import_module("not_installed")
    assert "heavy" not in sys.modules and not capsys.readouterr().out
    assert stand_in.VALUE == import_module("heavy").VALUE == 3
    assert capsys.readouterr().out == "imported\n"


def test_a_package_that_is_used_meanwhile_stays_imported(heavy, capsys):
    with deferred("heavy"):
        from heavy import VALUE
    assert VALUE == import_module("heavy").VALUE == 3
    assert capsys.readouterr().out == "imported\n"


@pytest.mark.long
def test_the_learner_imports_neither_mlflow_nor_bitsandbytes():
    code = "import sys, rlexp.training.learner; print({'mlflow', 'bitsandbytes', 'trl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "{'trl'}\n"
