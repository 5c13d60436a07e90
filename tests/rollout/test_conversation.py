"""Only sampled ids are trained, and each follows exactly the ids that it was sampled from."""

import pytest

from tp import Observation
from tp.extend.environment_results import checked
from tp.inference.request import Response
from tp.rollout.conversation import TokenConversation

pytestmark = pytest.mark.slow
ASK = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
) + ASK
WITH_TOOLS = (
    "{% for t in tools or [] %}TOOL {{ t.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
) + ASK
TOOLS = [{"type": "function", "function": {"name": "clock"}}]


def talk(tokenizer, *turns):
    """Each turn is an observation and the ids of its reply."""
    conversation, pairs = TokenConversation(tokenizer), []
    for observation, ids in turns:
        pairs.append((conversation.ask(checked(observation)), ids))
        conversation.reply(Response(ids, [-i / 128 for i in ids], tokenizer.decode(ids), ids[-1] != 2))
    trained = [(trace, i) for trace in conversation.traces for i, flag in enumerate(trace.sampled) if flag]
    assert [[*trace.ids[: i + 1]] for trace, i in trained] == [
        [*prompt, *ids[: i + 1]] for prompt, ids in pairs for i in range(len(ids))
    ]
    assert [p for trace in conversation.traces for p in trace.logprobs] == [-t.ids[i] / 128 for t, i in trained]
    return [tokenizer.decode(trace.ids, keep_end=True) for trace in conversation.traces]


def chatml(*turns):
    return "\n".join(f"<|im_start|>{role}\n{text}<|im_end|>" for role, text in turns)


def test_ids_that_the_tokenizer_would_not_give_stay_in_one_sequence(chat_tokenizer):
    tokenizer = chat_tokenizer()
    spelled = [i for letter in "<|im_start|>" for i in tokenizer.encode(letter)]
    assert spelled != tokenizer.encode("<|im_start|>")
    beyond_the_tokenizer = 106
    texts = talk(tokenizer, (Observation("a"), [*spelled, beyond_the_tokenizer, 2]), (Observation("b"), [3, 2]))
    assert texts == [chatml(("user", "a"), ("assistant", "<|im_start|>"), ("user", "b"), ("assistant", "0"))]


def test_the_template_closes_a_cut_reply_and_that_token_is_not_trained(chat_tokenizer):
    texts = talk(chat_tokenizer(), (Observation("a"), [3, 4]), (Observation("b"), [5, 2]))
    assert texts == [chatml(("user", "a"), ("assistant", "01"), ("user", "b"), ("assistant", "2"))]


def test_a_template_that_drops_thinking_starts_a_new_sequence(chat_tokenizer):
    tokenizer = chat_tokenizer(FORGETFUL)
    replies = [[*tokenizer.encode(text), 2] for text in ("<think>hm</think>x", "y", "z")]
    assert talk(tokenizer, *zip(map(Observation, "abc"), replies, strict=True)) == [
        chatml(("user", "a"), ("assistant", "<think>hm</think>x")),
        chatml(*zip(["user", "assistant"] * 3, "axbycz", strict=True)),
    ]


def test_a_fresh_observation_starts_a_new_conversation(chat_tokenizer):
    texts = talk(chat_tokenizer(), (Observation("a"), [3, 2]), (Observation("b", fresh=True), [4, 2]))
    assert texts == [chatml(("user", "a"), ("assistant", "0")), chatml(("user", "b"), ("assistant", "1"))]


def test_tools_go_through_the_template_or_else_into_the_system_prompt(chat_tokenizer):
    first = Observation([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a"}], tools=TOOLS)
    turns = (first, [3, 2]), (Observation([{"role": "tool", "content": "noon"}]), [4, 2])
    [text] = talk(chat_tokenizer(WITH_TOOLS), *turns)
    assert text.startswith("TOOL clock\n<|im_start|>system\nBe brief.<") and "<|im_start|>tool\nnoon" in text
    [text] = talk(chat_tokenizer(), *turns)
    assert text.startswith('<|im_start|>system\nBe brief.\n\nYou can use these tools:\n{"name": "clock"}')
    assert "<|im_start|>user\n<tool_response>noon</tool_response>" in text


def test_an_environment_gets_the_thinking_that_the_template_opened(chat_tokenizer, cases):
    tokenizer = chat_tokenizer((cases / "opens_think.jinja").read_text())
    conversation = TokenConversation(tokenizer)
    conversation.ask(checked(Observation("a")))
    ids = [*tokenizer.encode("hm</think>x"), 2]
    action = conversation.reply(Response(ids, [-1.0] * len(ids), tokenizer.decode(ids), False))
    assert action.text == "<think>\nhm</think>x"
