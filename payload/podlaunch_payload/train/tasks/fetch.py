"""The task that downloads a model from the Hub.

`python -m podlaunch_payload.train.tasks.fetch [--resolve] [--no-weights] MODEL [REVISION]` prints its reply as a last
line of JSON. With --resolve it only finds the commit.
"""

import contextlib
import functools
import json
import sys
import threading
from pathlib import Path

import huggingface_hub

from podlaunch_payload.errors import InputError
from podlaunch_payload.train import retrying
from podlaunch_payload.train.tasks import messages

COMPANIONS = (".json", ".jinja", ".model", ".txt", ".tiktoken", ".py")
_WEIGHTS = (".safetensors", ".bin")
_NOT_THE_MODEL = ("consolidated", "adapter_")
_OTHER_WEIGHTS = (*_WEIGHTS, ".gguf", ".onnx", ".h5", ".msgpack", ".pth", ".pt", ".npz")
_REPORT_SECONDS = 5
_TIMEOUT_SECONDS = 30


def resolve(model: str, revision: str | None, token: str | bool | None) -> str:
    """Return the commit of a revision.

    This asks for a file, because a gated model shows its listing even to those who may not download it.
    """
    # Slow to import, and of no use to a job whose model is a folder.
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

    url = huggingface_hub.hf_hub_url(model, "config.json", revision=revision)
    token_advice = (
        "Check that HF_TOKEN may read it." if token else "Export HF_TOKEN, and add `secrets: [HF_TOKEN]` to the job."
    )
    try:
        return str(huggingface_hub.get_hf_file_metadata(url, token=token, timeout=_TIMEOUT_SECONDS).commit_hash)
    except GatedRepoError:
        raise InputError(
            f"train.model: {model} is gated. Accept its terms on its page at the Hub. {token_advice}"
        ) from None
    except RevisionNotFoundError:
        raise InputError(f"train.revision: {model} has no revision {revision}. Name a branch, tag or commit.") from None
    except RepositoryNotFoundError:
        raise InputError(
            f"train.model: {model} was not found on the Hub. Check its spelling. If it is private: {token_advice}"
        ) from None
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            problem = f"train.model: the Hub refuses {model}. Check its spelling. If it is private: {token_advice}"
            raise InputError(problem) from None
        if error.response.status_code == 404:
            raise InputError(f"train.model: {model} has no config.json. Name a whole transformers model.") from None
        raise


def needed(names: list[str]) -> list[str]:
    """Return the files of a repository that training needs, the weights first.

    Repositories often hold the weights twice: as .bin, under original/, or consolidated for another runtime.
    """
    candidates = [name for name in names if "/" not in name or name.startswith("additional_chat_templates/")]
    safetensors = [name for name in candidates if name.endswith(".safetensors") and not name.startswith(_NOT_THE_MODEL)]
    weights = safetensors or [name for name in candidates if name.startswith("pytorch_model") and name.endswith(".bin")]
    return weights + [name for name in candidates if name.endswith(COMPANIONS)]


def look_up(
    model: str, revision: str | None, token: str | bool | None, with_weights: bool, retries: retrying.Retries
) -> tuple[str, list[str]]:
    """Return the commit and the files to get from it. Raise InputError if the model cannot be read or trained."""
    commit = retrying.call(lambda: resolve(model, revision, token), retries)
    listed = retrying.call(lambda: huggingface_hub.list_repo_files(model, revision=commit, token=token), retries)
    if not with_weights:
        return commit, [name for name in needed(listed) if not name.endswith(_WEIGHTS)]
    check_weights(model, listed)
    return commit, needed(listed)


def check_weights(model: str, names: list[str]) -> None:
    """Raise InputError unless the model's files include weights that transformers loads."""
    if any(name.endswith(_WEIGHTS) for name in needed(names)):
        return
    others = [name for name in names if name.endswith(_OTHER_WEIGHTS)]
    held = f", only {others[0]}" if others else ""
    if len(others) > 1:
        held += " and similar files"
    raise InputError(
        f"train.model: {model} has no weights that transformers can train{held}. Name a model with model.safetensors "
        "or pytorch_model.bin, such as the one that this was made from, or set `method: scratch`."
    )


