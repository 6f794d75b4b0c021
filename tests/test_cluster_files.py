"""The files in `cluster/` against stand-ins for AWS, SSH and Slurm. Nothing here starts Ray."""

import copy
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from ray.autoscaler._private import command_runner, updater, util
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

from ctrdist.config import recipes
from ctrdist.config.load import load_job
from ctrdist.launch.on_ray.private import VERSIONS
from tests.prepare.prepared import prepare, rows_of

CLUSTER = Path(__file__).parents[1] / "cluster"


class _StackLoader(yaml.SafeLoader):
    """Reads `!Ref Vpc` as `Vpc`."""


_StackLoader.add_multi_constructor("!", lambda loader, _, node: loader.construct_scalar(node))
STACK = yaml.load((CLUSTER / "aws-stack.yaml").read_text(), _StackLoader)


def resource(name):
    return STACK["Resources"][name]["Properties"]


@pytest.fixture
def launcher_config():
    """aws.yaml, with the name of the stack's resource in each blank."""
    pytest.importorskip("ray", "2.61", "an older launcher gives the nodes no token")

    def output(blank):
        return re.sub(r"\W", "", STACK["Outputs"][blank[1]]["Value"])

    text = re.sub(r"<(\w+)>", output, (CLUSTER / "aws.yaml").read_text())
    return util.prepare_config(yaml.safe_load(text))


@pytest.fixture
def launches(launcher_config, monkeypatch):
    """For each node type, the request with which Ray's own code would start an instance."""
    for name in ("", ".exceptions", ".resources", ".resources.base"):
        monkeypatch.setitem(sys.modules, f"boto3{name}", mock.Mock(__version__="1.40"))
    for name in ("", ".client", ".config"):
        monkeypatch.setitem(sys.modules, f"botocore{name}", mock.Mock())
    package = "ray.autoscaler._private.aws"
    bootstrap = importlib.import_module(f"{package}.config")
    providers = importlib.import_module(f"{package}.node_provider")

    def subnets(Filters):
        return [
            SimpleNamespace(
                subnet_id=name,
                vpc_id=resource(name)["VpcId"],
                availability_zone=resource(name)["AvailabilityZone"],
                map_public_ip_on_launch=resource(name).get("MapPublicIpOnLaunch", False),
                state="available",
            )
            for name in Filters[0]["Values"]
        ]

    ec2 = mock.MagicMock()
    ec2.subnets.filter = subnets
    ec2.security_groups.filter.return_value = [SimpleNamespace(vpc_id="Vpc")]
    monkeypatch.setattr(bootstrap, "_resource", lambda name, config: {"ec2": ec2}[name])
    monkeypatch.setattr(bootstrap, "_configure_key_pair", lambda config: config)  # writes ~/.ssh
    monkeypatch.setattr(providers, "make_ec2_resource", lambda **_: ec2)
    config = copy.deepcopy(launcher_config)
    config["auth"]["ssh_private_key"] = "key"
    config = bootstrap.bootstrap_aws(config)
    provider = providers.AWSNodeProvider(config["provider"], config["cluster_name"])
    requests = {}
    for name, node_type in config["available_node_types"].items():
        provider.create_node(node_type["node_config"], {}, 1)
        requests[name] = ec2.create_instances.call_args.kwargs
    yield requests
    for name in [name for name in sys.modules if name.startswith(package)]:
        del sys.modules[name]  # they hold the stand-in for boto3


def allowed(request):
    """What the instance's role may do, as (action, resource) pairs."""
    (role,) = map(resource, resource(request["IamInstanceProfile"]["Name"])["Roles"])
    policies = [*map(resource, role["ManagedPolicyArns"]), *role.get("Policies", [])]
    statements = [s for policy in policies for s in policy["PolicyDocument"]["Statement"]]
    return {(action, s["Resource"]) for s in statements for action in s["Action"]}


def test_the_launchers_file_fits_rays_schema(launcher_config):
    util.validate_config(launcher_config)


