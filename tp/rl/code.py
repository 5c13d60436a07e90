"""A researcher's own function or class, as a config names it. Checking it reads its source, and imports nothing."""

import ast
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from tp.config.schema import Context, Finding, Section, setting
from tp.errors import InputError, suggest
from tp.extend.loading import describe, load
from tp.extend.naming import names_code, read_code
from tp.extend.options import NamedConfig, check_options
from tp.extend.signatures import Function, class_options, function_options


@dataclass(frozen=True)
class Code:
    where: str
    """Its file or module, as the config names it."""
    path: str
    """For `tp.extend.loading.load`."""
    node: Function | ast.ClassDef

    @property
    def options(self) -> type[Section]:
        """A function's parameters after the first, or those of a class's constructor."""
        if isinstance(self.node, Function):
            return function_options(self.node)
        return class_options(self.node, self.inherits)

    @property
    def inherits(self) -> bool:
        """Whether it is a class with another base than tp's, which may bring members that its own source lacks."""
        bases = self.node.bases if isinstance(self.node, ast.ClassDef) else []
        return any(ast.unparse(base) not in ("Curriculum", "tp.Curriculum") for base in bases)

    def load(self, options: Mapping[str, Any]) -> Callable[..., Any]:
        """With the options as keyword arguments. The code applies its own defaults."""
        try:
            code = load(self.path)
        except Exception as error:
            raise InputError(f"{self.where} cannot be loaded: {describe(error)}") from error
        return partial(code, **self.options.model_validate(options).model_dump(exclude_unset=True))

    def subscripts(self) -> dict[str, str]:
        """Each name that a function reads as ``first_parameter["name"]`` and never tests with ``in``, with its line."""
        assert isinstance(self.node, Function)
        first = (self.node.args.posonlyargs + self.node.args.args)[0].arg
        read: dict[str, str] = {}
        tested = set()
        for node in ast.walk(self.node):
            match node:
                case ast.Subscript(value=ast.Name(id=owner), slice=ast.Constant(value=str(name))) if owner == first:
                    read.setdefault(name, f"{self.where}:{node.lineno}")
                case ast.Compare(left=ast.Constant(value=str(name)), ops=[ast.In() | ast.NotIn()]):
                    tested.add(name)
        return {name: place for name, place in read.items() if name not in tested}


def read_function(name: str, folder: str, context: Context) -> Code:
    code = _read(name, folder, context, (ast.FunctionDef,), "function")
    assert isinstance(code.node, Function)
    if not code.node.args.posonlyargs + code.node.args.args:
        raise InputError(f"{code.where}:{code.node.lineno}: {code.node.name} takes no argument; give it a parameter")
    return code


def read_class(name: str, folder: str, context: Context) -> Code:
    return _read(name, folder, context, (ast.ClassDef,), "class")


def _read(name: str, folder: str, context: Context, kinds: tuple[type[Any], ...], noun: str) -> Code:
    """A file alone will do where it defines only one."""
    if not names_code(name):
        raise InputError(
            f"{name} names no code; write {folder}/FILE.py:{noun.upper()}, or package.module:{noun.upper()}"
        )
    source = read_code(name, folder, context)
    defined: dict[str, Any] = {node.name: node for node in source.statements if isinstance(node, kinds)}
    public = [one for one in defined if not one.startswith("_")]
    chosen = source.wanted or (public[0] if len(public) == 1 else "")
    if chosen not in defined:
        missing = f"defines no {noun} {chosen}" if chosen else f"needs :{noun.upper()} after it"
        raise InputError(f"{source.where} {missing}; {suggest(chosen, public)}")
    return Code(source.where, source.path_of(chosen), defined[chosen])


class CodeConfig(NamedConfig):
    """A section that names a function: a file in the lab, installed code, or one of the method's own."""

    folder: ClassVar[str] = "common"
    """Where a lab keeps such files."""
    built_in: ClassVar[tuple[str, ...]] = ()
    """Names that the method deals with itself. They have no options."""

    name: str = setting(..., "FILE.py:FUNCTION, or package.module:FUNCTION.")
    options: dict[str, Any] = setting({}, "Its keyword arguments.")

    @classmethod
    def variant(cls, given: Mapping[str, str]) -> type[Section]:
        return cls  # no plugin registers such code, so none adds keys

    def load(self, context: Context) -> Callable[..., Any]:
        """The function, with its options filled in."""
        return self._read(context).load(self.options)

    def check(self, context: Context) -> Iterable[Finding]:
        if self.name in self.built_in:
            yield from check_options(self._built_in_options(), self.options, context)
        elif self.built_in and not names_code(self.name):
            own = f"name your own as {self.folder}/FILE.py:NAME"
            yield Finding("name", f"there is no {self.name}; choose from {', '.join(self.built_in)}, or {own}")
        else:
            try:
                yield from check_options(self._read(context).options, self.options, context)
            except InputError as error:
                yield Finding("name", str(error))

    def _read(self, context: Context) -> Code:
        return read_function(self.name, self.folder, context)

    def _built_in_options(self) -> type[Section]:
        return Section
