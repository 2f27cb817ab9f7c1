import click

from podlaunch import api
from podlaunch.cli import cloud_prompts, options, output


@click.command()
@options.stack
@click.option("--force", is_flag=True, help="Stop live runs, and give up results that were not collected.")
@click.option("--delete-bucket", is_flag=True, help="Also delete the stack's bucket, with everything in it.")
@options.unlock
@options.yes
@options.as_json
def command(stack: str, yes: bool, as_json: bool, **choices: bool) -> None:
    """Refuses while a run is live, or while results exist only on the hosts. It needs no SSH."""

    def confirm(found: api.StackStatus, bucket: api.Bucket | None) -> None:
        from podlaunch.provision import stacks  # slow to import

        question = stacks.source_of(found.kind).down_question(stack)
        if bucket and found.up:
            question = f"{question.removesuffix('?')} and the bucket {bucket}?"
        elif bucket:
            question = f"Delete the bucket {bucket}?"
        reporter.pause()
        options.confirm(question, yes)

    with output.Reporter(stdout_is_taken=True) as reporter:
        done = cloud_prompts.with_pulumi(
            lambda: api.down(stack, confirm=confirm, report=reporter, ask_passphrase=options.ask_passphrase, **choices),
            yes,
        )
    for other in done.others_up:
        output.note(f"warning: another project's stack of this name is up. `launch down --stack {other}` ends it.")
    if as_json:
        output.as_json(done)
        return
    output.line(done.message)
    if done.bucket and done.bucket_deleted:
        output.line(f"The bucket {done.bucket.url} is deleted.")
    elif done.bucket:
        way = f" `launch down --stack {stack} --delete-bucket` removes it." if done.bucket.is_own else ""
        output.line(f"The bucket {done.bucket} is kept.{way}")
