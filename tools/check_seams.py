"""Fails if shared code asks which engine, kind of host, cloud, storage or objective it has. `make lint` runs it.

Each of those is a seam: a table with one entry for each variant. What differs between variants belongs in their
entries, so that a new variant needs no change anywhere else.
"""

import ast
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = ("launcher/podlaunch", "payload/podlaunch_payload", "stacks/podlaunch_stacks")
_NEVER_DECIDE = (ast.Name, ast.Attribute, ast.Constant, ast.expr_context)  # most nodes; leaving them out saves time


@dataclass(frozen=True)
class Seam:
    name: str
    homes: tuple[str, ...]  # the files and folders of the table and its variants, which may tell variants apart
    variable: str = ""  # a pattern for the variables and attributes that hold a variant's name
    variants: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()  # each belongs to one variant, so `isinstance` would tell the variant
    flag: str = ""  # a pattern for the attributes that only one variant sets, so their truth would tell the variant


_CLOUD_HOMES = (
    *(f"launcher/podlaunch/providers/{name}" for name in ("registry.py", "aws/", "google/")),
    # Hosts cannot import the launcher, so these three have tables of their own, of the clouds' metadata servers.
    "payload/podlaunch_payload/agent/metadata.py",
    *(f"stacks/podlaunch_stacks/scripts/{name}.py" for name in ("selfcheck", "watchdog")),
)
SEAMS = (
    Seam(
        "engine",
        homes=tuple(
            f"launcher/podlaunch/engines/{name}.py"
            for name in ("__init__", "deepspeed", "torchrun", "plain", "xla", "jax")
        ),
        variable=r"(\w+_)?engine",
        variants=("deepspeed", "torchrun", "plain", "xla-spawn", "xla-spmd", "jax"),
    ),
    Seam(
        "source of a stack",
        homes=tuple(f"launcher/podlaunch/provision/{name}.py" for name in ("adopted", "local_source", "pulumi_source")),
        variable=r"(\w+_)?kind",
        variants=("local", "adopted", "custom"),
        classes=("LocalConfig", "LocalSource", "AdoptedSource", "PulumiSource"),
    ),
    Seam(
        "kind of host",
        homes=_CLOUD_HOMES,
        variable=r"(\w+_)?kind",
        variants=("ec2", "tpu"),
        classes=("Ec2Config", "TpuConfig", "Ec2", "Tpu"),
    ),
    Seam(
        "cloud",
        homes=_CLOUD_HOMES,
        variable=r"(\w+_)?(cloud|scheme)|metadata_name",
        variants=("ec2", "tpu", "aws", "google", "gcp", "s3", "gs"),
        classes=("AwsConfig", "GoogleConfig", "Aws", "Google", "Amazon", "AmazonServer", "GoogleServer"),
    ),
    Seam(
        "run storage",
        homes=tuple(f"launcher/podlaunch/runs/storage/{name}.py" for name in ("table", "folder", "bucket")),
        classes=("FolderStore", "BucketStore", "FolderStorage", "BucketStorage"),
        flag=r"(\w+\.)*_?((run|header)\.bucket|deployment\.store)",
    ),
    Seam(
        "objective",
        homes=("payload/podlaunch_payload/train/objectives/",),
        variable=r"(\w+_)?objective",
        variants=("sft", "dpo", "kto", "grpo", "distill"),
    ),
)


def nodes_of(source: str) -> list[ast.AST]:
    return [node for node in ast.walk(ast.parse(source)) if not isinstance(node, _NEVER_DECIDE)]


def leaks(nodes: list[ast.AST], seam: Seam) -> Iterator[ast.expr]:
    """Yield the expressions among `nodes` that tell one of the seam's variants from another."""
    for node in nodes:
        if isinstance(node, ast.Compare) and _compares_variant([node.left, *node.comparators], seam):
            yield node
        elif isinstance(node, ast.Match) and _compares_variant([node.subject, *node.cases], seam):
            yield node.subject
        elif (isinstance(node, ast.Call) and _asks_for_variant(node, seam)) or (
            isinstance(node, ast.Dict) and _is_second_table(node, seam)
        ):
            yield node
        if seam.flag:
            attributes = [each for each in _conditions(node) if isinstance(each, ast.Attribute)]
            yield from (each for each in attributes if re.fullmatch(seam.flag, ast.unparse(each)))


def _compares_variant(sides: list[ast.AST], seam: Seam) -> bool:
    others = [side.pattern if isinstance(side, ast.match_case) else side for side in sides]
    others = [side for side in others if not _holds_name(side, seam)]
    return len(others) < len(sides) and any(_names_variant(side, seam) for side in others)


def _asks_for_variant(call: ast.Call, seam: Seam) -> bool:
    if _last_name(call.func) == "isinstance":
        return any(_last_name(node) in seam.classes for node in ast.walk(call.args[1]))
    if not (isinstance(call.func, ast.Attribute) and call.func.attr == "startswith"):
        return False
    prefixes = [node.value for node in ast.walk(call) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return _holds_name(call.func.value, seam) and any(name.startswith(tuple(prefixes)) for name in seam.variants)


def _is_second_table(node: ast.Dict, seam: Seam) -> bool:
    return len(node.keys) > 1 and all(isinstance(key, ast.Constant) and key.value in seam.variants for key in node.keys)


def _conditions(node: ast.AST) -> list[ast.expr]:
    """Return the expressions whose truth `node` tests."""
    if isinstance(node, ast.If | ast.IfExp | ast.While):
        return [node.test.value if isinstance(node.test, ast.NamedExpr) else node.test]
    if isinstance(node, ast.BoolOp):
        return node.values
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return [node.operand]
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
        return [node.left]
    return node.ifs if isinstance(node, ast.comprehension) else []


def _holds_name(node: ast.AST, seam: Seam) -> bool:
    return bool(seam.variable and re.fullmatch(seam.variable, _last_name(node)))


def _names_variant(node: ast.AST, seam: Seam) -> bool:
    """Return whether `node` has a variant's name in it, written out or as a constant such as `SPMD` or `local.KIND`."""
    words = {word for variant in seam.variants for word in variant.upper().split("-")} | {seam.name.split()[0].upper()}
    for each in ast.walk(node):
        if isinstance(each, ast.Constant) and each.value in seam.variants:
            return True
        if words & set(_last_name(each).split("_")):
            return True
    return False


def _last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def main() -> int:
    count = 0
    for path in sorted(path for source in SOURCES for path in (ROOT / source).rglob("*.py")):
        name, nodes = path.relative_to(ROOT).as_posix(), nodes_of(path.read_text())
        for seam in SEAMS:
            for node in () if name.startswith(seam.homes) else leaks(nodes, seam):
                print(f"{name}:{node.lineno}: `{ast.unparse(node)[:80]}` depends on the {seam.name}")
                count += 1
    if count:
        print("Move each difference into its seam's table. See docs/contributing.md.")
    return 1 if count else 0


if __name__ == "__main__":
    sys.exit(main())
