"""The models that are only read: a reference model, which is a copy of the trained one, and a teacher.

trl shards them under ZeRO-3, and offloads them with the trained weights. Under a lower stage, every device holds them
whole.
"""

from dataclasses import dataclass

from podlaunch.engines.sharding import Sharding
from podlaunch.sizing import state_bytes
from podlaunch.sizing.model_shape import ModelShape
from podlaunch.sizing.workload import Workload

REFERENCE, TEACHER = "reference model", "teacher"


@dataclass(frozen=True)
class Frozen:
    """One such model. `size` is the bytes of all its weights, and `width` those of one weight."""

    name: str
    shape: ModelShape
    size: float
    width: int

    def on_device(self, work: Workload, sharding: Sharding) -> float:
        """Return the bytes that each device holds all the time."""
        if sharding.offload_param != "none":
            return 0
        return self.size / work.specs.devices if sharding.shards_weights else self.size

    def in_a_pass(self, work: Workload, sharding: Sharding) -> float:
        """Return the further bytes of weights that a device holds during the model's forward pass."""
        # Autocast keeps its copy of each weight until the pass ends. On XLA the compiler frees each after its use.
        keeps_casts = self.width > work.width and not sharding.shards_weights
        casts = work.width * self.shape.multiplied_parameters if keeps_casts else 0
        return casts + (self.width * self.shape.largest_module if sharding.shards_weights else 0)


def reference(work: Workload, sharding: Sharding) -> Frozen | None:
    """Return the reference model, if it is a copy. It is loaded just as the trained model is."""
    size = (work.cost.model_copies - 1) * state_bytes.loaded_bytes(work, sharding)
    return Frozen(REFERENCE, work.model, size, state_bytes.weight_width(work, sharding)) if size else None


def teacher(work: Workload, sharding: Sharding) -> Frozen | None:
    """Return the teacher. It has the precision that the layers compute in, unless the job chooses another."""
    if not work.teacher:
        return None
    is_cast = sharding.zero_stage and work.width < 4  # DeepSpeed casts it, whatever it was loaded in
    width = work.width if is_cast else work.cost.teacher_width or work.width
    return Frozen(TEACHER, work.teacher, width * work.teacher.parameters, width)


def models(work: Workload, sharding: Sharding) -> list[Frozen]:
    return [model for model in (reference(work, sharding), teacher(work, sharding)) if model]
