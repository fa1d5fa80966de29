"""Searches the learning rate: over a grid with Spark ML, and with Optuna, which prunes a poor trial."""

import optuna
import torch
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import ParamGridBuilder, TrainValidationSplit
from pyspark.sql import SparkSession

from roundel.spark.torch import TorchEstimator

spark = SparkSession.builder.master("local[2]").getOrCreate()
df = spark.range(0, 1000, 1, 2).selectExpr("array(randn(1), randn(2)) x").selectExpr("x", "x[0] - x[1] y")
net = torch.nn.Linear(2, 1)
estimator = TorchEstimator(model=net, optimizer=torch.optim.SGD(net.parameters()), loss=torch.nn.MSELoss())
estimator.setParams(feature_cols=["x"], label_cols=["y"], validation=0.2, epochs=4, verbose=0)

grid = ParamGridBuilder().addGrid(estimator.learning_rate, [0.0001, 0.05]).build()
error = RegressionEvaluator(labelCol="y", predictionCol="y__output")
searched = TrainValidationSplit(estimator=estimator, estimatorParamMaps=grid, evaluator=error).fit(df)
print("The grid's best rate:", searched.bestModel.getOptimizer().param_groups[0]["lr"])


def objective(trial: optuna.Trial) -> float:
    def report(entry: dict) -> None:
        trial.report(entry["validation"]["loss"], entry["epoch"])
        if trial.should_prune():
            raise optuna.TrialPruned

    estimator.setParams(learning_rate=trial.suggest_float("rate", 1e-4, 0.1, log=True), on_epoch_end=report)
    return estimator.fit(df).getHistory()[-1]["validation"]["loss"]


study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
for rate in (0.05, 0.0001):
    study.enqueue_trial({"rate": rate})
study.optimize(objective, n_trials=2)
print("Trials:", [trial.state.name for trial in study.trials])
