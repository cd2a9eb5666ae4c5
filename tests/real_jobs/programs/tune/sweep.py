"""A grid search over the learning rate and momentum of a regression: `python sweep.py OUTPUT`.

Run again with the same OUTPUT, it restores the experiment.
"""

import json
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from ray import tune

OUTPUT = Path(sys.argv[1])
EPOCHS = int(os.environ["SWEEP_EPOCHS"])


def objective(config):
    features = np.random.default_rng(0).normal(size=(128, 4))
    targets = features @ np.arange(4.0)
    weights, velocity, losses = np.zeros(4), np.zeros(4), []
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as saved, np.load(Path(saved, "state.npz")) as state:
            weights, velocity, losses = state["weights"], state["velocity"], state["losses"].tolist()

    while len(losses) < EPOCHS:
        errors = features @ weights - targets
        velocity = config["momentum"] * velocity + features.T @ errors / len(errors)
        weights = weights - config["lr"] * velocity
        losses.append(float(np.mean(errors**2)))
        time.sleep(0.25)  # stands for a larger model
        with (OUTPUT / "steps.jsonl").open("a") as log:
            log.write(
                json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "step": len(losses)}) + "\n"
            )
        with tempfile.TemporaryDirectory() as saved:
            np.savez(Path(saved, "state.npz"), weights=weights, velocity=velocity, losses=losses)
            tune.report({"loss": losses[-1]}, checkpoint=tune.Checkpoint.from_directory(saved))


experiment = str(OUTPUT / "sweep")
if tune.Tuner.can_restore(experiment):
    tuner = tune.Tuner.restore(experiment, objective, resume_errored=True)
else:
    tuner = tune.Tuner(
        objective,
        param_space={"lr": tune.grid_search([0.01, 0.1]), "momentum": tune.grid_search([0.0, 0.5])},
        tune_config=tune.TuneConfig(metric="loss", mode="min"),
        run_config=tune.RunConfig(
            name="sweep", storage_path=str(OUTPUT), failure_config=tune.FailureConfig(max_failures=3)
        ),
    )
results = tuner.fit()

trials = {}
for result in results:
    with result.checkpoint.as_directory() as saved, np.load(Path(saved, "state.npz")) as state:
        trials["lr={lr},momentum={momentum}".format(**result.config)] = {
            "loss": result.metrics["loss"],
            "losses": state["losses"].tolist(),
            "weights": state["weights"].tolist(),
        }
summary = {"trials": trials, "best": results.get_best_result().config, "errors": results.num_errors}
(OUTPUT / "result.json").write_text(json.dumps(summary))
