"""A digest of a function and all that it reaches, the same in every process.

The user's own code counts by its bytecode and the values that it names. An installed library
counts by its name and version. Line numbers, paths and addresses never count.
"""

import copyreg
import dis
import functools
import hashlib
import importlib.metadata
import importlib.util
import random
import re
import site
import sys
import types
from collections.abc import Iterator, Mapping
from inspect import signature
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_ATOMS = (type(None), bool, int, float, complex, str, type(...), type(NotImplemented))
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
# With these, code reaches things that it does not name.
_DYNAMIC = {"eval", "exec", "globals", "__import__", "import_module"}
# What Python notes in a class, which its methods already show or which differs between runs.
_CLASS_NOTES = {
    *("__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__orig_bases__"),
    *("__dataclass_fields__", "__dataclass_params__", "__parameters__"),
}


def fingerprint(function: Any, may_read: bool = True) -> str:
    """Raises whatever keeps it from knowing, such as the TypeError of an open connection."""
    walk = _Walk(getattr(getattr(function, "func", function), "__module__", None))
    walk.add(function)
    walk.add_attributes_of_modules()
    if not may_read and (read := next(walk.reads(), None)):
        raise TypeError(f"it reads {read}")
    return walk.hasher.hexdigest()[:32]


def is_installed(module: str) -> bool:
    """Whether it is Python's or in site-packages. An editable install is the user's own code."""
    top = module.partition(".")[0]
    if loaded := sys.modules.get(top):
        spec = getattr(loaded, "__spec__", None)
    else:
        spec = importlib.util.find_spec(top)
    if spec is None or top == "__main__":
        return False
    if spec.origin in ("built-in", "frozen"):
        return True
    roots = [*site.getsitepackages(), site.getusersitepackages(), str(Path(random.__file__).parent)]
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return any(
        "site-packages" in path.parts or any(map(path.is_relative_to, roots))
        for path in map(Path, places)
    )


@functools.cache
def _version(top: str) -> list[str]:
    if top in sys.stdlib_module_names:
        return []
    try:
        return [importlib.metadata.version(top)]
    except importlib.metadata.PackageNotFoundError:
        names = importlib.metadata.packages_distributions().get(top, [])
        return sorted(set(map(importlib.metadata.version, names)))


