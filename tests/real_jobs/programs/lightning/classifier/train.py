"""Train the classifier under Ray Train: `python -m classifier.train OUTPUT [--lr RATE]`.

It has no FailureConfig, so a lost worker ends it. Run again with the same OUTPUT, it resumes from its last checkpoint.
"""

import argparse
import json
import os
import socket
from pathlib import Path

import lightning.pytorch as pl
import ray.train
import torch
from loguru import logger
from ray.train.lightning import (
    RayDDPStrategy,
    RayLightningEnvironment,
    RayTrainReportCallback,
    prepare_trainer,
)
from ray.train.torch import TorchTrainer
from safetensors.torch import save_file

from classifier.model import Classifier, make_loader


class History(pl.Callback):
    """Each epoch's loss. Lightning keeps this state in its checkpoints."""

    def __init__(self):
        self.losses = []

    def on_train_epoch_end(self, trainer, module):
        self.losses.append(trainer.callback_metrics["loss"].item())
        logger.info(json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "step": len(self.losses)}))

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


def train_func(config):
    output = config["output"]
    logger.add(output / "steps.jsonl", format="{message}")
    pl.seed_everything(0)
    model, history = Classifier(config["lr"]), History()
    trainer = pl.Trainer(
        max_epochs=config["epochs"],
        accelerator="cpu",
        devices="auto",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[history, RayTrainReportCallback()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    trainer = prepare_trainer(trainer)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as saved:
            trainer.fit(model, make_loader(), ckpt_path=Path(saved, RayTrainReportCallback.CHECKPOINT_NAME))
    else:
        trainer.fit(model, make_loader())

    if trainer.is_global_zero:
        save_file(model.state_dict(), output / "model.safetensors")
        summary = {"losses": history.losses, "lr": model.hparams.lr, "threads": torch.get_num_threads()}
        (output / "result.json").write_text(json.dumps(summary))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("output", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=0.001)
    args = parser.parse_args()
    result = TorchTrainer(
        train_func,
        train_loop_config=vars(args),
        scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD"),
        run_config=ray.train.RunConfig(name="classifier", storage_path=str(args.output)),
    ).fit()
    print("final loss:", result.metrics["loss"])


if __name__ == "__main__":
    main()
