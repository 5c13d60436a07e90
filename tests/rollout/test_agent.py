"""Real clients against an episode's endpoint. A script stands in for vLLM, where a test needs certain words."""

import json
import re
import sys
from textwrap import dedent, indent

import pytest

from tests.lab.test_manual import blocks
from tp import Task
from tp.config.schema import Context
from tp.envs.config import EnvironmentConfig

pytestmark = pytest.mark.slow
MANUAL, SMOL = blocks("agents.md", "python")[:2]
SUM = Task(prompt=[{"role": "user", "content": "2+3?"}], answer="5")
ADD = 'Let me see. <tool_call>{ "arguments":{"b":3,"a":2},   "name":"add" }</tool_call>'
PRELUDE = """
import os, time, openai
from concurrent.futures import ThreadPoolExecutor
client = openai.OpenAI(max_retries=0)
def user(text): return {"role": "user", "content": text}
def ask(*messages, **more): return client.chat.completions.create(model="m", messages=messages, **more)
def reply(*messages, **more): return ask(*messages, **more).choices[0].message
"""


@pytest.fixture
def play(sampler, tmp_path):
    from tp.inference.sampler import GroupRequest
    from tp.rollout.runner import EpisodeRequest, EpisodeRunner

    def run(source, tasks=(SUM,), options=None, **settings):
        if "def run(" not in source:
            source = f"{PRELUDE}def run(task):\n{indent(dedent(source), '    ')}"
        (tmp_path / "mine.py").write_text(source)
        config = EnvironmentConfig(name="agent", options=options or {"function": "mine.py:run"}, **settings)
        sampler.kept.clear()
        with EpisodeRunner(config, Context(tmp_path, tmp_path)) as runner:
            groups = [GroupRequest(i, [EpisodeRequest(task, i)]) for i, task in enumerate(tasks)]
            episodes = [episode for [episode] in sampler.submit(runner.work(sampler), groups).result()]
        return episodes if len(tasks) > 1 else episodes[0]

    return run


def shown(sampler, episode):
    """Each sequence, with its trained tokens in brackets."""
    assert episode.end == "outcome", episode.reason
    sequences = []
    for trace in episode.traces[0]:
        tokens = [sampler.tokenizer.decode([token], keep_end=True) for token in trace.ids]
        text = "".join(f"⟦{one}⟧" if trained else one for one, trained in zip(tokens, trace.sampled, strict=True))
        sequences.append(text.replace("⟧⟦", "").replace("<|im_start|>", "").replace("<|im_end|>", "¶"))
    return sequences


def test_the_manuals_agent_calls_a_tool_and_its_sequence_goes_on_as_sampled(play, sampler):
    sampler.say = lambda prompt: "It is 5." if "<tool_response>5" in prompt else ADD
    episode = play(MANUAL)
    [sequence] = shown(sampler, episode)
    assert re.findall("⟦(.*?)⟧", sequence) == [f"{ADD}¶", "It is 5.¶"]
    assert episode.rewards == [1]


@pytest.mark.parametrize("sampler", [20_000], indirect=True)
def test_smolagents_calls_its_tools(play, sampler):
    answer = '<tool_call>{"name": "final_answer", "arguments": {"answer": "5"}}</tool_call>'
    sampler.say = lambda prompt: answer if "Observation:\n5" in prompt else ADD
    episode = play(SMOL)
    assert re.findall("⟦(.*?)⟧", "".join(shown(sampler, episode))) == [f"{ADD}¶", f"{answer}¶"]
    assert episode.rewards == [1]


def test_branches_edits_and_new_conversations(play, sampler):
    sampler.say = lambda prompt: f" R{prompt.count('user')}"
    episode = play("""
        first = reply(user("a"))
        reply(user("a"), {"role": "assistant", "content": first.content.strip()}, user("b"))
        reply(user("a"), first, user("c"))
        reply(user("a"), {"role": "assistant", "content": "edited"}, user("d"))
        return 1
    """)
    assert shown(sampler, episode) == [
        "user\na¶\nassistant\n⟦ R1¶⟧\nuser\nb¶\nassistant\n⟦ R2¶⟧",
        "user\na¶\nassistant\n R1¶\nuser\nc¶\nassistant\n⟦ R2¶⟧",
        "user\na¶\nassistant\nedited¶\nuser\nd¶\nassistant\n⟦ R2¶⟧",
    ]


