"""Works out how each package of a lock is built without isolation, and the key under which its wheel is kept."""

import graphlib
import hashlib
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from podlaunch.deploy import locks, resolving
from podlaunch.deploy.builds import fetching, prebuilt, recognising
from podlaunch.deploy.builds.fetching import Source
from podlaunch.deploy.builds.project import NATIVE
from podlaunch.deploy.builds.recognising import KNOWN, USUAL_TOOLS, Known
from podlaunch.deploy.environment_request import EnvironmentRequest, Variant
from podlaunch.deploy.hostsystem import HostSystem
from podlaunch.deploy.pipconfig import read_sources
from podlaunch.errors import InputError
from podlaunch.progress import ignore

ARCHITECTURES = "TORCH_CUDA_ARCH_LIST"
# The variables that compilers, CMake and torch read in any build.
_COMPILER_VARIABLES = re.compile(
    r"CC|CXX|LD|(C|CXX|CPP|LD|RUST)FLAGS|CPATH|C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH|CUDA(_HOME|_PATH|HOSTCXX|ARCHS|CXX)"
    r"|(NVCC|CMAKE|SKBUILD)_.*|TORCH_CUDA_ARCH_LIST|PYTORCH_NVCC"
)
_ONLY_FOR_SPEED = ("MAX_JOBS", "NVCC_THREADS", "CMAKE_BUILD_PARALLEL_LEVEL")
_CUDA_COMPILER = "cuda-toolkit[cccl,nvcc,nvvm,crt]"
_FIRST_CUDA_WITH_COMPILER_WHEELS = 13


@dataclass(frozen=True)
class Target:
    """What a wheel is built for."""

    lock: str  # with its options
    python: str
    system: HostSystem
    capabilities: list[str]  # of the hosts' GPUs, such as 8.0
    variables: Mapping[str, str]  # the environment's, and the job's `env`
    processor: str = ""  # the features of the first host's processor, once that host exists

    @property
    def pins(self) -> list[locks.Pin]:
        return locks.for_host(locks.parse(self.lock), self.python, self.system.platform)


