"""The table of patches, and the start-up hook that installs from it."""

import ast
import errno
import importlib
import re
import sys
import types

import pytest

from podlaunch import paths
from podlaunch.deploy import locks
from podlaunch.errors import InputError
from podlaunch.spec.environment import bundled_environments, read_wants
from podlaunch_payload import startup
from podlaunch_payload.agent import hardlinks, masking
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.startup import guard, table
from podlaunch_payload.startup.table import PATCHES, Patch
from podlaunch_payload.train import jax, xla
from podlaunch_payload.train.patches import joining, rehearsal
from support.wheels import make_wheel

TRAIN = paths.payload() / "train"
EVERY_VARIABLE = {patch.variable: "1" for patch in PATCHES}


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    """Installs the library `abacus` 1.4, and returns a function that makes the table hold patches for it."""
    make_wheel(tmp_path, "abacus", "1.4", source="calls = []\nclass Frame:\n    rows = 10")
    monkeypatch.setattr(guard, "_process", guard._Process())
    monkeypatch.syspath_prepend(next(tmp_path.glob("*.whl")))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    code = types.ModuleType("podlaunch_payload.train.made_up")
    code.first = lambda module: module.calls.append("first")
    code.second = lambda module: module.calls.append("second")
    code.missing = lambda module: module.beads
    code.missing_module = lambda _: importlib.import_module("abacus.beads")
    code.other_package = lambda _: importlib.import_module("no_such_package")
    code.half = lambda module: (setattr(module.Frame, "rows", 0), setattr(module.Frame, "new", 1), module.beads)
    monkeypatch.setitem(sys.modules, code.__name__, code)

    def fill(**options_by_function):
        entries = options_by_function.items()
        patches = [Patch("abacus", f"made_up:{name}", "abacus", ("2.0",), **options) for name, options in entries]
        monkeypatch.setattr(table, "PATCHES", patches)

    yield fill
    sys.modules.pop("abacus", None)


@pytest.fixture
def warnings(tmp_path, monkeypatch):
    """Makes this process a rank of an attempt, and returns a function that gives the warnings that its agent finds."""
    monkeypatch.setenv("LAUNCH_ATTEMPT_DIR", str(tmp_path / "attempt"))
    return lambda: hardlinks.new_warnings(AttemptFolder(tmp_path / "attempt"), set())


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_new_entry_is_installed_in_the_tables_order(made_up, is_imported_first):
    made_up(second={}, first={}, missing={"variable": "NOT_SET_FOR_THIS_JOB"})
    if is_imported_first:
        importlib.import_module("abacus")
    startup.install()
    assert ("abacus" in sys.modules) == is_imported_first
    assert importlib.import_module("abacus").calls == ["second", "first"]


def test_a_patch_with_another_trigger_waits_for_it(made_up):
    made_up(first={"trigger": "xla-threads"}, second={"trigger": "xla-start"})
    startup.install()
    assert importlib.import_module("abacus").calls == []
    startup.apply_patches("xla-threads")
    assert sys.modules["abacus"].calls == ["first"]


@pytest.mark.parametrize("function", ["missing", "missing_module", "half"])
def test_a_patch_that_cannot_be_applied_is_undone_with_one_warning(made_up, warnings, function):
    made_up(**{function: {"provides": "its sums"}}, second={})
    startup.install()
    abacus = importlib.import_module("abacus")
    assert abacus.calls == ["second"] and abacus.Frame.rows == 10 and not hasattr(abacus.Frame, "new")
    (warning,) = warnings()
    assert re.match(r".* abacus 1\.4 failed .*beads.* goes on without its sums\. Put abacus==2\.0\.\* in", warning)


def test_only_worker_0_warns_of_what_fails_on_every_host(made_up, warnings, monkeypatch):
    monkeypatch.setenv("LAUNCH_WORKER", "1")
    made_up(missing={})
    startup.install()
    importlib.import_module("abacus")
    assert warnings() == []
    with guard.bookkeeping("abacus", "this host's files"):
        raise PermissionError("no")
    assert len(warnings()) == 1


@pytest.mark.parametrize("function", ["missing", "missing_module"])
def test_an_essential_patch_fails_with_the_package_its_version_and_the_next_step(made_up, function):
    made_up(**{function: {"is_essential": True}})
    startup.install()
    with pytest.raises(InputError, match=r"abacus 1\.4 lacks .*beads.* Put abacus==2\.0\.\* in"):
        importlib.import_module("abacus")


def test_another_packages_absence_is_not_blamed_on_the_patched_one(made_up):
    made_up(other_package={"is_essential": True})
    startup.install()
    with pytest.raises(ModuleNotFoundError, match="no_such_package"):
        importlib.import_module("abacus")