class _Walk:
    def __init__(self, home: str | None) -> None:
        self.hasher = hashlib.sha256(str(sys.implementation.cache_tag).encode())
        # The function's own file is read even if it is installed.
        is_python = (home or "").partition(".")[0] in sys.stdlib_module_names
        self._home = None if is_python and is_installed(home or "") else home
        # Values are held, so that no id is used twice.
        self._seen: dict[int, tuple[int, object]] = {}
        self._modules: list[types.ModuleType] = []
        self._names: set[str] = set()
        self._functions: list[types.FunctionType] = []
        self._libraries: list[str] = []

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _ATOMS or kind in (bytes, bytearray):
            content = ascii(value).encode() if kind in _ATOMS else value
            self.hasher.update(f"{kind.__name__} {len(content)}:".encode() + content)
        elif kind is tuple:
            self.hasher.update(f"tuple {len(value)}:".encode())
            for member in value:
                self.add(member)
        elif kind in (set, frozenset):
            self.add((kind.__name__, *self._sorted(value)))
        elif id(value) in self._seen:
            self.add(("again", self._seen[id(value)][0]))
        else:
            self._seen[id(value)] = len(self._seen), value
            self.add(self._contents(value))

    def add_attributes_of_modules(self) -> None:
        """Of the user's modules, all that any of the code names. Those may name more."""
        done: set[tuple[int, str]] = set()
        while found := {
            (number, name)
            for number, module in enumerate(self._modules)
            for name in self._names & vars(module).keys()
            if (number, name) not in done and not name.startswith("__")
        }:
            done |= found
            for number, name in sorted(found):
                self.add((number, name, vars(self._modules[number])[name]))

    def reads(self) -> Iterator[str]:
        """What the code takes from outside the program while it runs."""
        names = [*self._libraries]
        for function in self._functions:
            kind, _, method = function.__qualname__.rpartition(".")
            # What an object loaded when it was made is among its attributes, and so is seen.
            if not method.endswith("init__") or kind.rpartition(".")[2] in self._names:
                names += names_in(function)
        return filter(None, map(read_by, dict.fromkeys(names)))

    def _sorted(self, members: Any) -> list[Any]:
        """A set's own order differs between processes."""
        if all(type(member) in _ATOMS for member in members):
            return sorted(members, key=ascii)
        return sorted(members, key=fingerprint)

    def _contents(self, value: Any) -> tuple[Any, ...]:
        if type(value) is list:
            return "list", *value
        if type(value) in (dict, types.MappingProxyType):
            return "dict", *value.items()
        if isinstance(value, types.ModuleType):
            if self._is_library(value.__name__):
                return self._library(value.__name__)
            self._modules.append(value)
            return ("module",)
        if isinstance(value, types.CodeType):
            self._names.update(value.co_names, (c for c in value.co_consts if isinstance(c, str)))
            shape = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
            names = value.co_names, value.co_varnames, value.co_freevars
            return "code", value.co_code, value.co_exceptiontable, value.co_consts, shape, names
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            if self._is_library(value.__module__):
                return self._library(value.__module__, value.__qualname__)
            members = (item for item in vars(value).items() if item[0] not in _CLASS_NOTES)
            return "class", value.__name__, type(value), value.__bases__, *members
        if isinstance(value, types.MethodType):
            return "method", value.__func__, value.__self__
        if isinstance(value, property):
            return "property", value.fget, value.fset
        if isinstance(value, functools.cached_property):
            return "cached", value.func
        if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
            return type(value), value.__wrapped__
        if isinstance(value, _DESCRIPTORS):
            return "slot", value.__name__
        return self._object(value)

    def _function(self, function: types.FunctionType) -> tuple[Any, ...]:
        # Not `__module__`, which a decorator copies from the function that it wraps.
        module = function.__globals__.get("__name__") or ""
        is_library = self._is_library(module)
        named = self._library(module, function.__code__.co_qualname) if is_library else ()
        if is_library and function.__module__ == module and "<" not in function.__qualname__:
            return *named, function.__qualname__
        cells = tuple(held_by(cell) for cell in function.__closure__ or ())
        given = cells, function.__defaults__, function.__kwdefaults__, vars(function)
        if is_library:
            return *named, given
        self._functions.append(function)
        reached = tuple(self._reached(function.__code__, function.__globals__))
        return "function", function.__code__, given, reached

    def _reached(self, code: types.CodeType, scope: dict[str, Any]) -> Iterator[object]:
        """The globals that the code reads and the modules that it imports."""
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            name = step.argval
            is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            if (is_global and name in _DYNAMIC) or name == "import_module":
                raise TypeError(f"it calls {name}()")
            if is_global and name in scope and name != "__name__":
                yield name, scope[name]
            elif step.opname == "IMPORT_NAME":
                level, members = steps[index - 2].argval, steps[index - 1].argval
                name = importlib.util.resolve_name("." * level + name, scope.get("__package__"))
                if self._is_library(name):
                    yield self._library(name)
                else:
                    yield __import__(name, fromlist=members or ())
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from self._reached(constant, scope)

    def _object(self, value: Any) -> tuple[Any, ...]:
        """What pickle would save of it."""
        if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            raise TypeError("it draws random numbers")
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            # Its pickle holds an address.
            raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return "tensor", str(value.dtype), tuple(value.shape), raw.tobytes()
        reduce: Any = copyreg.dispatch_table.get(type(value))
        saved = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(saved, str):
            module = getattr(value, "__module__", None) or type(value).__module__
            if not self._is_library(module):
                raise TypeError(f"{saved} is compiled or wrapped")
            return self._library(module, saved)
        return "object", type(value), *(tuple(p) if isinstance(p, Iterator) else p for p in saved)

    def _is_library(self, module: str) -> bool:
        is_ours = module.partition(".")[0] == __name__.partition(".")[0]
        return bool(module) and module != self._home and (is_ours or is_installed(module))

    def _library(self, module: str, name: str = "") -> tuple[str, ...]:
        self._libraries += [f"{module}.{name}"] if name else []
        return "library", module, name, *_version(module.partition(".")[0])


