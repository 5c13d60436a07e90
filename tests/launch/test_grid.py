import pytest

from tp.errors import InputError
from tp.lab.lab import Lab
from tp.lab.resolve import resolve
from tp.launch.downloads import fetch_all
from tp.launch.grid import variants


def test_every_combination():
    assert variants(["a=1, 2", "b=x,y"]) == [{"a": a, "b": b} for a in "12" for b in "xy"]


def test_commas_in_brackets_and_quotes_stay():
    values = ["[0.9,0.95]", "'a,b'", '"(c"', "{k: 1, l: 2}", "it's", "o'clock"]
    assert [variant["k"] for variant in variants([f"k={','.join(values)}"])] == values


def test_draws_are_seeded_distinct_and_spread_by_magnitude():
    axes = ["lr=loguniform(1e-7,1e-5)", "n=randint(1, 3)", "kind=a,b"]
    drawn = variants(axes, 400)
    assert drawn == variants(axes, 400) != variants(axes, 400, seed=1)
    rates = [float(variant["lr"]) for variant in drawn]
    assert min(rates) >= 1e-7 and max(rates) <= 1e-5 and 160 < sum(rate < 1e-6 for rate in rates) < 240
    assert {variant["n"] for variant in drawn} == {"1", "2", "3"}
    assert len({tuple(variant.values()) for variant in drawn}) == 400


@pytest.mark.parametrize(
    ("axes", "draws", "words"),
    [
        (["a"], None, "write KEY=V1,V2"),
        (["a=1,"], None, "empty value"),
        (["a=1,1"], None, "twice"),
        (["a=1", "a=2"], None, "given twice"),
        (["a=[1,2"], None, "not closed"),
        (["a=uniform(0,1)"], None, "add --random"),
        (["a=loguniform(0,1)"], 2, "positive"),
        (["a=uniform(2,1)"], 2, "lower first"),
        (["a=uniform(0,inf)"], 2, "two numbers"),
        (["a=logunifrm(1,2)"], 2, "did you mean loguniform"),
        (["a=1,2"], 3, "only 2 different"),
        ([f"{key}=0,1,2,3,4,5,6,7,8,9" for key in "abcdefghi"], None, "at most"),
    ],
)
def test_bad_axes(axes, draws, words):
    with pytest.raises(InputError, match=words):
        variants(axes, draws)


def test_one_bad_variant_stops_the_sweep(toy, tp):
    code, _, err = tp("sweep", "toy", "--profile", "cpu", "-g", "rate=1,-1", "-g", "steps=1,2")
    assert code == 2 and "(with rate=-1 steps=1)" in err and "2 of 4 variants" in err
    assert not toy.store.dir.exists()


def test_a_dry_run_shows_the_array(toy, tp):
    out = tp("sweep", "toy", "--profile", "cpu", "-g", "rate=1,2,3", "--max-parallel", "2", "--dry-run").out
    assert "#SBATCH --array=0-2%2\n" in out and out.endswith("# 2: rate=3\n")
    assert not toy.store.dir.exists()


def test_variants_that_differ_only_in_numbers_download_once(toy, monkeypatch):
    fetched = []
    monkeypatch.setattr("toy_method.ToyConfig.fetch", lambda config, context: fetched.append(config.note))
    experiment = Lab(toy.root).experiment("toy")
    fetch_all([resolve(experiment, None, [f"note={note}", f"rate={rate}"]) for note in "12" for rate in (1, 2.5)])
    assert fetched == ["1", "2"]


def test_two_spellings_of_a_value_or_a_key_that_is_also_set(toy, tp):
    assert "same settings" in tp("sweep", "toy", "--profile", "cpu", "-g", "rate=1,1.0", "--dry-run").err
    assert "both" in tp("sweep", "toy", "--profile", "cpu", "-g", "rate=1,2", "-s", "rate=3", "--dry-run").err


def test_early_stopping_needs_periodic_validation(tp, experiment):
    experiment()
    sweep = ("sweep", "x", "--profile", "h200:8", "-g", "grpo.seed=1,2", "--dry-run")
    code, _, err = tp(*sweep, "--early-stop", "-s", "grpo.val_period=0")
    assert code == 2 and "grpo.val_period is 0" in err
    assert tp(*sweep, "--early-stop").code == tp(*sweep, "-s", "grpo.val_period=0").code == 0
