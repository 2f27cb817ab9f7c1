"""The only code that is sent on the SSH command line.

It reads the helper's sources from stdin, and starts the helper.
"""

import importlib.machinery
import json
import os
import sys
from typing import Any

GREETING = b"podlaunch-helper-greets"
SOURCES_FOLLOW = b"podlaunch-helper-sources "
READY = b"podlaunch-helper-ready"


def start() -> None:
    os.write(1, GREETING)
    line = b""
    while not line.startswith(SOURCES_FOLLOW):
        line = sys.stdin.buffer.readline() or sys.exit(1)
    sources = json.loads(line[len(SOURCES_FOLLOW) :])

    class Importer:
        def find_spec(self, name: str, *_: Any) -> Any:
            loader: Any = self
            return importlib.machinery.ModuleSpec(name, loader, is_package=True) if name in sources else None

        def create_module(self, _: Any) -> None:
            return None

        def exec_module(self, module: Any) -> None:
            exec(compile(sources[module.__name__], module.__name__, "exec"), module.__dict__)

    sys.meta_path.insert(0, Importer())
    helper = importlib.import_module("podlaunch_payload.helper.main")
    os.write(1, READY)
    helper.serve()


if __name__ == "__main__":
    start()
