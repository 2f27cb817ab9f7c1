"""Tokens and labels under every chat template that the pinned trl ships.

There are two references, and neither uses podlaunch's code: the prompt that transformers builds for inference, and the
spans that trl's training templates mark with `{% generation %}`.
"""

import collections
import itertools
import json
import re
import types
from pathlib import Path

import pytest

from podlaunch.errors import InputError
from podlaunch_payload.train.data import rows, tokens
from podlaunch_payload.train.data.tokens import IGNORED, Encoder, RowWarning
from podlaunch_payload.train.data.turns import parse

pytestmark = pytest.mark.timeout(900)  # the first test may have to build the environment
SYSTEM, QUESTIONS, ANSWERS = "Be brief.", ("Peru?", "Chile?"), ("Lima.", "Santiago.")
TOKEN = re.compile(r"<[^<>\s'\"{}]{1,40}>|\[/?[A-Z_]+\]")
REASONING = ("<think>", "</think>")


def turns(*said, system=False):
    found = [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), said)]
    return [{"role": "system", "content": SYSTEM}] * system + found


ONE, TWO = (QUESTIONS[0], ANSWERS[0]), (QUESTIONS[0], ANSWERS[0], QUESTIONS[1], ANSWERS[1])
# A row, the conversation that it stands for, and how many of its last answers are trained.
SHAPES = [
    ({"messages": turns(*ONE)}, turns(*ONE), 1),
    ({"messages": turns(*ONE, system=True)}, turns(*ONE, system=True), 1),
    ({"messages": turns(*TWO)}, turns(*TWO), 2),
    ({"messages": turns(*TWO, system=True)}, turns(*TWO, system=True), 2),
    ({"prompt": ONE[0], "completion": ONE[1]}, turns(*ONE), 1),
    ({"prompt": turns(*TWO[:3], system=True), "completion": turns(*TWO)[3:]}, turns(*TWO, system=True), 1),
    ({"instruction": ONE[0], "input": "Capital", "output": ONE[1]}, turns(f"{ONE[0]}\n\nCapital", ONE[1]), 1),
    ({"instruction": TWO[2], "output": TWO[3], "system": SYSTEM, "history": [ONE]}, turns(*TWO, system=True), 2),
]


@pytest.fixture(scope="module")
def shipped(tiny):
    """The templates' sources, by name."""
    (folder,) = Path(tiny.python).parents[1].glob("lib/*/site-packages/trl/chat_templates")
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


@pytest.fixture(scope="module")
def tokenizer(shipped):
    """Bytes, and every token that a template names. It puts a start token before text, as Llama's does."""
    import tokenizers
    import transformers

    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(pieces)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<s>", "</s>", *TOKEN.findall(" ".join(shipped.values()))} - set(REASONING)))
    backend.add_tokens(list(REASONING))
    start = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def as_taken(tokenizer, conversation):
    """The conversation as a user has to give it at inference: as it is, in parts, or without a system turn."""
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in conversation]
    joined = turns(f"{SYSTEM}\n\n{conversation[1]['content']}") + conversation[2:]
    for form in (conversation, parts, joined):
        try:
            text = tokenizer.apply_chat_template(form, tokenize=False)
        except Exception:
            continue
        if QUESTIONS[0] in text:
            return form
    raise AssertionError("the template takes no form of the conversation")


def prompt_of(tokenizer, conversation):
    return tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_dict=False)


def runs_of(tokenizer, ids, are_trained):
    groups = itertools.groupby(zip(ids, are_trained, strict=True), lambda pair: bool(pair[1]))
    return [tokenizer.decode([id_ for id_, _ in group]) for is_trained, group in groups if is_trained]


def marked_runs(tokenizer, template, conversation):
    marked = tokenizer.apply_chat_template(conversation, chat_template=template, return_assistant_tokens_mask=True)
    return runs_of(tokenizer, marked["input_ids"], marked["assistant_masks"])


