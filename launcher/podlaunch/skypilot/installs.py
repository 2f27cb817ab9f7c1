"""Moves a task's installs out of its scripts and into the job's locked environment, as far as that keeps their meaning.

From the first install that cannot be moved, such as one from a repository that the script clones, the rest stay in
the script, in their order. The script then starts by making a copy of the environment that has pip and uv.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet

from podlaunch.deploy import locks
from podlaunch.errors import InputError
from podlaunch.skypilot import commands, places, syntax
from podlaunch.skypilot.commands import Activate, Apt, CondaRun, Create, Housekeeping, Packages, PipInstall
from podlaunch.skypilot.piplines import PipLines
from podlaunch.skypilot.syntax import Command, Script
from podlaunch_payload import text
from podlaunch_payload.yamlfile import Document

_NO_OP = ":"  # the shell's command that does nothing and succeeds
# These commands affect every later install in a way that a lock cannot repeat.
_CHANGES_PIP = re.compile(
    r"\bpip3? (uninstall|config set)\b|^export (PIP_|UV_\w*INDEX|CMAKE_|FORCE_|TORCH_CUDA_|MAX_JOBS)"
)
_CHANGES_APT = re.compile(r"add-apt-repository|apt-key|sources\.list|dpkg -i")
_CHECKS_IF_INSTALLED = re.compile(
    r"""(uv |python3? -m )?pip3? (list|show|freeze)\b|python3? -c ["']import [\w., ]+["']"""
)
_TEST_COMMANDS = ("[", "[[", "test", "grep", "command", "which", "!", "true", "false")
# Releases with no wheel for Python 3.11, the oldest that locked environments have. SkyPilot's hosts have 3.10.
_NEEDS_PYTHON_310 = {"torch": SpecifierSet("<2"), "tensorflow": SpecifierSet("<2.12")}
_CONDA_ENVIRONMENTS = '"$LAUNCH_SCRATCH/conda-environments-$LAUNCH_WORKER"'


@dataclass
class Installs:
    """A task's scripts without their installs, and the packages that were taken out of them."""

    scripts: dict[str, str]
    lines: list[str]  # of a requirements file, with paths from the job's folder
    apt: list[str]
    python: str  # the version that the script must start with, if its packages cannot use podlaunch's


def move_installs(
    scripts: dict[str, str], root: Path, workdir: Path, env: dict[str, str], notes: list[str]
) -> Installs:
    """Take the installs out of the `setup` and `run` scripts, and add to `notes` what the user should know.

    `root` is the job's folder, and the scripts start in `workdir`.
    """
    parsed = {part: syntax.parse(script) for part, script in scripts.items()}
    reason, python = _needs_own_environments(list(parsed.values()))
    if reason:
        notes.append(
            f"setup: {reason}, so its environments are made on the hosts by uv, in every attempt, and are not locked"
        )
    all_commands = [command for script in parsed.values() for command in script.commands]
    mover = _Mover(PipLines(root, workdir, env), all_commands, notes, keeps_environments=bool(reason))
    scripts = {part: mover.rewrite(part, script) for part, script in parsed.items()}
    if mover.kept and not reason:
        more = f" and {len(mover.kept) - 1} more" if len(mover.kept) > 1 else ""
        notes.insert(
            0,
            f"installs: `{mover.kept[0]:.100}`{more} cannot be locked ahead. They run on the hosts in every attempt, "
            "in a copy of the environment, with the hosts' own pip settings",
        )
    return Installs(scripts, mover.requirements.lines, mover.apt, python)


def _needs_own_environments(scripts: list[Script]) -> tuple[str, str]:
    """Return why the task cannot use one locked environment, and the Python that it needs. Either may be empty."""
    code = "\n".join(script.code for script in scripts)
    actions = [commands.recognise(command) for script in scripts for command in script.commands]
    created = [action for action in actions if isinstance(action, Create)]
    installed = [word for action in actions if isinstance(action, PipInstall) for word in action.arguments]
    for word in installed:
        pin = locks.Pin(word)
        if wheel := re.search(r"-cp3(\d+)-cp3\d+-\w+\.whl", word):
            return f"the task installs a wheel for Python 3.{wheel[1]}", f"3.{wheel[1]}"
        release = re.match(r"\d+(\.\d+)*", pin.version)
        if release and pin.name in _NEEDS_PYTHON_310 and release[0] in _NEEDS_PYTHON_310[pin.name]:
            return f"{word} needs Python 3.10 or older", "3.10"
    if too_old := [create.python for create in created if create.python and int(create.python.partition(".")[2]) < 10]:
        return f"the task asks for Python {too_old[0]}", ""
    if uv_command := re.search(r"\buv (sync|run|add)\b", code):
        return f"the task uses `{uv_command[0]}`", ""
    if len({(create.name, create.is_conda) for create in created}) > 1:
        return "the task has several Python environments", ""
    if any(
        re.search(rf"{re.escape(Path(create.name).name)}/(bin/(?!activate)|lib/)", code)
        for create in created
        if create.name
    ):
        return "the task names files inside its Python environment", ""
    return "", ""