def test_every_instance_gets_the_stacks_image_and_may_use_the_bucket(launches):
    for request in launches.values():
        assert request["ImageId"] == "MachineImage"
        needs = {"s3:ListBucket", "s3:GetObject", "s3:PutObject", "s3:DeleteObject"}
        assert needs | {"ecr:BatchGetImage"} <= {action for action, _ in allowed(request)}


def test_only_the_head_may_start_workers(launches):
    head = allowed(launches.pop("head"))
    assert ("ec2:RunInstances", "*") in head
    for request in launches.values():
        (role,) = resource(request["IamInstanceProfile"]["Name"])["Roles"]
        assert ("iam:PassRole", f"{role}.Arn") in head
        assert not any(action.startswith(("ec2:", "iam:")) for action, _ in allowed(request))


def test_trainers_start_close_together_with_an_efa_on_every_card(launches):
    request = launches["trainers"]
    primary, *others = interfaces = request["NetworkInterfaces"]
    assert not {"SubnetId", "SecurityGroupIds"} & set(request)  # EC2 refuses them beside interfaces
    assert "InterfaceType" not in primary
    efas = [i["NetworkCardIndex"] for i in others if i["InterfaceType"] == "efa-only"]
    assert efas == list(range(32))
    assert len({(i["NetworkCardIndex"], i["DeviceIndex"]) for i in interfaces}) == len(interfaces)
    assert resource(request["Placement"]["GroupName"])["Strategy"] == "cluster"


def test_the_launcher_reaches_the_head_at_a_public_address(launcher_config, launches):
    assert resource(launches["head"]["SubnetId"])["MapPublicIpOnLaunch"]
    provider = mock.Mock()
    arguments = launcher_config["provider"], provider, {}, "name", {}, [], [], [], "", ""
    updater.NodeUpdater("id", *arguments, is_head_node=True)
    use_internal_ip = provider.get_command_runner.call_args.args[5]
    assert not use_internal_ip


@pytest.mark.parametrize("node_type", ["head", "data", "trainers"])
def test_a_container_gets_the_token_in_its_users_home_and_only_the_devices_it_has(
    launcher_config, node_type, monkeypatch
):
    from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH

    image = (CLUSTER / "Dockerfile").read_text().rpartition("\nFROM")[2]
    variables = " ".join(re.findall(r"(?m)^ENV (.*)", image)).split()
    commands = []

    def ssh(command, **_):
        commands.append(command)
        return json.dumps(variables).encode() if ".Config.Env" in command else b"docker"

    monkeypatch.setattr(command_runner, "SSHCommandRunner", lambda: mock.Mock(run=ssh))
    docker = AutoscalingConfig(launcher_config, skip_content_hash=True).get_docker_config(node_type)
    command_runner.DockerCommandRunner(docker).run_init(
        as_head=node_type == "head", file_mounts={AUTH_TOKEN_REMOTE_PATH: "t"}, sync_run_yet=True
    )
    (start,) = [command for command in commands if command.startswith("docker run")]
    user = re.search(r"(?m)^USER (\w+)", image)[1]
    assert f":/home/{user}/.ray/auth_token " in start
    assert ("/dev/infiniband" in start) == ("--gpus" in start) == (node_type == "trainers")


def test_the_image_can_train_on_gpus_and_serve():
    extras = re.search(r'pip install .*"/src\[(.*?)\]"', (CLUSTER / "Dockerfile").read_text())[1]
    project = tomllib.loads((CLUSTER.parent / "pyproject.toml").read_text())["project"]
    assert {"cuda", "serve"} <= set(extras.split(",")) <= set(project["optional-dependencies"])


