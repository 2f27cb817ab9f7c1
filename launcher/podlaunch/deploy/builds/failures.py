"""Reads from uv's output which package failed to build, and why."""

import re
from dataclasses import dataclass

from podlaunch.deploy import locks

FAILED_TO_BUILD = re.compile(r"Failed to (?:download and )?build `([^`]+)`")
_BACKEND_FAILED = "The build backend returned an error"
_MISSING_MODULE = re.compile(r"No module named '(\w+)")
_COMPILER_ERROR = re.compile(r"(?i)(\S[:)] ?(fatal |catastrophic )?error ?:|\b(nvcc|ptxas) (fatal|error)\b|\bKilled\b)")
_KILLED = re.compile(r"\bKilled\b|signal:? 9\b|code=137|Cannot allocate memory")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)\b.*")
_SHOWN_LINES, _SHOWN_COLUMNS = 12, 300


@dataclass(frozen=True)
class BuildFailure:
    """A source package's own build has failed, as opposed to its download."""

    pin: locks.Pin | None  # None if uv does not name it, as for a URL without a name
    output: str

    @property
    def missing_module(self) -> str:
        """The module that the build could not import, or an empty string if it failed for another reason."""
        return ["", *_MISSING_MODULE.findall(self.reason)][-1]

    @property
    def reason(self) -> str:
        """The compiler's first errors, or else the last exception, or else the last lines. Each line is indented."""
        lines = [line.strip() for line in self.output.partition("\nhint: ")[0].splitlines() if line.strip()]
        # uv ends a build whose output it has shown with an error of its own, which says nothing more.
        lines = [line for line in lines if not re.match(r"error: (Failed to|The build backend)|cause: ", line)]
        compiler = list(dict.fromkeys(filter(_COMPILER_ERROR.search, lines)))[:_SHOWN_LINES]
        last = max((index for index, line in enumerate(lines) if _EXCEPTION.fullmatch(line)), default=None)
        shown = compiler or (lines[-_SHOWN_LINES:] if last is None else lines[last : last + _SHOWN_LINES])
        return "".join(f"    {line[:_SHOWN_COLUMNS]}\n" for line in shown)

    @property
    def advice(self) -> str:
        if module := self.missing_module:
            return f"Its build imports {module}. Add the package that has this module to the job's requirements."
        if _KILLED.search(self.output):
            return "The compiler was killed, probably for lack of memory. Set a lower MAX_JOBS in the job's `env`."
        if "URLError" in self.reason:
            return "Its build downloads a file, which the host cannot reach. Name a prebuilt wheel instead."
        if re.search(r"nvcc was not found|CUDA_HOME environment variable is not set|/nvcc'", self.output):
            return "It needs the CUDA compiler. Use `environment: cuda`, or set CUDA_HOME in the job's `env`."
        return "Pin a version that builds with the lock's packages, or name a prebuilt wheel."


def find(output: str) -> BuildFailure | None:
    """Return the failure of a build in uv's output, or None if uv failed for another reason."""
    if _BACKEND_FAILED not in output:
        return None
    named = FAILED_TO_BUILD.search(output)
    return BuildFailure(locks.Pin(named[1]) if named else None, output)
