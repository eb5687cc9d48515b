"""What has been released stays: names, arguments, flags and their defaults.

`python tests/test_interface.py` adds what is new to interface.txt. Nothing is ever taken out.
"""

import ast
import inspect
from pathlib import Path

import typer

import halograph as hg
from halograph.cli.main import app

FROZEN = Path(__file__).with_name("interface.txt")


def of_function(name, function):
    yield f"{name}()"
    parameters = inspect.signature(function).parameters.values()
    for place, each in enumerate(p for p in parameters if p.name != "self"):
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        at = "" if stars or each.kind == each.KEYWORD_ONLY else f" at {place}"
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{name}({stars}{each.name}{default}){at}"


def of_object(name, thing):
    yield from of_function(name, thing)
    for base in inspect.getmro(thing) if inspect.isclass(thing) else ():
        for key, member in vars(base).items() if base.__module__.startswith("halograph") else ():
            if not key.startswith("_") or key in ("__matmul__", "__iter__", "__getitem__"):
                is_method = inspect.isfunction(member)
                yield from of_function(f"{name}.{key}", member) if is_method else [f"{name}.{key}"]


def of_framework(name):
    """From the source, since importing TensorFlow takes long."""
    tree = ast.parse((Path(hg.__file__).parent / name / "matrix.py").read_text())
    (matrix,) = (node for node in tree.body if getattr(node, "name", "") == "ShardedMatrix")
    for method in matrix.body:
        if isinstance(method, ast.FunctionDef) and method.name[:2].count("_") != 1:
            arguments = ", ".join(each.arg for each in method.args.args[1:])
            yield f"{name}.ShardedMatrix.{method.name}({arguments})"


def interface():
    lines = ["hg.HalographError"] * issubclass(hg.HalographError, ValueError)
    for name in sorted(set(hg.__all__) - {"optim", "HalographError"}):
        lines += of_object(f"hg.{name}", getattr(hg, name))
    for name in hg.optim.__all__:
        lines += of_object(f"hg.optim.{name}", getattr(hg.optim, name))
    for name, command in typer.main.get_command(app).commands.items():
        for each in command.params:
            default = "required" if each.required else f"default {each.default}"
            lines += [
                f"halograph {name} {flag}: {default}" for flag in each.opts + each.secondary_opts
            ]
    return {*lines, *of_framework("jax"), *of_framework("tensorflow")}


def test_nothing_is_gone_and_nothing_is_public_by_accident():
    frozen, now = set(FROZEN.read_text().splitlines()), interface()
    assert frozen - now == set(), "These were released, and must keep working."
    assert now - frozen == set(), "If these are meant to be public for good, run this file."


if __name__ == "__main__":
    lines = interface() | set(FROZEN.read_text().splitlines())
    FROZEN.write_text("".join(f"{line}\n" for line in sorted(lines)))
