"""The KubeRay manifest and the Slurm script."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from t2spo_ray.config.loading import load_config

EXAMPLES = Path(__file__).parents[2] / "examples/cluster"
JOB, POLICY = YAML(typ="safe").load_all(EXAMPLES / "rayjob.yaml")
CLUSTER = JOB["spec"]["rayClusterSpec"]
GROUPS = [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]]


def closed(schema):
    """Kubernetes drops an unknown field, where plain JSON Schema allows it."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    return {"additionalProperties": False} | inner if schema.get("type") == "object" else inner


def test_the_rayjob_fits_kuberays_schema():
    if not (file := os.environ.get("T2SPO_KUBERAY_CRD")):
        pytest.skip("T2SPO_KUBERAY_CRD does not name KubeRay's ray.io_rayjobs.yaml")
    (version,) = [each for each in YAML(typ="safe").load(Path(file))["spec"]["versions"] if each["name"] == "v1"]
    schema = closed(version["schema"]["openAPIV3Schema"]["properties"]["spec"])
    jsonschema.validate(JOB["spec"], schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(JOB["spec"] | {"backofLimit": 1}, schema)


def test_the_rayjobs_command_is_valid_and_its_pods_offer_what_it_asks_for():
    recipe, *overrides = shlex.split(JOB["spec"]["entrypoint"])[4:]
    config = load_config(recipe, overrides)
    head, worker = (json.loads(*shlex.split(group["rayStartParams"]["resources"])) for group in GROUPS)
    assert head == {"steady": config.learner.resources["steady"] + config.estimator.resources["steady"]}
    assert worker == config.rollout.resources
    assert (GROUPS[1]["minReplicas"], GROUPS[1]["maxReplicas"]) == config.rollout.worker_range


def test_the_rayjob_has_a_token_and_a_policy_over_all_its_pods():
    assert (CLUSTER["authOptions"]["mode"], GROUPS[0]["serviceType"]) == ("token", "ClusterIP")
    for group in GROUPS:
        assert group["template"]["metadata"]["labels"] == POLICY["spec"]["podSelector"]["matchLabels"]


def test_the_slurm_script_parses():
    assert subprocess.run(["bash", "-n", EXAMPLES / "slurm.sh"]).returncode == 0
