"""Tables on devices that each hold their own file, one of them a stock SuperNode."""

import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from deploy.local import free_address
from tests.deploy.harness import Deployment, distance, records, simulated, summary, until

pytestmark = pytest.mark.slow

SCHEMA = """\
format = 1
label = "ill"
[columns]
dose = { mean = 0.0, scale = 1.0 }
ward = { categories = ["a", "b"] }
ill = { categories = ["no", "yes"] }
"""
SITES = ("east", "west")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("tables"), np.random.default_rng(0)
    (folder / "sites").mkdir()
    (folder / "schema.toml").write_text(SCHEMA)
    for site in SITES:
        rows = [
            f"{x},{random.choice(['a', 'b'])},{'yes' if x > 0 else 'no'}"
            for x in random.normal(size=200)
        ]
        (folder / "sites" / f"{site}.csv").write_text("\n".join(["dose,ward,ill", *rows]))
    with Deployment(folder) as deployment:
        deployment.start_server()
        deployment.enroll("east")
        deployment.start_device("east", "--data", "sites/east.csv")
        zipfile.ZipFile(deployment.enroll("west")).extractall(folder / "west")
        programs = Path(sys.executable).parent
        deployment.start(
            "west",
            [
                *(programs / "flower-supernode", "--superlink", deployment.home.server),
                *("--root-certificates", "west/ca.crt"),
                *("--auth-supernode-private-key", "west/node.key"),
                *("--node-config", 'data="sites/west.csv"', "--port", free_address().port),
            ],
            PATH=f"{programs}:/usr/bin:/bin",
            FLWR_HOME=str(folder / "flwr"),
            FLWR_TELEMETRY_ENABLED="0",
            FLWR_DISABLE_UPDATE_CHECK="1",
        )
        until(lambda: deployment.device("west").state == "online (stock)")
        yield deployment


def settings(deployment):
    folder = deployment.folder
    return f"task.name=table task.schema={folder}/schema.toml num-server-rounds=2 evaluate-every=2"


def test_a_stock_supernode_trains_beside_our_agent(deployment, tmp_path):
    out = deployment.train(f"{settings(deployment)} task.data=/nowhere")
    assert [record["voters"] for record in records(out)] == [2, 2]
    assert [site["client"] for site in summary(out)["client_results"]] == list(SITES)
    same = f"{settings(deployment)} task.data={deployment.folder}/sites"
    assert distance(out, simulated(same, tmp_path / "simulated", 2)) < 1e-5


def test_a_stock_supernode_takes_no_part_under_local_privacy(deployment):
    out = deployment.train(f"{settings(deployment)} privacy.mode=local privacy.epsilon=5")
    assert [record["voters"] for record in records(out)] == [1, 1]
    assert "takes no part" in deployment.device("west").last_error


def test_a_bad_cell_is_placed_but_never_quoted_off_the_device(deployment):
    with (deployment.folder / "sites" / "east.csv").open("a") as file:
        file.write("\nJane Roe,a,no")
    done, _ = deployment.submit(f"{settings(deployment)} quorum=1")
    assert (done.returncode, "line 202" in done.stderr) == (1, True)
    assert "Jane Roe" in deployment.log("east")
    assert "Jane" not in done.stdout + done.stderr + deployment.log("server")
