"""A request that leaves real vLLM half written, and goes on."""

from dataclasses import replace

import pytest

from tests.support.jobs import grpo_config, make_job

pytestmark = pytest.mark.slow
PROMPT, ROOM = list(range(5, 25)), 30


def sample(batch, pauses=(), seed=3):
    """With a pause once it has at least each of those lengths. Also returns what it had at each."""
    from tp.inference.batch import BatchUpdate, Submission
    from tp.inference.request import Request

    submission, saved, pauses = Submission(Request(PROMPT, seed), ROOM), [], list(pauses)
    batch.change(BatchUpdate(adds={0: submission}))
    while not (ended := batch.step()):
        if pauses and batch.length(0) >= pauses[0]:
            pauses.pop(0)
            saved.append(batch.so_far(0))
            batch.change(BatchUpdate(aborts=[0], fresh=True, adds={0: replace(submission, begun=saved[-1])}))
    return ended[0], saved


def variants(folder, config):
    from tp.loop.training import Training

    training = Training(make_job("grpo", folder, config))
    batch = training.sampler._batch
    batch.ready(training.trainer, version=0)
    seed = max(range(4), key=lambda seed: len(sample(batch, seed=seed)[0].ids))
    found = {"whole": sample(batch, seed=seed), "paused": sample(batch, (3, 4, 11), seed)}
    ids = found["whole"][0].ids
    at = next(i for i in range(3, len(ids)) if training.tokenizer.decode(ids[i - 1 : i + 1]).isascii())
    batch._config = batch._config.model_copy(update={"stop_strings": [training.tokenizer.decode(ids[at - 1 : at + 1])]})
    return found | {"stopped": sample(batch, seed=seed), "stopped across a pause": sample(batch, (at,), seed)}


@pytest.fixture(
    scope="module", params=[{}, {"max_num_batched_tokens": 8, "max_num_seqs": 4}], ids=["at once", "chunks"]
)
def found(request, ranks, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch")
    config = grpo_config(folder, tiny_model, policy={"generation": {"vllm_kwargs": request.param}})
    return ranks(1, variants, folder / "run", config)[0]


def test_pauses_change_nothing_of_a_response(found):
    (whole, _), (paused, saved) = found["whole"], found["paused"]
    assert [len(response.ids) for response in saved] == [3, 4, 11]
    assert (paused.ids, paused.text, paused.truncated) == (whole.ids, whole.text, whole.truncated)
    assert paused.logprobs == pytest.approx(whole.logprobs, abs=1e-5)
    assert paused.logprobs[:11] == saved[-1].logprobs


def test_a_stop_string_is_seen_across_a_pause(found):
    (stopped, _), (across, [saved]) = found["stopped"], found["stopped across a pause"]
    assert len(saved.ids) + 1 == len(stopped.ids) < len(found["whole"][0].ids)
    assert (across.ids, across.text, across.truncated) == (stopped.ids, stopped.text, False)
    assert len(across.logprobs) == len(across.versions) == len(across.ids)


def without_the_patch(folder, config):
    from tp.device import vllm_seeds

    vllm_seeds._draw_by_position = lambda runner: None
    return variants(folder, config)


def test_vllm_still_draws_from_a_generator_on_a_cpu(ranks, tiny_model, tmp_path):
    [found] = ranks(1, without_the_patch, tmp_path / "run", grpo_config(tmp_path, tiny_model))
    assert found["paused"][0].ids != found["whole"][0].ids
