"""All that is specific to torch_xla. The launcher imports this module and `libpython`."""

SPAWN, SPMD = "xla-spawn", "xla-spmd"
MODE_VARIABLE = "LAUNCH_XLA_ENGINE"
DEVICES_VARIABLE = "LAUNCH_XLA_DEVICES"
# The port on worker 0 at which SPMD hosts wait for each other.
PORT_VARIABLE = "LAUNCH_XLA_PORT"
# An empty file in a checkpoint, whose other files do not show how many devices shared a batch.
SPMD_MARK = "spmd-on-{}-devices"
