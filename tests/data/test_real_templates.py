"""Every chat template that TRL installs gives the right tokens, or a refusal that names the row and the way out.

Each text in a conversation is a word of its own: in capitals if it must be trained, and in lower case if it must not.
"""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.data.test_tokens import trained
from tp.config.schema import Context
from tp.data.chat_template import open_thinking
from tp.data.config import TokenizerConfig
from tp.data.example import Example
from tp.data.source import Source
from tp.data.source_config import SourceConfig
from tp.data.thinking import after_thinking
from tp.data.tokens import ChatTokenizer
from tp.data.turns import read_tools, read_turns
from tp.envs.tools import read_calls
from tp.errors import InputError
from tp.extend.environment import Observation
from tp.inference.request import Response
from tp.inspection.light_tokenizer import LightTokenizer
from tp.rollout.conversation import TokenConversation

pytestmark = pytest.mark.slow

TEMPLATES = sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [{"name": "tide", "description": "The tide.", "parameters": PARAMETERS}]


def user(text):
    return {"role": "user", "content": text}


def reply(text, *ports, **more):
    calls = [{"id": f"call0000{port[-1]}", "name": "tide", "arguments": {"port": port}} for port in ports]
    return {"role": "assistant", "content": text, "tool_calls": calls, **more}


def result(text):
    return {"role": "tool", "content": text, "name": "tide", "tool_call_id": f"call0000{text[-1]}"}


CONVERSATIONS = {
    "one turn": [user("ask1"), reply("SAY1")],
    "system": [{"role": "system", "content": "rule1"}, user("ask1"), reply("SAY1")],
    "three turns": [user("ask1"), reply("SAY1"), user("ask2"), reply("SAY2"), user("ask3"), reply("SAY3")],
    "an untrained turn": [user("ask1"), reply("say1", loss=False), user("ask2"), reply("SAY2")],
    "inline reasoning": [user("ask1"), reply("<think>\nWHY1\n</think>\n\nSAY1")],
    "reasoning apart": [user("ask1"), reply("SAY1", thinking="WHY1")],
    "earlier reasoning": [user("ask1"), reply("SAY1", reasoning="WHY1"), user("ask2"), reply("SAY2", reasoning="WHY2")],
    "a last call": [user("ask1"), reply("", "PORT1")],
    "a call": [user("ask1"), reply("", "PORT1"), result("got1"), reply("SAY1")],
    "text and a call": [user("ask1"), reply("SAY1", "PORT1"), result("got1"), reply("SAY2")],
    "two calls": [user("ask1"), reply("", "PORT1", "PORT2"), result("got1"), result("got2"), reply("SAY1")],
    "two rounds": [user("ask1"), reply("", "PORT1"), result("got1"), reply("", "PORT2"), result("got2"), reply("SAY1")],
    "a reasoned call": [user("ask1"), reply("", "PORT1", reasoning="WHY1"), result("got1"), reply("SAY1")],
    "a call, then a turn": [
        user("ask1"),
        reply("", "PORT1"),
        result("got1"),
        reply("SAY1"),
        user("ask2"),
        reply("SAY2"),
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A token for each byte, and one for each of the templates' own markers."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    sources = "".join(file.read_text() for file in TEMPLATES)
    tokenizer.add_special_tokens(sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>|<\w+_of_\w+>|<\w+\|>|<\|\w+>", sources))))
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return folder


def outcomes(folder, template, *loader):
    """For each conversation, its whole text and its trained texts, or the refusal."""
    tokenizer = ChatTokenizer(
        TokenizerConfig(chat_template=str(template)), str(folder), Context(folder, folder), *loader
    )
    for name, messages in CONVERSATIONS.items():
        tools = read_tools(TOOLS, "tools") if "PORT" in json.dumps(messages) else None
        try:
            tokens = tokenizer.conversation(Example(read_turns(messages, "messages"), tools=tools, origin="a.jsonl:7"))
        except InputError as error:
            yield name, str(error), None
        else:
            yield name, tokenizer.decode(tokens.ids, keep_end=True), trained(tokenizer, tokens)


def faults(messages, text, replies):
    words = re.findall(r"(?:ask|say|rule|got|why|port)\d", json.dumps(messages), re.IGNORECASE)
    learned = "".join(replies)
    yield from (f"{word} stands {text.count(word)} times" for word in words if text.count(word) != 1)
    yield from (f"{word} is in {replies}" for word in words if word.islower() and word in learned)
    yield from (f"{word} is not in {replies}" for word in words if word.isupper() and word not in learned)
    if "The tide." in learned:
        yield "the tools' definitions are trained"


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda file: file.stem)
def test_the_right_tokens_or_a_refusal(folder, template):
    found = list(outcomes(folder, template))
    assert list(outcomes(folder, template, LightTokenizer)) == found  # so the login node sees what the job will
    for name, text, replies in found:
        if replies is None:
            assert re.match(r"a\.jsonl:7: the chat template (drops the .*chat_template|cannot render this: \S)", text)
            assert name not in ("one turn", "three turns", "an untrained turn"), text
        else:
            assert not list(faults(CONVERSATIONS[name], text, replies)), (name, text)


CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "PORT1"}}\n</tool_call><|im_end|>'


