"""One submission trains, exports and evaluates. Then the run is served."""

import json
import re
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch

from tests.fixtures.models import CHAT_TEMPLATE, load_model
from tests.fixtures.toy import until
from tests.fixtures.trained import completed
from tests.support.jobs import SUMS, VOWELS
from tp.results.tasks import Evaluation
from tp.runs.metrics import read_samples
from tp.runs.run import Run
from tp.runs.status import status
from tp.runs.store import RunStore

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.usefixtures("slurm")]
GREETING = {"greeting": "Hi! "}


def greedy(folder, questions):
    from transformers import AutoTokenizer

    model, tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)
    for question in questions:
        asked = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt", **GREETING)
        with torch.no_grad():
            reply = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        yield tokenizer.decode(reply).removesuffix("<|im_end|>")


def answer(url, method="GET", key=None):
    request = urllib.request.Request(url, method=method, headers={"Authorization": f"Bearer {key}"} if key else {})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def test_train_export_evaluate_and_serve(lab, tiny_grpo, tp, tiny_model):
    import openai

    template = CHAT_TEMPLATE.replace("{{ m.content }}", "{{ greeting }}{{ m.content }}")
    tiny_grpo(policy={"tokenizer": {"chat_template": template, "chat_template_kwargs": GREETING}})
    started = tp("submit", "tiny", "--profile", "cpu", "--then", "export", "--then", "eval", "--json").json()
    run, export, evaluation = map(RunStore(lab.runs).find, (started["run"], *started["then"]))
    assert f"--dependency=afterok:{export.launch.job}" in (evaluation.dir / "job.sbatch").read_text()
    completed(run)
    served = tp("serve", "tiny", "--profile", "cpu", "--json").json()
    completed(export), completed(evaluation)

    card = (run.dir / "export/README.md").read_text()
    assert "trained for 3 steps by `tp/grpo`" in card
    assert "add_generation_prompt=True, greeting='Hi! ')" in card
    questions = [row["question"] for row in SUMS]
    replies = list(greedy(run.dir / "export", questions))
    assert replies != list(greedy(tiny_model, questions))
    assert [sample["completion"] for sample in read_samples(evaluation.dir, 3)] == replies
    exec(VOWELS, reward := {})
    scores = [reward["score"](type("Completion", (), {"text": text})) for text in replies]
    last = tp("job", "metrics", "tiny", "--json").json()[-1]
    assert last["eval/reward"] == pytest.approx(sum(scores) / len(scores))
    assert last["eval/accuracy"] == pytest.approx(sum(score >= 1 for score in scores) / len(scores))
    assert last["eval/accuracy_low"] <= last["eval/accuracy"] <= last["eval/accuracy_high"]

    client = openai.OpenAI(base_url=served["url"], api_key=served["key"])
    asked = [{"role": "user", "content": questions[0]}]
    reply = client.chat.completions.create(
        model=served["model"], messages=asked, max_tokens=10, temperature=0, extra_body={"skip_special_tokens": False}
    )
    assert reply.choices[0].message.content == replies[0]
    assert reply.usage.prompt_tokens == len(f"_user\nHi! {questions[0]}_\n_assistant\n")  # _ is a special token
    assert re.fullmatch(r"ssh -N -L (\d+):127.0.0.1:\1 \S+@\S+", served["tunnel"])
    root = served["url"].removesuffix("/v1")
    routes = json.loads(answer(f"{root}/openapi.json", key=served["key"])[1])["paths"]
    assert {"/invocations", "/v1/models", "/health"} <= routes.keys()
    for path in (*routes, "/metrics", "/docs", "/openapi.json", "/health/", "/"):
        for method in ("GET", "POST", "OPTIONS") if path != "/health" else ():
            assert answer(root + re.sub(r"[{}]", "", path), method)[0] == 401, path
    assert (answer(f"{root}/health")[0], answer(f"{root}/v1/models", key="wrong")[0]) == (200, 401)

    assert tp("job", "stop", served["run"]).code == 0
    server = RunStore(lab.runs).find(served["run"])
    assert until(lambda: not (now := status(server)).active and now).state == "stopped"
    assert not any(served["key"].encode() in file.read_bytes() for file in server.dir.rglob("*") if file.is_file())


def test_each_run_of_a_sweep_is_evaluated_with_the_options(lab, tiny_grpo, tp):
    """The jobs stay held, since the test above runs such a chain."""
    tiny_grpo()
    (lab.root / "profiles/held.yaml").write_text("inherits: cpu\nsbatch: [--hold]\n")
    sweep = ["sweep", "tiny", "--profile", "held", "-g", "grpo.seed=1,2", "--json"]
    code, _, err = tp(*sweep, "--then", "eval --data absent.jsonl")
    assert code == 2 and "absent.jsonl" in err and not RunStore(lab.runs).runs()
    assert "the run ends by step 3" in tp(*sweep, "--then", "eval --step 2,7").err
    assert tp(*sweep[:-1], "--then", "eval", "--dry-run").out.endswith("# then eval, as a job of its own\n")

    started = tp(*sweep, "--then", "eval --data a=sums.jsonl --data b=sums.jsonl -k 2 --base --time 7m").json()
    evaluations = list(map(RunStore(lab.runs).find, started["then"]))
    tasks = [Evaluation.of(one.dir) for one in evaluations]
    assert len({task.subject.run for task in tasks}) == 2
    for evaluation, task in zip(evaluations, tasks, strict=True):
        assert (list(task.files), task.base, task.overrides) == (["a", "b"], True, ("--samples=2",))
        script = (evaluation.dir / "job.sbatch").read_text()
        assert f"--dependency=afterok:{Run(Path(task.subject.run)).launch.job}\n" in script
