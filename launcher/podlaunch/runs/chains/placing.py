"""Puts the models of earlier runs on hosts, and has each host merge their adapters."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

from podlaunch.deploy import links
from podlaunch.deploy.bundles import Bundle
from podlaunch.deploy.links import Layer, Link
from podlaunch.deploy.tasks import Tasks
from podlaunch.engines.plan import ADAPTER_INPUT, Deployment
from podlaunch.errors import InputError, LaunchError, RefusedError
from podlaunch.progress import Event, Report
from podlaunch.runs.chains import stored_models
from podlaunch.runs.definition import Definition
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage.host_fetch import HostFetch
from podlaunch.runs.storage.inputs import InputPlacer
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Remote, on_each
from podlaunch_payload.helper import filesystem
from podlaunch_payload.locations import RUN_PREFIX, is_url
from podlaunch_payload.train.modelfolder import ADAPTER_CONFIG
from podlaunch_payload.train.recipe import MODEL_INPUT
from podlaunch_payload.train.tasks import messages


def with_links(deployment: Deployment, job: Job, found: dict[str, Link]) -> Deployment:
    """Return the deployment with the folders that the links will have on every host."""
    inputs = deployment.inputs | {key: _folder_name(link, key in job.inputs) for key, link in found.items()}
    if (link := found.get(MODEL_INPUT)) is None:
        return dataclasses.replace(deployment, inputs=inputs)
    if link.is_continued:
        inputs[ADAPTER_INPUT] = link.layers[-1].files.digest
    return dataclasses.replace(deployment, inputs=inputs, base_name=_base_name(link))


def _folder_name(link: Link, is_for_script: bool = False) -> str:
    if link.adapters and is_for_script:
        return f"{link.digest}-adapter"
    return f"{link.digest}-base" if link.is_continued else link.merged_folder


def _base_name(link: Link) -> str:
    """Return the name that a new adapter gives its base. A merged base exists only on hosts, so it is `run:NAME`."""
    last = link.layers[-1]
    if link.is_continued and last.adapter:
        return str(last.adapter["base_model_name_or_path"])
    return last.parts[0].root if last.adapter is None and len(last.parts) == 1 else f"{RUN_PREFIX}{link.run}"


def files_on_hosts(found: dict[str, Link]) -> dict[str, Bundle]:
    """Return the files that `place` puts on each host, by the name of their folder."""
    return {layer.files.digest: layer.files for link in found.values() for layer in link.layers}


def place(run: RunRecord, definition: Definition, hosts: list[Remote], fetcher: HostFetch) -> None:
    """Put the files of a run's links on its hosts. Those in a bucket go straight from there."""
    for key, link in definition.links.items():
        run.report(Event("phase", f"Sending the model of run {link.run}"))
        for layer in stored_models.relocated(link).layers:
            _place_layer(run, key, layer, hosts, fetcher)


def _place_layer(run: RunRecord, key: str, layer: Layer, hosts: list[Remote], fetcher: HostFetch) -> None:
    targets = [remote.host.folders.input(layer.files.digest) for remote in hosts]
    profile = layer.profile if is_url(layer.parts[0].root) else run.header.profile
    with fetcher.using_profile(profile, hosts) as suitable:
        for part in layer.parts:
            try:
                InputPlacer(run, hosts, suitable).place(key, part, targets)
            except InputError:
                evidence = f"{part.root} no longer has it"
                raise RefusedError(
                    stored_models.lost_message(key, layer, evidence, stored_models.CANNOT_GO_ON)
                ) from None


def assemble(definition: Definition, hosts: list[Remote], tasks: Tasks) -> None:
    """Have every host make the folders that `with_links` names, out of the files that `place` has sent."""
    for key, link in definition.links.items():
        is_for_script = key in definition.job.inputs
        if merged := link.adapters[:-1] if is_for_script or link.is_continued else link.adapters:
            tasks.report(Event("phase", f"Merging the adapter of run {merged[-1].run or link.run}"))
        elif link.hub and not is_for_script:
            tasks.report(Event("phase", f"Fetching {link.hub.name}"))

        def on_host(remote: Remote, link: Link = link, is_for_script: bool = is_for_script) -> None:
            assembler = _Assembler(remote, tasks, lambda layer: remote.host.folders.input(layer.files.digest))
            if is_for_script:
                assembler.point_adapter_at_base(link)
            elif link.is_continued:
                assembler.base_with_tokenizer(link)
            else:
                assembler.whole_model(link)

        if link.adapters:
            on_each(hosts, on_host)


def base_here(run: RunRecord, base: Link, remote: Remote, tasks: Tasks, report: Report) -> Path:
    """Return a folder on this machine with the whole model that a run's adapter was trained on."""
    base = stored_models.with_staged_copies(run, base)
    stored_models.require(base, f"the adapter of run {run.name}", "Without that model the adapter cannot be used.")
    return _Assembler(remote, tasks, lambda layer: links.copy_here(layer, report)).whole_model(base)


@dataclasses.dataclass(frozen=True)
class _Assembler:
    """Makes model folders on one host. `folder_of` gives the folder that a layer has there."""

    remote: Remote
    tasks: Tasks
    folder_of: Callable[[Layer], Path]

    def whole_model(self, link: Link) -> Path:
        """Return the folder of the link's model with all its adapters merged."""
        if link.hub:
            request = messages.FetchRequest(link.hub.name, link.hub.revision or None)
            base = Path(self.tasks.fetch_model(self.remote, request)["folder"])
        else:
            base = self.folder_of(link.layers[0])
        if not link.adapters:
            return base
        return self._run(base, link.adapters, link.merged_folder, merges=True)

    def base_with_tokenizer(self, link: Link) -> None:
        """Make the base of the adapter that is continued, with that adapter's tokenizer and generation settings."""
        self._run(self.whole_model(link.base), link.layers[-1:], _folder_name(link), merges=False)

    def point_adapter_at_base(self, link: Link) -> None:
        """Make the adapter that a script gets: the stored one, with a config that names a base the host can load."""
        adapter, base = link.layers[-1], link.base
        config = dict(adapter.adapter or {})
        if base.layers:
            config |= {"base_model_name_or_path": str(self.whole_model(base)), "revision": None}
        elif base.hub:
            config |= {"base_model_name_or_path": base.hub.name, "revision": base.hub.revision or None}
        folder = self.remote.host.folders.input(_folder_name(link, is_for_script=True))
        self.remote.call(filesystem.make_private_folder, path=str(folder))
        self.remote.write({str(folder / ADAPTER_CONFIG): json.dumps(config, indent=2)})
        names = {entry.path.partition("/")[0] for entry in adapter.files.entries} - {ADAPTER_CONFIG}
        sources = [str(self.folder_of(adapter) / name) for name in sorted(names)]
        if sources and (done := self.remote.run(["ln", "-sf", *sources, str(folder)])).exit_code:
            raise LaunchError(f"{self.remote.label} could not prepare the earlier run's adapter:\n{done.text}")

    def _run(self, base: Path, adapters: list[Layer], name: str, merges: bool) -> Path:
        target, recipe = self.remote.host.folders.input(name), self.tasks.job.train
        request = messages.AssembleRequest(
            base=str(base),
            adapters=[str(self.folder_of(layer)) for layer in adapters],
            target=str(target),
            merges=merges,
            trust_remote_code=bool(recipe and recipe.trusts_code),
        )
        self.tasks.call(self.remote, messages.ASSEMBLE, request, "could not prepare the earlier run's model")
        return target