class _Mover:
    """Rewrites a task's scripts in order, and collects the installs that it removes from them.

    An install can move only if it is certain to run, that is, under no condition. With `keeps_environments` no pip
    install moves, and the task's environments are created on the hosts by uv.
    """

    def __init__(
        self, requirements: PipLines, all_commands: list[Command], notes: list[str], keeps_environments: bool
    ) -> None:
        self.requirements = requirements
        self.apt: list[str] = []
        self.kept: list[str] = []  # the installs that stay in the scripts
        self._all_commands = all_commands
        self._notes = notes
        self._keeps_environments = keeps_environments
        self._moves_pip = not keeps_environments
        self._moves_apt = True
        self._part = ""  # "setup" or "run"
        self._uncreated: set[str] = set()  # environments that `setup` creates further down

    def rewrite(self, part: str, script: Script) -> str:
        """Return the script's text without the installs that can move."""
        self._part = part
        self.requirements.go_to(places.WORKDIR)
        creating = [
            (command, action)
            for command in script.commands
            if isinstance(action := commands.recognise(command), Create)
        ]
        self._uncreated = {action.name for _, action in creating} if part == "setup" else set()
        # A branch that makes the environment is the one that a new host takes.
        certain_blocks = {block for command, _ in creating for block in command.blocks}
        edits: list[tuple[int, int, str]] = []
        for chain, following in zip(script.chains, [*script.chains[1:], None], strict=False):
            replacements = self._replacements(chain, certain_blocks.issuperset(chain[0].blocks))
            edits += _edits(script, chain, replacements, following)
        return syntax.edited(script.text, edits)

    def _replacements(self, chain: list[Command], is_reached: bool) -> list[str | None]:
        """Return the text that replaces each command of a chain. None leaves a command as it is."""
        # In `pip show x || pip install x` the package ends up installed either way, so the install counts as certain.
        is_guarded = len(chain) > 1 and chain[-2].operator == "||" and bool(_CHECKS_IF_INSTALLED.match(chain[0].text))
        replacements: list[str | None] = []
        for command in chain:
            action = commands.recognise(command)
            is_certain = is_reached and (is_guarded or command.operator not in ("||", "&"))
            replacements.append(self._replacement(command, action, is_certain))
            is_conditional = command.operator == "||" or command.words[0].raw in _TEST_COMMANDS
            if is_conditional and not is_guarded and not isinstance(action, Activate):
                is_reached = False
        if is_guarded and replacements[-1] == _NO_OP:  # the check is not needed once the install has moved
            return [_NO_OP] * len(chain)
        return replacements

    def _replacement(self, command: Command, action: commands.Action | None, is_certain: bool) -> str | None:
        match action:
            case PipInstall():
                is_moved = self._move_pip(command, action.arguments, is_certain)
                return _NO_OP if is_moved else _without_system_flags(command)
            case Apt():
                return _NO_OP if self._move_apt(action, is_certain) else None
            case Packages():
                return self._conda_install(command, action, is_certain) or _NO_OP
            case Create():
                return self._create(command, action)
            case Activate() | CondaRun() | Housekeeping():
                return self._switch(command, action)
        self._track(command, is_certain)
        return None

    def _track(self, command: Command, is_certain: bool) -> None:
        """Record what an ordinary command means for the installs after it."""
        if _CHANGES_APT.search(command.text):
            self._moves_apt = False
        if _CHANGES_PIP.search(command.text):
            self._moves_pip = False
        program, *rest = [word.value for word in command.arguments] or [""]
        if program in ("cd", "pushd", "popd"):
            self.requirements.go_to(rest[0] if is_certain and len(rest) == 1 else None)

    def _move_pip(self, command: Command, arguments: list[str], is_certain: bool) -> bool:
        """Move a pip install into the requirements if possible, and return whether it moved."""
        if self._moves_pip and is_certain and self.requirements.add(arguments):
            return True
        self._moves_pip = False  # later installs may depend on this one, so they stay too
        self.kept.append(command.text)
        return False

    def _move_apt(self, action: Apt, is_certain: bool) -> bool:
        """Move an apt command into the job's `apt` list if possible, and return whether it moved."""
        if not self._moves_apt or not is_certain or not _has_only_names(action):
            return False
        if action.action == "update":  # an install that stays in the script still needs the update
            return not any(
                isinstance(apt := commands.recognise(command), Apt) and (command.blocks or not _has_only_names(apt))
                for command in self._all_commands
            )
        # uv makes the environments, and these packages' names differ between systems.
        self.apt += [name for name in action.arguments if not re.fullmatch(r"python3[\d.]*-(venv|pip)", name)]
        return True

    def _conda_install(self, command: Command, packages: Packages, is_certain: bool) -> str | None:
        """Move a conda install if possible. Otherwise return the pip command that replaces it."""
        arguments, others = self._pip_arguments(packages)
        if others:
            self._note(
                f"{', '.join(others)} of `{command.text:.100}` is left out, since hosts have no conda. "
                "CUDA comes with torch; put other programs under `apt`"
            )
        if arguments:
            self._note(
                f"`{command.text:.100}` becomes pip's {' '.join(arguments):.200}. Check that PyPI has these names"
            )
        if not arguments or self._move_pip(command, arguments, is_certain):
            return None
        return shlex.join(["pip", "install", *arguments])

    def _pip_arguments(self, packages: Packages) -> tuple[list[str], list[str]]:
        """Return pip's arguments and the packages that pip cannot install, including those in conda's file."""
        if not packages.file:
            return packages.requirements, packages.others
        if not (path := self.requirements.path(packages.file)):
            return packages.requirements, [*packages.others, packages.file]
        try:
            dependencies = Document(path).load().data.get("dependencies") or []
        except InputError:  # a plain list of packages
            dependencies = [line for _, line in locks.logical_lines(text.read_small(path))]
        from_conda = commands.conda_packages([entry for entry in dependencies if isinstance(entry, str)])
        for_pip = [str(line) for entry in dependencies if isinstance(entry, dict) for line in entry.get("pip") or []]
        words = [word for line in for_pip for word in (line.split() if line.startswith("-") else [line])]
        return [*packages.requirements, *from_conda.requirements, *words], [*packages.others, *from_conda.others]

    def _create(self, command: Command, action: Create) -> str | None:
        """Return the replacement for a command that creates an environment, or None to keep the command."""
        self._uncreated.discard(action.name)
        install = self._conda_install(command, action.packages, is_certain=True)
        if not self._keeps_environments:
            is_same_python = action.python in ("", "3.11")
            python = "" if is_same_python else f", with Python 3.11 or later in place of {action.python}"
            self._note(f"`{command.text:.100}` is left out, since the job has an environment of its own{python}")
            return install or _NO_OP
        if command.arguments[0].value == "uv":
            # Without a pip of its own, `pip` would install into the environment that was active before.
            return None if "--seed" in command.text else command.text.replace("uv venv", "uv venv --seed", 1)
        folder = _conda_folder(action.name) if action.is_conda else action.name
        python_option = f"--python {action.python} " if action.python else ""
        create = f"uv venv --seed {python_option}{folder}"
        return f"{{ {create} && {folder}/bin/{install}; }}" if install else create

    def _switch(self, command: Command, action: Activate | CondaRun | Housekeeping) -> str | None:
        """Return the replacement for a command that enters or leaves an environment, or None to keep it."""
        if isinstance(action, CondaRun):
            start = command.arguments[action.first_word].start
            program = " ".join(word.raw for word in command.words if word.start >= start)
            return f'PATH={_conda_folder(action.name)}/bin:"$PATH" {program}' if self._keeps_environments else program
        if isinstance(action, Housekeeping):
            if action.deactivates and self._keeps_environments:
                return "{ ! declare -F deactivate >/dev/null || deactivate; }"
            return _NO_OP
        if not self._keeps_environments:
            # Tasks try to activate an environment to learn whether they must make it.
            return "false" if action.name in self._uncreated else _NO_OP
        if action.name == "base":
            return _NO_OP
        return f"source {_conda_folder(action.name)}/bin/activate 2>/dev/null" if action.is_conda else None

    def _note(self, note: str) -> None:
        self._notes.append(f"{self._part}: {note}")


