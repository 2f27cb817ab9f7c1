"""The shortcuts of tokenizing give what the tokenizer and the template themselves give."""

import itertools
import random

import pytest

from podlaunch_payload.train.data.frames import FramedTemplate
from podlaunch_payload.train.data.memoized import MemoizedTokenizer
from podlaunch_payload.train.data.templates import Template
from support.tokenizer_families import FAMILIES, TOKENS, WORDS, tokenizer_of

CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)
# What a template writes for a turn, and whether frames can stand for it in a chat of ordinary words.
HABITS = {
    "m.content": True,
    "m.content | trim": True,
    "(m.content | trim) if loop.last else m.content": True,
    "m.content.split('</think>')[-1] if loop.last and add_generation_prompt else m.content": True,
    "m.content ~ ('!' if add_generation_prompt and m.content.endswith('/think>'))": True,
    "m.content or ('?' if add_generation_prompt)": True,
    "m.content | upper": False,
    "m.content[:3]": False,
    "m.content if loop.revindex < 3": False,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_the_tokenizers_own_for_a_text_and_its_prefixes(family):
    tokenizer, generator = tokenizer_of(family, CHAT), random.Random(0)
    memoized = MemoizedTokenizer(tokenizer)
    for _ in range(150):
        text = "".join(generator.choices(WORDS + TOKENS, k=generator.randrange(25)))
        offset = generator.randint(0, len(text))
        ids, ids_before = memoized.with_prefixes(text)
        assert [ids, ids_before(offset)] == tokenizer([text, text[:offset]], add_special_tokens=False)["input_ids"]
        assert memoized.with_special_tokens(text) == tokenizer(text)["input_ids"]


def test_a_tokenizer_with_code_of_its_own_is_called_itself():
    tokenizer = tokenizer_of("gpt2", CHAT)

    class Shouting(type(tokenizer)):
        def __call__(self, text, **options):
            return super().__call__(text.upper(), **options)

    tokenizer.__class__ = Shouting
    assert tokenizer.decode(MemoizedTokenizer(tokenizer)("a b")) == "A B"


@pytest.mark.parametrize("habit", HABITS)
def test_frames_give_the_templates_own_prompts_or_are_not_used(make_tokenizer, habit):
    template = Template.of(make_tokenizer(CHAT.replace("m.content", habit)))
    framed, suited = FramedTemplate(template), []
    for said in itertools.product(("word", " word\n", "", "a</think>"), repeat=2):
        roles = ("user", "assistant") * 2
        turns = [{"role": role, "content": text} for role, text in zip(roles, (*said, "more", "words"), strict=True)]
        suited.append(framed.suits(turns, template.render(turns)))
        for length in (1, 3) if suited[-1] else ():
            assert framed.render(turns[:length], as_prompt=True) == template.render(turns[:length], as_prompt=True)
    assert suited[0] == HABITS[habit]
