"""Every page but the matrix, in Chromium."""

import pytest
from playwright.sync_api import expect

from tp.runs.checkpoints import Checkpoints
from tp.runs.files import append_lines
from tp.runs.metrics import MetricsWriter
from tp.runs.records import Attempt, History

pytestmark = pytest.mark.slow

SCRIPT = "<script>alert(1)</script><img src=x onerror=alert(2)>"


def drawn(page, chart, wanted, axis="y"):
    """Waits until the chart's named lines have these values, to three places."""
    lines = f"""() => (document.querySelector('[data-chart="{chart}"] .plot')?.data ?? []).filter(line => line.text)
        .map(line => line.{axis}.map(value => value.toFixed ? Number(value.toFixed(3)) : value))"""
    try:
        page.wait_for_function(f"wanted => JSON.stringify(({lines})()) == JSON.stringify(wanted)", arg=wanted)
    finally:
        assert page.evaluate(lines) == wanted


def cells(page, table, text):
    return page.locator(f"{table} tr", has_text=text).first.locator("td")


def test_compare(site, page):
    for name, lr, losses, answers in (
        ("ant", 1e-5, [4, 1, 1], {"1 + 1?": "two", "2 + 2?": "four", "only mine": "x"}),
        ("bee", 3e-6, [0, 3], {"2 + 2?": SCRIPT, "1 + 1?": "three"}),
    ):
        run = site.add(name, config={"lr": lr, "seed": 1}, metrics={"train/loss": losses})
        rows = [{"split": "validation", "prompt": p, "completion": c, "reward": 1} for p, c in answers.items()]
        MetricsWriter(run.dir).log_samples(len(losses), rows)
    site.open(page, "/compare?run=ant&run=bee")
    drawn(page, "train/loss", [[4, 1, 1], [0, 3]])
    page.get_by_label("Smoothing").fill("0.5")
    drawn(page, "train/loss", [[4, 2, 1.429], [0, 2]])  # (4/2 + 1) / (3/2), and (4/4 + 1/2 + 1) / (7/4)

    page.get_by_role("link", name="Differences").click()
    expect(page.locator("#settings td")).to_have_text(["lr", "1e-05", "3e-06"])
    expect(page.locator("#latest td")).to_have_text(["train/loss", "1", "3"])
    page.get_by_role("link", name="Samples").click()
    expect(page.locator(".sample .text")).to_have_text(["1 + 1?", "two", "three", "2 + 2?", "four", SCRIPT])
    left, right = (page.get_by_text(text, exact=True).bounding_box() for text in ("two", "three"))
    assert left["y"] == right["y"] and left["x"] < right["x"]


def test_a_running_job_updates_its_page_also_across_a_restart(site, page):
    run = site.add("live", None)
    site.open(page, "/runs/live")
    expect(page.get_by_text("No metrics yet")).to_be_visible()
    writer = MetricsWriter(run.dir)
    writer.report(total=9)
    for step in (1, 2, 3):
        writer.log(step, {"train/loss": 10 - step})
    drawn(page, "train/loss", [[9, 8, 7]])
    expect(page.locator("#step")).to_have_text("3 / 9")
    writer.rewind(1)
    writer.log(2, {"train/loss": 5})
    History(attempts=(Attempt(launch=0, started=1, nodes="n1", outcome="completed"),)).write(run.dir / "history.json")
    drawn(page, "train/loss", [[9, 5]])
    expect(page.locator(".head .state")).to_have_text("completed")
    page.context.set_offline(True)
    page.get_by_role("link", name="Log", exact=True).click()
    expect(page.locator("#connection")).to_contain_text("Check the ssh tunnel")


def test_a_long_curve_is_thinned_zooms_to_single_steps_and_follows_the_theme(site, page):
    run = site.add("long")
    append_lines(run.dir / "metrics.jsonl", ({"step": step, "train/loss": step % 7} for step in range(6000)))
    site.open(page, "/runs/long")
    plot = page.locator(".js-plotly-plot")
    area = plot.locator(".nsewdrag")
    area.hover(position={"x": 500, "y": 50})
    assert plot.evaluate("plot => plot.data.at(-1).x.length") == 600
    page.mouse.down()
    page.mouse.move(area.bounding_box()["x"] + 560, area.bounding_box()["y"] + 50, steps=3)
    page.mouse.up()
    page.wait_for_function("() => document.querySelector('.js-plotly-plot').data.length == 1")
    steps, values = plot.evaluate("plot => [plot.data[0].x, plot.data[0].y]")
    assert len(steps) > 100 and values == [step % 7 for step in range(steps[0], steps[-1] + 1)]

    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 19, 24)")
    expect(plot.locator(".scatterlayer .js-line")).to_have_css("stroke", "rgb(108, 156, 255)")


