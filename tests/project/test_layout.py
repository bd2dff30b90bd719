"""The structure: layers, names resolved once, and a public interface that explains itself."""

import ast
import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import safe_rl as srl
from helpers import ROOT
from safe_rl.bounds.methods import METHODS
from safe_rl.estimators.base import Estimator
from safe_rl.search import SEARCHES

SOURCES = {
    file.relative_to(ROOT).as_posix(): ast.parse(file.read_bytes())
    for folder in ("safe_rl", "agents", "envs")
    for file in (ROOT / folder).rglob("*.py")
}
MODULES = (srl, srl.bounds, srl.envs, srl.estimators, srl.policies)
PUBLIC = {
    f"{thing.__module__}.{name}": thing
    for module in MODULES
    for name in module.__all__
    if inspect.isfunction(thing := getattr(module, name)) or inspect.isclass(thing)
}


def test_the_layers_hold():
    lint = Path(sys.executable).with_name("lint-imports")
    done = subprocess.run([lint, "--no-cache"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_no_code_compares_the_name_of_a_bound_an_estimator_or_a_search():
    names = {*METHODS, *SEARCHES, "bea", "is", "pdis", "npdis", "wis", "wpdis", "cwpdis"}
    for file, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Compare | ast.MatchValue):
                found = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                assert not found & names, (file, node.lineno)


def test_only_the_gate_enters_what_is_spent_or_builds_a_decision():
    for file, tree in SOURCES.items():
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            if re.search(r"(^Decision|^Check|ledger\.enter(_decision)?)$", ast.unparse(call.func)):
                assert file.startswith("safe_rl/gate/"), (file, call.lineno)


def test_no_module_imports_a_private_name_of_another():
    for file, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("safe_rl."):
                assert not [a.name for a in node.names if re.match("_[^_]", a.name)], file


def functions_of(thing):
    """A function, or a class's constructor and public methods, each with its documentation."""
    if inspect.isfunction(thing):
        return [(thing, thing.__doc__)]
    own = [kind for kind in thing.__mro__ if kind.__module__.startswith("safe_rl")]
    members = {name: getattr(thing, name) for kind in own for name in vars(kind) if name[0] != "_"}
    if issubclass(thing, Estimator):  # its methods are called by the gate, not by users
        members = {}
    methods = [m for m in members.values() if inspect.isfunction(m) or inspect.ismethod(m)]
    texts = " ".join(kind.__doc__ or "" for kind in own)
    return [(thing, texts), *((method, inspect.getdoc(method)) for method in methods)]


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_have_types_documented_arguments_and_an_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for function, text in functions_of(PUBLIC[name]):
        assert text, function
        for key, parameter in inspect.signature(function).parameters.items():
            if key != "self":
                assert re.search(rf"\b{key}:", text), (function, key)
                assert not re.fullmatch(r"(typing\.)?Any", str(parameter.annotation)), (
                    function,
                    key,
                )
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


def test_heavy_libraries_load_on_first_use():
    code = """
import sys, safe_rl as srl
assert "scipy" not in sys.modules
srl.Daedalus("baseline", "SafeRL/SimpleGridworld-v0").learn(total_episodes=100)
print(*{"torch", "cma", "matplotlib", "scipy.stats", "pandas"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_every_public_name_exists():
    assert all(getattr(srl, name) is not None for name in srl.__all__)
