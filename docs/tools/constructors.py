"""A Griffe extension for the DataModules' constructors, which exist only at run time.

`LMDataModule` lists the common keywords. Each other class lists what it adds or changes.
"""

import inspect
import re

import griffe

import lm_datamodules


def arguments_of(cls):
    """Each parameter with its entry in the docstring, by name."""
    entries = re.finditer(r"^    (\w+): .*(\n {8}.*)*", cls.__init__.__doc__, re.M)
    described = {entry[1]: entry[0] for entry in entries}
    return {name: (p, described[name]) for name, p in inspect.signature(cls).parameters.items()}


def as_griffe(parameter):
    annotation = inspect.formatannotation(parameter.annotation)
    return griffe.Parameter(
        parameter.name,
        annotation=re.sub(r"\b(\w+\.)+(?=\w)", "", annotation),
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=None if parameter.default is parameter.empty else repr(parameter.default),
    )


def describe(cls, documented):
    arguments = arguments_of(cls)
    common = {} if cls is lm_datamodules.LMDataModule else arguments_of(lm_datamodules.LMDataModule)
    own = [argument for name, argument in arguments.items() if argument != common.get(name)]
    parameters = [griffe.Parameter("self"), *(as_griffe(parameter) for parameter, _ in own)]
    entries = [entry for _, entry in own]
    if common:
        absent = ", ".join(f"`{name}`" for name in common if name not in arguments)
        entries.append(
            "    **options: The [common keywords][lm_datamodules.LMDataModule]"
            + (f", except {absent}." if absent else ".")
        )
        kind = griffe.ParameterKind.var_keyword
        parameters.append(griffe.Parameter("options", kind=kind, default="{}"))
    constructor = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
    documented.set_member("__init__", constructor)
    summary = documented.docstring.value.partition("\nArgs:")[0].rstrip()
    documented.docstring.value = "\n".join([summary, "", "Args:", *entries])


class Constructors(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for name in lm_datamodules.__all__:
            cls = getattr(lm_datamodules, name)
            if inspect.isclass(cls) and issubclass(cls, lm_datamodules.LMDataModule):
                describe(cls, pkg[name].final_target)
