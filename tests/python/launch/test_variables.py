"""Which of the driver's variables reach other machines."""

import os

import pytest

from roundel._engine.environment import job_settings, named_variables, remote_environment


def test_only_settings_travel_and_no_key_is_one(monkeypatch):
    settings = [
        "ROUNDEL_TIMEOUT",
        "HOROVOD_TIMELINE",
        "NCCL_DEBUG",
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
        "TORCH_HOME",
    ]
    variables = dict.fromkeys([*settings, *others, "PATH"], "1") | {"TORCH_PROXY": "http://ann:word@proxy"}
    monkeypatch.setattr(os, "environ", variables)
    assert list(job_settings()) == settings
    assert list(remote_environment()) == [*settings, "PATH"]


def test_a_variable_can_be_named(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "mine")
    assert named_variables(["HF_TOKEN", "A=b=c", "EMPTY="]) == {"HF_TOKEN": "mine", "A": "b=c", "EMPTY": ""}
    with pytest.raises(ValueError, match="'NOT_THERE', which is not set"):
        named_variables(["NOT_THERE"])
