"""KubeRay's schema is not shipped here. To use it, name a copy of ray.io_rayclusters.yaml in KUBERAY_CRD."""

import os
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from baton.config import load_config

FOLDER = Path(__file__).parents[2] / "deploy" / "kuberay"
CLUSTER, *OTHERS = (
    document
    for name in ("cluster", "redis")
    for document in yaml.safe_load_all((FOLDER / f"{name}.yaml").read_text())
)
GROUPS = {group["groupName"]: group for group in CLUSTER["spec"]["workerGroupSpecs"]}


def test_they_fit_the_schemas_of_kubernetes():
    templates = [group["template"] for group in (CLUSTER["spec"]["headGroupSpec"], *GROUPS.values())]
    for document in [*OTHERS, *({"apiVersion": "v1", "kind": "Pod", **template} for template in templates)]:
        assert kubernetes_validate.validate(document, "1.36", strict=True)


def test_the_nodes_are_those_that_the_config_asks_for():
    config = load_config(FOLDER / "baton.yaml")
    for name, group in GROUPS.items():
        assert getattr(config, name).node_labels == dict([group["rayStartParams"]["labels"].split("=")])
    for role, pool in config.pools.items():
        limits = GROUPS[role]["template"]["spec"]["containers"][0]["resources"]["limits"]
        assert int(limits["nvidia.com/gpu"]) * GROUPS[role]["replicas"] == pool.replicas * pool.group_size
    assert GROUPS["router"]["replicas"] == config.router.replicas


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="KUBERAY_CRD is not set")
def test_the_cluster_fits_the_schema_of_kuberay():
    def closed(schema):
        """Kubernetes refuses a field that the schema does not name."""
        if not isinstance(schema, dict):
            return schema
        strict = {"additionalProperties": False} if "properties" in schema and "type" in schema else {}
        return strict | {key: closed(value) for key, value in schema.items()}

    versions = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())["spec"]["versions"]
    (schema,) = (closed(one["schema"]["openAPIV3Schema"]) for one in versions if one["name"] == "v1")
    assert not list(jsonschema.Draft4Validator(schema).iter_errors(CLUSTER))
    assert list(
        jsonschema.Draft4Validator(schema).iter_errors(CLUSTER | {"spec": CLUSTER["spec"] | {"typo": 1}})
    )
