import inspect
import re

import pytest
import tp_reasoning_gym
from reasoning_gym.factory import DATASETS
from tp_reasoning_gym.problem import BY_EVAL, BY_SYMPY, Problem

import tp


def posed(name, seed=3, partial_credit=True, pattern=None, **config):
    problem = Problem(name, config, None, pattern, partial_credit)
    return problem, problem.reset(tp.Task(seed=seed)).messages[0]["content"]


def test_every_task_is_registered():
    names = {environment.name for environment in tp_reasoning_gym.tp_environments()}
    assert names == {f"reasoning-gym/{name}" for name in DATASETS.keys() - {"composite"}}
    assert len(names) > 100


def test_a_seed_gives_one_problem_and_the_config_shapes_it():
    assert posed("chain_sum")[1] == posed("chain_sum")[1] != posed("chain_sum", seed=4)[1]
    assert re.search(r": \d [+-] \d =", posed("chain_sum", max_terms=2, max_digits=1)[1])


@pytest.mark.parametrize("name", ["chain_sum", "leg_counting", "spell_backward", *BY_EVAL, *BY_SYMPY])
def test_the_tasks_own_answer_earns_1(name):
    problem, _ = posed(name)
    answer = problem._entry["answer"]
    assert problem.step(tp.Action(f"<think><answer>no</answer></think>So <answer>{answer}</answer>")).reward == 1
    assert problem.step(tp.Action(answer)).reward == 1
    assert problem.step(tp.Action("<answer>?</answer>")).reward < 0.1


def test_a_pattern_picks_the_answer_out():
    problem, _ = posed("leg_counting", pattern=r"\d+")
    answer = problem._entry["answer"]
    assert [problem.step(tp.Action(text)).reward for text in (f"1 + 1 = {answer}.", f"{answer} or 1")] == [1, 0]


def test_partial_credit():
    for partial_credit, expected in ((True, True), (False, False)):
        problem, _ = posed("leg_counting", partial_credit=partial_credit)
        assert (problem.step(tp.Action(f"It is {problem._entry['answer']}.")).reward > 0) == expected


@pytest.mark.parametrize("name", [*BY_EVAL, *BY_SYMPY])
def test_an_answer_that_is_a_program_is_not_run(name, tmp_path):
    problem, _ = posed(name)
    assert problem.step(tp.Action(f"<answer>open({str(tmp_path / 'made')!r}, 'w')</answer>")).reward == 0
    assert not (tmp_path / "made").exists()


def test_those_are_all_the_scorers_that_evaluate():
    evaluating = {
        name
        for name, (dataset, _) in DATASETS.items()
        if re.search(r"\b(eval|exec|sympify|parse_expr)\((answer|predicted)", inspect.getsource(dataset))
    }
    assert evaluating == {*BY_EVAL, *BY_SYMPY}
