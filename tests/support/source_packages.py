"""Source packages whose build imports another package. Their backend needs no index, and notes each build."""

import shutil
import tarfile
from pathlib import Path

from support import wheels

BACKEND = """
import os, pathlib, uuid
import {imports}
import wheels

def build_wheel(folder, config_settings=None, metadata_directory=None):
    with open({log!r}, "a") as log:
        log.write("{name}\\n")
    {also}
    built = {{"token": uuid.uuid4().hex, "against": {imports}.VERSION, "mode": os.environ.get("{mode}")}}
    built |= {{"settings": config_settings or {{}}, "jobs": os.environ.get("MAX_JOBS")}}
    wheels.make_wheel(pathlib.Path(folder), "{name}", "1", {requires!r}, f"BUILT = {{built!r}}")
    return "{name}-1-py3-none-any.whl"
"""


def make_source(folder, name, log, imports="torch", requires=("torch",), also="", files=()):
    """A project as in a repository. Only its setup.py, which is never run, states its metadata."""
    folder.mkdir(parents=True)
    fields = {"name": name, "log": str(log), "imports": imports, "requires": list(requires), "also": also}
    (folder / "backend.py").write_text(BACKEND.format(mode=f"{name.upper()}_MODE", **fields))
    (folder / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]\n')
    (folder / "setup.py").write_text(
        f"NAME = {name!r}\nsetup(name=NAME, version='1', install_requires={list(requires)})"
    )
    shutil.copy(wheels.__file__, folder)
    for file, content in dict(files).items():
        (folder / file).write_text(content)
    return folder


def make_sdist(links, name, log, metadata="2.4", requires=("torch",), **options):
    """An sdist in the folder `links`. uv trusts its PKG-INFO from metadata version 2.2, and else runs its build."""
    project = make_source(Path(links).parent / f"sources/{name}-1", name, log, requires=requires, **options)
    needs = "".join(f"Requires-Dist: {need}\n" for need in requires)
    (project / "PKG-INFO").write_text(f"Metadata-Version: {metadata}\nName: {name}\nVersion: 1\n{needs}")
    links.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path := links / f"{name}-1.tar.gz", "w:gz") as archive:
        archive.add(project, project.name)
    return path
