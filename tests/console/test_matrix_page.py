"""The matrix, in Chromium."""

import csv
import shutil

import pytest
from playwright.sync_api import expect

from tp.runs.files import replace
from tp.runs.metrics import MetricsWriter

pytestmark = pytest.mark.slow


class Grid:
    """The grid reuses its elements, so their order in the document means nothing."""

    def __init__(self, page):
        self.page = page

    def _until(self, selector, key, place, wanted):
        """Waits until these elements, from left to right or from top to bottom, have these values."""
        listed = f"""() => [...document.querySelectorAll("{selector}")]
            .sort((a, b) => a.getBoundingClientRect().{place} - b.getBoundingClientRect().{place}).map(e => {key})"""
        try:
            self.page.wait_for_function(f"wanted => JSON.stringify(({listed})()) == JSON.stringify(wanted)", arg=wanted)
        finally:
            assert self.page.evaluate(listed) == wanted

    def has_rows(self, *names):
        self._until(".ag-cell[col-id=id]", "e.textContent", "top", list(names))

    def has_columns(self, *names):
        self._until(".ag-header-cell:has(.heading)", "e.querySelector('.heading').textContent", "left", list(names))

    def cell(self, run, column):
        return self.page.locator(f'.ag-row[row-id="{run}"] .ag-cell[col-id="{column}"]')

    def heading(self, column):
        return self.page.locator(f'.ag-header-cell[col-id="{column}"]')

    def choose(self, menu, value):
        self.page.locator(f"#{menu}-filter summary").click()
        self.page.locator(f"#{menu}-filter").get_by_label(value, exact=True).click()
        self.page.keyboard.press("Escape")

    def download(self):
        with self.page.expect_download() as download:
            self.page.get_by_role("button", name="CSV").click()
        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))


@pytest.fixture
def grid(page):
    page.set_viewport_size({"width": 1900, "height": 720})
    return Grid(page)


@pytest.fixture
def four(site):
    def add(name, lr, seed, accuracy, outcome="completed", **fields):
        config = {"optimizer": {"lr": lr}, "seed": seed, "model": "tiny"}
        site.add(name, outcome, config, {"val/accuracy": [0.1, accuracy], "train/loss": [2, 1]}, **fields)

    add("ant", 1e-5, 1, 0.5, sweep="rates")
    add("bee", 3e-6, 1, 0.9, sweep="rates")
    add("cat", 1e-5, 2, None, "failed", project="other")
    add("dog", 1e-5, 10, 0.7, None, experiment="games")


def test_latest_metrics_and_varying_settings_show_and_the_panel_changes_that(site, four, page, grid):
    site.open(page)
    grid.has_rows("dog", "cat", "bee", "ant")
    facts = ("created", "experiment", "project", "sweep")
    grid.has_columns("step", "val/accuracy", "train/loss", "optimizer.lr", "seed", *facts)
    expect(grid.cell("bee", "metric:val/accuracy")).to_have_text("0.9")
    expect(grid.cell("bee", "config:optimizer.lr")).to_have_text("3e-6")
    expect(grid.cell("dog", "status")).to_have_text("running")

    page.get_by_role("button", name="Columns").click()
    expect(page.locator("#panel h2:has-text('Constant settings') + .choice")).to_contain_text("modeltiny")
    page.get_by_label("model", exact=True).check()
    page.get_by_label("train/loss", exact=True).uncheck()
    page.get_by_label("Search columns").fill("SEE")
    expect(page.locator("#panel .choice")).to_have_count(1)
    page.get_by_label("Pin seed").click()
    grid.has_columns("seed", "step", "val/accuracy", "model", "optimizer.lr", *facts)

    page.reload()
    grid.has_columns("seed", "step", "val/accuracy", "model", "optimizer.lr", *facts)
    page.get_by_role("button", name="Reset view").click()
    grid.has_columns("step", "val/accuracy", "train/loss", "optimizer.lr", "seed", *facts)