def test_sampled_ids_are_not_tokenised_again(play, sampler):
    """The reply spells a special token out, letter by letter. The tokenizer would make one id of that."""
    from tp.inference.request import Response

    spelled = [token for letter in "<|im_start|>" for token in sampler.tokenizer.encode(letter)] + [2]
    sampler._respond = lambda request: Response(spelled, [-1.0] * 13, "<|im_start|>", False)
    episode = play("first = reply(user('a'))\nfor next in 'bc': reply(user('a'), first, user(next))\nreturn 1")
    one, other = (list(trace.ids) for trace in episode.traces[0])
    assert one[20:33] == other[20:33] == spelled


def test_streams_several_choices_and_calls_at_once(play, sampler):
    sampler.say = lambda prompt: ADD if "tools" in prompt else "Hello"
    episode = play(
        """
        tools = [{"type": "function", "function": {"name": "add"}}]
        more = {"tools": tools, "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(model="m", messages=[user("a")], **more) as stream:
            whole = stream.get_final_completion()
        [choice] = whole.choices
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see."), choice
        assert choice.message.tool_calls[0].function.arguments == '{"b": 3, "a": 2}'
        assert whole.usage.completion_tokens == 80, whole.usage
        assert reply(user("a"), tools=tools, tool_choice="none").tool_calls is None
        [cut] = ask(user([{"type": "text", "text": "a"}]), max_tokens=2).choices
        assert (cut.finish_reason, cut.message.content) == ("length", "He")
        assert [one.message.content for one in ask(user("a"), n=3).choices] == ["Hello"] * 3
        assert [one.content for one in ThreadPoolExecutor(8).map(reply, map(user, "stuvwxyz"))] == ["Hello"] * 8
        return len(client.models.list().data)
    """.replace("== 80", f"== {len(ADD) + 1}")
    )
    assert (episode.reason, episode.rewards, len(episode.turns)) == ("", [1], 14)
    assert sampler.most >= 3


def test_each_episode_has_its_own_key_and_bad_calls_are_refused(play):
    source = """
        def status(call):
            try: call()
            except openai.APIStatusError as error: return error.status_code
        wrong = openai.OpenAI(api_key="another", max_retries=0)
        assert status(lambda: wrong.chat.completions.create(model="m", messages=[user("a")])) == 401
        assert status(lambda: client.responses.create(model="m", input="a")) == 404
        assert status(lambda: ask(user("a"), response_format={"type": "json_object"})) == 400
        assert status(lambda: ask(user([{"type": "image_url", "image_url": {"url": "a.png"}}]))) == 400
        assert status(lambda: ask(user("a"), {"role": "assistant", "content": "b"})) == 400
        reply(user("a"))
        import tp
        return tp.Outcome(1, reason=f"{client.base_url} {client.api_key}")
    """
    first, second = (episode.reason.split() for episode in play(source, [SUM, SUM]))
    assert first[0].startswith("http://127.0.0.1:")
    assert first[1] != second[1]


def test_an_agent_that_fails_costs_only_its_own_episode(play):
    endings = {
        "1": ("outcome", ""),
        "1 / 0": ("error", "ZeroDivisionError: division by zero (mine.py:"),
        "os._exit(3)": ("error", "the agent exited with status 3"),
        "os.kill(os.getpid(), 9)": ("error", "the agent was killed by signal 9"),
        "time.sleep(600)": ("error", "step_timeout_seconds"),
        "'five'": ("error", "return its reward"),
        "[reply(user('a')) for _ in range(9)]": ("turns", "max_turns"),
        "reply(user('a' * 3000))": ("tokens", "leave no room"),
        "never": ("error", "ended without a call"),
    }
    source = (
        "if task.answer == 'never': return 1\nreply(user('a'))\nreturn eval(compile(task.answer, __file__, 'eval'))"
    )
    episodes = play(source, [Task(answer=code) for code in endings], step_timeout_seconds=15, max_turns=3)
    for episode, (end, words) in zip(episodes, endings.values(), strict=True):
        assert episode.end == end and words in episode.reason, episode.reason


def test_a_command_reads_the_task_and_prints_its_reward(play):
    program = """
    import json, os, sys, urllib.request
    task = json.load(sys.stdin)
    assert "PYTHONPATH" not in os.environ
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    body = json.dumps({"messages": [{"role": "user", "content": "a"}]}).encode()
    urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
    print(task["answer"]) if task["answer"] else sys.exit("no answer")
    # def run(
    """
    tasks = [Task(answer=last) for last in (json.dumps({"reward": 0.5, "metrics": {"steps": 2}}), "42", "")]
    paid, unpaid, failed = play(dedent(program), tasks, {"command": f"{sys.executable} mine.py"})
    assert (paid.rewards, paid.metrics) == ([0.5], {"steps": 2})
    assert (unpaid.rewards, unpaid.reason) == ([0], "the agent gave no reward")
    assert failed.reason == "the agent exited with status 1: no answer"
