"""`python -m podlaunch_payload.train.tasks.resharding CHECKPOINT`: makes a ZeRO checkpoint fit any number of ranks."""

import os
import subprocess
import sys
from pathlib import Path

from podlaunch_payload.helper import files
from podlaunch_payload.train.patches.zero_resume import UNIVERSAL_POINTER, reading_pickled_objects


def convert(checkpoint: Path) -> int:
    """Convert a checkpoint to DeepSpeed's universal format, and return the converter's exit code."""
    if (checkpoint / UNIVERSAL_POINTER).exists():  # the converter writes this file last
        return 0
    tag = (checkpoint / "latest").read_text().strip()
    target = checkpoint / f"{tag}_universal"
    files.remove(target)
    workers = str(min(4, os.cpu_count() or 1))
    folders = ["--input_folder", str(checkpoint / tag), "--output_folder", str(target)]
    options = ["--inject_missing_state", "--num_extract_workers", workers]
    converter = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    with reading_pickled_objects():
        return subprocess.run([*converter, *folders, *options]).returncode


if __name__ == "__main__":
    sys.exit(convert(Path(sys.argv[1])))
