"""The table of the training frameworks that podlaunch recognises in a script, and what holds for which versions.

`guarantees.py` compares it with a job's lock. A version is *tested* if it is in `tested`, *supported* if it is only in
one of `ranges`, and otherwise *unknown*.
"""

from dataclasses import dataclass
from typing import Literal

from podlaunch_payload.train.jax import OLDEST_ORBAX

# "resume": a restart goes on from the newest checkpoint. "exact resume": it also ends with an unbroken run's weights.
Guarantee = Literal["metrics", "checkpoints", "resume", "exact resume"]
EVERYTHING: tuple[Guarantee, ...] = ("metrics", "checkpoints", "resume", "exact resume")
# A loop that a script has written itself resumes only as exactly as the script's own code does.
_WITHOUT_EXACTNESS: tuple[Guarantee, ...] = ("metrics", "checkpoints", "resume")
_SAVES: tuple[Guarantee, ...] = ("checkpoints", "resume")
_TRAINER = "transformers' Trainer"


@dataclass(frozen=True)
class Range:
    """Releases that behave alike. A job gets a warning if its release `lacks` something that the framework offers."""

    versions: str  # a version specifier
    lacks: tuple[Guarantee, ...] = ()
    reason: str = ""  # the cause and the next step, as sentences
    beside: str = ""  # a requirement. If given, the range applies only to a lock that meets it.


@dataclass(frozen=True)
class Framework:
    name: str
    packages: tuple[str, ...]  # the names that it can have in a lock
    offers: tuple[Guarantee, ...]  # what podlaunch gives a script on the framework's best releases
    tested: tuple[str, ...]  # the releases that were installed, killed and resumed, oldest first
    ranges: tuple[Range, ...]  # the first that has a version decides
    inside: str = ""  # the name of a framework that this one trains through, so that it can offer no more than that one
    needs: tuple[str, ...] = ()  # packages without which a script cannot use it
    only_when: str = ""  # said after its version, if scripts also use it in ways for which nothing holds
    is_incidental: bool = False  # most locks have its package for another reason


FRAMEWORKS = (
    Framework(
        _TRAINER,
        ("transformers",),
        EVERYTHING,
        tested=("4.43.3", "4.57.1", "5.6.0", "5.16.1", "5.27.1"),
        ranges=(
            Range("<5.3", EVERYTHING, "Under XLA, Trainer needs transformers 5.3 or later.", "torch-xla"),
            Range(
                ">=4.52,<5.28",
                ("resume", "exact resume"),
                "It refuses to load a checkpoint with torch before 2.6. Put torch>=2.6 in the job's requirements.",
                "torch<2.6",
            ),
            Range(
                ">=4.43,<4.57",
                ("exact resume",),
                "A resume is still exact if gradient_accumulation_steps is 1 or divides an epoch's batches, and the "
                "job's log says if it does not. From transformers 4.57, that does not matter.",
            ),
            Range(">=4.57,<5.28"),
        ),
        needs=("torch",),
    ),
    Framework(
        "trl",
        ("trl",),
        EVERYTHING,
        tested=("0.9.6", "0.24.0", "1.20.0"),
        ranges=(Range(">=0.9,<1.21"),),
        inside=_TRAINER,
    ),
    Framework(
        "DeepSpeed",
        ("deepspeed",),
        EVERYTHING,
        tested=("0.14.4", "0.17.6", "0.18.9", "0.20.3"),
        ranges=(
            Range("<0.14.4", EVERYTHING, "It cannot be imported with torch 2.4 or later. Use 0.14.4.", "torch>=2.4"),
            Range(">=0.14,<0.21"),
        ),
        inside=_TRAINER,
        only_when="under Trainer",
    ),
    Framework("Axolotl", ("axolotl",), EVERYTHING, tested=("0.19.0",), ranges=(Range("==0.19.*"),), inside=_TRAINER),
    Framework(
        "LLaMA-Factory",
        ("llamafactory",),
        EVERYTHING,
        tested=("0.9.5",),
        ranges=(Range("==0.9.*"),),
        inside=_TRAINER,
    ),
    Framework(
        "accelerate",
        ("accelerate",),
        _WITHOUT_EXACTNESS,
        tested=("0.33.0", "1.11.0", "1.16.0"),
        ranges=(Range(">=0.33,<1.17"),),
    ),
    Framework(
        "torch.distributed.checkpoint",
        ("torch",),
        _WITHOUT_EXACTNESS,
        tested=("2.13.0",),
        ranges=(Range(">=2.3,<2.14"),),
        is_incidental=True,
    ),
    Framework(
        "Lightning",
        ("lightning", "pytorch-lightning"),
        _WITHOUT_EXACTNESS,
        tested=("2.2.5", "2.6.6"),
        ranges=(
            Range("<2", _WITHOUT_EXACTNESS, "Use Lightning 2.2 or later, or name the saves in `checkpoints.pattern`."),
            Range(">=2.2,<2.7"),
        ),
    ),
    Framework(
        "Orbax",
        ("orbax-checkpoint",),
        _SAVES,
        tested=(OLDEST_ORBAX, "0.11.20", "0.12.13"),
        ranges=(
            Range(
                f"<{OLDEST_ORBAX}",
                _SAVES,
                "That release needs a disk that all hosts share, so only a script on one host has its saves committed. "
                f"Several hosts, and podlaunch's `checkpoints` module, need orbax-checkpoint>={OLDEST_ORBAX}.",
            ),
            Range("<0.13"),
        ),
    ),
    Framework("Kauldron", ("kauldron",), EVERYTHING, tested=("1.4.4",), ranges=(Range(">=1.4,<1.5"),)),
    Framework("EasyDeL", ("easydel",), EVERYTHING, tested=("0.3.0",), ranges=(Range(">=0.3,<0.4"),)),
)