def test_every_pod_has_a_service_account_and_the_networks_lines_are_limits():
    text = re.sub(r"(?m)^( +)# (\S+: \S+)$", r"\1\2", (CLUSTER / "kuberay.yaml").read_text())
    *accounts, cluster = yaml.safe_load_all(text)
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    pods = [group["template"]["spec"] for group in groups]
    assert {pod["serviceAccountName"] for pod in pods} == {a["metadata"]["name"] for a in accounts}
    limits = pods[-1]["containers"][0]["resources"]["limits"]
    assert {"nvidia.com/gpu", "vpc.amazonaws.com/efa", "rdma/rdma_shared_device_a"} <= set(limits)


def test_kuberay_names_the_images_version_of_ray():
    *_, cluster = yaml.safe_load_all((CLUSTER / "kuberay.yaml").read_text())
    version = cluster["spec"]["rayVersion"]
    assert f"ARG RAY_VERSION={version}\n" in (CLUSTER / "Dockerfile").read_text()
    assert version.rpartition(".")[0] in VERSIONS


# Each also adds its command line to `calls`. A node resolves its own name to loopback.
SLURM_PROGRAMS = {
    "scontrol": '[ "$1" != show ] || echo "$3" | tr , "\\n"',
    "srun": """
        while [[ $1 == --* ]]; do [[ $1 != --nodelist=* ]] || export NODE=${1#*=}; shift; done
        exec "$@"
    """,
    "getent": """
        [ -z "$NO_DNS" ] || exit 2
        [ "$2" = "$NODE" ] && echo "127.0.1.1   STREAM $2" || echo "10.0.0.1    STREAM $2"
    """,
    "hostname": 'echo "${ADDRESSES-169.254.0.2 fd00::1 10.9.0.1 172.17.0.1}"',
    "ray": '[ -n "$RAY_AUTH_TOKEN" ] && [ -z "$NO_RAY" ] && echo "$NODE" >> joined',
    "python": "touch asked joined; wc -l < joined",
    "sleep": "exec /bin/sleep 0.02",
    "ctrdist": """
        trap 'sleep 1; echo saved >> calls; exit "${ON_TERM:-1}"' TERM
        [ -z "$HANG" ] || trap '' TERM
        touch training
        [ -z "$STATUS" ] || exit "$STATUS"
        while true; do sleep 1; done
    """,
}


@pytest.fixture
def sbatch(tmp_path):
    """Runs slurm.sh, and signals its shell once a file is there. Gives the status and the calls."""
    (programs := tmp_path / "bin").mkdir()
    for name, body in SLURM_PROGRAMS.items():
        (programs / name).write_text(f'#!/bin/bash\necho {name} "$@" >> calls\n{body}\n')
        (programs / name).chmod(0o755)
    script = CLUSTER / "slurm.sh"
    warning = signal.Signals["SIG" + re.search(r"--signal=B:(\w+)@", script.read_text())[1]]

    def run(*events, once="training", nodes="a,b,c", **variables):
        environment = {
            "PATH": f"{programs}:{os.defpath}",
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_NODELIST": nodes,
            "SLURM_CPUS_PER_TASK": "4",
            "NODE": "a",
        }
        shell = subprocess.Popen(
            [script, "my job.yaml"], cwd=tmp_path, env=environment | variables, process_group=0
        )
        try:
            while events and shell.poll() is None and not (tmp_path / once).exists():
                time.sleep(0.01)
            for event in events:
                shell.send_signal({"warning": warning, "scancel": signal.SIGTERM}[event])
            os.waitid(os.P_PID, shell.pid, os.WEXITED | os.WNOWAIT)
        finally:
            os.killpg(shell.pid, signal.SIGKILL)  # as Slurm ends what a job leaves
        calls = (tmp_path / "calls").read_text().splitlines()
        return shell.wait(), [call for call in calls if not call.startswith("sleep")]

    return run


def test_at_the_time_limit_the_run_saves_and_then_the_job_is_requeued(sbatch):
    _, calls = sbatch("warning")
    assert calls[-2:] == ["saved", "scontrol requeue 7"]


def test_a_save_that_hangs_does_not_cost_the_requeue(sbatch):
    _, calls = sbatch("warning", HANG="1", CTRDIST_SAVE_SECONDS="1")
    assert calls[-1] == "scontrol requeue 7"