# A generator that the function makes from a seed gives the same numbers in every run.
_SEEDED = "Random|RandomState|Generator|default_rng|SeedSequence|PCG64|Philox|MT19937"
_READS = {
    "a file": (
        r"open|(_?io|os|posix|codecs|gzip|bz2|lzma|shelve)\.open|(zipfile|tarfile|sqlite3|glob)\..+"
        r"|(os|posix)\.(listdir|scandir|walk|stat)|(os\.path|genericpath)\.(exists|isfile|getsize)"
        r"|(numpy|torch|joblib)\.(\w+\.)*(load|loadtxt|genfromtxt|fromfile|memmap)"
        r"|(pandas|polars|pyarrow)\.(\w+\.)*read_\w+|.*\.(read_text|read_bytes|iterdir|rglob|open)"
    ),
    "the environment": r"os\.(environb?|_Environ|getenvb?)|(os\.path|posixpath)\.expandvars",
    "the clock": (
        r"time\.(time|monotonic|perf_counter|process_time)(_ns)?"
        r"|time\.(localtime|gmtime|ctime|asctime)\(\)|time\.strftime"
        r"|(datetime|pandas)\.(\w+\.)*(now|utcnow|today)"
    ),
    "a global random generator": (
        rf"(numpy\.)?random\.(?!(\w+\.)?({_SEEDED})\b)\w+|(numpy\.)?random\.(\w+\.)?({_SEEDED})\(\)"
        r"|torch\.(rand(n|int|perm)?(_like)?|multinomial|bernoulli|normal)"
        r"|secrets\.\w+|uuid\.uuid[1467]|(os|posix)\.urandom"
    ),
}


def read_by(name: str) -> str | None:
    """What a dotted name such as "time.time" reads, in words."""
    kinds = (kind for kind, names in _READS.items() if re.match(rf"({names})(?!\w)", name))
    return next((f"{kind}, by {name.strip('.()')}" for kind in kinds), None)


def names_in(function: FunctionType) -> Iterator[str]:
    """The dotted names that it uses, with no aliases. A call with no arguments ends in "()"."""
    code, scope = function.__code__, {**function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        scope |= dict.fromkeys([name], *held_by(cell))
    parameters = signature(function, follow_wrapped=False).parameters
    scope |= {name: parameter.default for name, parameter in parameters.items()}
    return _names(code, scope, {})


def held_by(cell: Any) -> tuple[object, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _names(code: CodeType, scope: Mapping[str, Any], imported: dict[str, str]) -> Iterator[str]:
    name = module = last = ""
    for step in dis.get_instructions(code):
        kind, argument = step.opname, step.argval
        if kind in ("EXTENDED_ARG", "PRECALL", "PUSH_NULL"):
            continue
        # Newer Pythons join two steps into one, with an argument for each.
        arguments = argument if isinstance(argument, tuple) and "FAST" in kind else [argument]
        if kind.startswith("STORE") and last.startswith("IMPORT"):
            imported[arguments[0]] = name
        if kind in ("LOAD_ATTR", "LOAD_METHOD"):
            name += f".{argument}"
        elif kind == "IMPORT_NAME":
            module, name = argument, argument.partition(".")[0]
        elif kind == "IMPORT_FROM":
            name = module if module.endswith(f".{argument}") else f"{module}.{argument}"
        else:
            yield name + "()" * (kind == "CALL" and not argument)
            name = ""
            if re.search("LOAD_(GLOBAL|NAME|DEREF|FAST)", kind):
                variable = arguments[-1]
                builtin = variable if kind == "LOAD_GLOBAL" else ""
                known = _name_of(scope[variable]) if variable in scope else builtin
                name = imported.get(variable, known)
        last = kind
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, scope, imported)


def _name_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return "os.path" if value.__name__ == "posixpath" else value.__name__
    named = value if callable(value) and hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', '')}.{named.__qualname__}"