def _has_only_names(apt: Apt) -> bool:
    """Return whether every argument is a package's name, and not an option, a path or a variable."""
    return all(re.fullmatch(r"[a-z0-9][a-z0-9+.:-]+", word) for word in apt.arguments)


def _conda_folder(name: str) -> str:
    return name if "/" in name else f"{_CONDA_ENVIRONMENTS}/{name or 'unnamed'}"


def _without_system_flags(command: Command) -> str | None:
    """Return the install without the words that bypass the active environment, or None if it has none."""
    kept = [word.raw for word in command.words if word.raw not in ("sudo", "--system", "--user")]
    return " ".join(kept) if len(kept) < len(command.words) else None


def _edits(
    script: Script, chain: list[Command], replacements: list[str | None], following: list[Command] | None
) -> list[tuple[int, int, str]]:
    """Return the edits for one chain of commands.

    A line that is left with nothing to do is deleted, unless a block needs the line or its exit status is used.
    """
    line_start = script.text.rfind("\n", 0, chain[0].start) + 1
    line_end = script.text.find("\n", chain[-1].end) + 1
    is_whole_line = line_start == chain[0].start and chain[-1].operator == "\n" and not chain[0].blocks
    is_joined_above = script.text[:line_start].rstrip().endswith(("&&", "||", "|"))
    is_status_used = following is None or "$?" in following[0].text
    if set(replacements) == {_NO_OP} and is_whole_line and not is_joined_above and not is_status_used:
        return [(line_start, line_end, "")]
    return [
        (command.start, command.end, new) for command, new in zip(chain, replacements, strict=True) if new is not None
    ]
