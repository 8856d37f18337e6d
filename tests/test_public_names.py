"""A bare checkout, with no real text and no downloads, still tests every public name."""

import ast
from pathlib import Path

import lm_datamodules

TESTS = Path(__file__).parent
SKIPPING_FIXTURES = {"shared", "expected"}


def names_used_everywhere(source):
    """The names in a module's tests that never skip, and in the helpers and fixtures they reach."""
    defined = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined[node.name] = node
        elif isinstance(node, ast.Assign):
            defined |= {target.id: node for target in node.targets if isinstance(target, ast.Name)}
    used = set()
    for test in (name for name in defined if name.startswith("test_")):
        reached, arguments, waiting = set(), set(), [test, "pytestmark"]
        while waiting:
            if (name := waiting.pop()) in reached:
                continue
            reached.add(name)
            for node in ast.walk(defined[name]) if name in defined else ():
                match node:
                    case ast.arg(arg=word) | ast.Constant(value=str(word)):
                        arguments.add(word)
                        waiting.append(word)
                    case ast.Name(id=word) | ast.Attribute(attr=word):
                        waiting.append(word)
        if not arguments & SKIPPING_FIXTURES and not reached & {"skip", "skipif", "importorskip"}:
            used |= reached
    return used


def test_every_public_name_has_a_test_that_never_skips():
    files = [path for path in TESTS.rglob("test_*.py") if path != Path(__file__)]
    used = set().union(*(names_used_everywhere(path.read_text("utf-8")) for path in files))
    assert set(lm_datamodules.__all__) - used == set()


def test_imports_and_tests_that_skip_do_not_count():
    source = """
from package import A, B, C, D
def helper(): return A()
def real_text(shared): ...
def test_one(): helper()
def test_two(real_text): B()
@pytest.mark.skipif(True)
def test_three(): C()
"""
    assert names_used_everywhere(source) & set("ABCD") == {"A"}
