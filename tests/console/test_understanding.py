"""What the pages say of a run that goes wrong, of its samples, and of a sweep, in Chromium."""

import math
from itertools import pairwise
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from tests.console.test_pages import cells, drawn
from tp.runs.metrics import MetricsWriter

pytestmark = pytest.mark.slow


def chart(page, title):
    return page.locator(f'[data-chart="{title}"]')


def test_a_loss_that_is_not_finite_shows(site, page):
    site.add("r", metrics={"train/loss": [2.0] * 11 + [math.nan] * 9})
    site.open(page, "/runs/r")
    expect(chart(page, "train/loss").locator(".latest")).to_have_text("NaN")
    expect(chart(page, "train/loss").locator(".note")).to_have_text("Not finite since step 12.")
    expect(chart(page, "train/loss").locator(".xtick").last).to_have_text("20")
    expect(page.get_by_role("alert")).to_contain_text("no finite value since step 12; lower the learning rate")
    site.open(page)
    expect(page.locator('.ag-cell[col-id="metric:train/loss"]')).to_have_text("NaN")
    expect(page.locator(".state.alerted")).to_be_visible()


def test_a_log_scale_says_what_it_cannot_show(site, page):
    site.add("r", metrics={"train/loss": [-1, -2], "train/reward": [0, 1]})
    site.open(page, "/runs/r")
    page.get_by_label("Log scale").check()
    expect(chart(page, "train/loss").locator(".note")).to_contain_text("The scale is linear")
    expect(chart(page, "train/loss").locator(".point")).to_have_count(2)
    expect(chart(page, "train/reward").locator(".note")).to_contain_text("hides the values of 0 and below")


@pytest.fixture
def sampled(site):
    run = site.add("r")
    for step in (10, 20, 30):
        rows = [
            {"split": "train", "prompt": prompt, "completion": f"{prompt} {step} {i}", "reward": step + i}
            | {"prompt_id": prompt, "group": prompt, "group_size": 3, "correct": i == 0}
            for prompt in ("ant", "bee")
            for i in range(3)
        ]
        MetricsWriter(run.dir).log_samples(step, rows, compressed=step == 20)
    return run


def test_the_step_box_names_the_step_shown_keeps_the_focus_and_is_in_the_address(site, sampled, page):
    site.open(page, "/runs/r#samples")
    box, first = page.get_by_role("spinbutton", name="Step"), page.locator(".completion .text").first
    for typed in ("18", "21"):  # the second time, the samples stay as they are
        box.fill(typed)
        box.press("Enter")
        expect(box).to_have_value("20")
        expect(first).to_have_text("ant 20 0")
        expect(box).to_be_focused()
    assert parse_qs(urlsplit(page.url).query) == {"step": ["20"]}
    page.reload()
    expect(first).to_have_text("ant 20 0")
    page.get_by_label("Earlier step").press("Enter")
    expect(box).to_have_value("10")
    expect(box).to_be_focused()  # the button is disabled now
    page.go_back()
    expect(first).to_have_text("ant 20 0")


def test_samples_are_searched_across_steps_and_lead_to_their_group_and_prompt(site, sampled, page):
    site.open(page, "/runs/r#samples")
    texts = page.locator(".completion .text")
    for label, typed in (
        ("Search samples", "BEE"),
        ("Filter samples", "correct=false, reward<30"),
        ("Sort by", "reward"),
    ):
        page.get_by_label(label).fill(typed)
        page.get_by_label(label).press("Enter")
    expect(texts).to_have_text(["bee 20 2", "bee 20 1", "bee 10 2", "bee 10 1"])
    expect(page.locator("#found")).to_have_text("4 of 18 samples match, in steps 10 to 20.")
    page.get_by_role("button", name="Whole group").first.click()
    expect(texts).to_have_text(["bee 20 0", "bee 20 1", "bee 20 2"])
    assert len({text.bounding_box()["y"] for text in texts.all()}) == 1
    page.get_by_role("button", name="Follow this prompt").click()
    expect(texts).to_have_text([f"bee {step} {i}" for step in (10, 20, 30) for i in range(3)])
    MetricsWriter(sampled.dir).log_samples(40, [{"prompt_id": "bee", "completion": "new"}])
    expect(texts.last).to_have_text("new")
    page.get_by_label("Sort by").fill("rewrd")
    page.get_by_label("Sort by").press("Enter")
    expect(page.locator(".problem")).to_contain_text("did you mean reward?")


