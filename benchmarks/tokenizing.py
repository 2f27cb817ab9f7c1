"""`python -m benchmarks.tokenizing` times `launch data` against the tokenizer's own `encode_batch`.

It prints the table of docs/measurements.md. It needs the tokenizer of SmolLM2 from the Hub, and no hosts.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The number of turns in a row, or 0 for plain text, and the mean number of words in each.
KINDS = {"Plain text": (0, 300), "One question and answer": (2, 60), "Chats of 8 turns": (8, 60)}
_MEGABYTES_PER_CORE = 12
_BATCH_ROWS = 2000
_RARE_WORDS = 0.02


class Took(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int = 0


def words() -> Iterator[str]:
    """Yield words at the frequencies that they have in the comments and docstrings of Python's library.

    That text is small, so a share of made-up words stands for the names and numbers that never recur in real data.
    """
    sources = (path.read_text(errors="replace") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    real = [
        word for source in sources for text in re.findall(r'(?s)""".*?"""|# [^\n]*', source) for word in text.split()
    ]
    real = [word for word in real if word.strip('#"') == word and "<" not in word]
    generator = random.Random(0)
    while True:
        block = generator.choices(real, k=10_000)
        for index in generator.sample(range(len(block)), round(_RARE_WORDS * len(block))):
            block[index] = f"{block[index].title()}{generator.randrange(100_000)}"
        yield from block


def write_rows(path: Path, turns: int, mean_words: int, size: float) -> None:
    source, generator = words(), random.Random(0)

    def text() -> str:
        return " ".join(itertools.islice(source, generator.randint(mean_words // 3, 5 * mean_words // 3)))

    with path.open("w") as file:
        while size > 0:
            messages = [{"role": ("user", "assistant")[number % 2], "content": text()} for number in range(turns)]
            size -= file.write(json.dumps({"messages": messages} if turns else {"text": text()}) + "\n")


def time_encode_batch(tokenizer: Any, path: Path) -> tuple[Took, int]:
    """Return the time inside `encode_batch` for the rows' text, with the chat template applied, and the tokens."""
    seconds = cpu_seconds = 0.0
    tokens = 0
    with path.open() as file:
        while rows := [json.loads(line) for line in itertools.islice(file, _BATCH_ROWS)]:
            texts = [row.get("text") or tokenizer.apply_chat_template(row["messages"], tokenize=False) for row in rows]
            began, cpu_began = time.perf_counter(), time.process_time()
            encodings = tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False)
            seconds, cpu_seconds = seconds + time.perf_counter() - began, cpu_seconds + time.process_time() - cpu_began
            tokens += sum(map(len, encodings))
            del encodings
    return Took(seconds, cpu_seconds), tokens


def time_launch_data(folder: Path, cache: Path) -> tuple[Took, int]:
    """Return the time of the whole command, with the peak of all its processes' memory, and the tokens."""
    command = [str(Path(sys.executable).with_name("launch")), "data", "--json"]
    env = os.environ | {"LAUNCH_HOME": str(folder / "home"), "LAUNCH_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    began, cpu_began, peak = time.perf_counter(), _cpu_of_children(), 0
    with psutil.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        while True:
            try:
                output, errors = process.communicate(timeout=0.2)
                break
            except subprocess.TimeoutExpired:
                with contextlib.suppress(psutil.Error):  # a process has just ended
                    peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
    took = Took(time.perf_counter() - began, _cpu_of_children() - cpu_began, peak)
    if process.returncode:
        raise SystemExit(f"launch data failed:\n{errors.decode()[-2000:]}")
    return took, json.loads(output)["tokens"]


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(tokenizer: Any, model: str, kind: str, megabytes: float) -> str:
    """Return a row of the table."""
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        folder = Path(name)
        write_rows(folder / "rows.jsonl", *KINDS[kind], megabytes * 1e6)
        train = {"model": model, "data": "rows.jsonl", "args": {"max_length": 8192}}
        (folder / "launch.yaml").write_text(json.dumps({"train": train}))
        theirs, their_tokens = time_encode_batch(tokenizer, folder / "rows.jsonl")
        first, tokens = time_launch_data(folder, folder / "cache")
        second, _ = time_launch_data(folder, folder / "cache")
    if not 0.99 < tokens / their_tokens < 1.01:
        raise SystemExit(f"launch data counts {tokens} tokens, and encode_batch {their_tokens}")
    speed = f"{theirs.seconds / first.seconds:.2f}x ({theirs.cpu_seconds / first.cpu_seconds:.2f}x)"
    cells = [kind, f"{megabytes:g} MB", f"{theirs.seconds:.1f} s", f"{first.seconds:.1f} s", speed]
    return f"| {' | '.join(cells)} | {first.peak_bytes / 1e6:.0f} MB | {second.seconds:.1f} s |"


def run(megabytes: float | None = None, model: str = MODEL) -> None:
    """Print the table: each kind of row at one size, and then the last kind at twice that size."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    size = megabytes or _MEGABYTES_PER_CORE * (os.cpu_count() or 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    print("| Rows | File | `encode_batch` | `launch data` | Speed (by CPU time) | Peak memory | Second time |")
    for kind, factor in [*((kind, 1) for kind in KINDS), (list(KINDS)[-1], 2)]:
        print(measure(tokenizer, model, kind, factor * size), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, help=f"the smaller size; {_MEGABYTES_PER_CORE} a core by default")
    parser.add_argument("--model", default=MODEL, help="another model with a chat template: a Hub id or a folder")
    run(**vars(parser.parse_args()))
