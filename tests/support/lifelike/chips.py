"""The plugin of the stand-in libtpu. It finds the pod as libtpu does, and computes on XLA's CPU devices."""

import os

from torch_xla._internal import tpu

_ON_TPU = os.environ.get("PJRT_DEVICE") == "TPU"
if _ON_TPU:
    os.environ["POD_DEVICES"] = str(tpu.num_available_chips() * tpu.num_tpu_workers())

from standin_pod import Pod  # noqa: E402


class Chips(Pod):
    def __init__(self):
        super().__init__()
        if _ON_TPU and "LOCAL_RANK" not in os.environ:  # a task, such as the all-reduce
            os.environ |= {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": os.environ["POD_DEVICES"]}