def test_search_filters_and_sorting_which_survive_a_reload(site, four, page, grid):
    site.open(page)
    for words, found in (("BE", ["bee"]), ("lr=3e-6", ["bee"]), ("tiny games", ["dog"]), ("zebra", [])):
        page.get_by_label("Search runs").fill(words)
        grid.has_rows(*found)
    expect(page.get_by_text("No run matches")).to_be_visible()
    page.get_by_label("Search runs").fill("")
    for menu, value, found in (
        ("status", "failed", "cat"),
        ("project", "other", "cat"),
        ("experiment", "games", "dog"),
    ):
        grid.choose(menu, value)
        grid.has_rows(found)
        grid.choose(menu, value)
        grid.has_rows("dog", "cat", "bee", "ant")

    grid.heading("config:seed").click()
    grid.has_rows("bee", "ant", "cat", "dog")
    grid.heading("metric:val/accuracy").click()
    grid.has_rows("bee", "dog", "ant", "cat")
    grid.heading("metric:val/accuracy").click()
    grid.has_rows("ant", "dog", "bee", "cat")  # a run without the value is last either way
    grid.choose("sweep", "rates")
    page.get_by_label("Search runs").fill("tiny")
    page.reload()
    grid.has_rows("ant", "bee")
    grid.has_columns("step", "val/accuracy", "train/loss", "optimizer.lr", "created")  # what varies among these two
    expect(page.get_by_label("Search runs")).to_have_value("tiny")
    expect(page.locator("#count")).to_have_text("2 of 4 runs")
    rows = [(row["run"], float(row["val/accuracy"]), float(row["optimizer.lr"])) for row in grid.download()]
    assert rows == [("ant", 0.5, 1e-5), ("bee", 0.9, 3e-6)]


def test_rows_and_columns_are_virtual_while_name_and_status_stay(site, page, grid):
    for number in range(150):
        site.add(f"run-{number:03}", metrics={f"m/{column:03}": [number + column] for column in range(200)})
    site.open(page)
    places = [grid.cell("run-149", column).bounding_box() for column in ("id", "status")]
    assert page.locator(".ag-cell").count() < 2000
    assert not grid.cell("run-149", "metric:m/199").count()
    assert not grid.cell("run-000", "id").count()
    grid.cell("run-149", "run:step").hover()
    page.mouse.wheel(100_000, 0)
    expect(grid.cell("run-149", "metric:m/199")).to_have_text("348")
    assert [grid.cell("run-149", column).bounding_box() for column in ("id", "status")] == places
    page.mouse.wheel(0, 100_000)
    expect(grid.cell("run-000", "metric:m/199")).to_have_text("199")
    assert page.locator(".ag-cell").count() < 2000
    rows = grid.download()
    assert (len(rows), rows[0]["m/000"], rows[-1]["m/199"]) == (150, "149", "199")


def test_names_are_text_and_no_csv_cell_is_a_formula(site, page, grid):
    markup = "<img src=x onerror=alert(1)>"
    site.add("=1+1", config={"+key": "@SUM(A1)", "note": ' -2+3,"x"\ny'}, metrics={"=loss": [-0.123456789]})
    site.add(markup, config={"+key": "\t=1", "note": markup, markup: 1}, project=markup)
    site.open(page)
    grid.has_rows(markup, "=1+1")
    page.get_by_role("button", name="Columns").click()
    expect(page.locator("#panel")).to_contain_text(markup)
    expect(page.locator('.ag-cell[col-id="config:note"]', has_text=markup)).to_be_visible()
    assert not page.locator("img").count()
    tagged, formula = grid.download()
    assert [formula[name] for name in ("run", "'+key", "note")] == ["'=1+1", "'@SUM(A1)", '\' -2+3,"x"\ny']
    assert (formula["'=loss"], tagged["'+key"]) == ("-0.123456789", "'\t=1")
    page.get_by_role("link", name=markup).click()
    expect(page.locator("h1")).to_have_text(markup)


