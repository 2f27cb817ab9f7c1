"""Copies a run's model to a folder, a bucket or the Hub."""

import contextlib
import dataclasses
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podlaunch.checkpoints import to_model
from podlaunch.errors import InputError, LaunchError, RefusedError
from podlaunch.progress import Event, Report, ignore
from podlaunch.providers import export_targets
from podlaunch.runs import record
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import RunRecord
from podlaunch.runs.results import collected, model_host
from podlaunch.runs.results.model_host import ModelHost
from podlaunch.runs.storage.table import storage_of
from podlaunch.ssh.session import AskPassphrase, Session
from podlaunch.ssh.transfer import download
from podlaunch_payload.helper import filesystem
from podlaunch_payload.helper.files import Entry
from podlaunch_payload.store import commits
from podlaunch_payload.store.base import FolderStore
from podlaunch_payload.train import modelfolder
from podlaunch_payload.train.tasks import messages, sending

_SECRET_PARTS = ("token", "secret_access_key")


@dataclass(frozen=True)
class Exported:
    """`source` is the host that did the work, or "this machine"."""

    run: str
    destination: str
    files: int
    bytes: int
    merged: bool
    source: str


def export(
    name: str | None,
    to: str | Path,
    *,
    step: int | None = None,
    merge: bool = False,
    public: bool = False,
    overwrite: bool = False,
    report: Report = ignore,
    ask_passphrase: AskPassphrase | None = None,
) -> Exported:
    """`to` is a folder, `s3://`, `gs://` or `hf://OWNER/NAME`. While the stack is up, a host does the work.

    With `step`, it is the model of that checkpoint, which this machine puts together.
    """
    run, destination = record.find_run(name), str(to)
    if public and not destination.startswith(sending.HUB):
        raise InputError("--public goes with hf://OWNER/NAME. Leave it out.")
    is_folder = "://" not in destination
    with Session(ask_passphrase) as session, _model_of(run, step, report) as model:
        holder = _holder_of_uncollected(session, run, report) if step is None else None
        if merge and not (holder.is_adapter if holder else (model / modelfolder.ADAPTER_CONFIG).exists()):
            raise InputError(f"--merge: the model of run {run.name} is whole, and no adapter. Leave it out.")
        if is_folder:
            destination = str(_free_folder(Path(destination), run, overwrite))
        access = {} if is_folder else export_targets.open_destination(destination, public, overwrite)
        if step is None:
            holder = holder or _holder(session, run, merge, is_folder, report)
        elif merge:
            holder = model_host.here(session, run, report, model)
        source = holder.remote.label if holder and not holder.remote.cluster.is_this_machine else "this machine"
        report(Event("phase", f"{'Merging and sending' if merge else 'Sending'} the model, from {source}"))
        if holder:
            sent = _from_host(holder, destination, access, merge, report)
        else:
            sent = _from_here(model, destination, access, report)
    return Exported(run.name, destination, sent["files"], sent["bytes"], merge, source)


@contextlib.contextmanager
def _model_of(run: RunRecord, step: int | None, report: Report) -> Iterator[Path]:
    if step is None:
        yield run.results / "model"
        return
    with tempfile.TemporaryDirectory(dir=run.results, prefix=".export-") as folder:
        report(Event("phase", f"Taking the model out of checkpoint {step}"))
        storage, scratch = storage_of(run), FolderStore(Path(folder, "store"))
        mirror = storage.download_checkpoints(scratch, report, to_model.is_of_model, step)
        yield to_model.model_of_step(storage.store, mirror, step, Path(folder))


