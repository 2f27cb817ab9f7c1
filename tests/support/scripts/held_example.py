"""Runs an example as it is, but holds it at a step. For the gemma library it first makes a tiny Gemma 3."""

import dataclasses
import importlib.util
import os
import runpy
import sys

from kit import ATTEMPT, SIGNALS, WORKER, pause, tell


def add_tiny_gemma():
    import jax
    import sentencepiece
    from gemma import gm

    sizes = {"num_embed": 128, "embed_dim": 32, "hidden_dim": 64, "num_heads": 2, "head_dim": 16}
    usual = gm.nn.Gemma3_270M.config
    config = dataclasses.replace(usual, attention_types=usual.attention_types[4:6], sliding_window_size=8, **sizes)
    gm.nn.Tiny = lambda **options: gm.nn.Transformer(config=config, **options)
    words = f"{SIGNALS}/words-{WORKER}"
    sentencepiece.SentencePieceTrainer.train(input="corpus.txt", model_prefix=words, vocab_size=128, minloglevel=2)
    if not (weights := SIGNALS / "weights").exists():
        made = gm.nn.Tiny().init(jax.random.key(0), tokens=jax.numpy.ones((1, 4), int))["params"]
        gm.ckpts.save_params(jax.device_get(made), weights, wait_until_finished=True)
    sys.argv += ["--model=Tiny", f"--weights={weights}", f"--tokenizer={words}.model"]


def hold_at(step):
    if (ATTEMPT, step) == (1, int(os.environ.get("HOLD", "-1"))):
        tell(f"held-{WORKER}", os.getpid())
        pause()


def holding(log):
    """Return a function that logs a step as the library does, after holding the example if this is the step."""

    def hold_then_log(*args, step, **kwargs):
        hold_at(step)
        log(*args, step=step, **kwargs)

    return hold_then_log


if importlib.util.find_spec("gemma"):
    from kauldron.train.metric_writer import WriterBase

    add_tiny_gemma()
    WriterBase.write_step_metrics = holding(WriterBase.write_step_metrics)
else:
    from easydel import Trainer

    Trainer.log_metrics = holding(Trainer.log_metrics)
runpy.run_path("train.py", run_name="__main__")
