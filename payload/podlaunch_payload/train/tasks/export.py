"""The task that merges an adapter and uploads a model.

Its request comes on standard input, so that credentials stay off its command line.
"""

import sys
from pathlib import Path

from podlaunch_payload.errors import InputError
from podlaunch_payload.helper import files
from podlaunch_payload.train.modelfolder import base_name_of
from podlaunch_payload.train.tasks import messages
from podlaunch_payload.train.tasks.sending import measure, send


def main(request: messages.ExportRequest) -> messages.ExportReply:
    folder = Path(request["model"])
    if request["merged"]:
        from podlaunch_payload.train.tasks import fetch, frameworks

        base = fetch.folder_of(request["base"] or base_name_of(folder), request["revision"])
        merge = frameworks.import_module("merge").merge
        files.remove(Path(request["merged"]))
        merge(folder, base, Path(request["merged"]), request["trust_remote_code"])
        folder = Path(request["merged"])
    if request["destination"]:
        send(folder, request["destination"], request["access"], lambda message: print(message, flush=True))
    return measure(folder)


if __name__ == "__main__":
    try:
        print(messages.EXPORT.serve(main))
    except InputError as error:
        sys.exit(str(error))
