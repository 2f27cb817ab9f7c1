"""What the lifelike hosts show to a job."""

import json

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.lifelike, pytest.mark.timeout(900)]

LOOK = """
import json, os, socket, subprocess, sys
from pathlib import Path
Path("/tmp", os.environ["LAUNCH_WORKER"]).touch()
def output(line): return subprocess.check_output(line, shell=True, text=True).strip()
seen = {
    "user": output("id -un"),
    "system": output("/usr/bin/python3 -V").rpartition(".")[0],
    "job": "%d.%d" % sys.version_info[:2],
    "marks": sorted(path.name for path in Path("/tmp").glob("[0-9]")),
    "routes": output("ip route").splitlines(),
    "env": dict(os.environ),
}
Path(os.environ["LAUNCH_OUTPUT_DIR"], f"seen-{os.environ['LAUNCH_WORKER']}").write_text(json.dumps(seen))
"""
# What keeps tests and local hosts from looking for a cloud, and what only GKE sets.
QUIETING = ("TPU_", "NO_GCE_CHECK", "GCE_METADATA", "AWS_EC2_METADATA", "JAX_PLATFORMS", "PULUMI_", "PODLAUNCH_ROOT")


@pytest.mark.long
@pytest.mark.parametrize(
    ("stack", "count", "expected"),
    [("tpu-v4-32", 4, ("podlaunch", "Python 3.10", "3.11")), ("p4d-x2", 2, ("ubuntu", "Python 3.12", "3.12"))],
)
def test_each_host_has_its_own_system_and_gets_no_variable_that_hides_the_cloud(stacks, launch, stack, count, expected):
    launch.job(env={})
    launch.write("job.py", LOOK)
    launch("run", "--stack", stack, "-y", "--down")
    hosts = [json.loads(path.read_text()) for path in sorted(launch.results().glob("output/**/seen-*"))]
    assert len(hosts) == count and stacks.is_empty()
    for worker, seen in enumerate(hosts):
        assert (seen["user"], seen["system"], seen["job"]) == expected
        assert seen["marks"] == [str(worker)]
        (route,) = seen["routes"]  # so nothing can reach a real metadata server
        assert route.split()[-1] == seen["env"]["LAUNCH_HOSTS"].split(",")[worker]
        assert not [name for name in seen["env"] if name.startswith(QUIETING)]
