"""Whole fits on the real engines."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import roundel
from support.estimators import make_rows
from support.lit import Line, Steps, as_batch, fit, settings

EXAMPLE = Path(__file__).parents[4] / "examples" / "lightning_digits.py"


@pytest.mark.exhaustive  # the manual's samples run in `make test`
@pytest.mark.newest  # for scikit-learn
def test_the_example_learns_on_local_processes(tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLE], cwd=tmp_path, text=True)
    assert float(re.search(r"Test accuracy: (\S+)", output)[1]) >= 0.9
    assert not list(tmp_path.iterdir())


def test_a_loss_that_is_not_finite_names_its_rank_and_step_and_the_checkpoint_stays(tmp_path):
    class Failing(Line):
        def training_step(self, batch, batch_idx):
            fails = (self.global_rank, self.current_epoch, batch_idx) == (1, 1, 1)
            return self.loss(batch) * (torch.nan if fails else 1)

    with pytest.raises(roundel.WorkerError, match=r"(?s)^rank 1.*the loss is nan at step 2 of epoch 2"):
        fit(make_rows(16), Failing(), epochs=3, store=tmp_path, run_id="run", logger=False)
    assert torch.load(tmp_path / "runs" / "run" / "checkpoint.ckpt")["global_step"] == 2


@pytest.mark.spark
@pytest.mark.exhaustive  # the suite runs Lightning on Spark
def test_the_stages_fit_vectors_in_a_pipeline_and_survive_saving(spark, tmp_path):
    from pyspark.ml import Pipeline, PipelineModel
    from pyspark.ml.feature import VectorAssembler

    from roundel.spark.lightning import TorchEstimator, TorchModel

    class Old(Steps, pl.LightningModule):
        pass

    rows = make_rows(21)
    df = spark.createDataFrame([(i, *x, y) for i, x, y in rows.values.tolist()], ["id", "a", "b", "c", "y"])
    stage = TorchEstimator(**settings(Old(), validation=0.2)).setEpochs(2).setNumGPUs(0)
    fitted = Pipeline(stages=[VectorAssembler(inputCols=["a", "b", "c"], outputCol="x"), stage]).fit(df)
    fitted.save(str(tmp_path / "saved"))
    loaded = PipelineModel.load(str(tmp_path / "saved"))

    model = loaded.stages[1]
    assert isinstance(model, TorchModel) and "val_loss" in model.getHistory()
    assert loaded.transform(df).schema == fitted.transform(df).schema
    predicted = [row.y__output for row in sorted(loaded.transform(df).collect())]
    np.testing.assert_allclose(predicted, model.getModel()(as_batch(rows)["x"].float()).detach(), atol=1e-6)
    assert not torch.equal(model.getModel().layer.bias, Old().layer.bias)


def test_horovods_paths_and_a_stage_that_predicts_its_own_way():
    import horovod.spark.lightning as hvd
    from horovod.spark.lightning.estimator import MIN_PL_VERSION

    class Constant(hvd.TorchModel):
        def get_prediction_fn(self):
            return lambda model, row: torch.tensor(7.0)

    assert MIN_PL_VERSION == "1.3.8"
    model = Constant(model=Line(), feature_columns=["x"], input_shapes=[[-1, 3]], label_columns=["y"])
    assert model.transform(make_rows(2))["y__output"].tolist() == [7, 7]


@pytest.mark.exhaustive
def test_parquet_in_the_store_gives_the_same_schema_as_a_frame(tmp_path):
    rows = make_rows(8)
    (tmp_path / "intermediate_train_data").mkdir()
    rows.to_parquet(tmp_path / "intermediate_train_data" / "part.parquet")
    fitted = roundel.LightningEstimator(**settings(store=tmp_path)).fit_on_parquet()
    assert fitted.transform(rows).dtypes.equals(fit(rows).transform(rows).dtypes)