def check_shape(tokenizer, reference, encoded, conversation, trained):
    conversation, ids = as_taken(tokenizer, conversation), encoded.input_ids
    prompt = prompt_of(tokenizer, conversation[:-1])
    assert (SYSTEM in tokenizer.decode(ids)) == (SYSTEM in str(conversation))
    assert ids[: len(prompt)] == prompt
    assert encoded.labels[len(prompt) - 1 :] == [IGNORED, *ids[len(prompt) :]]
    assert all(label in (IGNORED, id_) for label, id_ in zip(encoded.labels, ids, strict=True))
    assert ids.count(tokenizer.bos_token_id) == prompt.count(tokenizer.bos_token_id)
    if trained == 2:
        first = tokenizer.decode(prompt_of(tokenizer, conversation[:-3]))
        assert tokenizer.decode(ids).startswith(first) != (RowWarning.EARLIER_PROMPT in encoded.warnings)
    assert set(encoded.warnings) <= {RowWarning.EARLIER_PROMPT, RowWarning.OTHER_PROMPT, RowWarning.SYSTEM_JOINED}

    ours = runs_of(tokenizer, ids, [label != IGNORED for label in encoded.labels])
    own_text = tokenizer.apply_chat_template(conversation, tokenize=False)
    assert len(ours) == trained
    for run, marked in zip(ours, marked_runs(tokenizer, reference, conversation)[-trained:], strict=True):
        (answer,) = (each for each in ANSWERS if each in marked)
        (opening, closing), (marked_opening, marked_closing) = run.split(answer), marked.split(answer)
        # trl changes the token with which OLMo 3 ends a conversation. The model knows its own.
        assert closing.rstrip() == marked_closing.rstrip() or (own_text.endswith(f"{answer}</s>") and closing == "</s>")
        # Some of trl's templates mark the end of the prompt too, which the model never has to write.
        assert marked_opening.strip().endswith(opening.strip()) or opening.split() in (["</think>"], list(REASONING))


def check_reasoning_is_trained_or_reported(tokenizer, encode):
    row = turns(TWO[0], "<think>\nAndes\n</think>\n\nLima.", TWO[2], "<think>\nCoast\n</think>\n\nSantiago.")
    encoded = encode(row)
    learnt = tokenizer.decode([label for label in encoded.labels if label != IGNORED])
    assert all(answer in learnt for answer in ANSWERS) and not any(each in learnt for each in QUESTIONS)
    assert ("Andes" in learnt and "Coast" in learnt) != (RowWarning.TEXT_DROPPED in encoded.warnings)
    prompt = prompt_of(tokenizer, as_taken(tokenizer, row)[:-1])
    assert (encoded.input_ids[: len(prompt)] == prompt) != (RowWarning.PROMPT_NOT_AS_AT_INFERENCE in encoded.warnings)


def test_every_shape_under_every_template(shipped, tokenizer, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row, _, _ in SHAPES))
    read = [found.row for found in rows.read(rows.Source(str(tmp_path / "rows.jsonl")))]
    failures = []
    for name, template in shipped.items():
        candidates = (name, f"{name}_training", re.sub(r"_v\d+$", "", name) + "_training")
        reference = next(shipped[each] for each in candidates if "endgeneration" in shipped.get(each, ""))
        tokenizer.chat_template = template
        encode = Encoder(tokenizer)
        try:
            for row, (_, conversation, trained) in zip(read, SHAPES, strict=True):
                check_shape(tokenizer, reference, encode(row), conversation, trained)
            check_reasoning_is_trained_or_reported(tokenizer, encode)
            assert tokens.stop_token(tokenizer) in encode(turns(*ONE)).labels
        except Exception as error:
            failures.append(f"{name}: {error}")
    assert len(shipped) > 100 and not failures, "\n".join(failures)


@pytest.mark.parametrize("text", ["Lima.", "<s>Lima.", "<s>Lima.</s>"])
def test_plain_text_has_one_start_token_and_one_end_token(tokenizer, text):
    encoded = Encoder(tokenizer)(text)
    assert (tokenizer.decode(encoded.input_ids), encoded.labels) == ("<s>Lima.</s>", encoded.input_ids)


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": CITY}}]
# Each text of an agent's conversation is a word for what it is, and a number.
PIECE = re.compile(r"(?:ASK|RESULT|SAY|WHY|CALL|BESIDE)\d")


def agent_chat(script):
    """The conversation that a script such as "ASK1 WHY1+CALL1 RESULT1 SAY1" stands for, as transformers takes it."""
    chat = []
    for word in script.split():
        if word.startswith(("ASK", "RESULT")):
            result = {"role": "tool", "name": "weather", "tool_call_id": f"abcdefgh{word[-1]}"}
            chat.append(({"role": "user"} if word.startswith("ASK") else result) | {"content": word})
            continue
        chat.append(turn := {"role": "assistant", "content": ""})
        for piece in word.split("+"):
            if piece.startswith("CALL"):
                function = {"name": "weather", "arguments": {"city": piece}}
                call = {"type": "function", "id": f"abcdefgh{piece[-1]}", "function": function}
                turn.setdefault("tool_calls", []).append(call)
            else:
                turn["reasoning_content" if piece.startswith("WHY") else "content"] = piece
    return chat