def _holder_of_uncollected(session: Session, run: RunRecord, report: Report) -> ModelHost | None:
    """Return the host that holds the model, or None if it is here. Raises with what to do if the run has none."""
    try:
        return model_host.uncollected(session, run, report)
    except RefusedError:
        attempt = run.progress().attempt
        may_be_collected = not attempt.collected and attempt.succeeded
        if may_be_collected or (attempt.succeeded and collected.has_model(run, attempt)):
            raise
    if steps := [commit.id.step for commit in commits.committed(storage_of(run).store)]:
        raise RefusedError(
            f"run {run.name} has no model, only checkpoints (its state is {run.progress().state}). Export the model "
            f"of the newest with `--step {steps[-1]}`; `launch checkpoints {run.name}` lists them all."
        )
    raise RefusedError(
        f"run {run.name} has no model and no checkpoint (its state is {run.progress().state}). Its model is what it "
        "saves with Trainer.save_model or into $LAUNCH_OUTPUT_DIR/model, once it has succeeded. "
        f"Its other files are in {run.results / 'output'}."
    )


def _holder(session: Session, run: RunRecord, merge: bool, is_folder: bool, report: Report) -> ModelHost | None:
    stored = Definition.load(run.folder)
    has_tools = {"obstore", "peft"} <= stored.wanted.package_names
    is_worth_it = not stored.cluster.is_this_machine and (merge or not is_folder)
    on_stack = model_host.on_stack(session, run, report) if has_tools and is_worth_it else None
    return on_stack or (model_host.here(session, run, report) if merge else None)


def _free_folder(folder: Path, run: RunRecord, overwrite: bool) -> Path:
    folder = folder.expanduser().resolve()
    if folder.is_relative_to((run.results / "model").resolve()) or (folder.exists() and not folder.is_dir()):
        raise InputError(f"--to {folder}: that is a file, or the model itself. Name another folder.")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise RefusedError(f"{folder} is not empty. Choose another folder, or add --overwrite.")
    return folder


def _from_here(model: Path, destination: str, access: dict[str, Any], report: Report) -> messages.ExportReply:
    if "://" not in destination:
        # Copied, not linked: the collected files are the store's, and must not change with these.
        shutil.copytree(model, destination, dirs_exist_ok=True, ignore=shutil.ignore_patterns(sending.PRIVATE))
        _remove_stale(Path(destination), sending.names_in(model))
    else:
        try:
            sending.send(model, destination, access, lambda message: report(Event("detail", message)))
        except Exception as error:  # neither client has one error for a failed upload
            raise LaunchError(f"the model could not be sent to {destination}: {error}") from error
    return sending.measure(model)


def _remove_stale(folder: Path, sent: list[str]) -> None:
    for name in sending.stale([path.name for path in folder.iterdir() if path.is_file()], sent):
        (folder / name).unlink()


def _from_host(
    holder: ModelHost, destination: str, access: dict[str, Any], merge: bool, report: Report
) -> messages.ExportReply:
    remote, is_folder = holder.remote, "://" not in destination
    merged = remote.host.folders.root / f"merged-{secrets.token_hex(4)}"
    request: messages.ExportRequest = {
        "model": str(holder.model),
        "base": holder.base,
        "revision": holder.revision,
        "merged": str(merged) if merge else None,
        "destination": None if is_folder else destination,
        "access": access,
        "trust_remote_code": holder.trusts_remote_code,
    }
    hidden = [*holder.tasks.hidden, *(access[part] for part in _SECRET_PARTS if part in access)]
    tasks = dataclasses.replace(holder.tasks, hidden=hidden)
    try:
        sent = tasks.call(remote, messages.EXPORT, request, "could not export the model")
        if is_folder:
            source = str(merged if merge else holder.model)
            listed = [Entry(**fields) for fields in remote.call(filesystem.describe, path=source)["entries"]]
            entries = [entry for entry in listed if Path(entry.path).name != sending.PRIVATE]
            Path(destination).mkdir(parents=True, exist_ok=True)
            download(remote, source, entries, Path(destination), "the model", report)
            _remove_stale(Path(destination), [entry.path for entry in entries])
    finally:
        with contextlib.suppress(LaunchError):
            remote.call(filesystem.remove, folder=str(merged.parent), patterns=[merged.name])
    return sent
