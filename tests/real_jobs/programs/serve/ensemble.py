"""Serve an ensemble of two models behind FastAPI, and evaluate it over HTTP: `python ensemble.py OUTPUT`."""

import os

# Each is read when its library is imported.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["RAY_DEDUP_LOGS"] = "0"

import asyncio
import json
import socket
import sys
from pathlib import Path

import requests
import torch
from fastapi import FastAPI
from ray import serve
from urllib3.util import Retry

OUTPUT = Path(sys.argv[1])
api = FastAPI()


# No host has room for two, so every request needs both hosts.
@serve.deployment(ray_actor_options={"num_cpus": 1.5})
class Model:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        self.calls = 0

    async def predict(self, x):
        await asyncio.sleep(0.1)  # stands for a larger model
        self.calls += 1
        with (OUTPUT / "steps.jsonl").open("a") as log:
            log.write(
                json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "step": self.calls}) + "\n"
            )
        with torch.no_grad():
            return self.layers(torch.tensor([x])).item()


@serve.deployment(ray_actor_options={"num_cpus": 0})
@serve.ingress(api)
class Ensemble:
    def __init__(self, *models):
        self.models = models

    @api.get("/predict")
    async def predict(self, x: float):
        return await asyncio.gather(*(model.predict.remote(x) for model in self.models))


serve.run(Ensemble.bind(Model.options(name="first").bind(1), Model.options(name="second").bind(2)))

session = requests.Session()
retry = Retry(total=30, backoff_factor=0.2, backoff_max=2, status_forcelist=[500, 502, 503, 504])
session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
answers = []
for index in range(40):
    response = session.get("http://127.0.0.1:8000/predict", params={"x": index / 10}, timeout=10)
    response.raise_for_status()
    answers.append(response.json())
serve.shutdown()
(OUTPUT / "result.json").write_text(json.dumps({"answers": answers, "threads": torch.get_num_threads()}))