def has_weights(folder: Path) -> bool:
    """Return whether a folder holds the model's weights, with every shard that their index lists."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (index := folder / f"{name}.index.json").exists():
            if all((folder / shard).exists() for shard in json.loads(index.read_text())["weight_map"].values()):
                return True
        elif (folder / name).exists():
            return True
    return False


def download(model: str, revision: str | None, config_only: bool = False, with_weights: bool = True) -> Path:
    """Download a model and return its folder in the cache. If the Hub is unreachable, use a complete cached copy."""
    cached = _complete_copy(model, revision, with_weights)
    retries = retrying.FOR_A_CHECK if cached else retrying.FOR_A_DOWNLOAD
    try:
        commit, names = look_up(model, revision, huggingface_hub.get_token(), with_weights, retries)
    except InputError:
        raise
    except Exception:  # the Hub's client has no single error class for a failed connection
        if not cached:
            raise
        print("the Hub does not answer, so the copy on this host is used")
        return cached

    # The cache learns a branch's commit only from a download by the branch's name, and `_complete_copy` needs that.
    for reference in dict.fromkeys((revision, commit)):
        get_config = functools.partial(huggingface_hub.hf_hub_download, model, "config.json", revision=reference)
        folder = Path(retrying.call(get_config, retrying.FOR_A_DOWNLOAD)).parent
    if config_only:
        return folder
    done = threading.Event()
    threading.Thread(target=_print_progress, args=(folder.parents[1] / "blobs", done), daemon=True).start()
    try:
        # The weights come last, so that a copy which has them has everything.
        for part in ([name for name in names if name.endswith(COMPANIONS)], names):
            retrying.call(functools.partial(_get_files, model, commit, part, None), retrying.FOR_A_DOWNLOAD)
    finally:
        done.set()
    return folder


def _complete_copy(model: str, revision: str | None, with_weights: bool) -> Path | None:
    """Return the model's folder in the cache, or None unless its download was finished."""
    config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if (has_weights(folder) if with_weights else any(folder.glob("tokenizer*"))) else None


def _get_files(model: str, commit: str, names: list[str], token: str | None) -> Path:
    folder = Path(huggingface_hub.snapshot_download(model, revision=commit, allow_patterns=names, token=token))
    # If the Hub fails to list the files, the client returns whatever it has of them, and raises no error.
    for name in names:
        if not (folder / name).exists():
            huggingface_hub.hf_hub_download(model, name, revision=commit, token=token)
    return folder


def folder_of(model: str, revision: str | None) -> Path:
    """Return the folder of a model, which is downloaded first unless `model` is an absolute path."""
    return Path(model) if Path(model).is_absolute() else download(model, revision)


def download_companions(model: str, revision: str | None, token: str | None) -> Path:
    """Download a model's files except its weights, with the `token` that the hosts will have."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    commit, names = look_up(model, revision, token or False, False, retrying.FOR_A_CHECK)
    with disable_progress_bars():
        return retrying.call(lambda: _get_files(model, commit, names, token), retrying.FOR_A_CHECK)


def _print_progress(blobs: Path, done: threading.Event) -> None:
    before = _size(blobs)
    while not done.wait(_REPORT_SECONDS):
        with contextlib.suppress(OSError):  # a finished file has just been renamed
            size = _size(blobs)
            gained, before = size - before, size
            print(f"{size / 1e9:.1f}{messages.FETCHED_SO_FAR}{gained / _REPORT_SECONDS / 1e6:.0f} MB/s", flush=True)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*") if path.is_file())


def main(arguments: list[str]) -> messages.FetchReply:
    folder = download(*messages.FetchRequest.parse(arguments))
    return {"folder": str(folder), "revision": folder.name, "bytes": _size(folder)}


if __name__ == "__main__":
    try:
        print(json.dumps(main(sys.argv[1:])))
    except InputError as error:
        sys.exit(str(error))
    except Exception as error:
        if not retrying.is_unreachable(error):
            raise
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        sys.exit(f"the Hub cannot be reached: {cause}. Try `launch resume` later, or add `stage: [model]` to the job.")
