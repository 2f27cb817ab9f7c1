"""Moves a task's installs out of its scripts and into the job's locked environment, as far as that keeps their meaning.

From the first install that cannot be moved, such as one from a repository that the script clones, the rest stay in
the script, in their order. The script then starts by making a copy of the environment that has pip and uv.
"""

import re
import shlex
from dataclasses import dataclass, field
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

_NOTHING = ":"
# What these do bears on every later install, and cannot be repeated in a lock.
_CHANGES_PIP = re.compile(
    r"\bpip3? (uninstall|config set)\b|^export (PIP_|UV_\w*INDEX|CMAKE_|FORCE_|TORCH_CUDA_|MAX_JOBS)"
)
_CHANGES_APT = re.compile(r"add-apt-repository|apt-key|sources\.list|dpkg -i")
_ASKS_IF_INSTALLED = re.compile(
    r"""(uv |python3? -m )?pip3? (list|show|freeze)\b|python3? -c ["']import [\w., ]+["']"""
)
_TESTS = ("[", "[[", "test", "grep", "command", "which", "!", "true", "false")
# Releases with no wheel for Python 3.11, the oldest that locked environments have. SkyPilot's hosts have 3.10.
_NEEDS_PYTHON_310 = {"torch": SpecifierSet("<2"), "tensorflow": SpecifierSet("<2.12")}
_CONDA_ENVIRONMENTS = '"$LAUNCH_SCRATCH/conda-environments-$LAUNCH_WORKER"'


