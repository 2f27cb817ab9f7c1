"""Resolves a host's name through ssh_config into a route."""

import functools
import getpass
import hashlib
import os
import pwd
import re
import shutil
import socket
import subprocess
from pathlib import Path

from podlaunch.errors import InputError
from podlaunch.spec.cluster import Route
from podlaunch.spec.hostfile import Destination, parse_destination
from podlaunch_payload import text

Settings = dict[str, list[str]]

_MAX_JUMPS = 8
DEFAULT_KEYS = ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"]
# Keywords are in lower case, as `ssh -G` prints them. ssh itself has applied Include, Match and Canonicalize*.
_USED = re.compile(
    "host|hostname|user|port|identityfile|certificatefile|identitiesonly|identityagent|proxyjump|proxycommand"
    "|connecttimeout|hostkeyalias|(user|global)knownhostsfile|stricthostkeychecking|addressfamily|bindaddress"
    "|canonical.*|tag"
)
# These have no bearing on whether a login succeeds. Any other keyword is named when one fails.
_HARMLESS = re.compile(
    ".*forward.*|sendenv|setenv|log.*|syslogfacility|serveralive.*|tcpkeepalive|compression|batchmode|hashknownhosts"
    "|addkeystoagent|updatehostkeys|visualhostkey|checkhostip|fingerprinthash|requesttty|escapechar|ipqos|xauthlocation"
    "|controlmaster|controlpersist|ignoreunknown|passwordauthentication|kbdinteractiveauthentication|gssapi.*"
)
# Messages spell these keywords as OpenSSH's manual does.
_SPELLINGS = (
    "BindInterface CASignatureAlgorithms Ciphers ConnectionAttempts ControlPath HostbasedAuthentication "
    "HostKeyAlgorithms KexAlgorithms KnownHostsCommand LocalCommand MACs PermitLocalCommand PKCS11Provider "
    "PreferredAuthentications ProxyUseFdpass PubkeyAcceptedAlgorithms PubkeyAuthentication RemoteCommand "
    "RevokedHostKeys SecurityKeyProvider VerifyHostKeyDNS"
)


def resolve(destination: Destination, config: Path | None, jump: Route | None = None, depth: int = 0) -> Route:
    """Return the route to a host, as ssh would take it with the ssh_config file `config`.

    `jump` replaces the host's own ProxyJump and ProxyCommand. `depth` counts nested jump hosts, to detect a loop.
    """
    if config and not config.is_file():
        raise InputError(text.missing_path(config))
    has_openssh = bool(shutil.which("ssh"))
    settings = _ask_openssh(destination, config) if has_openssh else _ask_paramiko(destination, config)

    def first(key: str) -> str | None:
        value = settings.get(key, ["none"])[0]
        return None if value.lower() == "none" else value

    address = first("hostname") or destination.host
    port = destination.port or int(first("port") or 22)
    user = destination.user or first("user") or getpass.getuser()
    # `ssh -G` leaves % tokens in some settings, and paramiko does not know all of the tokens.
    tokens = {
        "%": "%",
        "d": str(Path.home()),
        "h": address,
        "i": str(os.getuid()),
        "j": first("proxyjump") or "",
        "k": first("hostkeyalias") or destination.host,
        "L": socket.gethostname().partition(".")[0],
        "l": socket.gethostname(),
        "n": destination.host,
        "p": str(port),
        "r": user,
        "u": getpass.getuser(),
    }
    tokens["C"] = hashlib.sha1("".join(tokens[letter] for letter in "lhprj").encode()).hexdigest()

    def expand(value: str) -> str:
        return re.sub(r"%(.)", lambda token: tokens.get(token[1], token[0]), value)

    def expand_path(value: str) -> str:
        return os.path.abspath(os.path.expanduser(os.path.expandvars(expand(value))))

    if jump is None and (hops := first("proxyjump")):
        jump = _resolve_jumps(expand(hops), config, depth)
    proxy_command = None if jump else first("proxycommand")
    agent_setting = settings.get("identityagent", ["SSH_AUTH_SOCK"])[0]
    if agent_setting.lstrip("$") == "SSH_AUTH_SOCK":
        agent = None  # the agent of whichever command connects
    else:
        agent = "" if agent_setting == "none" else expand_path(agent_setting)
    strictness = (first("stricthostkeychecking") or "ask").lower()
    known_hosts = [
        *_paths(settings.get("userknownhostsfile", ["~/.ssh/known_hosts"])[0]),
        *_paths(settings.get("globalknownhostsfile", ["/etc/ssh/ssh_known_hosts"])[0]),
    ]
    return Route(
        address=address,
        port=port,
        user=user,
        identity_files=tuple(map(expand_path, settings.get("identityfile", DEFAULT_KEYS))),
        identities_only=first("identitiesonly") == "yes",
        identity_agent=agent,
        proxy_command=expand(proxy_command) if proxy_command else None,
        jump=jump,
        connect_timeout=float(first("connecttimeout") or 0) or None,
        known_hosts=() if strictness in ("no", "false", "off") else tuple(map(expand_path, known_hosts)),
        host_key_alias=first("hostkeyalias"),
        certificate_files=tuple(expand_path(path) for path in settings.get("certificatefile", []) if path != "none"),
        refuses_unknown_hosts=strictness in ("yes", "true"),
        address_family=first("addressfamily") or "any",
        bind_address=first("bindaddress"),
        unused_settings=_unused(settings, _openssh_defaults() if has_openssh else {}),
    )


