"""Which of the driver's variables reach other machines."""

import os

import pytest

from roundel._job.environment import (
    job_settings,
    named_variables,
    remote_environment,
    spoiling_credentials,
)


def test_only_settings_travel_and_no_key_is_one(monkeypatch):
    settings = [
        "ROUNDEL_TIMEOUT",
        "HOROVOD_TIMELINE",
        "NCCL_DEBUG",
        "NCCL_IB_PKEY",
        "TORCH_LOGS",
        "KERAS_BACKEND",
        "XLA_FLAGS",
    ]
    others = ["AWS_SECRET_ACCESS_KEY", "AWS_REGION", "HF_TOKEN", "KRB5CCNAME", "HOME", "CUDA_VISIBLE_DEVICES"]
    others += [
        "ROUNDEL_SECRET",
        "HOROVOD_SECRET_KEY",
        "TORCH_HUB_TOKEN",
        "NCCL_PASSWORD",
        "TF_VAR_db",
        "TF_CLI_ARGS",
        "TORCH_HOME",
    ]
    variables = dict.fromkeys([*settings, *others, "PATH"], "1") | {"TORCH_PROXY": "http://ann:word@proxy"}
    variables |= {"TORCH_HUB_URL": "https://hub/model?token=abc"}
    monkeypatch.setattr(os, "environ", variables)
    assert list(job_settings()) == settings
    assert list(remote_environment()) == [*settings, "PATH"]


def test_credentials_are_not_mixed(monkeypatch):
    given = dict.fromkeys(
        ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "MAX_TOKENS", "MYSQL_PWD"], "1"
    )
    monkeypatch.setattr(os, "environ", {"AWS_REGION": "2", "MAX_TOKENS": "2"})
    assert spoiling_credentials(given) == []
    os.environ.update(AWS_ACCESS_KEY_ID="2", MYSQL_PWD="2")
    assert spoiling_credentials(given) == ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "MYSQL_PWD"]


def test_a_variable_can_be_named(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "mine")
    assert named_variables(["HF_TOKEN", "A=b=c", "EMPTY="]) == {"HF_TOKEN": "mine", "A": "b=c", "EMPTY": ""}
    with pytest.raises(ValueError, match="'NOT_THERE', which is not set"):
        named_variables(["NOT_THERE"])