@pytest.mark.parametrize(
    ("events", "variables", "status"),
    [
        pytest.param([], {"STATUS": "0"}, 0, id="finished"),
        pytest.param([], {"STATUS": "1"}, 1, id="failed"),
        pytest.param([], {"STATUS": "2"}, 2, id="wrong job"),
        pytest.param(["scancel"], {}, 1, id="cancelled"),
        pytest.param(["warning", "scancel"], {}, 1, id="cancelled while saving"),
        pytest.param(["warning"], {"ON_TERM": "0"}, 0, id="finished just in time"),
        pytest.param(["warning"], {"SLURM_RESTART_COUNT": "20"}, 1, id="requeued too often"),
    ],
)
def test_nothing_else_is_requeued(sbatch, events, variables, status):
    found, calls = sbatch(*events, **variables)
    assert found == status
    assert "scontrol requeue 7" not in calls
    assert ("saved" in calls) == bool(events)


def test_a_time_limit_that_ends_before_ray_is_up_is_an_error(sbatch, capfd):
    status, calls = sbatch("warning", once="asked", NO_RAY="1")
    assert status == 1 and "raise --time" in capfd.readouterr().err
    assert "scontrol requeue 7" not in calls


@pytest.mark.parametrize(
    ("nodes", "no_dns", "head"),
    [("a,b,c", "", "10.0.0.1"), ("a,b", "1", "10.9.0.1"), ("a", "", "10.9.0.1")],
)
def test_all_nodes_join_a_head_that_is_not_on_loopback(sbatch, tmp_path, nodes, no_dns, head):
    _, calls = sbatch(nodes=nodes, NO_DNS=no_dns, STATUS="0")
    first, *workers = [call for call in calls if call.startswith("ray start")]
    assert f"--head --node-ip-address={head} " in first
    assert all(call.endswith(f"--address={head}:6379") for call in workers)
    assert sorted((tmp_path / "joined").read_text().split()) == nodes.split(",")
    assert calls[-1] == f"ctrdist train my job.yaml resources.address={head}:6379"


def test_a_head_with_only_loopback_is_an_error(sbatch, capfd):
    status, calls = sbatch(nodes="a", ADDRESSES="")
    assert status == 1 and "a has no IPv4 address" in capfd.readouterr().err
    assert not any(call.startswith("ray") for call in calls)


def test_both_forms_of_the_terabyte_logs_give_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day in range(24):
        rows = range(6 * day, 6 * day + 6)
        columns = {"label": pa.array([row % 2 for row in rows], pa.int32())}
        for n in range(1, 14):
            counts = [row * n - 1 if (row + n) % 5 else None for row in rows]
            columns[f"integer_feature_{n}"] = pa.array(counts, pa.int32())
        for n in range(1, 27):
            ids = [f"{row * n * 2654435761 % 2**32:08x}" if (row + n) % 7 else None for row in rows]
            columns[f"categorical_feature_{n}"] = pa.array(ids, pa.string())
        table = pa.table(columns)
        folder = Path(f"data/terabyte/data/day={date(2015, 2, 15) + timedelta(day)}")
        folder.mkdir(parents=True)
        for part in range(2):
            pq.write_table(table.slice(3 * part, 3), folder / f"part-{part:05}.c000.snappy.parquet")
        with pa.output_stream(f"data/terabyte/day_{day}.gz") as file:
            for row in table.to_pylist():
                cells = ("" if cell is None else str(cell) for cell in row.values())
                file.write("\t".join(cells).encode() + b"\n")

    names = "terabyte", "terabyte_parquet"
    text, parquet = (prepare(load_job(recipes.folder() / f"criteo/{n}.yaml")) for n in names)
    for split, count in ("train", 23 * 6), ("valid", 6):
        expected, found = (
            sorted(zip(*rows_of(p, split).values(), strict=True)) for p in (text, parquet)
        )
        assert len(found) == count and found == expected
