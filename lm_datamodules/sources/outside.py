"""What a function reads from outside the program, as far as its bytecode shows."""

import dis
import re
from collections.abc import Iterator, Mapping
from inspect import signature
from types import CodeType, FunctionType, ModuleType
from typing import Any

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