def unused_settings(route: Route) -> list[str]:
    """Return the keywords that podlaunch does not act on, for a host and for its jump hosts."""
    return sorted({*route.unused_settings, *(unused_settings(route.jump) if route.jump else ())})


def _unused(settings: Settings, defaults: Settings) -> tuple[str, ...]:
    """Return the keywords that differ from their defaults, are not used, and could matter to a login."""
    spellings = {keyword.lower(): keyword for keyword in _SPELLINGS.split()}
    return tuple(
        spellings.get(keyword, keyword)
        for keyword, values in settings.items()
        if values != defaults.get(keyword) and not _USED.fullmatch(keyword) and not _HARMLESS.fullmatch(keyword)
    )


@functools.cache
def _openssh_defaults() -> Settings:
    return _ask_openssh(Destination("localhost"), Path(os.devnull))


def _paths(value: str) -> list[str]:
    """Split a list of files. `ssh -G` prints them without quotes, so a space may also be part of a path."""
    if value.lower() == "none":
        return []
    return re.split(r" (?=[/~%$])", value) if value.startswith(("/", "~")) else value.split()


def _resolve_jumps(hops: str, config: Path | None, depth: int) -> Route | None:
    """Return the route to the last host of a ProxyJump list, through the hosts before it."""
    if depth >= _MAX_JUMPS:
        raise InputError(f"{config or 'ssh_config'}: ProxyJump {hops} leads back to itself. Give it `ProxyJump none`.")
    route = None
    for hop in hops.split(","):
        destination = parse_destination(hop.strip().removeprefix("ssh://"))
        if destination is None:
            raise InputError(f"{config or 'ssh_config'}: ProxyJump {hop} is not `[user@]host[:port]`.")
        route = resolve(destination, config, route, depth + 1)
    return route


def _ask_openssh(destination: Destination, config: Path | None) -> Settings:
    """Return a host's settings from `ssh -G`. Only OpenSSH understands all of ssh_config, such as Include and Match."""
    own_config = Path.home() / ".ssh/config"
    if config is None and own_config.exists() and Path.home() != Path(pwd.getpwuid(os.getuid()).pw_dir):
        config = own_config  # ssh ignores $HOME
    options = {"-F": config, "-l": destination.user, "-p": destination.port}
    flags = [str(word) for option in options.items() if option[1] for word in option]
    try:
        process = subprocess.run(
            ["ssh", "-G", *flags, "--", destination.host],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"`ssh -G {destination.host}` hangs. Check the Match exec lines of your ssh_config.") from None
    if process.returncode:
        raise InputError(f"ssh cannot read its configuration: {process.stderr.strip()}\nFix that line.")
    settings: Settings = {}
    for line in process.stdout.splitlines():
        key, _, value = line.partition(" ")
        settings.setdefault(key.lower(), []).append(value)
    return settings


def _ask_paramiko(destination: Destination, config: Path | None) -> Settings:
    """Return a host's settings on a machine that has no OpenSSH client."""
    import paramiko

    path = config or Path.home() / ".ssh/config"
    try:
        settings = paramiko.SSHConfig.from_text(text.read_small(path) if path.exists() else "").lookup(destination.host)
    except paramiko.SSHException as error:
        raise InputError(f"{path}: {error}. Fix that line, or install the OpenSSH client.") from None
    if "include" in settings:
        raise InputError(f"{path}: Include needs the OpenSSH client. Install it, or name the included file.")
    return {key: value if isinstance(value, list) else [value] for key, value in settings.items() if value}
