"""Registers the built-in methods: every folder of recipes/ that has a manifest, and the parts of self-play."""

from importlib.resources import files
from pathlib import Path

from tp.extend.hooks import hookimpl
from tp.extend.recipe import Recipe
from tp.extend.selfplay import SelfPlayComponent


@hookimpl
def tp_recipes() -> list[Recipe]:
    manifests = Path(str(files("tp.recipes"))).glob("*/recipe.yaml")
    return [Recipe.from_folder(manifest.parent) for manifest in sorted(manifests)]


@hookimpl
def tp_selfplay() -> list[SelfPlayComponent]:
    from tp.methods.reinforce.parts import COMPONENTS

    return COMPONENTS