SCRIPTS = (
    "ASK1 CALL1",
    "ASK1 WHY1+SAY1",
    "ASK1 CALL1+CALL2 RESULT1 RESULT2 SAY1",
    "ASK1 BESIDE1+CALL1 RESULT1 SAY1",
    "ASK1 CALL1 RESULT1 SAY1 ASK2 CALL2 RESULT2 SAY2",
    "ASK1 WHY1+CALL1 RESULT1 WHY2+SAY1 ASK2 WHY3+CALL2 RESULT2 WHY4+SAY2",
)


def is_shown_whole(tokenizer, chat, tools):
    """Whether the template shows the tools, and each turn for as long as that turn is the last."""
    try:
        texts = [tokenizer.apply_chat_template(chat[: end + 1], tools, tokenize=False) for end in range(len(chat))]
    except Exception:
        return False
    pieces = (piece in text for turn, text in zip(chat, texts, strict=True) for piece in PIECE.findall(str(turn)))
    return all(pieces) and (not tools or "Forecasts." in texts[-1])


def check_agent_chat(tokenizer, encode, script):
    """Return how the trained tokens compare with the template's marks: refused, unmarked, same or another start."""
    chat, tools = agent_chat(script), TOOLS if "CALL" in script else None
    row, _ = parse({"messages": chat, "tools": tools}, {"messages": "messages"}, lambda _: False)
    try:
        encoded = encode(row)
    except InputError as error:
        assert "chat_template_path" in str(error) and not is_shown_whole(tokenizer, chat, tools)
        return "refused"
    ids, warnings = encoded.input_ids, encoded.warnings
    prompt = tokenizer.apply_chat_template(chat[:-1], tools, add_generation_prompt=True, return_dict=False)
    assert (ids[: len(prompt)] == prompt) != (RowWarning.PROMPT_NOT_AS_AT_INFERENCE in warnings)
    ours = runs_of(tokenizer, ids, [label != IGNORED for label in encoded.labels])
    untrained = set(PIECE.findall(script)) - set(PIECE.findall("".join(ours)))
    assert untrained >= set(re.findall(r"(?:ASK|RESULT)\d", script))
    kinds = {piece[:-1] for piece in untrained} - {"ASK", "RESULT"}
    assert ("WHY" in kinds) == (RowWarning.REASONING_DROPPED in warnings) and kinds <= {"WHY", "BESIDE"}
    assert ("BESIDE" in kinds) == bool({RowWarning.TEXT_AFTER_RESULT, RowWarning.TEXT_DROPPED} & set(warnings))
    generation = types.SimpleNamespace(eos_token_id=None)
    tokens.add_trained_stop_tokens(generation, tokenizer)
    stops = tuple(tokenizer.convert_ids_to_tokens(generation.eos_token_id))
    assert all(run.rstrip().endswith(stops) for run in ours if "CALL" in run)
    if "endgeneration" not in tokenizer.chat_template:
        return "unmarked"
    marks = tokenizer.apply_chat_template(chat, tools, return_assistant_tokens_mask=True)
    # Gemma 4 moves the text beside a call into the next answer's prompt, where one template marks it on its own.
    marked = [run for run in runs_of(tokenizer, marks["input_ids"], marks["assistant_masks"]) if run != "BESIDE1"]
    pairs = [(run.strip(), mark.strip()) for run, mark in zip(ours, marked, strict=True)]
    # The marks may include the end of the prompt, or lack reasoning that the prompt does not ask for.
    assert all(run.endswith(mark) or mark.endswith(run) for run, mark in pairs)
    return "same" if all(run == mark for run, mark in pairs) else "another start"


@pytest.mark.heavy
@pytest.mark.parametrize("revisions", [False, pytest.param(True, marks=pytest.mark.long)], ids=["first", "revisions"])
def test_agent_data_under_every_template(shipped, tokenizer, revisions):
    failures, outcomes = [], collections.Counter()
    chosen = {name: template for name, template in shipped.items() if bool(re.search(r"_v\d", name)) == revisions}
    for name, template in chosen.items():
        tokenizer.chat_template = template
        encode = Encoder(tokenizer)
        for script in SCRIPTS:
            try:
                outcomes[check_agent_chat(tokenizer, encode, script)] += 1
            except Exception as error:
                failures.append(f"{name}, {script}: {error}")
    print(len(chosen), "templates:", dict(outcomes))
    assert not failures, "\n".join(failures)
    assert outcomes["same"] > outcomes["another start"]
