"""What one local host keeps on disk."""

from dataclasses import dataclass
from pathlib import Path

ADDRESS = "127.0.0.1"  # local hosts differ only in their ports


@dataclass(frozen=True)
class Listening:
    """What a server writes to disk once it accepts connections."""

    pid: int
    port: int
    host_key: str


@dataclass(frozen=True)
class LocalHostFolder:
    root: Path

    @property
    def home(self) -> Path:
        return self.root / "home"

    @property
    def scratch(self) -> Path:
        return self.root / "scratch"

    @property
    def host_key(self) -> Path:
        return self.root / "host_key"

    @property
    def login_key(self) -> Path:
        return self.root / "login_key"

    @property
    def listening(self) -> Path:
        return self.root / "listening.json"

    @property
    def lock(self) -> Path:
        """Return the file that the server keeps locked for as long as it runs."""
        return self.root / "server.lock"

    @property
    def log(self) -> Path:
        return self.root / "server.log"
