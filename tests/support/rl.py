"""Configs of the RL methods on tiny models, and transformers' view of what such a run has sampled."""

import warnings

import torch

from tests.fixtures.models import save_model, save_tokenizer
from tests.support.jobs import grpo_config, merged, run_method
from tp.runs.checkpoints import Checkpoints

TEMPERATURE = 0.8


def rl_config(method, folder, model, loop=(), **changes):
    """`grpo_config` under another method's section."""
    config = grpo_config(folder, model)
    own = config.pop("grpo") | dict(loop)
    return merged(config | {method: own}, changes)


def save_teacher(folder, **changes):
    """Of another family and size than the tiny model."""
    return save_model(
        folder, "llama", **{"hidden_size": 64, "num_hidden_layers": 3, "initializer_range": 0.2} | changes
    )


def save_classifier(folder, base):
    """The base with a random scalar head, as transformers saves it."""
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(1)
    AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def noting_groups(method, folder, config):
    """This rank's metrics, and the groups of each call of the method's step or validation."""
    from tp.rl import loop

    make, seen = loop.as_groups, []

    def noted(*arguments):
        groups, episodes = make(*arguments)
        seen.append(groups)
        return groups, episodes

    loop.as_groups = noted
    return run_method(method, folder, config), seen


def first_step(results):
    """From all ranks' `noting_groups`: the metrics and the groups."""
    return results[0][0][1], [group for _, seen in results for group in seen[0]]


def before_tokens(trajectory, compute):
    """``compute`` maps ids to a row for each position. It returns the rows before each of the trajectory's tokens."""
    sequences = [
        (torch.tensor([list(one.ids)]), torch.tensor(list(one.trained), dtype=torch.bool))
        for one in trajectory._bare_samples()
    ]
    return torch.cat([compute(ids)[0, :-1][trained[1:]] for ids, trained in sequences])


def distributions(model, trajectory):
    """[tokens, vocabulary] of log-probs."""
    return (before_tokens(trajectory, lambda ids: model(ids, use_cache=False).logits) / TEMPERATURE).log_softmax(1)


def sampled(logprobs, trajectory):
    return logprobs.gather(1, torch.tensor(trajectory.tokens, dtype=torch.long)[:, None])[:, 0]


def entropy(logprobs):
    return -(logprobs.exp() * logprobs).sum(1)


def load_classifier(folder):
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)


def gradient_error(run, model, loss, prefix=""):
    """The largest distance of a tensor's gradient from transformers', over that tensor's norm.

    After one update with no clipping, Adam's first moment is a tenth of the gradient.
    """
    from torch.distributed import checkpoint

    loss.backward()
    expected = {f"{prefix}exp_avg.{name}": one.grad.reshape(len(one), -1) for name, one in model.named_parameters()}
    found = {name: torch.empty_like(one) for name, one in expected.items()}
    with warnings.catch_warnings(action="ignore"):  # that there are no ranks
        checkpoint.load(found, checkpoint_id=Checkpoints(run).latest().path / "tensors", no_dist=True)
    return max(float((10 * found[name] - one).norm() / one.norm()) for name, one in expected.items())
