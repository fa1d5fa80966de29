"""The example job, and its manifest."""

import re
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from support.vineyard_cluster import EXAMPLES


def test_the_job_trains_on_chunks_of_3_0_and_200_rows():
    command = [sys.executable, EXAMPLES / "vineyard_cluster.py", "--rows", "3", "0", "200"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    ranks, rows, before, after = zip(
        *re.findall(r"rank (\d): (\d+) rows, weights (\w+) -> (\w+)", output), strict=True
    )
    assert (sorted(ranks), sorted(rows)) == (["0", "1", "2"], ["67", "68", "68"])
    assert len(set(before)) == len(set(after)) == 1
    assert before != after
    losses = [float(loss) for loss in re.findall(r"epoch \d: loss ([\d.]+)", output)]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 10
    assert "203 predictions for 203 keys" in output


def test_the_manifest_fits_the_schema_and_itself():
    service, job = yaml.safe_load_all((EXAMPLES / "vineyard_job.yaml").read_text())
    version = kubernetes_validate.latest_version()
    for resource in (service, job):
        kubernetes_validate.validate(resource, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job | {"spec": job["spec"] | {"parallellism": 3}}, version, strict=True)

    template = job["spec"]["template"]
    (container,) = template["spec"]["containers"]
    variables = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert int(variables["WORLD_SIZE"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert variables["MASTER_ADDR"] == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert template["spec"]["subdomain"] == service["metadata"]["name"]
    assert template["metadata"]["labels"] == service["spec"]["selector"]
    assert variables["VINEYARD_IPC_SOCKET"].startswith(container["volumeMounts"][0]["mountPath"] + "/")
    assert (EXAMPLES / container["command"][1]).exists()