@pytest.mark.parametrize(
    ("template", "name", "expected"),
    [
        ("qwen3", "a call", [CALL, "<think>\n\n</think>\n\nSAY1<|im_end|>"]),
        ("qwen3", "reasoning apart", ["<think>\nWHY1\n</think>\n\nSAY1<|im_end|>"]),
        ("qwen3", "earlier reasoning", None),
        ("qwen3_5_think", "reasoning apart", ["WHY1\n</think>\n\nSAY1<|im_end|>"]),
        ("qwen2_5", "text and a call", [f"SAY1\n{CALL}", "SAY2<|im_end|>"]),
        ("llama3_1", "a call", ['{"name": "tide", "parameters": {"port": "PORT1"}}<|eot_id|>', "SAY1<|eot_id|>"]),
        ("llama3_1", "text and a call", None),
        ("smollm2", "reasoning apart", ["<think>\nWHY1\n</think>\n\nSAY1<|im_end|>"]),
        ("smollm2", "a call", None),
        ("deepseek_r1_distill", "inline reasoning", None),
    ],
)
def test_the_exact_tokens(folder, template, name, expected):
    found = {name: replies for name, _, replies in outcomes(folder, TEMPLATES[0].with_stem(template))}
    assert found[name] == expected


@pytest.fixture
def case(folder, cases, here):
    def tokenizer_and_rows(name, template, need):
        file = next(cases.glob(f"{template}.*"), TEMPLATES[0].with_stem(template))
        tokenizer = ChatTokenizer(TokenizerConfig(chat_template=str(file)), str(folder), here)
        return tokenizer, list(Source(SourceConfig(data_path=str(next(cases.glob(f"{name}.*")))), here, need))

    return tokenizer_and_rows


@pytest.mark.parametrize(
    ("name", "template", "need", "dropped"),
    [
        ("think_sft", "drops_think", "conversations", "reasoning"),
        ("think_dpo", "drops_think", "pairs", "reasoning"),
        ("reasoning_field", "drops_think", "conversations", "reasoning"),
        ("tool_call", "smollm2", "conversations", "tool call"),
    ],
)
def test_what_a_template_drops_is_refused(case, name, template, need, dropped):
    tokenizer, (row, *_) = case(name, template, need)
    with pytest.raises(InputError, match=rf"{name}\.jsonl:1: the chat template drops the {dropped} of message 2"):
        tokenizer.pair(row) if need == "pairs" else tokenizer.conversation(row)


def test_tools_that_are_in_the_text_are_written_once(case):
    tokenizer, (row,) = case("hermes", "qwen3", "conversations")
    text = tokenizer.decode(tokenizer.conversation(row).ids)
    assert [text.count(tag) for tag in ("<tools>", "<tool_call>", "<tool_response>")] == [1, 1, 1]


def test_a_plain_text_is_trained_whole(case):
    tokenizer, (row,) = case("plain_text", "qwen3", "conversations")
    tokens = tokenizer.conversation(row)
    assert tokenizer.decode(tokens.ids, keep_end=True) == "The tide turns twice a day.</s>"
    assert tokens.trained == [False] + [True] * (len(tokens.ids) - 1)


