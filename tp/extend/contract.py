"""What tp expects of a plugin, as a check for the plugin's own tests."""

import asyncio
import inspect
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from tp.config.keys import declared
from tp.config.schema import Section
from tp.errors import InputError
from tp.extend import registry
from tp.extend.energon import EnergonComponent
from tp.extend.environment import Action, Environment, Observation, Outcome, Task
from tp.extend.loading import load
from tp.extend.recipe import Recipe
from tp.extend.reward import Completion, Reward

_HEAVY = ("torch", "transformers", "vllm", "megatron")
_IMPORT = (
    "import sys, pkgutil; [pkgutil.resolve_name(path) for path in sys.argv[1:]];"
    f"sys.exit(next((f'imports {{name}}' for name in {_HEAVY} if name in sys.modules), 0))"
)
_PROMPT = [{"role": "user", "content": "What is 2 + 2?"}]
_TEXTS = ("2 + 2 = 4", "", "\n\ufffd 四 \\boxed{ ${x} \x00", "9" * 5000)
"""What a model writes early in its training."""
_TURNS = 20


def check_plugin(
    module: ModuleType,
    *,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Raises `AssertionError`, which lists what is wrong with the module that a plugin's entry point names.

    It calls each reward and plays each environment. ``options`` has their options, by name, where the defaults won't
    do, and ``extra`` the columns that they need of a data row.
    """
    __tracebackhide__ = True
    try:
        manager = registry.register(module)
        items = [(kind, item) for kind in registry.KINDS for item in registry.call_hook(manager, kind)]
    except InputError as error:
        raise AssertionError(f"{module.__name__}: {error}") from None
    problems = list(_check_imports(module, [item for _, item in items]))
    own = next(plugin for plugin in registry.plugins() if plugin.name == registry.OWN)
    seen = {(kind, item.name) for kind in registry.KINDS for item in own.provides(kind)}
    for kind, item in items:
        try:
            found = list(_check(item, (options or {}).get(item.name, {}), extra or {}))
        except Exception as error:
            found = [f"raised {type(error).__name__}: {error}"]
        if (kind, item.name) in seen:
            found.append("the name is taken")
        seen.add((kind, item.name))
        problems += [f"{item.name}: {problem}" for problem in dict.fromkeys(found)]
    if problems or not items:
        raise AssertionError("\n".join(problems) or f"{module.__name__} provides nothing")


def _check_imports(module: ModuleType, items: Sequence[Any]) -> Iterator[str]:
    """In a new Python, since the tests may have imported torch themselves."""
    schemas = {path for item in items for name in ("schema", "options") if (path := getattr(item, name, None))}
    command = [sys.executable, "-c", _IMPORT, module.__name__, *sorted(schemas)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        yield f"{module.__name__} and its schemas must import on a login node, without torch: {reason}"


def _check(item: Any, given: Mapping[str, Any], extra: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(item, Recipe):
        yield from _check_keys(item.load_schema())
        yield from _check_recipe(item)
    elif isinstance(item, EnergonComponent):
        load(item.function)
        yield from _check_keys(load(item.options) if item.options else Section)
    elif isinstance(item, Reward | Environment):
        schema = load(item.options) if item.options else Section
        yield from _check_keys(schema)
        options = dict(schema.model_validate(given))
        if isinstance(item, Reward):
            yield from _check_reward(item, options, extra)
        else:
            task = Task(seed=7, players=item.players[0], prompt=_PROMPT, answer="4", extra=extra)
            for text in _TEXTS:
                if asyncio.run(_play(item, options, task, text)) != asyncio.run(_play(item, options, task, text)):
                    yield "one task and the same actions gave two episodes; derive every random draw from task.seed"


def _check_keys(schema: type[Section]) -> Iterator[str]:
    for name, key in declared(schema).items():
        if not key.field.description:
            yield f"the key {name} has no description; declare it with tp.setting"


def _check_recipe(recipe: Recipe) -> Iterator[str]:
    if "/" not in recipe.name or recipe.name.startswith("tp/"):
        yield "a method's id is OWNER/NAME, where only tp's own begin with tp/"
    for flag, key in recipe.flags.items():
        if key not in declared(recipe.load_schema()):
            yield f"--{flag} sets {key}, which the schema lacks; give the recipe other flags"
    for name in recipe.files:
        if not recipe.file(name):
            yield f"its folder has no {name}"
    try:
        inspect.signature(load(recipe.run)).bind("job")
    except TypeError:
        yield f"{recipe.run} must be a function of one argument, the Job"


def _check_reward(reward: Reward, options: Mapping[str, Any], extra: Mapping[str, Any]) -> Iterator[str]:
    function = load(reward.function)
    group = [Completion(text, _PROMPT, "4", extra, tokens=len(text), truncated=len(text) > 100) for text in _TEXTS]

    async def scores() -> list[Any]:
        if reward.group:
            return list(await _awaited(function(group, **options)))
        return [await _awaited(function(completion, **options)) for completion in group]

    values = asyncio.run(scores())
    if len(values) != len(group):
        yield f"gave {len(values)} scores for {len(group)} completions"
    for text, value in zip(_TEXTS, values, strict=False):
        if not hasattr(value, "__float__") or not math.isfinite(value):
            yield f"gave {value!r} for the text {text[:20]!r}; return a finite number"


async def _play(environment: Environment, options: Mapping[str, Any], task: Task, text: str) -> list[Any]:
    from tp.extend.environment_results import checked

    env = load(environment.factory)(**environment.arguments, **options)
    try:
        results = [checked(await _awaited(env.reset(task)), task.players)]
        if not isinstance(results[0], Observation):
            raise TypeError("reset must return an Observation")
        while len(results) < _TURNS and not isinstance(last := results[-1], Outcome):
            action = last.actions[0] if last.actions and text == _TEXTS[0] else text
            results.append(checked(await _awaited(env.step(Action(action))), task.players))
        return results
    finally:
        await _awaited(getattr(env, "close", lambda: None)())


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result
