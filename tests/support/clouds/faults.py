import threading
from dataclasses import dataclass, field


class Refusal(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


@dataclass
class Fault:
    moment: str
    where: str
    error: str | None
    times: int
    skip: int
    holds: bool
    status: int
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)


class Faults:
    """The moments of a machine are `create`, `created` and `delete`; `google` and `aws` are any API call.

    `resource` and `resource deletion` are Pulumi's steps, at the resource's type.
    """

    def __init__(self):
        self._faults = []
        self._lock = threading.Lock()

    def add(self, moment, error=None, where="", times=10**6, skip=0, holds=False, status=403):
        """Without an error, a deletion is reported done and is not."""
        self._faults.append(Fault(moment, where, error, times, skip, holds, status))
        return self._faults[-1]

    def clear(self):
        for fault in self._faults:
            fault.released.set()
        self._faults.clear()

    def meet(self, moment, where):
        with self._lock:
            fault = next((f for f in self._faults if f.moment == moment and f.where in where and f.times), None)
            if fault is None:
                return False
            fault.skip -= 1
            if fault.skip >= 0:
                return False
            fault.times -= 1
        fault.reached.set()
        if fault.holds:
            fault.released.wait()
        if fault.error:
            raise Refusal(fault.error, fault.status)
        return True
