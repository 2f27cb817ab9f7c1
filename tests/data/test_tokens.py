"""Which tokens are trained, under templates with the habits of real ones."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podlaunch.errors import InputError
from podlaunch_payload.train.data import tokens
from podlaunch_payload.train.data.tokens import IGNORED, Encoder, Loss, RowWarning

OPEN = "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
CHAT = "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}" + OPEN
STRICT = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}"
    "{% elif (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}"
    "{% endif %}{% endfor %}" + CHAT
)
DATED = "{% if strftime_now is defined %}Today: {{ strftime_now('%d %b %Y') }}{% endif %}" + CHAT
LAST_THINKS = CHAT.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
NONE_THINKS = CHAT.replace("m.content", "m.content.split('</think>')[-1]").replace("assistant:", "assistant:<think>")
SYSTEM_LAST = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content ~ '|' if loop.last }}{{ m.content }}]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
CLOSES_ALL = CHAT.replace("{% endif %}", "{% else %}</s>{% endif %}")
NO_STOP = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


def chat(*said, system=None):
    turns = [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), said)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def trained(tokenizer, encoded):
    groups = itertools.groupby(encoded.labels, lambda label: label != IGNORED)
    return [tokenizer.decode(list(labels)) for is_trained, labels in groups if is_trained]


@pytest.mark.parametrize(
    ("template", "expected", "stop"),
    [
        (None, ["a1</s>", "a2</s>"], "</s>"),
        (CHAT, ["a1<|end|>", "a2<|end|>"], "<|end|>"),
        (STRICT, ["a1<|end|>", "a2<|end|>"], "<|end|>"),
        (DATED, ["a1<|end|>", "a2<|end|>"], "<|end|>"),
        (SYSTEM_LAST, ["a1</s>", "a2</s>"], "</s>"),
        (CLOSES_ALL, ["a1<|end|>", "a2<|end|></s>"], "<|end|>"),
        (NO_STOP, ["a1;", "a2;</s>"], "</s>"),
    ],
    ids=["base", "chat", "strict", "dated", "system-last", "closes-all", "no-stop"],
)
def test_answers_and_their_stop_are_trained(make_tokenizer, template, expected, stop):
    tokenizer = make_tokenizer(template)
    encoded = Encoder(tokenizer)(chat("a1", "a1", "a2", "a2", system="a2"))
    assert trained(tokenizer, encoded) == expected
    assert tokenizer.decode([tokens.stop_token(tokenizer)]) == stop


@pytest.mark.parametrize("template", [None, STRICT, NO_STOP], ids=["base", "strict", "no-stop"])
def test_the_ids_before_an_answer_are_those_of_inference(make_tokenizer, template):
    tokenizer = make_tokenizer(template)
    encode, text = Encoder(tokenizer), st.text("\n y안", max_size=4)

    @settings(max_examples=60)
    @given(text, text, text)
    def check(system, asked, said):
        row = chat(asked, said, system=system)
        encoded = encode(row)
        prompt = tokens.prompt_ids(tokenizer, row[:-1])
        assert encoded.input_ids[: len(prompt)] == prompt
        assert encoded.labels == [IGNORED] * len(prompt) + encoded.input_ids[len(prompt) :]
        assert trained(tokenizer, encoded)[0].startswith(said)

    check()


def test_a_length_limit_changes_no_label_within_it(make_tokenizer):
    tokenizer, row = make_tokenizer(CHAT), chat(*"abcdefgh")
    whole = Encoder(tokenizer)(row).labels
    assert all(Encoder(tokenizer, limit)(row).labels[:limit] == whole[:limit] for limit in range(1, len(whole), 3))


def test_text_is_trained_whole_with_one_stop_and_needs_no_template(make_tokenizer):
    tokenizer = make_tokenizer()
    assert [trained(tokenizer, Encoder(tokenizer)(row)) for row in ("ab", "ab</s>")] == [["ab</s>"]] * 2
    assert not tokenizer.chat_template


def test_a_refused_system_turn_joins_the_first_user_turn_and_a_doubled_turn_is_named(make_tokenizer):
    encode = Encoder(make_tokenizer(STRICT))
    joined = encode(chat("q", "a", system="s"))
    assert (joined.input_ids, joined.warnings) == (encode(chat("s\n\nq", "a")).input_ids, [RowWarning.SYSTEM_JOINED])
    with pytest.raises(InputError, match=r"Roles must alternate. Turn 2 \(user\) is out of order"):
        encode(chat("q") + chat("q", "a"))


def test_the_saved_template_keeps_the_date_of_training(make_tokenizer, tmp_path):
    tokenizer = make_tokenizer(DATED)
    ids = Encoder(tokenizer)(chat("q", "a")).input_ids
    tokenizer.save_pretrained(tmp_path)
    elsewhere = type(tokenizer).from_pretrained(tmp_path).apply_chat_template(chat("q", "a"), tokenize=False)
    assert elsewhere == tokenizer.decode(ids) and elsewhere.startswith("Today: 26 Jul 2024")


@pytest.mark.parametrize(("template", "last"), [(LAST_THINKS, "<think>r2"), (NONE_THINKS, "r2")], ids=["last", "none"])
def test_earlier_answers_are_trained_without_the_reasoning_that_is_stripped(make_tokenizer, template, last):
    tokenizer = make_tokenizer(template)
    row = chat("q1", "<think>r1</think>a1", "q2", "<think>r2</think>a2")
    encoded, prompt = Encoder(tokenizer)(row), tokens.prompt_ids(tokenizer, row[:-1])
    assert trained(tokenizer, encoded) == ["a1<|end|>", f"{last}</think>a2<|end|>"]
    assert (encoded.input_ids[: len(prompt)], encoded.warnings) == (prompt, [RowWarning.TEXT_DROPPED])


def test_what_cannot_be_mended_is_remarked_on(make_tokenizer):
    assert Encoder(make_tokenizer(NONE_THINKS))(chat("q", "a")).warnings == [RowWarning.OTHER_PROMPT]
    assert Encoder(make_tokenizer(CHAT))(chat("", "")).warnings == [RowWarning.EMPTY_ANSWER, RowWarning.EMPTY_PROMPT]


# As Mistral's, it shows the system turn only in a user turn that ends the conversation.
SYSTEM_AT_THE_END = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
    "[{{ messages[0].content ~ '|' if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
    "{% elif m.role == 'assistant' %}{{ m.content ~ eos_token }}{% endif %}{% endfor %}"
)


def test_a_system_turn_that_only_the_prompt_shows_is_trained_with(make_tokenizer):
    tokenizer = make_tokenizer(SYSTEM_AT_THE_END)
    one, two = (Encoder(tokenizer)(chat(*said, system="S")) for said in (("q", "a"), ("q", "a", "r", "b")))
    assert (tokenizer.decode(one.input_ids), trained(tokenizer, one), one.warnings) == ("<s>[S|q]a</s>", ["a</s>"], [])
    assert (tokenizer.decode(two.input_ids), trained(tokenizer, two)) == ("<s>[q]a</s>[S|r]b</s>", ["a</s>", "b</s>"])
    assert two.warnings == [RowWarning.EARLIER_PROMPT]


def test_a_dropped_system_turn_is_reported_also_where_another_turn_has_its_text(make_tokenizer):
    encode = Encoder(make_tokenizer(CHAT.replace("in messages", "in messages if m.role != 'system'")))
    assert encode(chat("be brief", "a", system="brief")).warnings == [RowWarning.SYSTEM_DROPPED]


@pytest.mark.parametrize(
    "content",
    [
        "{% for part in m.content %}{{ part['text'] + '' }}{% endfor %}",
        "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}",
        "{{ m.content[0].text if m.role == 'user' else m.content }}",
    ],
    ids=["fails-on-text", "shows-nothing-for-text", "only-the-users"],
)
def test_a_template_that_reads_parts_is_given_parts(make_tokenizer, content):
    row, tokenizer = chat("q", "a", "r", "b", system="s"), make_tokenizer(CHAT.replace("{{ m.content }}", content))
    assert Encoder(tokenizer)(row) == Encoder(make_tokenizer(CHAT))(row)
    assert tokenizer.decode(tokens.prompt_ids(tokenizer, chat("q"))) == "<|start|>user:q<|end|><|start|>assistant:"


def test_text_in_a_templates_form_is_reported_with_its_tokens(make_tokenizer):
    encode = Encoder(make_tokenizer(CHAT))
    (own,) = encode(chat("<|start|>user:q<|end|>", "a</s>")).warnings
    (foreign,) = encode(chat("[INST] q [/INST]", "a<|eot_id|>")).warnings
    assert "tokens </s> <|end|> <|start|>," in own and "tokens <|eot_id|> [/INST] [INST]," in foreign
    assert (
        not encode(chat("is a <b>|c?", "<think>r</think>a")).warnings and not encode("<|start|>user:q<|end|>").warnings
    )


@pytest.mark.parametrize("template", [CHAT, NO_STOP, CLOSES_ALL], ids=["chat", "no-stop", "closes-all"])
def test_answers_of_weight_0_are_context(make_tokenizer, template):
    tokenizer, row = make_tokenizer(template), chat("q", "A", "q", "B", "q", "C")
    for weights in itertools.product((0, 1), repeat=3):
        weighted = [turn | ({"weight": 0} if at % 2 and not weights[at // 2] else {}) for at, turn in enumerate(row)]
        answers = [run[0] for run in trained(tokenizer, Encoder(tokenizer)(weighted))]
        assert answers == list(itertools.compress("ABC", weights))
        encoded = Encoder(tokenizer, loss=Loss(assistant_only=False))(weighted)
        assert [each for each in "ABC" if each in "".join(trained(tokenizer, encoded))] == answers


@pytest.mark.parametrize(
    "template",
    [None, CHAT, STRICT, LAST_THINKS, NONE_THINKS, SYSTEM_AT_THE_END, CLOSES_ALL, NO_STOP],
    ids=["base", "chat", "strict", "last-thinks", "none-thinks", "system-at-the-end", "closes-all", "no-stop"],
)
def test_every_turn_is_in_the_ids_or_reported_and_only_answers_are_trained(make_tokenizer, template):
    tokenizer = make_tokenizer(template)
    encode, dropped = Encoder(tokenizer), {RowWarning.TEXT_DROPPED, RowWarning.LATER_TURNS_DROPPED}

    @settings(max_examples=30)
    @given(st.lists(st.sampled_from(["{}", " {}\n", "<think>{0}R</think>{0}"]), min_size=2, max_size=6), st.booleans())
    def check(forms, has_system):
        row = chat(*(form.format(f"T{at}") for at, form in enumerate(forms)), system="SYS" * has_system)
        encoded = encode(row)
        text, learnt = tokenizer.decode(encoded.input_ids), "".join(trained(tokenizer, encoded))
        pieces = [piece for turn in row for piece in re.findall(r"T\dR?|SYS", turn["content"])]
        assert all(piece in text for piece in pieces) or dropped & set(encoded.warnings)
        assert [f"T{at}" in learnt for at in range(len(forms))] == [at % 2 == 1 for at in range(len(forms))]
        assert "SYS" not in learnt and ("SYS" in text) == has_system

    check()