def test_the_tabs_of_a_run_show_everything_as_text(site, page):
    times = {"perf/step_s": [10, 10], "perf/sample_s": [6, 6], "perf/train_s": [3, 3], "perf/tokens_per_s": [99, 99]}
    run = site.add("ant", config={"lr": 1e-5, "note": SCRIPT}, origins={"lr": "config.yaml:3"}, metrics=times)
    first = Attempt(launch=0, started=0, ended=90, nodes="n1", outcome="requeued", reason="it was pre-empted")
    History(attempts=(first, first.but(checkpoint=1, outcome="completed", reason=""))).write(run.dir / "history.json")
    (checkpoints := Checkpoints(run.dir)).draft(2).mkdir(parents=True)
    checkpoints.publish(2, {"val/accuracy": 0.75}, {})
    (run.dir / "nodes").mkdir()
    readings = ({"time": t, "cpu_percent": 5, "gpus": [{"utilization": t}, {"utilization": 7}]} for t in (15, 30))
    append_lines(run.dir / "nodes/n1.jsonl", readings)
    run.log.write_text(f"\x1b[31mred\x1b[0m\n10%\r100%\n{SCRIPT}\n")
    (run.dir / "job.sbatch").write_text(f"#SBATCH --comment={SCRIPT}\n")
    game = [{"role": "assistant", "content": "[4]"}, {"role": "user", "content": SCRIPT}]
    writer = MetricsWriter(run.dir)
    writer.log_samples(1, [{"prompt": "1 + 1?", "completion": SCRIPT + "\ud83d", "reward": 0.5}])
    writer.log_samples(2, [{"prompt": game[1:], "completion": game, "reward": -1, "outcome": "lost"}])

    site.open(page, "/runs/ant#samples")
    expect(page.locator(".completion .turn")).to_have_text(["assistant [4]", f"user {SCRIPT}"])
    expect(page.locator(".completion .meta")).to_have_text("reward -1 outcome lost")
    page.get_by_label("Earlier step").click()
    expect(page.locator(".completion")).to_have_text(f"reward 0.5 {SCRIPT}\\ud83d")
    page.get_by_role("link", name="System").click()
    drawn(page, "GPU use, %", [[15, 30], [7, 7]])
    expect(page.locator(".card:has-text('Time by phase') td:first-child")).to_have_text(["sample", "train", "other"])
    expect(cells(page, ".card", "sample")).to_have_text(["sample", "", "60%", "6.00", "12s"])
    expect(cells(page, "#restarts", "requeued").last).to_have_text("requeued it was pre-empted")
    expect(page.locator("#checkpoints td")).to_have_text(["2", "0.75", "checkpoints/step_2"])
    page.get_by_role("link", name="Log", exact=True).click()
    expect(page.locator("pre:visible")).to_have_text(f"red\n100%\n{SCRIPT}")
    page.get_by_role("link", name="Config").click()
    expect(page.locator(".keys td")).to_have_text(["lr", "1e-05", "config.yaml:3", "note", SCRIPT, "default"])
    page.get_by_label("Leave out defaults").check()
    expect(page.locator(".keys td:visible")).to_have_count(3)
    page.get_by_role("link", name="Script").click()
    expect(page.locator("pre:visible")).to_have_text(f"#SBATCH --comment={SCRIPT}")
    assert not page.locator("main script, main img").count()


def test_a_sweep(site, page):
    tagged = "<a href='/'>b</a>"
    for name, lr, kind, loss in (("s-0", "0.1", "a", [3]), ("s-1", "1", tagged, [1]), ("s-2", "10", "a", [])):
        swept = {"sweep": "s", "varied": {"lr": lr, "kind": kind}, "objective": "val/loss", "maximize": False}
        site.add(name, metrics={"val/loss": loss}, **swept)
    site.open(page, "/sweeps")
    page.get_by_role("link", name="s", exact=True).click()
    expect(page.locator("#ranking a")).to_have_text(["s-1", "s-0", "s-2"])
    expect(cells(page, "#ranking", "s-1")).to_have_text(["1", "s-1", "completed", "1", "1", "1", tagged])
    drawn(page, "val/loss by lr", [[1, 3]])
    drawn(page, "val/loss by lr", [[1, 0.1]], axis="x")
    expect(page.locator("[data-chart$=kind] .xtick")).to_have_text([tagged, "a"])


def test_the_methods_with_those_of_plugins(site, page, toy, tmp_path, monkeypatch):
    (info := tmp_path / "plugin/torn-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: torn\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tp]\ntorn = absent\n")
    monkeypatch.syspath_prepend(info.parent)
    site.open(page, "/methods")
    expect(page.get_by_text("The plugin torn has a fault")).to_contain_text("absent cannot be imported")
    row = ["rate", "float", "1.0", "> 0", "What a step adds to the weight."]
    expect(cells(page, "[id='toy/count']", "What a step adds")).to_have_text(row)
    expect(page.locator("[id='tp/grpo']")).to_contain_text("nemo-rl/grpo")
    page.get_by_label("Search keys").fill("grpo.num_generations_per")
    expect(page.locator("[id='tp/grpo'] td:visible")).to_contain_text(["num_generations_per", "int", "16", "≥ 2"])
    expect(page.locator("[id='toy/count']")).to_be_hidden()


def test_without_the_token_it_refuses_and_with_it_the_token_leaves_the_address(site, page):
    site.add("private")
    for address in ("/runs/private", "/runs/private?token=guess"):
        assert page.goto(site.url + address).status == 401
        expect(page.locator("body")).to_contain_text("Open the whole address that `tp console` printed")
    site.open(page, "/runs/private#log")
    expect(page).to_have_url(f"{site.url}/runs/private#log")
    assert page.evaluate("document.cookie") == ""
    page.goto(f"{site.url}/runs/absent")
    expect(page.get_by_text("There is no run absent")).to_be_visible()
