"""What the libraries do only on a GPU, run here with stand-ins for the device."""

import json

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.long, pytest.mark.timeout(900)]

ATTEND = """
import json, sys, types, torch
if sys.argv[1] == "hooked":
    from podlaunch_payload import startup
    startup.install()
from transformers.integrations import sdpa_attention

class OnGpu(torch.Tensor):
    is_cuda = True

def kernel(query, key, value, **options):
    seen[name] = [options.get("enable_gqa", False), key.shape[1]]
    return query

torch.nn.functional.scaled_dot_product_attention, seen = kernel, {}
for name, capability, dtype in (("T4", (7, 5), torch.half), ("A100", (8, 0), torch.half), ("32", (8, 0), torch.float)):
    torch.cuda.get_device_capability = lambda _: capability
    query, key = (torch.ones(1, heads, 16, 64, dtype=dtype).as_subclass(OnGpu) for heads in (8, 2))
    sdpa_attention.sdpa_attention_forward(types.SimpleNamespace(num_key_value_groups=4), query, key, key, None)
print(json.dumps(seen))
"""
GROUPED, REPEATED = [True, 2], [False, 8]
# For a model on a GPU, the function that is replaced here downloads kernels from the Hub.
TRAIN = """
import runpy, sys
from transformers.integrations import hub_kernels

hub_kernels._kernels_kernelize = lambda *_, **__: print("asked for the Hub's kernels")
sys.argv[1:] = ["launch.yaml"]
runpy.run_module("podlaunch_payload.train", run_name="__main__")
"""


@pytest.mark.parametrize(("kind", "without_flash"), [("stock", GROUPED), ("hooked", REPEATED)])
def test_key_heads_are_repeated_where_only_the_quadratic_kernel_takes_groups(tiny, kind, without_flash):
    """The `stock` case fails once transformers does this itself, and the workaround can go."""
    seen = json.loads(tiny.run("-c", ATTEND, kind).stdout.splitlines()[-1])
    assert seen == {"T4": without_flash, "A100": GROUPED, "32": without_flash}


@pytest.mark.parametrize("loading", [None, {"use_kernels": True}], ids=["usual", "asked"])
def test_the_payload_runs_no_kernel_from_outside_its_lock_unless_asked(launch, recipe, tiny, loading):
    recipe("lora", "plain", max_steps=1, model_init_kwargs=loading)
    said = tiny.run("-c", TRAIN, cwd=launch.folder).stdout
    assert ("asked for the Hub's kernels" in said) == bool(loading)
