"""Finds definitions in SGLang's source. It imports none of it, so any release can be read."""

import ast
from collections.abc import Iterator
from importlib.util import find_spec, resolve_name
from pathlib import Path

from sglang_ddtree.errors import UnsupportedError

Function = ast.FunctionDef | ast.AsyncFunctionDef
_Found = tuple[str, list[ast.stmt]]  # a module, and its statements that define a name


class Source:
    def __init__(self, folder: Path) -> None:
        """`folder` holds the `sglang` package."""
        self._folder = folder
        self._modules: dict[str, ast.Module] = {}

    @classmethod
    def installed(cls) -> "Source":
        spec = find_spec("sglang")
        if spec is None or spec.origin is None:
            raise UnsupportedError("SGLang is not installed. Run `pip install sglang`.")
        return cls(Path(spec.origin).parents[1])

    def find(self, path: str) -> list[ast.stmt]:
        """The statements that define a dotted path, through imports and base classes.

        An instance's attribute is defined by the assignments to it in its class.
        """
        return self._locate(path)[1]

    def server_flags(self) -> set[str]:
        """The fields of `ServerArgs`, which SGLang gathers from a list of classes."""
        module = "sglang.srt.server_args"
        groups = ["ServerArgs"] + [
            node.id
            for listing in self.find(f"{module}._INPUT_NAMESPACES")
            for node in ast.walk(listing)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        ]
        return {
            field.target.id
            for group in groups
            for _, each in self._lineage(self._locate(f"{module}.{group}"))
            for field in each.body
            if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)
            if not field.target.id.startswith("_")
        }

    def _file(self, module: str) -> Path | None:
        base = self._folder.joinpath(*module.split("."))
        files = base / "__init__.py", base.with_suffix(".py")
        return next((file for file in files if file.is_file()), None)

    def _locate(self, path: str) -> _Found:
        module, names = path, list[str]()
        while module and (not names or self._file(module) is None):
            module, _, name = module.rpartition(".")
            names.insert(0, name)
        if not module.startswith("sglang"):
            return module, []
        found = self._global(module, names[0])
        for name in names[1:]:
            found = self._member(found, name)
        return found

    def _global(self, module: str, name: str) -> _Found:
        if (file := self._file(module)) is None:
            return module, []
        if module not in self._modules:
            self._modules[module] = ast.parse(file.read_bytes(), file)
        statements = list(_in_scope(self._modules[module]))
        if own := [each for each in statements if _binds(each, name)]:
            return module, own
        package = module if file.stem == "__init__" else module.rpartition(".")[0]
        for each in statements:
            if isinstance(each, ast.ImportFrom):
                origin = resolve_name("." * each.level + (each.module or ""), package)
                for alias in each.names:
                    if origin != module and (alias.asname or alias.name) in (name, "*"):
                        found = self._locate(f"{origin}.{alias.name.replace('*', name)}")
                        if found[1]:
                            return found
        return module, []

    def _member(self, owner: _Found, name: str) -> _Found:
        for module, each in self._lineage(owner):
            if own := [node for node in _in_scope(each) if _binds(node, name)]:
                return module, own
            if own := [node for node in _at_any_depth(each) if _binds(node, f"self.{name}")]:
                return module, own
        return owner[0], []

    def _lineage(self, found: _Found) -> Iterator[tuple[str, ast.ClassDef]]:
        module, statements = found
        for each in statements:
            if isinstance(each, ast.ClassDef):
                yield module, each
                for base in each.bases:
                    if isinstance(base, ast.Name) and base.id != each.name:
                        yield from self._lineage(self._global(module, base.id))


def _children(node: ast.AST) -> Iterator[ast.AST]:
    """Statements only, since visiting every expression takes several times as long."""
    for block in ("body", "orelse", "handlers", "finalbody", "cases"):
        yield from getattr(node, block, ())


def _in_scope(node: ast.AST) -> Iterator[ast.stmt]:
    for child in _children(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, Function | ast.ClassDef):
            yield from _in_scope(child)


def _at_any_depth(node: ast.AST) -> Iterator[ast.stmt]:
    for child in _children(node):
        if isinstance(child, ast.stmt):
            yield child
        yield from _at_any_depth(child)


def _binds(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, Function | ast.ClassDef):
        return statement.name == name
    if isinstance(statement, ast.Import):
        return any((alias.asname or alias.name) == name for alias in statement.names)
    if isinstance(statement, ast.AnnAssign):
        return _is_target(statement.target, name)
    return isinstance(statement, ast.Assign) and any(
        _is_target(target, name) for target in statement.targets
    )


def _is_target(target: ast.expr, name: str) -> bool:
    match target:
        case ast.Name(id=own):
            return own == name
        case ast.Attribute(value=ast.Name(id=owner), attr=attribute):
            return f"{owner}.{attribute}" == name
        case ast.Tuple(elts=parts):
            return any(_is_target(part, name) for part in parts)
    return False