def test_it_follows_runs_as_they_come_change_break_and_go(site, page, grid):
    site.open(page)
    expect(page.get_by_text("Start one with tp submit")).to_be_visible()
    live, broken, doomed = site.add("live", None), site.add("broken"), site.add("doomed")
    replace(broken.dir / "run.json", "{")
    grid.has_rows("doomed", "live", "broken")
    expect(grid.cell("broken", "status")).to_have_text("damaged")
    page.get_by_label("Tick live").check()
    MetricsWriter(live.dir).log(7, {"train/loss": 0.25})
    shutil.rmtree(doomed.dir)
    grid.has_rows("live", "broken")
    expect(grid.cell("live", "metric:train/loss")).to_have_text("0.25")
    expect(grid.cell("live", "run:step")).to_have_text("7")
    expect(page.get_by_label("Tick live")).to_be_checked()


def test_two_to_four_ticked_runs_can_be_compared(site, four, page, grid):
    site.add("eel")
    site.open(page)
    for count, run in enumerate(("ant", "bee", "cat", "dog", "eel"), 1):
        page.get_by_label(f"Tick {run}").check()
        expect(page.locator("#compare")).to_contain_text(str(count))
        expect(page.locator("#compare")).to_be_enabled(enabled=2 <= count <= 4)
    page.reload()
    page.get_by_label("Tick cat").uncheck()
    page.locator("#compare").click()
    expect(page.locator(".rivals h1")).to_have_text(["ant", "bee", "dog", "eel"])


def test_a_key_and_a_value_find_exactly_that(site, four, page, grid):
    site.open(page)
    for words, found in (
        ("seed=1", ["bee", "ant"]),
        ("lr=1e-05", ["dog", "cat", "ant"]),
        ("status=failed", ["cat"]),
        ("optimizer.lr = 0.000003", ["bee"]),
        ("eed=1", []),
        ("seed!=1", ["dog", "cat"]),
        ("model=TI* experiment=games", ["dog"]),
    ):
        page.get_by_label("Search runs").fill(words)
        grid.has_rows(*found)


def test_a_second_tab_keeps_the_columns_of_the_first(site, four, page, grid):
    site.open(page)
    other = page.context.new_page()
    site.open(other)
    expect(other.get_by_label("Tick ant")).to_be_visible()
    page.bring_to_front()
    page.get_by_role("button", name="Columns").click()
    page.get_by_label("train/loss", exact=True).uncheck()
    page.get_by_label("Pin seed").click()
    other.get_by_label("Tick ant").check()
    expect(page.get_by_label("Tick ant")).to_be_checked()
    page.reload()
    grid.has_columns("seed", "step", "val/accuracy", "optimizer.lr", "created", "experiment", "project", "sweep")


def test_pinned_columns_stay_pinned_beside_the_panel_on_a_small_screen(site, page):
    for number in (1, 2):
        config = {f"key{at}": f"a rather long value {number}" for at in range(3)}
        site.add(f"an-experiment-sweep-261229-120000-{number}", config=config)
    site.open(page)
    pinned = page.locator(".ag-header-cell.config:is(.ag-pinned-left-header *, .ag-grid-pinned-left-cells *)")
    page.get_by_role("button", name="Columns").click()
    for at in range(3):
        page.get_by_label(f"Pin key{at}").click()
    for _ in range(2):
        page.get_by_role("button", name="Columns").click()
        page.wait_for_timeout(300)  # for the grid to see its new width
        expect(pinned).to_have_count(3)


def test_the_objective_and_the_settings_that_vary_come_first(site, page, grid):
    for number in (1, 2):
        config = {f"k{at}": number for at in range(9)}
        metrics = {"val/dropped_rows": [0], "val/accuracy": [0.5]}
        site.add(f"s-{number}", config=config, metrics=metrics, sweep="s", varied={"k8": str(number)})
    site.open(page)
    grid.has_columns("step", "val/accuracy", "k8", *(f"k{at}" for at in range(8)), "val/dropped_rows", "created")