@dataclass
class Installs:
    """`lines` are those of a requirements file, with paths from the job's folder."""

    scripts: dict[str, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    apt: list[str] = field(default_factory=list)
    python: str = ""  # that the script is to start with, where its packages need another than podlaunch's


def move_installs(
    scripts: dict[str, str], root: Path, workdir: Path, env: dict[str, str], notes: list[str]
) -> Installs:
    """`scripts` are `setup` and `run`. `root` is the job's folder, and the scripts start in `workdir`."""
    parsed = {part: syntax.parse(script) for part, script in scripts.items()}
    reason, python = _needs_own_environments(list(parsed.values()))
    if reason:
        notes.append(
            f"setup: {reason}, so its environments are made on the hosts by uv, in every attempt, and are not locked"
        )
    mover = _Mover(root, workdir, env, notes, keeps_environments=bool(reason))
    mover.found.python = python
    for part, script in parsed.items():
        mover.move(part, script, [command for each in parsed.values() for command in each.commands])
    if mover.kept and not reason:
        more = f" and {len(mover.kept) - 1} more" * (len(mover.kept) > 1)
        notes.insert(
            0,
            f"installs: `{mover.kept[0]:.100}`{more} cannot be locked ahead. They run on the hosts in every attempt, "
            "in a copy of the environment, with the hosts' own pip settings",
        )
    return mover.found


def _needs_own_environments(scripts: list[Script]) -> tuple[str, str]:
    """Returns why the task cannot use one locked environment, if it cannot, and the Python that it must start with."""
    code = "\n".join(script.code for script in scripts)
    actions = [commands.recognise(command) for script in scripts for command in script.commands]
    made = [action for action in actions if isinstance(action, Create)]
    installed = [word for action in actions if isinstance(action, PipInstall) for word in action.arguments]
    for word in installed:
        pin = locks.Pin(word)
        if wheel := re.search(r"-cp3(\d+)-cp3\d+-\w+\.whl", word):
            return f"the task installs a wheel for Python 3.{wheel[1]}", f"3.{wheel[1]}"
        release = re.match(r"\d+(\.\d+)*", pin.version)
        if release and pin.name in _NEEDS_PYTHON_310 and release[0] in _NEEDS_PYTHON_310[pin.name]:
            return f"{word} needs Python 3.10 or older", "3.10"
    if old := [each.python for each in made if each.python and int(each.python.partition(".")[2]) < 10]:
        return f"the task asks for Python {old[0]}", ""
    if found := re.search(r"\buv (sync|run|add)\b", code):
        return f"the task uses `{found[0]}`", ""
    if len({(each.name, each.is_conda) for each in made}) > 1:
        return "the task has several Python environments", ""
    if any(
        re.search(rf"{re.escape(Path(each.name).name)}/(bin/(?!activate)|lib/)", code) for each in made if each.name
    ):
        return "the task names files inside its Python environment", ""
    return "", ""


class _Mover:
    def __init__(
        self, root: Path, workdir: Path, env: dict[str, str], notes: list[str], keeps_environments: bool
    ) -> None:
        self.found = Installs()
        self.kept: list[str] = []  # the installs that stay in the scripts
        self._requirements = PipLines(root, workdir, env)
        self._notes = notes
        self._keeps_environments = keeps_environments
        self._moves_pip = not keeps_environments
        self._moves_apt = True
        self._part = ""
        self._not_made_yet: set[str] = set()

    def move(self, part: str, script: Script, every_command: list[Command]) -> None:
        self._part = part
        self._requirements.go_to(places.WORKDIR)
        creating = [
            (each, action) for each in script.commands if isinstance(action := commands.recognise(each), Create)
        ]
        self._not_made_yet = {action.name for _, action in creating} if part == "setup" else set()
        # A branch that makes the environment is the one that a new host takes.
        certain = {block for command, _ in creating for block in command.blocks}
        edits: list[tuple[int, int, str]] = []
        for chain, following in zip(script.chains, [*script.chains[1:], None], strict=False):
            replacements = self._replacements(chain, certain.issuperset(chain[0].blocks), every_command)
            edits += _edits(script, chain, replacements, following)
        self.found.scripts[part] = syntax.edited(script.text, edits)
        self.found.lines = self._requirements.lines

    def _replacements(self, chain: list[Command], is_reached: bool, every_command: list[Command]) -> list[str | None]:
        """What takes the place of each command of a chain. None leaves a command as it is."""
        is_guarded = bool(_ASKS_IF_INSTALLED.match(chain[0].text)) and [each.operator for each in chain[-2:-1]] == [
            "||"
        ]
        replacements: list[str | None] = []
        for command in chain:
            action = commands.recognise(command)
            is_certain = is_reached and (is_guarded or command.operator not in ("||", "&"))
            replacements.append(self._replacement(command, action, is_certain, every_command))
            is_conditional = command.operator == "||" or command.words[0].raw in _TESTS
            if is_conditional and not is_guarded and not isinstance(action, Activate):
                is_reached = False
        if is_guarded and replacements[-1] == _NOTHING:  # `pip show x || pip install x`
            return [_NOTHING] * len(chain)
        return replacements

    def _replacement(
        self, command: Command, action: commands.Action | None, is_certain: bool, every_command: list[Command]
    ) -> str | None:
        match action:
            case PipInstall():
                return self._pip(command, action.arguments, is_certain) or _for_a_virtual_environment(command)
            case Apt():
                return self._apt(action, is_certain, every_command)
            case Packages():
                return self._conda_install(command, action, is_certain) or _NOTHING
            case Create():
                return self._create(command, action)
            case Activate() | CondaRun() | Housekeeping():
                return self._switch(command, action)
        self._follow(command, is_certain)
        return None

    def _follow(self, command: Command, is_certain: bool) -> None:
        """Keeps track of what an ordinary command means for the installs after it."""
        self._moves_apt &= not _CHANGES_APT.search(command.text)
        self._moves_pip &= not _CHANGES_PIP.search(command.text)
        program, *rest = [word.value for word in command.arguments] or [""]
        if program in ("cd", "pushd", "popd"):
            self._requirements.go_to(rest[0] if is_certain and len(rest) == 1 else None)

    def _pip(self, command: Command, arguments: list[str], is_certain: bool) -> str | None:
        """Moves an install if it can, and then returns what stands in for it."""
        if not (self._moves_pip and is_certain and self._requirements.add(arguments)):
            self._moves_pip = False
            self.kept.append(command.text)
            return None
        return _NOTHING

    def _apt(self, action: Apt, is_certain: bool, every_command: list[Command]) -> str | None:
        def is_plain(each: Apt) -> bool:
            return all(re.fullmatch(r"[a-z0-9][a-z0-9+.:-]+", word) for word in each.arguments)

        if not self._moves_apt or not is_certain or not is_plain(action):
            return None
        if action.action == "update":  # which an install that stays in the script still needs
            others = [(each, apt) for each in every_command if isinstance(apt := commands.recognise(each), Apt)]
            return None if any(each.blocks or not is_plain(apt) for each, apt in others) else _NOTHING
        # uv makes the environments, and these packages' names differ between systems.
        self.found.apt += [name for name in action.arguments if not re.fullmatch(r"python3[\d.]*-(venv|pip)", name)]
        return _NOTHING

    def _conda_install(self, command: Command, packages: Packages, is_certain: bool) -> str | None:
        """Returns the pip command that takes the place of conda's, if one is needed."""
        arguments, others = self._with_file(packages)
        if others:
            self._note(
                f"{', '.join(others)} of `{command.text:.100}` is left out, since hosts have no conda. "
                "CUDA comes with torch; put other programs under `apt`"
            )
        if arguments:
            self._note(
                f"`{command.text:.100}` becomes pip's {' '.join(arguments):.200}. Check that PyPI has these names"
            )
        if not arguments or self._pip(command, arguments, is_certain):
            return None
        return shlex.join(["pip", "install", *arguments])

    def _with_file(self, packages: Packages) -> tuple[list[str], list[str]]:
        """Returns pip's arguments and the other packages, with those of conda's file."""
        if not packages.file:
            return packages.requirements, packages.others
        if not (path := self._requirements.path(packages.file)):
            return packages.requirements, [*packages.others, packages.file]
        try:
            listed = Document(path).load().data.get("dependencies") or []
        except InputError:  # a plain list of packages
            listed = [line for _, line in locks.logical_lines(text.read_small(path))]
        from_conda = commands.conda_packages([each for each in listed if isinstance(each, str)])
        for_pip = [str(line) for each in listed if isinstance(each, dict) for line in each.get("pip") or []]
        words = [word for line in for_pip for word in (line.split() if line.startswith("-") else [line])]
        return [*packages.requirements, *from_conda.requirements, *words], [*packages.others, *from_conda.others]

    def _create(self, command: Command, action: Create) -> str | None:
        self._not_made_yet.discard(action.name)
        install = self._conda_install(command, action.packages, is_certain=True)
        if not self._keeps_environments:
            python = f", with Python 3.11 or later in place of {action.python}" * (action.python not in ("", "3.11"))
            self._note(f"`{command.text:.100}` is left out, since the job has an environment of its own{python}")
            return install or _NOTHING
        if command.arguments[0].value == "uv":
            # Without a pip of its own, `pip` would install into the environment that was active before.
            return None if "--seed" in command.text else command.text.replace("uv venv", "uv venv --seed", 1)
        folder = _conda_folder(action.name) if action.is_conda else action.name
        making = f"uv venv --seed {f'--python {action.python} ' * bool(action.python)}{folder}"
        return f"{{ {making} && {folder}/bin/{install}; }}" if install else making

    def _switch(self, command: Command, action: Activate | CondaRun | Housekeeping) -> str | None:
        """Replaces a command that enters or leaves an environment."""
        if isinstance(action, CondaRun):
            program = " ".join(
                word.raw for word in command.words if word.start >= command.arguments[action.first_word].start
            )
            return f'PATH={_conda_folder(action.name)}/bin:"$PATH" ' * self._keeps_environments + program
        if isinstance(action, Housekeeping):
            return (
                "{ ! declare -F deactivate >/dev/null || deactivate; }"
                if action.deactivates and self._keeps_environments
                else _NOTHING
            )
        if not self._keeps_environments:
            # Tasks try to activate an environment to learn whether they must make it.
            return "false" if action.name in self._not_made_yet else _NOTHING
        if action.name == "base":
            return _NOTHING
        return f"source {_conda_folder(action.name)}/bin/activate 2>/dev/null" if action.is_conda else None

    def _note(self, note: str) -> None:
        self._notes.append(f"{self._part}: {note}")


def _conda_folder(name: str) -> str:
    return name if "/" in name else f"{_CONDA_ENVIRONMENTS}/{name or 'unnamed'}"


def _for_a_virtual_environment(command: Command) -> str | None:
    """Returns an install without the words that would send it past the active environment, if it has any."""
    kept = [word.raw for word in command.words if word.raw not in ("sudo", "--system", "--user")]
    return " ".join(kept) if len(kept) < len(command.words) else None


def _edits(
    script: Script, chain: list[Command], replacements: list[str | None], following: list[Command] | None
) -> list[tuple[int, int, str]]:
    """Deletes a line that is left with nothing to do, unless a block needs it or its exit status is used."""
    line_start = script.text.rfind("\n", 0, chain[0].start) + 1
    line_end = script.text.find("\n", chain[-1].end) + 1
    is_whole_line = line_start == chain[0].start and chain[-1].operator == "\n" and not chain[0].blocks
    is_joined_above = script.text[:line_start].rstrip().endswith(("&&", "||", "|"))
    is_status_used = following is None or "$?" in following[0].text
    if set(replacements) == {_NOTHING} and is_whole_line and not is_joined_above and not is_status_used:
        return [(line_start, line_end, "")]
    return [(each.start, each.end, new) for each, new in zip(chain, replacements, strict=True) if new is not None]
