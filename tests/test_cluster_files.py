"""What can be known of the files in cluster/ without a cloud."""

import re
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from raytrain_app.config.jobfile import parse_overrides, read_job
from raytrain_app.runtime.cluster.demand import launcher_nodes

ROOT = Path(__file__).parents[1]
FILES = sorted(path for path in (ROOT / "cluster").iterdir() if path.is_file())
PINS = {
    canonicalize_name(name): version
    for name, version in re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
}
# From KubeRay's API reference for ray.io/v1. `authOptions` needs KubeRay 1.5.1.
KUBERAY = {
    "RayJobSpec": """activeDeadlineSeconds backoffLimit rayClusterSpec submitterPodTemplate metadata clusterSelector
        submitterConfig managedBy entrypoint runtimeEnvYAML jobId submissionMode entrypointResources entrypointNumCpus
        entrypointNumGpus ttlSecondsAfterFinished shutdownAfterJobFinishes suspend""",
    "RayClusterSpec": """authOptions suspend managedBy autoscalerOptions headServiceAnnotations enableInTreeAutoscaling
        gcsFaultToleranceOptions headGroupSpec rayVersion workerGroupSpecs""",
    "HeadGroupSpec": "template headService enableIngress rayStartParams serviceType",
    "WorkerGroupSpec": """suspend groupName replicas minReplicas maxReplicas idleTimeoutSeconds rayStartParams template
        scaleStrategy numOfHosts""",
}


def load(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml", "own-machines.yaml"])
def test_launcher_files_pass_rays_validation_and_keep_the_dashboard_private(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(load(name))
    validate_config(config)
    assert config["auth_mode"] == "token"
    assert re.findall(r"--dashboard-host=(\S+)", " ".join(config["head_start_ray_commands"])) == ["127.0.0.1"]
    assert all(f":{PINS['ray']}-py311" in config["docker"][key] for key in ("head_image", "worker_image"))
    assert "constraints.txt" in config["setup_commands"][0]


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_a_job_can_tell_how_far_a_cloud_cluster_grows(name):
    config = load(name)
    assert launcher_nodes(config) == [{"CPU": 0}] + [{"CPU": 8, "GPU": 1}] * 4
    assert len(launcher_nodes(config | {"max_workers": 2})) == 3
    del config["available_node_types"]["gpu"]["resources"]
    assert launcher_nodes(config) is None


def test_the_runtime_environment_has_every_dependency_at_its_tested_version(monkeypatch):
    from ray.runtime_env import RuntimeEnv

    monkeypatch.chdir(ROOT)
    listed = [Requirement(line) for line in RuntimeEnv(**load("runtime-env.yaml"))["pip"]["packages"]]
    versions = {canonicalize_name(each.name): str(each.specifier) for each in listed}
    assert versions == {name: f"=={PINS[name]}" for name in versions}
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {canonicalize_name(Requirement(line).name) for line in needed} <= versions.keys()


def test_the_ray_job_has_only_documented_fields_and_a_valid_entrypoint(monkeypatch):
    import shlex

    manifest = load("rayjob.yaml")
    spec = manifest["spec"]
    cluster = spec["rayClusterSpec"]
    head, (workers,) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    for kind, fields in zip(KUBERAY, (spec, cluster, head, workers), strict=True):
        assert fields.keys() <= set(KUBERAY[kind].split()), kind
    assert (manifest["apiVersion"], manifest["kind"], cluster["rayVersion"]) == ("ray.io/v1", "RayJob", PINS["ray"])
    assert (cluster["authOptions"], head["serviceType"]) == ({"mode": "token"}, "ClusterIP")
    assert "wandb" not in str(workers) and yaml.safe_load(spec["runtimeEnvYAML"])["env_vars"]
    monkeypatch.chdir(ROOT)
    file, *overrides = shlex.split(spec["entrypoint"])[4:]
    assert read_job(file, parse_overrides(overrides)).scaling.workers == [1, workers["maxReplicas"]]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_no_file_holds_a_secret_an_open_address_or_another_ray(path):
    text = path.read_text()
    assert not re.search(r"0\.0\.0\.0|_KEY\W?\s*[:=]|AKIA|BEGIN |password|[0-9a-f]{32}", text)
    assert set(re.findall(r"\b2\.[4-9]\d\.\d+", text)) <= {PINS["ray"]}
