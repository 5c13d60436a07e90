"""A section that names a class by its ``type``. Its other keys go to the class's constructor."""

import ast
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar, get_type_hints

import cloudpickle
from pydantic import ConfigDict, create_model

from tp.config.node import Node, Place, dotted
from tp.config.problems import explain
from tp.config.schema import Context, Finding, NotKnownYet, Section, setting
from tp.errors import InputError, suggest
from tp.extend import pickled
from tp.extend.loading import describe, load
from tp.extend.naming import installed_file, is_local, read_code
from tp.extend.signatures import class_options, methods_of

_Class = type  # in a component, that name is a key
_Fields = dict[str, Any]
"""The annotation and the default of each parameter."""


class ClassConfig(Section, extra="allow"):
    """A subclass says what kind of class it names, and may declare keys that every class of that kind shares.

    A constructor gets such a key, and those in `given`, only if it has a parameter of that name.
    """

    kind: ClassVar[str]
    """For messages, such as ``model sampler``."""
    base: ClassVar[str]
    """The import path of the class to derive from. Checks import it and those in `named`, so they can't need torch."""
    named: ClassVar[Mapping[str, str]] = {}
    """The import path for each short name."""
    given: ClassVar[tuple[str, ...]] = ()
    """The parameters that the caller of `build` supplies."""

    type: str = setting(..., "A name, an import path such as package.module:Class, or FILE.py:CLASS in the lab.")

    def check(self, context: Context) -> Iterable[Finding]:
        try:
            fields, more = self._declared(context)
        except InputError as error:
            yield Finding("type", str(error))
        else:
            yield from self._options(fields, more)[1]

    def build(self, context: Context, **given: Any) -> Any:
        """An instance. Only this runs the user's code, so the keys are checked once more, against the class itself."""
        found = self.load(context)
        fields, more = _parameters(found)
        options, findings = self._options(fields, more)
        for finding in findings:
            raise InputError(f"the {self.kind} {found.__name__}: {finding.key}: {finding.message}")
        shared = {name: value for name, value in (dict(self) | given).items() if name in fields}
        return found(**shared, **options)

    def load(self, context: Context) -> _Class:
        path = self.named.get(self.type, self.type)
        if is_local(path):
            path, _ = self._in_lab(context)
        try:
            found = load(path)
        except (Exception, SystemExit) as error:  # the user's module can raise anything
            raise InputError(f"the {self.kind} {self.type} cannot be loaded: {describe(error)}") from None
        base = load(self.base)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise InputError(f"the {self.kind} {self.type} must be a subclass of {self.base.replace(':', '.')}")
        if inspect.isabstract(found):
            lacking = ", ".join(sorted(vars(found)["__abstractmethods__"]))
            raise InputError(f"the {self.kind} {found.__name__} needs the method {lacking} of {base.__name__}")
        if ".py:" in path:  # another process could not import it by its module's name
            cloudpickle.register_pickle_by_value(sys.modules[found.__module__])
        return found

    def _options(self, fields: _Fields, more: bool) -> tuple[dict[str, Any], list[Finding]]:
        extra = self.model_extra
        if extra is None:
            raise NotKnownYet
        if taken := [name for name in extra if name in self.given]:
            return {}, [Finding(name, f"tp gives this to the {self.kind}; remove it") for name in taken]
        shared = [*type(self).model_fields]
        own = {name: field for name, field in fields.items() if name not in (*shared, *self.given)}
        if not more and (unknown := [name for name in extra if name not in own]):
            return {}, [
                Finding(name, f"{self.type} takes no such key; {suggest(name, [*own, *shared])}") for name in unknown
            ]
        settings = ConfigDict(extra="allow", arbitrary_types_allowed=True, protected_namespaces=())
        options, problems = explain(
            create_model("Options", __config__=settings, **own), extra, Node.of(extra, Place(""))
        )
        findings = [Finding(dotted(p.key), p.message.removeprefix(dotted(p.key)).lstrip(": ")) for p in problems]
        return {name: value for name, value in options or () if name in extra}, findings

    def _declared(self, context: Context) -> tuple[_Fields, bool]:
        """The constructor's parameters, and whether it may take others, as far as the source tells."""
        if self.type in self.named:
            return _parameters(load(self.named[self.type]))
        node = self._in_lab(context)[1] if is_local(self.type) else self._installed()
        if node is None:
            return {}, True
        known = {path.rpartition(":")[2]: path for path in (self.base, *self.named.values())}
        bases = [ast.unparse(base).rpartition(".")[2] for base in node.bases]
        base = load(self.base)
        file = self.type.rpartition(":")[0] or self.type
        whole = file.endswith(pickled.SUFFIX)  # a pickled class's outline lists all its bases and methods
        if not set(bases) - {"object"} or (whole and base.__name__ not in bases):
            raise InputError(f"{node.name} must be a subclass of {self.base.replace(':', '.')}")
        if whole and (lacking := {*getattr(base, "__abstractmethods__", ())} - methods_of(node).keys()):
            raise InputError(f"{node.name} needs the method {min(lacking)} of {base.__name__}")
        if "__init__" not in methods_of(node) and not node.decorator_list and bases[0] in known:
            return _parameters(load(known[bases[0]]))
        schema = class_options(node, inherits=True)
        fields = {name: (field.annotation, field) for name, field in schema.model_fields.items()}
        return fields, schema.model_config.get("extra") == "allow"

    def _in_lab(self, context: Context) -> tuple[str, ast.ClassDef]:
        """The path to load it by, and its source."""
        code = read_code(self.type, "common", context)
        classes = {node.name: node for node in code.statements if isinstance(node, ast.ClassDef)}
        public = [name for name in classes if not name.startswith("_")]
        chosen = code.wanted or (public[0] if len(public) == 1 else "")
        if chosen not in classes:
            fix = f"write {code.where}:CLASS, and {suggest(chosen, public)}" if public else "add one"
            raise InputError(f"{code.where} defines no class {chosen or f'that is plainly the {self.kind}'}; {fix}")
        return code.path_of(chosen), classes[chosen]

    def _installed(self) -> ast.ClassDef | None:
        """None where the module does not itself define the class, which it may import."""
        match = re.fullmatch(r"(\w+(?:\.\w+)*)[:.](\w+)", self.type)
        if not match:
            hint = suggest(self.type, [*self.named]) if self.named else "give a class"
            raise InputError(f"unknown {self.kind} {self.type}; {hint} (a class of yours is package.module:Class)")
        module, name = match.groups()
        file = installed_file(module, instead=f"common/FILE.py:{name}")
        with suppress(OSError, SyntaxError, ValueError):  # not a source file
            source = file.read_text()
            classes = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)}
            if not re.search(rf"\b({name}|__getattr__)\b|import \*", source):
                raise InputError(f"{module} defines no class {name}; {suggest(name, [*classes])}")
            return classes.get(name)
        return None


def _parameters(found: type) -> tuple[_Fields, bool]:
    """With ``**options``, a constructor is taken to hand its bases' parameters on to them."""
    fields: _Fields = {}
    more = False
    for depth, constructor in enumerate(_constructors(found)):
        hints: dict[str, Any] = {}
        with suppress(NameError, TypeError):  # a name that only type checkers import
            hints = get_type_hints(constructor, include_extras=True)
        _, *parameters = inspect.signature(constructor).parameters.values()
        for one in parameters:
            if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY) and not one.name.startswith("_"):
                required = one.default is one.empty and not depth
                fields.setdefault(one.name, (hints.get(one.name, Any), ... if required else None))
        if all(one.kind != one.VAR_KEYWORD for one in parameters):
            break
        more = True
    return fields, more


def _constructors(found: type) -> Iterator[Any]:
    return (own for base in found.__mro__ if inspect.isfunction(own := vars(base).get("__init__")))