@dataclass(frozen=True)
class BuildPlan:
    """The build of one package."""

    pin: locks.Pin
    source: Source
    target: Target

    @property
    def known(self) -> Known:
        return KNOWN.get(self.pin.name, Known())

    @property
    def has_cuda_code(self) -> bool:
        return ".cu" in self.source.project.suffixes

    @property
    def unusable_because(self) -> str:
        """Why the hosts could not use the package, or an empty string if they can."""
        least, variables = self.known.least_capability, self.target.variables
        if not least or not self.has_cuda_code or f"{self.known.switches}SKIP_CUDA_BUILD" in variables:
            return ""
        if not self.target.capabilities:
            is_for_other_hosts = ARCHITECTURES in variables and "CUDA_HOME" in variables
            return "" if is_for_other_hosts else "it needs NVIDIA GPUs, and the hosts have none"
        oldest = min(self.target.capabilities, key=float)
        return (
            f"it needs GPUs of compute capability {least}, and the hosts have {oldest}" if float(oldest) < least else ""
        )

    @property
    def variables(self) -> dict[str, str]:
        """The build's variables. Unless the job says otherwise, only the hosts' own GPUs are compiled for."""
        given = dict(self.target.variables)
        defaults = {ARCHITECTURES: given.get(ARCHITECTURES) or ";".join(self.target.capabilities)}
        # flash-attn reads a list of its own, and has one set of kernels for each generation of GPUs.
        generations = sorted({int(major) for major in re.findall(r"(\d+)\.\d", defaults[ARCHITECTURES])})
        defaults["FLASH_ATTN_CUDA_ARCHS"] = ";".join(f"{major}0" for major in generations)
        return {name: value for name, value in defaults.items() if value} | given

    @property
    def settings(self) -> list[str]:
        """The package's --config-settings, each as KEY=VALUE."""
        lines = (shlex.split(line) for line in locks.options(self.target.lock) if line.startswith("--config-settings"))
        pairs = (value.partition(":") for _, value in lines)
        return [setting for name, _, setting in pairs if name in recognising.names_for(self.pin)]

    @property
    def builds_against(self) -> set[str]:
        """The packages that the build declares or imports."""
        project = self.source.project
        declared = {locks.parse_line(line).name for line in project.build_requires}
        return (declared | set(map(canonicalize_name, project.imports))) - {self.pin.name}

    @property
    def tools(self) -> list[str]:
        """The requirements that the build needs beside the lock. A package that the lock has keeps its version."""
        project, locked = self.source.project, {pin.name for pin in self.target.pins}
        wanted = [*project.build_requires, *(tool for tool in USUAL_TOOLS if tool in project.imports)]
        if project.suffixes and "torch" in self.builds_against:
            wanted.append("ninja")  # without it, torch compiles one file at a time
        tools = [line for line in dict.fromkeys(wanted) if locks.parse_line(line).name not in locked]
        cuda = int(prebuilt.cuda_of(self.target.pins).partition(".")[0] or 0)
        has_compiler = "nvidia-cuda-nvcc" in locked or "CUDA_HOME" in self.target.variables
        if (
            self.has_cuda_code
            and cuda >= _FIRST_CUDA_WITH_COMPILER_WHEELS
            and "cuda-toolkit" in locked
            and not has_compiler
        ):
            tools.append(_CUDA_COMPILER)
        return tools

    def lock_with_tools(self) -> str:
        """Return the lock of the environment in which the package is built. It is cached like any other."""
        target, options = self.target, locks.options(self.target.lock)
        if not (tools := self.tools):
            return target.lock
        base = Variant(locks.render(locks.parse(target.lock)))
        request = EnvironmentRequest("build", [target.python], [base], tools, source_options=options)
        try:
            lock = resolving.kept(request, base, target.python, target.system)
            lock = lock or resolving.resolve(request, base, target.python, target.system, [], ignore)
        except InputError as error:
            evidence = "\n".join(str(error).splitlines()[1:-1]) or error
            raise InputError(
                f"requirements: the build of {self.pin.name} needs {', '.join(tools)}, which cannot be locked:\n"
                f"{evidence}\nMake them available in the job's package sources, or name a prebuilt wheel."
            ) from None
        return locks.with_options(options, lock)

    @property
    def key(self) -> str:
        """A hash of all that the wheel depends on. Other packages and variables of the job are no part of it."""
        against = (self.builds_against | {"torch"}) - {*USUAL_TOOLS, "ninja"}
        packages = [
            pin.requirement
            for pin in self.target.pins
            if pin.name in against or pin.name.startswith(("nvidia-cuda-runtime", "nvidia-cuda-nvcc"))
        ]
        own_prefix, mentioned = f"{self.pin.name.upper().replace('-', '_')}_", self.source.project.variables
        variables = {
            name: value
            for name, value in self.variables.items()
            if _COMPILER_VARIABLES.fullmatch(name) or name in mentioned or name.startswith(own_prefix)
            if name not in _ONLY_FOR_SPEED
        }
        system = (self.target.python, self.target.system.platform, self.target.system.release)
        parts = (self.source.identity, self.source.project.root, system, sorted(packages), sorted(variables.items()))
        # On another processor, such a wheel can die of an illegal instruction.
        is_native = self.source.project.is_native or any(map(NATIVE.search, [*variables.values(), *self.settings]))
        digest = hashlib.sha256(repr((*parts, self.settings, self.target.processor if is_native else "")).encode())
        return f"{self.pin.name}-{digest.hexdigest()[:24]}"


def plans_for(names: list[str], target: Target) -> list[BuildPlan]:
    """Plan the builds of those of the named packages that have no wheel. A package comes after those that it needs."""
    pins = [pin for pin in target.pins if pin.name in names]
    sources = read_sources().with_options(locks.options(target.lock))
    fetched = fetching.sources_of(pins, target.python, target.system, sources)
    plans = {pin.name: BuildPlan(pin, source, target) for pin, source in fetched.items()}
    for name in plans.keys() & KNOWN.keys():
        if "torch" in plans[name].builds_against and not recognising.provides(target.pins, "torch"):
            raise InputError(f"requirements: {name} is built against torch, which the job lacks. Add torch.")
    try:
        order = graphlib.TopologicalSorter({name: plan.builds_against & plans.keys() for name, plan in plans.items()})
        return [plans[name] for name in order.static_order()]
    except graphlib.CycleError:  # an import may be optional, so the builds are still tried
        return list(plans.values())