def test_the_built_in_trainer_fails_for_a_patch_that_was_or_would_be_given_up(made_up, warnings):
    made_up(missing={})
    startup.install()
    abacus = importlib.import_module("abacus")
    with pytest.raises(InputError, match="beads"):
        guard.fail_loudly()
    with pytest.raises(InputError, match="rods"), guard.bookkeeping("abacus", "its sums"):
        print(abacus.rods)


def test_failed_bookkeeping_warns_once_and_hides_secrets(made_up, warnings, monkeypatch):
    monkeypatch.setenv("TOKEN", "very-secret-value")
    monkeypatch.setenv(masking.MASKED_NAMES, "TOKEN")

    @guard.bookkeeping("abacus", "its sums")
    def add(step):
        raise ValueError(f"step {step} with very-secret-value")

    assert [add(1), add(2)] == [None, None]
    (warning,) = warnings()
    assert "without its sums" in warning and "ValueError: step 1 with" in warning and "very-secret" not in warning


@pytest.mark.parametrize(
    ("error", "is_collective"),
    [
        (InputError("the ranks never joined"), False),
        (OSError(errno.ENOSPC, "No space left on device"), False),
        (MemoryError(), False),
        (KeyboardInterrupt(), False),
        (RuntimeError("Connection closed by peer"), True),
        (PermissionError("on this host alone"), True),
    ],
)
def test_deliberate_errors_pass_and_so_do_those_that_would_leave_other_ranks_waiting(warnings, error, is_collective):
    with pytest.raises(type(error)) as raised, guard.bookkeeping("abacus", "its sums", is_collective=is_collective):
        raise error
    assert raised.value is error and warnings() == []


def test_the_tested_versions_are_those_of_the_bundled_locks():
    pinned = set()
    for folder in bundled_environments().values():
        for path in folder.glob("lock*.txt"):
            pins = locks.parse(path.read_text())
            pinned |= {(pin.name, ".".join(pin.version.split(".")[:2])) for pin in pins}
    assert {(patch.package, series) for patch in PATCHES for series in patch.tested} <= pinned


def test_the_tables_variables_are_those_that_the_engines_set():
    named = {xla.MODE_VARIABLE, jax.COORDINATOR_VARIABLE, joining.MUST_JOIN_VARIABLE, rehearsal.VARIABLE}
    easylm = read_wants(bundled_environments()["easylm-cpu"]).variables
    assert set(EVERY_VARIABLE) - {""} == named | {name for name in easylm if name.startswith("LAUNCH_")}


def patches_a_library(function, libraries):
    """Return whether a function assigns to an attribute of a library's module, or of a variable named `*_class`."""
    owners = libraries | imported_libraries(function)
    owners |= {arg.arg for arg in function.args.args if arg.annotation and ast.unparse(arg.annotation) == "ModuleType"}
    for node in ast.walk(function):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            owner = ast.unparse(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
            owner = ast.unparse(node.args[0])
        else:
            continue
        if owner.partition(".")[0] in owners or owner.endswith("_class"):
            return True
    return False


def imported_libraries(scope):
    names = set()
    for node in scope.body:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            package = getattr(node, "module", alias.name).partition(".")[0]
            if package not in (*sys.stdlib_module_names, "podlaunch_payload"):
                names.add((alias.asname or alias.name).partition(".")[0])
    return names


def test_every_function_that_patches_a_library_is_reached_from_the_table():
    """Calls are followed by name alone, which is enough to notice a patch that was put somewhere else."""
    functions, patching = {}, set()
    for path in TRAIN.rglob("*.py"):
        tree, module = ast.parse(path.read_text()), ".".join(path.relative_to(TRAIN).with_suffix("").parts)
        for node in tree.body:
            for function in node.body if isinstance(node, ast.ClassDef) else [node]:
                if isinstance(function, ast.FunctionDef):
                    functions[f"{module}:{function.name}"] = function
                    if patches_a_library(function, imported_libraries(tree)):
                        patching.add(f"{module}:{function.name}")
    reached, pending = set(), {patch.function for patch in PATCHES}
    while pending:
        reached.add(name := pending.pop())
        module = name.partition(":")[0]
        for call in (node for node in ast.walk(functions[name]) if isinstance(node, ast.Call)):
            owner, _, callee = ast.unparse(call.func).rpartition(".")
            suffix = f".{owner.removeprefix('xla_')}:{callee}" if owner else f"{module}:{callee}"
            pending |= {other for other in functions if other.endswith(suffix)} - reached
    assert "xla.workarounds:build_masks_without_reading" in patching
    # This one only turns off a setting of `datasets`.
    assert {name for name in patching - reached if not name.startswith("data.formats.hub:")} == set()
