"""Write api.md from the docstrings, and list the public names that have none.

It reads the source and not the objects, whose printed forms differ between versions of Python.
"""

import ast
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
MODULES = ["jaxgauss", "jaxgauss.sklearn", "jaxgauss.interop", "jaxgauss.plot"]
HEAD = "# API reference\n\n`python docs/build_api.py` writes this page from the docstrings."


def call(function: ast.FunctionDef) -> str:
    """The parameters in brackets, without annotations. A property has none."""
    if "property" in map(ast.unparse, function.decorator_list):
        return ""
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return "(" + re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(function.args)) + ")"


def entries(name: str, node: ast.stmt) -> Iterator[tuple[str, str | None]]:
    """The heading and docstring of a function, or of a class and then its public members."""
    if isinstance(node, ast.FunctionDef):
        yield name + call(node), ast.get_docstring(node)
        return
    assert isinstance(node, ast.ClassDef)
    constructors = [part for part in node.body if getattr(part, "name", "") == "__init__"]
    yield name + "".join(map(call, constructors)), ast.get_docstring(node)
    for part, after in zip(node.body, [*node.body[1:], ast.Pass()], strict=True):
        if isinstance(part, ast.FunctionDef) and not part.name.startswith("_"):
            yield from entries(f"{name}.{part.name}", part)
        elif isinstance(part, ast.AnnAssign | ast.Assign):
            field = ast.unparse(part.target if isinstance(part, ast.AnnAssign) else part.targets[0])
            if not field.startswith("_"):
                # A field's docstring is the string that follows it.
                yield f"{name}.{field}", ast.get_docstring(ast.Module([after], []))


def public(module_name: str) -> Iterator[list[tuple[str, str | None]]]:
    module = importlib.import_module(module_name)
    for name in module.__all__:
        yield list(entries(name, ast.parse(inspect.getsource(getattr(module, name))).body[0]))


def markdown(docstring: str) -> str:
    """Sections such as "Args:" become lists, and stars outside code stay stars."""
    text = re.sub(r"(`[^`]*`)|\*", lambda found: found[1] or r"\*", docstring)
    text = re.sub(r"(?m)^(\w+):$", r"\1:\n", text)
    text = re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^ {8}", "  ", text)


def build() -> str:
    blocks = [HEAD]
    for module in MODULES:
        blocks += [f"## `{module}`", markdown(importlib.import_module(module).__doc__ or "")]
        for (heading, docstring), *members in public(module):
            name, bracket, _ = heading.partition("(")
            blocks += [f"### `{name}`", bracket and f"`{heading}`", markdown(docstring or "")]
            for heading, docstring in members:
                text = f": {markdown(docstring)}" if docstring else ""
                blocks.append(re.sub(r"\n(?=.)", "\n  ", f"- **`{heading}`**{text}"))
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build(), encoding="utf-8")
    found = [entry for module in MODULES for group in public(module) for entry in group]
    print("Without a docstring:", *(name.partition("(")[0] for name, text in found if not text))
