"""The `fl-deploy` command. Each subcommand imports what it needs, so that help is quick."""

import contextlib
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from deploy import children
from deploy.address import Address
from fl_app.errors import UserError, exit_on_error

if TYPE_CHECKING:
    from deploy.home import Home
    from deploy.jobs import Job
    from fl_app.config import RunConfig

app = typer.Typer(
    help="Train on real devices: init, enroll, server, device, submit.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_HOME = Path("deployment")
HomePath = Annotated[Path, Option("--home", envvar="FL_DEPLOY_HOME", help="The operator's folder.")]
KitPath = Annotated[Path, Argument(metavar="KIT", help="The file from `fl-deploy enroll`.")]
StatePath = Annotated[
    Path | None, Option("--state", help="The device's own folder. Default: NAME.state, by the kit.")
]
DataPath = Annotated[Path | None, Option("--data", help="The device's data; overrides task.data.")]
Sources = Annotated[
    list[str] | None,
    Option("--run-config", "-c", help="'key=value ...' or a TOML file. Later values win."),
]
RunPath = Annotated[Path | None, Option("--out", help="The run folder. Default: below runs/.")]
RunName = Annotated[str | None, Argument(help="A run's name or folder. Default: the last.")]
Aliases = Annotated[list[str] | None, Option("--alias", help="Another name of the server.")]
NewAddress = Annotated[str | None, Argument(help="A new address, for kits made from now.")]
Detach = Annotated[bool, Option("--detach", help="Return at once, and do not follow the run.")]


@app.command()
def init(
    address: Annotated[str, Argument(help="HOST or HOST:PORT, as devices reach the server.")] = (
        "127.0.0.1"
    ),
    alias: Aliases = None,
    home: HomePath = _HOME,
) -> None:
    """Make a private CA, the server's certificate and the operator's signing key."""
    from deploy.home import Home

    made = Home.create(home, Address.parse(address), alias or ())
    print(f"made {made.path} for {made.server}; next: fl-deploy enroll NAME")
    if made.server.is_loopback:
        print("only devices on this machine can connect; `fl-deploy renew HOST` changes that")


@app.command()
def enroll(
    name: str,
    partition: Annotated[
        int | None, Option(min=0, help="Play this simulated client, for a rehearsal.")
    ] = None,
    out: Annotated[Path | None, Option(help="The kit. Default: NAME.kit.")] = None,
    home: HomePath = _HOME,
) -> None:
    """Register a device, and make the one file to copy to it."""
    kit = out or Path()
    kit = kit / f"{name}.kit" if kit.is_dir() else kit
    _open(home).enroll(name, kit, partition)
    print(f"move {kit} to the device, and run there: fl-deploy device {kit.name} --data PATH")


@app.command()
def revoke(name: str, home: HomePath = _HOME) -> None:
    """Refuse a device's key from now on, also in the middle of a run."""
    _open(home).revoke(name)
    print(f"revoked {name}")


@app.command()
def renew(address: NewAddress = None, alias: Aliases = None, home: HomePath = _HOME) -> None:
    """Issue a new server certificate. A running server takes it up, and kits stay valid."""
    opened = _open(home)
    opened.renew(Address.parse(address, opened.server.port) if address else None, alias or ())
    print(f"the certificate is valid until {opened.certificate_expiry():%Y-%m-%d}")


@app.command()
def server(
    listen: Annotated[
        str | None, Option(help="HOST:PORT to listen on, behind a forwarded port, say.")
    ] = None,
    home: HomePath = _HOME,
) -> None:
    """Serve devices and carry out runs, until interrupted."""
    opened = _open(home)
    from deploy.server.service import serve

    children.start_logging()
    with contextlib.suppress(KeyboardInterrupt):
        serve(opened, Address.parse(listen, opened.server.port) if listen else None)


@app.command()
def device(kit: KitPath, data: DataPath = None, state: StatePath = None) -> None:
    """Take part in the operator's runs, until interrupted."""
    from deploy.device.agent import run_device
    from deploy.kit import DeviceState

    children.start_logging()
    with contextlib.suppress(KeyboardInterrupt):
        run_device(kit, data, DeviceState.of(kit, state))


@app.command()
def submit(
    run_config: Sources = None, out: RunPath = None, detach: Detach = False, home: HomePath = _HOME
) -> None:
    """Start a run on the devices, and follow it."""
    config, opened = _config(run_config), _open(home)
    from deploy import runs

    _follow(opened, runs.submit(opened, config, out), detach=detach)


@app.command()
def status(
    json: Annotated[bool, Option("--json", help="For scripts.")] = False, home: HomePath = _HOME
) -> None:
    """Show the run and the devices."""
    from deploy.status import status_of

    found = status_of(_open(home))
    print(found.model_dump_json(indent=1) if json else "\n".join(found.lines()))


@app.command()
def stop(home: HomePath = _HOME) -> None:
    """Stop the run, keeping every finished round."""
    from deploy import runs

    job = runs.stop(_open(home))
    print(f"run {job.name} ended after round {job.progress().round}: {job.out}")


@app.command()
def resume(run: RunName = None, detach: Detach = False, home: HomePath = _HOME) -> None:
    """Carry a run on from its last finished round, or follow it again."""
    from deploy import runs

    opened = _open(home)
    _follow(opened, runs.resume(opened, run), detach=detach)


@app.command()
def doctor(kit: KitPath, state: StatePath = None) -> None:
    """On a device: name the cause of a failed connection."""
    from deploy.device.doctor import examine
    from deploy.kit import DeviceState, Kit

    for line in examine(Kit.read(kit), DeviceState.of(kit, state)):
        print(f"ok: {line}", flush=True)


@app.command()
def policy(
    kit: KitPath,
    approved_only: Annotated[
        bool | None, Option("--approved-only/--any-signed", help="Which bundles may run.")
    ] = None,
    approve: Annotated[list[str] | None, Option(help="Approve a bundle, by SHA-256.")] = None,
    privacy: Annotated[str | None, Option(help="The weakest mode: record or local.")] = None,
    max_epsilon: Annotated[float | None, Option(help="The most ε in one run.")] = None,
    budget: Annotated[float | None, Option(help="The most ε in the device's life.")] = None,
    delta: Annotated[float | None, Option(help="The δ of both limits. Default: 1e-5.")] = None,
    clear: Annotated[bool, Option("--clear", help="Drop the old rules; the ledger stays.")] = False,
    state: StatePath = None,
) -> None:
    """On a device: show or set its owner's rules. They hold from the next request."""
    from deploy.device.ledger import Ledger
    from deploy.device.policy import Policy
    from deploy.kit import DeviceState, Kit
    from deploy.storage import is_held

    Kit.read(kit)
    folder = DeviceState.of(kit, state)
    rules = (Policy() if clear else Policy.read_or_default(folder.policy)).changed(
        approve or (),
        approved_only=approved_only,
        privacy=privacy,
        max_epsilon=max_epsilon,
        budget=budget,
        delta=delta,
    )
    rules.write(folder.policy)
    running = "a running device obeys them" if is_held(folder.lock) else "no device is using it now"
    print(f"the rules in {folder.path} ({running}):", *rules.describe(), sep="\n")
    print(f"spent so far: ε = {Ledger.read_or_default(folder.ledger).epsilon(rules.delta):.4g}")


@app.command()
def service(
    kit: Annotated[Path | None, Argument(help="A device's kit. Default: the server.")] = None,
    data: DataPath = None,
    state: StatePath = None,
    out: Annotated[Path, Option(help="The folder for the files.")] = Path("service"),
    home: HomePath = _HOME,
) -> None:
    """Write a systemd unit, and a Compose file with its Dockerfile."""
    from deploy import service_files
    from deploy.kit import DeviceState

    if kit:
        files = service_files.for_device(kit, data, DeviceState.of(kit, state))
    elif data or state:
        raise UserError("--data and --state belong to a device; name its kit")
    else:
        files = service_files.for_server(_open(home), Path("runs").absolute())
    service_files.write(files, out)
    print(*(out / name for name in files), sep="\n")


@app.command()
def local(
    devices: Annotated[int, Option(min=1, max=256, help="How many devices to start.")] = 3,
    run_config: Sources = None,
    out: RunPath = None,
) -> None:
    """Rehearse on this machine, with real processes and TLS, and clean up."""
    config = _config(run_config)
    from deploy.local import rehearse

    rehearse(config, devices, out)


def _open(home: Path) -> "Home":
    from deploy.home import Home

    return Home.open(home)


def _config(sources: list[str] | None) -> "RunConfig":
    from fl_app.config import load_config, read_settings

    return load_config(read_settings(sources or ()))


def _follow(home: "Home", job: "Job", *, detach: bool) -> None:
    from deploy.following import follow

    print(f"run {job.name}, with bundle {job.bundle().signed.order.bundle}: {job.out}", flush=True)
    try:
        if not detach:
            follow(home, job)
    except KeyboardInterrupt:
        print("the run goes on; `fl-deploy stop` ends it, and `fl-deploy resume` follows it")
        raise


def main() -> None:
    """Run `fl-deploy`."""
    children.follow_parent()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with exit_on_error():
        app()
