import click

from podlaunch import api
from podlaunch.cli import cloud_prompts, options, output


@click.command()
@options.stack
@click.option("--force", is_flag=True, help="Stop live runs, and lose any results that are only on the hosts.")
@click.option("--delete-bucket", is_flag=True, help="Also delete the stack's bucket, with everything in it.")
@options.unlock
@options.yes
@options.as_json
def command(stack: str, yes: bool, as_json: bool, **choices: bool) -> None:
    """The command refuses while a run is live, or while some results exist only on the hosts. It works even if the
    hosts cannot be reached over SSH.
    """

    def confirm(status: api.StackStatus, bucket: api.Bucket | None) -> None:
        from podlaunch.provision import stacks  # slow to import

        question = stacks.source_of(status.kind).down_question(stack)
        if bucket and status.up:
            question = f"{question.removesuffix('?')} and the bucket {bucket}?"
        elif bucket:
            question = f"Delete the bucket {bucket}?"
        reporter.pause()
        options.confirm(question, yes)

    with output.Reporter(stdout_is_taken=True) as reporter:
        result = cloud_prompts.with_pulumi(
            lambda: api.down(stack, confirm=confirm, report=reporter, ask_passphrase=options.ask_passphrase, **choices),
            yes,
        )
    for other in result.others_up:
        output.note(f"warning: another project's stack of this name is up. `launch down --stack {other}` ends it.")
    if as_json:
        output.as_json(result)
        return
    output.line(result.message)
    if result.bucket and result.bucket_deleted:
        output.line(f"The bucket {result.bucket.url} is deleted.")
    elif result.bucket:
        hint = f" `launch down --stack {stack} --delete-bucket` removes it." if result.bucket.is_own else ""
        output.line(f"The bucket {result.bucket} is kept.{hint}")