def test_a_rows_arguments_and_prefill_reach_the_prompt(case):
    tokenizer, rows = case("row_kwargs", "qwen3_5_think", "prompts")
    assert all(tokenizer.prompt_text(row).endswith("<think>\n\n</think>\n\n") for row in rows)
    assert tokenizer.opening(rows[0]) == ""
    assert tokenizer.opening(Example([user("Hi")])) == "<think>\n"
    begun = Example([user("Hi")], prefill="<think>\nFirst,")
    assert tokenizer.prompt_text(begun).endswith("assistant\n<think>\nFirst,")
    assert tokenizer.opening(begun) == begun.prefill
    tokenizer, (row,) = case("verl_prefill", "qwen2_5", "prompts")
    assert tokenizer.prompt_text(row).endswith("assistant\nLet me work it out.\n<think>")


@pytest.mark.parametrize("reward", ["math", "format"])
def test_a_reward_sees_the_thinking_that_the_template_opened(tp, folder, cases, reward):
    template = ("--model", folder, "--chat-template", cases / "opens_think.jinja")
    assert tp("score", cases / "open_think.jsonl", "--reward", reward, *template, "--json").json() == [1, 1, 0, 0]


def real(folder, template):
    config = TokenizerConfig(chat_template=str(TEMPLATES[0].with_stem(template)))
    return ChatTokenizer(config, str(folder), Context(folder, folder))


@pytest.mark.parametrize("template", ["gptoss", "gemma4", "glm4moe", "qwen3_6"])
def test_rewards_see_only_what_follows_each_familys_thinking(folder, template):
    tokenizer = real(folder, template)
    example = Example([user("ask1")], chat_template_kwargs={"enable_thinking": True})
    written = {
        "gptoss": "<|channel|>analysis<|message|>WHY1<|end|><|start|>assistant<|channel|>final<|message|>SAY1",
        "gemma4": "<|channel>thought\nWHY1\n<channel|>SAY1",
        "glm4moe": "\n<think>WHY1</think>\nSAY1",
        "qwen3_6": "WHY1\n</think>\n\nSAY1",
    }[template]
    text = tokenizer.opening(example) + written
    assert after_thinking(text).strip() == "SAY1"
    assert after_thinking(text[: text.index("WHY1") + 4]).strip() == ""


@pytest.mark.parametrize("template", ["glm4moe", "glm4_7", "qwen3_6"])
def test_a_call_is_read_as_the_template_writes_it(folder, template):
    found = {name: replies for name, _, replies in outcomes(folder, TEMPLATES[0].with_stem(template))}
    assert read_calls(found["a call"][0], TOOLS) == [{"name": "tide", "arguments": {"port": "PORT1"}}]


@pytest.mark.parametrize("template", ["gptoss", "gemma4", "mistral_medium_3_5", "olmo3_instruct", "deepseekv3"])
def test_where_tp_would_not_read_a_familys_calls_an_episode_asks_for_its_own_form(folder, template):
    tokenizer = real(folder, template)
    conversation = TokenConversation(tokenizer)
    asked = tokenizer.decode(conversation.ask(Observation([user("ask1")], tools=read_tools(TOOLS, "tools"))))
    assert "To use one, write <tool_call>" in asked
    text = '<tool_call>{"name": "tide", "arguments": {"port": "PORT1"}}</tool_call>'
    if template == "gptoss":
        text = f"<|channel|>analysis<|message|>WHY1<|end|><|start|>assistant<|channel|>final<|message|>{text}"
    elif open_thinking(asked):
        text = f"WHY1</think>{text}"
    ids = tokenizer.encode(text)
    action = conversation.reply(Response(ids, [0.0] * len(ids), text, truncated=False))
    assert action.tool_calls == [{"name": "tide", "arguments": {"port": "PORT1"}}]
    asked = tokenizer.decode(conversation.ask(Observation([result("got1")])))
    assert asked.index("PORT1") < asked.index("<tool_response>got1")
