"""What is public stays. A name may be added here, once docs/api.md has it; none may be taken away."""

import ast
import inspect
import re
import shlex
from pathlib import Path
from statistics import fmean, median

import pytest

import tp as api
from tests.support.jobs import grpo_config, make_job
from tp.extend.registry import KINDS
from tp.runs.metrics import read_metrics, read_samples

DOCS = Path(__file__).parents[2] / "docs"
# Each name, with its members. Those in brackets are a callable's first parameters, in order.
LIGHT = {
    "train": "(config,profile,name,init_from,time,partition,account)",
    "get_algorithm_config": "(method)",
    "open_run": "(run)",
    "InputError": "",
    "JobError": "",
    "hookimpl": "",
    "check_plugin": "(module,options,extra)",
    "Section": "check(self,context) fetch(self,context)",
    "setting": "(default,description,also,often)",
    "Finding": "(key,message,warning)",
    "Context": "locate(self,path) devices",
    "Recipe": "name aliases summary runs_on schema run version objective maximize flags framework framework_versions "
    "usual per_node folder files from_folder(folder)",
    "Job": "config context dir rank local_rank world_size device log(self,step,metrics) "
    "log_samples(self,step,samples) plan_steps(self,total) beat",
    "MethodConfig": "requirements(self)",
    "Requirements": "loop samples together reference head models",
    "ModelSpec": "(name,head,learning_rate)",
    "LoopConfig": "max_num_steps max_num_epochs seed",
    "BatchedPolicyConfig": "train_global_batch_size max_total_sequence_length",
    "DataConfig": "need",
    "CheckpointingConfig": "",
    "NamesModel": "model_name model_revision",
    "RLConfig": "policy loss_fn data environment rewards scoring checkpointing needs_rewards extras models(self)",
    "RLLoopConfig": "num_prompts_per_step num_generations_per_prompt curriculum",
    "PolicyLossConfig": "function entropy_coef kl(self,logprobs,reference)",
    "CodeConfig": "name options folder built_in load(self,context)",
    "Curriculum": "choose(self,key,example) observe(self,key,example,results) weigh(self,key,example) metrics(self)",
    "GRPOConfig": "grpo policy rewards",
    "Example": "messages prompt answer chosen rejected tools extra origin prefill chat_template_kwargs is_plain_text",
    "DataLayout": "name columns convert",
    "Reward": "name function summary options group timeout_seconds",
    "Completion": "(text,prompt,answer,extra,tokens,truncated)",
    "Environment": "name factory summary options arguments players needs_data",
    "Env": "reset step",
    "Task": "seed players prompt answer extra",
    "Observation": "(messages) seat tools fresh actions reward invalid",
    "Action": "(text) tool_calls truncated",
    "Outcome": "(reward) invalid reason metrics",
    "Logger": "name summary writer options requires",
    "LoggedRun": "",
    "Cooker": "name function",
    "TaskEncoder": "name function",
    "Conversation": "(messages)",
    "Encoded": "(ids)",
    "report": "init log(metrics,step) finish",
}
HEAVY = {
    "Sample": "(ids,trained,extras) targets",
    "ValueBatch": "values sum mean spread",
    "Loss": "(function,per)",
    "Batch": "logprobs entropy candidate_logprobs sum mean spread statistic(self,values,function) __getitem__",
    "run_rl": "(job,step,validate)",
    "Group": "example task prompt_tokens trajectories weights",
    "Trajectory": "text tokens length reward parts truncated trained extras candidates samples",
    "RLTraining": "logprobs(self,trajectories,model) values(self,trajectories,model) top_k(self,trajectories,k,model) "
    "update_policy(self,trajectories,epochs,advantage,loss_fn) update(self,trajectories,loss,model,epochs) "
    "evaluate(self,trajectories,loss,model) gather(self,items) moments(self,values) whiten(self,values)",
    "Training": "(job,loop,reference) run(self,size,encode,step,validate)",
    "run_grpo": "(job,estimator)",
    "GenericSFT": "encode pack",
}


