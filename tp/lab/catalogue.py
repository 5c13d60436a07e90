"""A method's keys in words, for `tp methods`, a cheat sheet and the manual."""

from typing import Any

from tp.config.keys import declared, default_of, type_name
from tp.config.layers import canonical, read_chain
from tp.config.node import Node, Place, merge
from tp.config.values import typed
from tp.config.writer import inline
from tp.extend.recipe import Recipe
from tp.extend.registry import components


def summary(recipe: Recipe) -> dict[str, Any]:
    return {
        "id": recipe.name,
        "aliases": list(recipe.aliases),
        "version": recipe.version,
        "runs_on": recipe.runs_on,
        "framework_versions": list(recipe.framework_versions),
        "summary": recipe.summary,
    }


def keys(recipe: Recipe) -> list[dict[str, Any]]:
    """The default is the template's where that has one."""
    schema = recipe.load_schema()
    template = Node({}, Place(""))
    file = recipe.file("template.yaml")
    layers = read_chain(file) if file else []
    for layer in layers:
        template = merge(template, canonical(layer.node, schema)[0])
    described = []
    for key in declared(schema).values():
        given = template.get(key.key)
        required = key.field.is_required() and not given
        default = typed(given, key.field.annotation) if given else None if required else default_of(key.field)
        described.append(
            {
                "key": key.name,
                "type": type_name(key.field.annotation),
                "required": required,
                "default": default,
                "range": key.range,
                "description": key.field.description or "",
                "also": key.also,
                "often": key.often,
            }
        )
    return described


def default_text(key: dict[str, Any]) -> str:
    return "required" if key["required"] else inline(key["default"])


def description(key: dict[str, Any]) -> str:
    return str(key["description"]) + "".join(f" Also {name}." for name in key["also"])


def reference_page() -> str:
    """docs/keys.md. A key that several of tp's methods declare alike stands once."""
    users: dict[str, list[str]] = {}
    for recipe in components("recipes").values():
        if not recipe.name.startswith("tp/"):
            continue
        for key in keys(recipe):
            cells = (f"`{key['key']}`", key["type"], f"`{default_text(key)}`", key["range"], description(key))
            users.setdefault(" | ".join(cell.replace("|", r"\|") for cell in cells), []).append(recipe.name)
    tables: dict[str, list[str]] = {}
    for row, methods in sorted(users.items(), key=lambda item: (-len(item[1]), item[1])):
        tables.setdefault(", ".join(methods), []).append(f"| {row} |\n")
    head = "| Key | Type | Default | Range | Meaning |\n|---|---|---|---|---|\n"
    return (
        "# Config keys\n\n"
        "`python -m tp.lab.catalogue > docs/keys.md` writes this page from the schemas. `tp methods ID` prints the "
        "keys of one method, a plugin's too. `N` stands for an index in a list.\n"
    ) + "".join(f"\n## {methods}\n\n{head}{''.join(rows)}" for methods, rows in tables.items())


if __name__ == "__main__":
    print(reference_page(), end="")
