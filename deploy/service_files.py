"""Files that hand the server or a device to systemd or Docker Compose, which restart them."""

import getpass
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from deploy.home import Home
from deploy.kit import DeviceState, Kit
from fl_app.errors import UserError

_UNIT = """\
[Unit]
Description={description}
Wants=network-online.target
After=network-online.target time-sync.target
StartLimitIntervalSec=0

[Service]
User={user}
ExecStart={command}
Restart=always
RestartSec=3
# The kernel's choice of a victim must not end the whole service: its parent restarts it.
OOMPolicy=continue
NoNewPrivileges=yes
ProtectSystem=full
ProtectKernelTunables=yes
ProtectControlGroups=yes
RestrictSUIDSGID=yes
{extra}

[Install]
WantedBy=multi-user.target
"""

_DOCKERFILE = """\
FROM python:3.11-slim
# The CPU build of torch. For a GPU, remove this line.
RUN pip install --no-cache-dir torch --index-url https://download.pytorch.org/whl/cpu
# Put fl-app's wheel beside this file, with those of any packages that your own code needs.
COPY *.whl /wheels/
RUN pip install --no-cache-dir /wheels/*.whl
ENV HOME=/tmp USER=fl-deploy
ENTRYPOINT ["fl-deploy"]
"""


def for_server(home: Home, runs: Path) -> dict[str, str]:
    """The server's files, by name. Run folders may lie below `runs`."""
    arguments = ["server", "--home", str(home.path)]
    port, extra = home.server.port, f"InaccessiblePaths=-{_word(home.operator)}"
    if port < 1024:
        extra += "\nAmbientCapabilities=CAP_NET_BIND_SERVICE"
    unit = _unit("fl-deploy server", arguments, extra)
    runs.mkdir(exist_ok=True)
    # Paths are the same inside and out, so `fl-deploy submit` works from the host.
    service = _service([*arguments, "--listen", f"0.0.0.0:{port}"], [home.path, runs], [])
    interface = "127.0.0.1:" if home.server.is_loopback else ""
    service |= {"ports": [f"{interface}{port}:{port}"], "tmpfs": [_literal(home.operator)]}
    return {"fl-deploy-server.service": unit, **_compose("server", "server", service)}


def for_device(kit: Path, data: Path | None, state: DeviceState) -> dict[str, str]:
    """A device's files, by name."""
    name, kit = Kit.read(kit).name, kit.absolute()
    arguments = ["device", str(kit), "--state", str(state.path)]
    read_only = [kit]
    state.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if data:
        arguments += ["--data", str(data.absolute())]
        read_only.append(data.absolute())
    guard = "ReadOnlyPaths=" + " ".join(map(_word, read_only))
    # Compose would replace another device's container that had the same project's name.
    project = "device-" + name.lower().replace(".", "_")
    return {
        f"fl-deploy-{name}.service": _unit(f"fl-deploy device {name}", arguments, guard),
        **_compose(project, "device", _service(arguments, [state.path], read_only)),
    }


def write(files: dict[str, str], folder: Path) -> None:
    """Write the files, unless that would replace one that says something else."""
    for name, text in files.items():
        if (folder / name).exists() and (folder / name).read_text() != text:
            raise UserError(f"{folder / name} already exists; move it, or give another --out")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def _unit(description: str, arguments: Sequence[str], extra: str) -> str:
    words = [_word(word).replace("$", "$$") for word in ("-P", "-m", "deploy", *arguments)]
    command = " ".join([_word(sys.executable), *words])
    return _UNIT.format(
        description=description, user=getpass.getuser(), command=command, extra=extra
    )


def _word(value: str | Path) -> str:
    """One word of a unit file, in which nothing is expanded."""
    text = str(value).replace("%", "%%")
    if not text.isprintable():
        raise UserError(f"{text!r} has a control character, and cannot stand in a service file")
    if re.fullmatch(r"[\w/.:-]+", text):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _literal(value: str | Path) -> str:
    """A Compose value in which no variable is expanded."""
    return str(value).replace("$", "$$")


def _service(
    arguments: Sequence[str], writable: Sequence[Path], read_only: Sequence[Path]
) -> dict[str, object]:
    mounts = [
        {"type": "bind", "source": _literal(p), "target": _literal(p), "read_only": p in read_only}
        for p in (*writable, *read_only)
    ]
    return {
        "build": ".",
        "command": [_literal(argument) for argument in arguments],
        "user": f"{os.getuid()}:{os.getgid()}",
        "init": True,
        "restart": "unless-stopped",
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
        "volumes": mounts,
    }


def _compose(project: str, name: str, service: dict[str, object]) -> dict[str, str]:
    content = {"name": f"fl-deploy-{project}", "services": {name: service}}
    return {
        "compose.yaml": yaml.safe_dump(content, sort_keys=False),
        "Dockerfile": _DOCKERFILE,
        ".dockerignore": "*\n!*.whl\n",
    }