def test_compare_counts_the_responses_pairs_across_templates_and_takes_1_for_1_0(site, page):
    for name, weight, prompt in (("ant", 1, "<user>1+1?"), ("bee", 1.0, "[INST] 1+1?")):
        run = site.add(name, config={"weight": weight, "betas": [weight]})
        rows = [{"prompt": prompt, "prompt_id": "p", "group_size": 8, "completion": f"{name} {i}"} for i in range(8)]
        MetricsWriter(run.dir).log_samples(1, rows if name == "ant" else rows[:1])
    site.open(page, "/compare?run=ant&run=bee#samples")
    expect(page.locator(".completion .text:visible")).to_have_text(["ant 0", "bee 0"])
    expect(page.get_by_text("1 of 8 responses; the others were not kept")).to_be_visible()
    page.get_by_text("1 of 8 responses; show 7 more").click()
    expect(page.get_by_text("ant 7")).to_be_visible()
    page.get_by_role("link", name="Differences").click()
    expect(page.locator("#settings td")).to_have_text(["Their settings are the same."])


def test_the_list_of_sweeps_refreshes_and_a_failed_run_is_not_the_best(site, page):
    site.open(page, "/sweeps")
    expect(page.get_by_text("There are no sweeps yet")).to_be_visible()
    site.add("s-0", "failed", metrics={"val/accuracy": [0.9]}, sweep="s", varied={"lr": "1"})
    expect(cells(page, "table", "1 failed").nth(3)).to_have_text("No completed run has a result")
    site.add("s-1", metrics={"val/accuracy": [0.4]}, sweep="s", varied={"lr": "2"})
    expect(cells(page, "table", "1 failed").nth(3)).to_have_text("val/accuracy 0.4")
    page.get_by_role("link", name="s", exact=True).click()
    expect(page.locator("#ranking td:first-child")).to_have_text(["1", ""])


def test_swept_values_stand_apart_and_in_their_order(site, page):
    for number, (kl, k) in enumerate(zip(("0.01", "0", "0.1", "0.001"), ("10", "5", "null", "1"), strict=True)):
        site.add(f"s-{number}", metrics={"val/accuracy": [0.5]}, sweep="s", varied={"kl": kl, "k": k})
    site.open(page, "/sweeps/s")
    expect(chart(page, "val/accuracy by k").locator(".xtick")).to_have_text(["null", "1", "5", "10"])
    expect(chart(page, "val/accuracy by kl").locator(".xtick")).to_have_text(["0", "0.001", "0.01", "0.1"])
    places = sorted(point.bounding_box()["x"] for point in chart(page, "val/accuracy by kl").locator(".point").all())
    assert min(right - left for left, right in pairwise(places)) > 50


def test_a_sweep_over_seeds_has_means_and_bands(site, page):
    for lr, seed, value in (("1", 1, 0.2), ("1", 2, 0.4), ("1", 3, 0.6), ("2", 1, 0.9), ("2", 2, 0.99)):
        outcome = "failed" if value == 0.99 else "completed"
        varied = {"lr": lr, "grpo.seed": str(seed)}
        site.add(f"s-{lr}-{seed}", outcome, metrics={"val/accuracy": [value / 2, value]}, sweep="s", varied=varied)
    site.open(page, "/sweeps/s")
    expect(cells(page, "#groups", "3 of 3")).to_have_text(["1", "1", "3 of 3", "0.4", "0.2", "0.2", "0.6"])
    expect(cells(page, "#groups", "1 of 2")).to_have_text(["", "2", "1 of 2", "0.9", "–", "0.9", "0.9"])
    drawn(page, "val/accuracy over seeds", [[0.2, 0.4], [0.45, 0.9]])
    edges = chart(page, "val/accuracy over seeds").locator(".plot").evaluate("plot => plot.data[0].y")
    assert edges == pytest.approx([0.3, 0.6, 0.2, 0.1])
