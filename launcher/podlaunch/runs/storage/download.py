"""What an ended attempt has left in the store, and how it comes to lie in `runs/NAME/`."""

import operator
from collections.abc import Sequence

from podlaunch.checkpoints import bucket_sync, result_folders, unstored
from podlaunch.progress import Event, size_text
from podlaunch.runs.decide import HostObservation
from podlaunch.runs.record import Attempt, Progress, RunRecord
from podlaunch.runs.storage import logs
from podlaunch.spec import transfer
from podlaunch_payload.store import commits

# Of a model, and of other output.
UNASKED_BYTES = 2 * 10**9
_KEPT_WARNINGS = 20
NOTHING_COLLECTED = (
    "the job left nothing to collect: no model, no checkpoint and no output. Save with Trainer.save_model, write to "
    "$LAUNCH_OUTPUT_DIR, or list files under `outputs`."
)


def has_model(run: RunRecord, attempt: Attempt) -> bool:
    manifests = commits.read_manifests(run.store, commits.results_prefix(attempt.number), run.header.workers)
    return any(entry.path.startswith("model/") for manifest in manifests for entry in manifest.files)


def bring_down(run: RunRecord, attempt: Attempt, most_bytes: float) -> None:
    """From the bucket to its mirror: the rest of the logs, and such results as are no larger than `most_bytes`."""
    if (bucket := run.bucket) is None:
        return
    for worker in range(run.header.workers):
        for key_of in (commits.log_key, commits.metrics_key):
            bucket_sync.bring_rest(bucket, run.mirror, key_of(attempt.number, worker))
        logs.show_log(run, attempt.number, worker)
    results = commits.results_prefix(attempt.number)
    loose = [commits.loose_prefix(attempt.number, step) for step in commits.loose_steps(bucket, attempt.number)]
    for prefix, below in ((results, "model/"), (results, "output/"), *((each, "") for each in loose)):
        manifests, what = commits.read_manifests(bucket, prefix, run.header.workers), f"the {below[:-1] or 'output'}"
        size = sum(entry.size for manifest in manifests for entry in manifest.files if entry.path.startswith(below))
        if size <= most_bytes:
            wanted = operator.methodcaller("startswith", below)
            bucket_sync.bring_parts(bucket, run.mirror, prefix, manifests, what, run.report, wanted)
        elif most_bytes:
            advice = f"`launch collect {run.name}` brings it here"
            advice += f", for {cost}" if (cost := transfer.download_text(bucket.url, size)) else ""
            run.report(
                Event("phase", f"{what.capitalize()} ({size_text(size)}) is in {bucket.where(prefix)}. {advice}")
            )


def is_stored(run: RunRecord, attempt: Attempt) -> bool:
    """False if results that were collected have since been removed from the store, or cut short."""
    return commits.read_whole(run.store, commits.results_prefix(attempt.number)) is not None


def is_empty_handed(run: RunRecord, attempt: Attempt) -> bool:
    manifests = commits.read_whole(run.store, commits.results_prefix(attempt.number)) or []
    has_files = any(not entry.is_folder for manifest in manifests for entry in manifest.files)
    if attempt.left_on or has_files:
        return False
    return not (commits.committed(run.store) or commits.loose_steps(run.store, attempt.number))


def warn_of_loose_step(run: RunRecord, step: int, sights: Sequence[HostObservation]) -> None:
    lacking = ", ".join(str(sight.worker) for sight in sights if not sight.status or step not in sight.status.sealed)
    problem = f"checkpoint-{step} has no .done file on worker {lacking}, so it is collected as output"
    run.report(Event("warning", f"{problem} and cannot be resumed. Every host must write one."))


def report_unstored(run: RunRecord, attempt: Attempt, sights: Sequence[HostObservation], keep: int) -> set[int]:
    """Warn of the attempt's saves that are neither in the store nor pruned by `keep`, and return their steps."""
    if any(claim.attempt > attempt.number for claim in commits.claims(run.store)):
        return set()  # that attempt has abandoned or pruned this one's steps since
    committed = [commit.id.step for commit in commits.committed(run.store) if commit.id.attempt == attempt.number]
    stored = {*committed, *commits.loose_steps(run.store, attempt.number)}
    steps = unstored.unstored_steps({sight.worker: sight.status for sight in sights if sight.status}, stored, keep)
    for message in unstored.warnings_of(steps):
        warn(run, attempt, message)
    return set(steps)


def report_output(run: RunRecord, attempt: Attempt, sights: Sequence[HostObservation]) -> None:
    """Warn of `outputs` that no host had, and of files that have replaced an earlier attempt's in `output/`."""
    unmatched = [set(sight.status.unmatched_outputs) for sight in sights if sight.status]
    for pattern in sorted(set.intersection(*unmatched)) if attempt.succeeded and unmatched else ():
        warn(run, attempt, f"outputs: '{pattern}' matches nothing in the job's folder on any host")
    newest = _output_hashes(run, attempt.number) if attempt.number > 1 else {}
    for number in range(attempt.number - 1, 0, -1) if newest else ():
        earlier = _output_hashes(run, number)
        shared = {key: newest.pop(key) for key in earlier.keys() & newest.keys()}
        if replaced := sorted({path for (worker, path), sha256 in shared.items() if earlier[worker, path] != sha256}):
            named = ", ".join(replaced[:3]) + (f" and {len(replaced) - 3:,} more" if len(replaced) > 3 else "")
            place = run.store.where(commits.results_prefix(number))
            warn(run, attempt, f"attempt {attempt.number} wrote {named} anew. Attempt {number}'s version is in {place}")


def _output_hashes(run: RunRecord, attempt: int) -> dict[tuple[int, str], str]:
    manifests = commits.read_manifests(run.store, commits.results_prefix(attempt), run.header.workers)
    entries = ((manifest.worker, entry) for manifest in manifests for entry in manifest.files)
    return {(worker, entry.path): entry.sha256 for worker, entry in entries if entry.path.startswith("output/")}


def warn(run: RunRecord, attempt: Attempt, message: str) -> None:
    """Report a warning about a save or a result, and keep the latest ones for `launch status`."""
    run.report(Event("warning", message))
    if message not in attempt.warnings:
        attempt.warnings = [*attempt.warnings, message][-_KEPT_WARNINGS:]


def lay_out(run: RunRecord, progress: Progress) -> None:
    """Make `runs/NAME/` again from the store alone."""
    workers, last = run.header.workers, progress.attempt.number
    result_folders.show_checkpoints(run.mirror, run.results)
    for attempt in progress.attempts:
        result_folders.show_results(run.mirror, run.results, attempt.number, workers, attempt.succeeded)
    for worker in range(workers):
        if any(logs.stored_log(run, number, worker).exists() for number in range(1, last + 1)):
            run.log(worker).unlink(missing_ok=True)
        logs.show_log(run, last, worker)
    logs.Metrics(run, last).show()
