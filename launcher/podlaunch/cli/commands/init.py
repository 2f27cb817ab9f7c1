import shlex
from pathlib import Path

import click

from podlaunch import api
from podlaunch.cli import options, output


@click.command()
@click.argument("directory", metavar="[DIR]", default=".", type=click.Path())
@click.option(
    "--from", "task", type=click.Path(), metavar="FILE", help="Convert a SkyPilot task file into a job and a stack."
)
@options.as_json
def command(directory: str, task: str | None, as_json: bool) -> None:
    """DIR defaults to the current folder. Existing files are not overwritten."""
    project = api.init_from(task, directory) if task else api.Converted(api.init(directory), "local", [])
    if as_json:
        output.as_json({"written": list(map(str, project.written)), "stack": project.stack, "notes": project.notes})
        return
    stacks = Path(directory).expanduser() / "stacks"
    for name in dict.fromkeys(f"{stacks}/" if path.is_relative_to(stacks) else str(path) for path in project.written):
        output.line(f"wrote {name}")
    if project.notes:
        output.line("\nLeft out or changed:")
    for note in project.notes:
        output.wrapped(f"{note}.", "  ", "- ")
    change_folder = "" if directory == "." else f"cd {shlex.quote(directory)} && "
    output.line(f"Next: {change_folder}launch {'rehearse' if task else 'run'} --stack {project.stack or 'local'}")