def test_the_names_are_these_and_are_typed_and_documented():
    assert sorted(api.__all__) == sorted(LIGHT | HEAVY)
    stub = ast.parse(Path(api.__file__).with_suffix(".pyi").read_text())
    typed = {name.asname: line.module for line in stub.body if isinstance(line, ast.ImportFrom) for name in line.names}
    assert typed == api._PUBLIC | {"report": "tp"}
    documented = set(re.findall(r"`(\w+)", (DOCS / "api.md").read_text()))
    assert {*api.__all__, *(f"tp_{kind}" for kind in KINDS)} - documented == set()


@pytest.mark.parametrize("names", [LIGHT, pytest.param(HEAVY, marks=pytest.mark.slow)], ids=["light", "heavy"])
def test_their_members_stay(names):
    for name, members in names.items():
        thing = getattr(api, name)
        fields = {*getattr(thing, "__dataclass_fields__", ()), *getattr(thing, "model_fields", ())}
        for member, _, parameters in (one.rstrip(")").partition("(") for one in members.split()):
            assert not member or member in fields or hasattr(thing, member), (name, member)
            if wanted := parameters and parameters.split(","):
                found = list(inspect.signature(getattr(thing, member) if member else thing).parameters)
                assert found[: len(wanted)] == wanted, (name, member)


@pytest.mark.parametrize("method", ["grpo", "ppo", "distillation"])
def test_a_built_in_rl_method_uses_only_what_is_public(method):
    members = {name: {one.partition("(")[0] for one in listed.split()} for name, listed in (LIGHT | HEAVY).items()}
    usual_names = {
        "tp": set(api.__all__),
        "training": members["RLTraining"] | {"config", "step", "state"},
        "trajectory": members["Trajectory"],
        "group": members["Group"],
        "batch": members["Batch"] | members["ValueBatch"],
        "job": members["Job"],
    }
    files = list((Path(api.__file__).parent / "methods" / method).glob("*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    of_tp = {name for name in imported if name.split(".")[0] == "tp" and not name.startswith(f"tp.methods.{method}.")}
    assert of_tp == {"tp"}
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        assert not node.attr.startswith("_"), ast.unparse(node)
        assert node.attr in usual_names.get(ast.unparse(node.value), [node.attr]), ast.unparse(node)


@pytest.mark.parametrize("page", ["plugins.md", "custom.md"])
def test_the_manuals_commands_work(tp, lab, page):
    lines = "".join(re.findall(r"^```sh\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)).splitlines()
    assert lines and [line for line in lines if tp(*shlex.split(line)[1:]).code] == []


def run_with_the_manuals_estimator(folder, config):
    scope = {}
    section = (DOCS / "api.md").read_text().partition("### On tp's GRPO")[2]
    exec(re.search("```python\n(.*?)```", section, re.S)[1], scope)
    scope["run"](make_job("grpo", folder, config))


@pytest.mark.slow
def test_a_plugins_estimator_gives_grpo_its_advantages(ranks, tiny_model, tmp_path):
    changes = {"grpo": {"max_num_steps": 1, "num_prompts_per_step": 1, "val_at_end": False}}
    changes["loss_fn"] = {"token_level_loss": False, "reference_policy_kl_penalty": 0}
    ranks(1, run_with_the_manuals_estimator, tmp_path / "run", grpo_config(tmp_path, tiny_model, **changes))
    rewards = [sample["reward"] for sample in read_samples(tmp_path / "run", 1)]
    # Every ratio is 1 in the first step. tp's own advantages sum to 0, and so would its loss.
    expected = median(rewards) - fmean(rewards)
    assert len(rewards) == 4 and abs(expected) > 1e-3
    assert read_metrics(tmp_path / "run")[0]["train/loss"] == pytest.approx(expected, abs=1e-4)
