"""Which tokens a conversation becomes, and which of them are trained. transformers' own rendering is the oracle."""

from itertools import groupby

import pytest

from tests.fixtures.models import CHAT_TEMPLATE, VOCAB, save_tokenizer
from tp.config.schema import Context
from tp.data.config import TokenizerConfig
from tp.data.example import Example
from tp.data.tokens import ChatTokenizer
from tp.errors import InputError

pytestmark = pytest.mark.slow  # for importing transformers

# Like Qwen3's: only the last turn keeps its thinking, and gets an empty block if it has none.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last and '</think>' not in m.content %}<think></think>{% endif %}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.arguments | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def talk(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


def load(folder, template=None, **arguments):
    config = TokenizerConfig(chat_template=template, chat_template_kwargs=arguments)
    return ChatTokenizer(config, str(folder), Context(folder, folder))


def reference(folder, **changes):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, **changes)


def trained(tokenizer, tokens):
    runs = groupby(zip(tokens.trained, tokens.ids, strict=True), key=lambda pair: pair[0])
    return [tokenizer.decode([token for _, token in run], keep_end=True) for flag, run in runs if flag]


def test_the_end_token_is_trained_although_it_is_the_pad_token(folder):
    tokenizer, example = load(folder), Example(talk("a", "a", "assistant", "b"))
    assert tokenizer.end_ids == [reference(folder).pad_token_id]
    assert trained(tokenizer, tokenizer.conversation(example)) == ["a<|im_end|>", "b<|im_end|>"]
    assert trained(tokenizer, tokenizer.conversation(example, last_only=True)) == ["b<|im_end|>"]


def test_the_prompt_is_what_precedes_the_last_reply(folder):
    tokenizer, example = load(folder), Example(talk("a", "b", "c", "d"))
    tokens = tokenizer.conversation(example, last_only=True)
    assert tokenizer.prompt(example) == tokens.ids[: tokens.trained.index(True)]


def test_exactly_one_start_token(folder, tmp_path):
    from tokenizers.processors import TemplateProcessing

    adding = reference(folder, bos_token="<|endoftext|>")
    adding.backend_tokenizer.post_processor = TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    adding.save_pretrained(tmp_path)
    assert reference(tmp_path)("a").input_ids[0] == 0
    tokenizer, example = load(tmp_path, "{{ bos_token }}" + CHAT_TEMPLATE), Example(talk("a", "b"))
    for ids in (tokenizer.prompt(example), tokenizer.conversation(example).ids):
        assert ids[0] == 0 and ids.count(0) == 1


@pytest.mark.parametrize(
    ("last", "arguments", "expected"),
    [
        ("<think>y</think>d", {}, "<think>y</think>d"),
        ("d", {}, "<think></think>d"),
        ("d", {"enable_thinking": False}, "d"),
        ("<think>y</think>d", {"enable_thinking": False}, "y</think>d"),
    ],
)
def test_a_template_that_drops_earlier_thinking(folder, last, arguments, expected):
    tokenizer, messages = load(folder, THINKING, **arguments), talk("a", "<think>x</think>b", "c", last)
    with pytest.raises(InputError, match=r"drops the reasoning of message 2 .*only_unmask_final.*drop_reasoning"):
        tokenizer.conversation(Example(messages))
    tokens = tokenizer.conversation(Example(messages), last_only=True)
    assert tokens.ids == reference(folder).apply_chat_template(messages, chat_template=THINKING, return_dict=False)
    assert trained(tokenizer, tokens) == [expected + "<|im_end|>"]


def test_tool_calls_are_trained_and_their_results_are_not(folder):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    messages = [*talk("q"), call, {"role": "tool", "content": "2"}, *talk("r", "s", "t")]
    tokenizer = load(folder, THINKING)
    assert trained(tokenizer, tokenizer.conversation(Example(messages))) == [
        '<call>{"a": 1}</call><|im_end|>',
        "s<|im_end|>",
    ]


def test_an_empty_reply_trains_its_end_and_a_weight_of_zero_nothing(folder):
    tokenizer, messages = load(folder), talk("a", "", "c", "d", "e", "f")
    messages[3]["weight"] = 0
    assert trained(tokenizer, tokenizer.conversation(Example(messages))) == ["<|im_end|>", "f<|im_end|>"]


def test_a_template_without_an_end_token_gets_one(folder):
    tokenizer = load(folder, "{% for m in messages %}{{ m.content }}{{ ' A:' if m.role == 'user' }}{% endfor %}")
    assert trained(tokenizer, tokenizer.conversation(Example(talk("a", "b", "c", "d")))) == ["b", "d<|im_end|>"]


def test_a_base_model_stops_at_the_templates_end_of_turn(folder, tmp_path):
    reference(folder, eos_token="<|endoftext|>").save_pretrained(tmp_path)
    tokenizer = load(tmp_path)
    assert tokenizer.end_ids == [0, 2]
    assert trained(tokenizer, tokenizer.conversation(Example(talk("a", "b")))) == ["b<|im_end|>"]


def test_a_pair_trains_only_its_responses(folder):
    tokenizer = load(folder)
    example = Example(talk("a", "b", "c"), chosen=talk("", "good")[1:], rejected=talk("", "bad")[1:])
    assert [trained(tokenizer, side) for side in tokenizer.pair(example)] == [["good<|im_end|>"], ["bad<|im_end|>"]]


def test_ids_beyond_the_tokenizer_have_no_text(folder):
    tokenizer = load(folder)
    assert len(reference(folder)) <= VOCAB - 1
    assert tokenizer.decode([*tokenizer.encode("a ."), VOCAB - 1, 2**40, *tokenizer.encode("b"), 2]) == "a .b"
    assert tokenizer.decode([]) == ""


def test_a_model_without_a_template_needs_one(folder, tmp_path):
    save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    context = Context(tmp_path, tmp_path)
    assert [finding.key for finding in TokenizerConfig().check_model(".", context)] == ["tokenizer.chat_template"]
    assert not list(TokenizerConfig().check_model(str(folder), context))
    with pytest.raises(InputError, match="has no chat template"):
        load(tmp_path)
    tokenizer = load(tmp_path, "plain")
    assert tokenizer.decode(tokenizer.conversation(Example(talk("1+1=", "2"))).ids, keep_end=True) == "1+1=2<|im_end|>"


def test_a_templates_refusal_names_the_row(folder):
    tokenizer = load(folder, "{{ raise_exception('too long') if messages | length > 2 }}" + CHAT_TEMPLATE)
    with pytest.raises(InputError, match=r"a\.jsonl:7: .*too long"):
        tokenizer.prompt(Example(talk("a", "b", "c"), origin="a.jsonl:7"))


@pytest.mark.parametrize("template", ["{% for m in messages %}", "gone.jinja"])
def test_a_broken_template_is_found_at_validation(here, template):
    assert [finding.key for finding in TokenizerConfig(chat_template=template).check(here)] == ["chat_template"]
