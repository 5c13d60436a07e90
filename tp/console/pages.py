"""The pages, the fragments of them that are fetched again, and the JSON of the matrix and the charts."""

import math
from dataclasses import dataclass
from typing import Any

import orjson
from flask import Flask, Response, abort, render_template, request

from tp.console import contrast, details, samples
from tp.console.curves import hardware_of, metrics_of
from tp.console.index import RunIndex, RunRow
from tp.console.matrix import Matrix
from tp.console.wording import metric_order, unicode
from tp.errors import InputError
from tp.extend import registry
from tp.extend.recipe import Recipe
from tp.lab import catalogue
from tp.runs.sample_search import Condition, Query

_COMPARED = range(2, 5)
_MOST_FOUND = 100


@dataclass(frozen=True)
class Pages:
    index: RunIndex
    matrix: Matrix

    def route(self, app: Flask) -> None:
        routes: dict[str, Any] = {
            "/runs/<name>": self.run,
            "/runs/<name>/<any(head, restarts, checkpoints, phases, samples, log, config, script):part>": self.run_part,
            "/compare": self.compare,
            "/compare/<any(head, differences, samples):part>": self.compare_part,
            "/sweeps": self.sweeps,
            "/sweep-list": self.sweep_list,
            "/sweeps/<name>": self.sweep,
            "/sweeps/<name>/ranking": self.ranking,
            "/methods": self.methods,
            "/api/runs": self.matrix_json,
            "/api/curves": self.curves_json,
            "/api/runs/<name>/hardware": self.hardware_json,
            "/api/sweeps/<name>": self.sweep_json,
            "/api/sweeps/<name>/bands": self.bands_json,
        }
        for rule, view in routes.items():
            app.add_url_rule(rule, view_func=view)

    def run(self, name: str) -> str:
        return render_template("run.j2", row=self._row(name), details=details)

    def run_part(self, name: str, part: str) -> str:
        row = self._row(name)
        if part != "samples":
            return render_template(f"run/{part}.j2", row=row, details=details)
        steps = samples.steps_of(row.run)
        step = _nearest(steps)
        query = _query()
        if query is None or step is None:
            shown = None if step is None else samples.samples_at(row.run, step)
            return render_template("run/samples.j2", row=row, steps=steps, step=step, shown=shown)
        is_one_step = "step" in request.args
        found = samples.search(row.run, query, [step] if is_one_step else steps)
        query.require_keys(found)
        groups = [[samples.shown(one)] for one in found.rows] if query.sort else samples.as_groups(found.rows)
        return render_template("run/found.j2", row=row, found=found, groups=groups, is_one_step=is_one_step)

    def compare(self) -> str:
        return render_template("compare.j2", rows=self._compared())

    def compare_part(self, part: str) -> str:
        rows = self._compared()
        if part != "samples":
            metrics = sorted({name for row in rows for name in row.latest}, key=metric_order)
            return render_template(f"compare/{part}.j2", rows=rows, metrics=metrics, config=contrast.differences(rows))
        steps = sorted({step for row in rows for step in samples.steps_of(row.run)})
        step = _nearest(steps)
        table = samples.side_by_side([row.run for row in rows], step)
        return render_template("compare/samples.j2", rows=rows, steps=steps, step=step, table=table)

    def sweeps(self) -> str:
        return render_template("sweeps.j2")

    def sweep_list(self) -> str:
        return render_template("sweep_list.j2", sweeps=contrast.sweeps(self.index.rows()).values())

    def sweep(self, name: str) -> str:
        return render_template("sweep.j2", sweep=self._sweep(name))

    def ranking(self, name: str) -> str:
        return render_template("ranking.j2", sweep=self._sweep(name))

    def methods(self) -> str:
        registry.forget()  # a plugin may have been installed since the console started
        recipes = registry.components("recipes").values()
        found: list[tuple[Recipe, list[dict[str, Any]], str | None]] = []
        for recipe in sorted(recipes, key=lambda one: (not one.name.startswith("tp/"), one.name)):
            try:
                found.append((recipe, catalogue.keys(recipe), None))
            except Exception as error:  # a plugin's schema can raise anything
                found.append((recipe, [], str(error) if isinstance(error, InputError) else repr(error)))
        broken = [(plugin.name, fault) for plugin in registry.plugins() for fault in registry.faults(plugin)]
        return render_template("methods.j2", methods=found, broken=broken, catalogue=catalogue)

    def matrix_json(self) -> Response:
        return Response(self.matrix.changes(request.args.get("since", 0, int)), mimetype="application/json")

    def curves_json(self) -> Response:
        """The names of all metrics of the runs, and the curves of those that are asked for."""
        start = request.args.get("from", -math.inf, float)
        end = request.args.get("to", math.inf, float)
        runs = {}
        problems = []
        for row in map(self._row, request.args.getlist("run")[: _COMPARED.stop - 1]):
            try:
                runs[row.id] = metrics_of(row)
            except (InputError, OSError) as error:
                problems.append(unicode(str(error)))
        curves = {
            metric: {name: own.curve(metric).between(start, end).thinned() for name, own in runs.items()}
            for metric in request.args.getlist("metric")
        }
        names = sorted({name for own in runs.values() for name in own.names()}, key=metric_order)
        return _json({"metrics": names, "curves": curves, "problems": problems})

    def hardware_json(self, name: str) -> Response:
        charts = hardware_of(self._row(name).run).items()
        return _json({title: {unicode(n): curve.thinned() for n, curve in lines.items()} for title, lines in charts})

    def sweep_json(self, name: str) -> Response:
        return _json(self._sweep(name).scatter())

    def bands_json(self, name: str) -> Response:
        return _json(self._sweep(name).bands())

    def _row(self, name: str) -> RunRow:
        return self.index.row(name) or abort(404, f"There is no run {name}. It may have been deleted.")

    def _compared(self) -> list[RunRow]:
        names = list(dict.fromkeys(request.args.getlist("run")))
        if len(names) not in _COMPARED:
            abort(400, "Compare takes 2 to 4 runs. Tick them among the runs, and press Compare.")
        return list(map(self._row, names))

    def _sweep(self, name: str) -> contrast.Ranking:
        found = contrast.sweeps(self.index.rows())
        return found.get(name) or abort(404, f"There is no sweep {name}. Its runs may have been deleted.")


def _nearest(steps: list[int]) -> int | None:
    """To the step that the request names; without one, the last."""
    wanted = request.args.get("step", max(steps, default=0), int)
    return min(steps, key=lambda step: abs(step - wanted), default=None)


def _query() -> Query | None:
    """None where the request asks for no search."""
    asked = {name: request.args.get(name, "").strip() for name in ("where", "search", "prompt", "sort", "order")}
    if not any(asked.values()):
        return None
    conditions = [Condition.parse(text) for text in asked["where"].split(",") if text.strip()]
    conditions += [Condition("prompt_id", "=", asked["prompt"])] if asked["prompt"] else []
    return Query(tuple(conditions), asked["search"], asked["sort"], asked["order"] == "reverse", _MOST_FOUND)


def _json(value: Any) -> Response:
    return Response(orjson.dumps(value), mimetype="application/json")
