"""What is released stays. `python -m tests.test_public_api` prints today's interface."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import ckptmgr
import ckptmgr_aio
from ckptmgr.cli.app import _program
from tests.support import release


def signature(function):
    """Without annotations, which a program cannot depend on."""
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return re.sub(r"<Signals\.(\w+): \d+>", r"\1", text)


def members(kind):
    """The public attributes that a class and its bases in this project define."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("ckptmgr")]
    names = {name for base in ours for name in vars(base)}
    names |= {f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    return sorted(name for name in names if not name.startswith("_"))


def exported():
    for package in (ckptmgr, ckptmgr_aio):
        for name in package.__all__:
            yield f"{package.__name__}.{name}", getattr(package, name)


def interface():
    for name, value in exported():
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
            continue
        yield name + signature(value)
        for member in members(value) if inspect.isclass(value) else ():
            found = getattr(value, member, None)
            yield f"{name}.{member}{signature(found) if inspect.isroutine(found) else ''}"
    for name, command in _program().commands.items():
        flags = [flag for option in command.params for flag in option.opts]
        yield f"$ ckptmgr {name} {' '.join(flags)}"


def test_the_public_names_and_signatures_are_those_that_were_released():
    assert list(interface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def offered(lines):
    """What a program can count on: each name, argument, position, default, flag and base class."""
    for line in lines:
        if line.startswith("$"):
            _, _, command, *words = line.split()
            yield from ((command, word) for word in ["", *words] if word[:1] in ("", "-"))
        elif "(" in line:
            name, _, parameters = line.replace("<factory>", "...").partition("(")
            parameters = re.sub(r"=(Writer|Aio)Config\(.*?\)", "=...", parameters)
            found = ast.parse(f"def f({parameters}: ...").body[0].args
            positional = [*found.posonlyargs, *found.args]
            defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults
            yield name, tuple(p.arg for p, d in zip(positional, defaults, strict=True) if not d)
            yield from ((name, at, p.arg) for at, p in enumerate(positional))
            every = zip(positional + found.kwonlyargs, defaults + found.kw_defaults, strict=True)
            yield from ((name, p.arg, d and ast.unparse(d)) for p, d in every)
            yield name, bool(found.vararg), bool(found.kwarg)
        else:
            yield line


def test_all_that_the_first_release_offered_is_still_there(tmp_path):
    release.unpack(tmp_path, ["tests/public_api.txt"])
    before = set(offered((tmp_path / "tests/public_api.txt").read_text().splitlines()))
    # It is now unset by default, which changes who writes a save and not what is written.
    assert before - set(offered(interface())) == {("ckptmgr.WriterConfig", "decoupled", "False")}


def test_the_imports_in_the_first_releases_docs_still_work():
    from ckptmgr.convert import copy_checkpoints, export_checkpoint, import_checkpoint
    from ckptmgr.storage.backends import Backend, Entry, register_backend

    converters = copy_checkpoints, export_checkpoint, import_checkpoint
    for value in (*converters, Backend, Entry, register_backend):
        assert value is getattr(ckptmgr, value.__name__)


def test_every_public_name_has_a_docstring_of_its_own():
    generated = re.compile(r"\w+\(")  # What a dataclass gets without one.
    assert [
        n for n, value in exported() if not value.__doc__ or generated.match(value.__doc__)
    ] == []


if __name__ == "__main__":
    print("\n".join(interface()))
