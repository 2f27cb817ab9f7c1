"""Small tokenizers with the settings of real families, trained on a text that makes tokens reach far."""

GPT4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FAMILIES = ("gpt2", "spaced", "llama3", "digits", "phrases", "llama2", "gemma", "stripping", "overlapping", "wordpiece")
WORDS = ["a", "b", "ab", "é", "e\u0301", "안녕", "1", "23", ".", ">", "'s", "  ", *"   \n\t\x1c▁"]
TOKENS = ["<s>", "</s>", "<|start|>", "<|end|>"]
_CORPUS = ["a b ab a. b> a  b\n a .\n 1 23 a's 안녕 é a b a b \n\n  a.  b"] * 3


def tokenizer_of(family, template, tokens=TOKENS, corpus=_CORPUS):
    import tokenizers
    import transformers
    from tokenizers import decoders, normalizers, pre_tokenizers

    def after_split(pattern):
        split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])

    has_marks = family in ("llama2", "gemma")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=has_marks))
    by_words = pre_tokenizers.ByteLevel(add_prefix_space=family == "spaced")
    backend.pre_tokenizer = {
        "llama3": after_split(GPT4),
        "phrases": after_split(r"\w+(?: \w+)*|\s+"),
        "digits": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), by_words]),
        "llama2": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        "gemma": pre_tokenizers.Split(" ", "merged_with_previous"),
        "wordpiece": pre_tokenizers.BertPreTokenizer(),
    }.get(family, by_words)
    backend.normalizer = {
        "llama3": normalizers.NFC(),
        "gemma": normalizers.Replace(" ", "▁"),
        "wordpiece": normalizers.Sequence([normalizers.Strip(), normalizers.Prepend("a")]),
    }.get(family)
    backend.decoder = decoders.Metaspace() if has_marks else decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=530 if has_marks else 2000,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[f"<0x{byte:02X}>" for byte in range(256)] if has_marks else [],
        show_progress=False,
    )
    backend.train_from_iterator(corpus, trainer)
    strips = family == "stripping"
    backend.add_special_tokens([tokenizers.AddedToken(token, lstrip=strips, rstrip=strips) for token in tokens])
    if family == "overlapping":
        backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("a<|", "</s>b", "  ", "b a")])
    if has_marks or family == "llama3":
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
