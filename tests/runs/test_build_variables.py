"""The variables that an environment is built and first imported with."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from podlaunch.deploy.environments import Builder, Pinned
from podlaunch.progress import ignore
from podlaunch.spec.cluster import Cluster, Host, Route
from podlaunch_payload.helper import devices


def variables_of_the_import(kind, accelerator):
    host = Host("h", "", Route("", 22, ""), scratch="/scratch", cache="/cache")
    cluster = Cluster("s", kind, "", [host], accelerator, platform="linux-x86_64", is_this_machine=kind == "local")
    remote = SimpleNamespace(cluster=cluster, host=host, worker=0)
    pinned = Pinned("tpu", "3.11", "", ["torch_xla"], {"JAX_PLATFORMS": "tpu,cpu"})
    return Builder([remote], ignore)._steps(remote, pinned, [], Path("/cache/tpu"))[-1]["env"]


@pytest.fixture(autouse=True)
def no_pip_settings(monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    for name in ("CERT", "FIND_LINKS", "INDEX_URL", "EXTRA_INDEX_URL", "CLIENT_CERT"):
        monkeypatch.delenv(f"PIP_{name}", raising=False)
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("kind", "accelerator"), [("tpu", "tpu"), ("ec2", "gpu"), ("custom", "tpu"), ("adopted", "tpu")]
)
def test_another_machine_may_read_its_metadata_but_leaves_its_accelerator_free(kind, accelerator):
    variables = variables_of_the_import(kind, accelerator)
    assert "TPU_SKIP_MDS_QUERY" not in variables
    assert (variables["JAX_PLATFORMS"], variables["ENABLE_DISTRIBUTED_INIT"]) == ("cpu", "0")


@pytest.mark.parametrize(("chips", "skips"), [([], "1"), (["TPU v4"], None)])
def test_this_machine_looks_for_no_metadata_server_unless_it_is_a_tpu_vm(monkeypatch, chips, skips):
    monkeypatch.setattr(devices, "tpu_chips", lambda: chips)
    assert variables_of_the_import("local", "cpu").get("TPU_SKIP_MDS_QUERY") == skips
