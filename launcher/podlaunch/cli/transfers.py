"""Prints the results of `push` and `pull`."""

from podlaunch import api
from podlaunch.cli import output
from podlaunch.progress import size_text


def show(transfers: list[api.Transfer], as_json: bool) -> int:
    """Print each host's transfer, and return the exit code."""
    if as_json:
        output.as_json(transfers)
    for transfer in transfers:
        if transfer.error:
            output.error(transfer.error)
        elif not as_json:
            count = "1 file" if transfer.files == 1 else f"{transfer.files} files"
            output.line(f"{output.prefix(transfer.worker)}{transfer.path}: {count}, {size_text(transfer.bytes)} moved")
    return max(transfer.exit_code for transfer in transfers)
