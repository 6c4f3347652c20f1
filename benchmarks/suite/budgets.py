"""The studies of accuracy against inference time, in which each arm is one ``train``."""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import ensemble_plugins
from benchmarks.suite.manifest import Study
from ensemble_plugins.app.api.jobs import job_named
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.deploy.int8 import inputs_of, outputs_of
from ensemble_plugins.app.engine.deploy.latency import latency_of
from ensemble_plugins.app.engine.deploy.onnx_files import FILE
from ensemble_plugins.app.engine.timm_job import timm_job
from ensemble_plugins.app.engine.workdir import files
from ensemble_plugins.io.labels.samples import read_labelled

_SEED = "seed0"
_WITH_PPM = (  # the suite's copies have a format that timm does not look for
    "import runpy, sys, timm.data; timm.data.add_img_extensions('.ppm'); "
    "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


def _in_int8(trained: Checkpoint, data: Path, metric: str) -> dict[str, Any]:
    """Export as a user would, on the validation images, and score that file on the test's."""
    job, samples = timm_job(job_named(trained.job), "--int8"), read_labelled(data / "test")
    with tempfile.TemporaryDirectory() as folder:
        try:
            found = ensemble_plugins.export(trained.path, folder, int8=True, data=data / "val")
        except ValueError as error:
            return {"refused": str(error)}
        outputs = outputs_of(Path(folder, FILE), inputs_of(job, trained, samples))
    score = job.scorer_of_outputs(trained, samples, outputs)[1](outputs)
    return {metric: score, "milliseconds": found["int8"]["milliseconds"], "int8": True}


def _ours(study: Study, arm: str, data: Path, folder: Path, device: str) -> dict[str, Any]:
    config, options = study.arms[arm].config or study.config, study.arms[arm].options
    metrics = ensemble_plugins.train(
        config,
        data=data,
        work_dir=folder,
        cfg_options=[*study.options, *options],
        resume=True,
        device=device,
    )
    trained = Checkpoint.read(folder / files.FINAL)
    chosen = files.read_json(path) if (path := folder / files.BACKBONE).exists() else {}
    scores = {
        study.metric: metrics[study.metric],
        "float32": metrics[study.metric],
        "train_seconds": metrics["train_seconds"],
        "choosing_seconds": chosen.get("seconds"),
        "backbone": trained.config["model"]["name"],
        "size": trained.config["test_dataloader"]["dataset"]["size"],
        "rate": trained.config["optim_wrapper"]["optimizer"]["lr"],
        "epochs": trained.config["train_cfg"]["max_epochs"],
        **(latency_of(job_named(trained.job), trained, device) or {}),
    }
    scores["float32_ms"] = scores["milliseconds"]
    needs_int8 = chosen and chosen["choice"]["int8"]
    return scores | (_in_int8(trained, data, study.metric) if needs_int8 else {})


def _timms(ours: dict[str, Any], data: Path, script: Path, device: str) -> dict[str, Any]:
    """Return the score of the last epoch. The network is the same, and so is its time."""
    flags = {
        "data-dir": data,
        "val-split": "test",
        "num-classes": len([*(data / "train").iterdir()]),
        "model": ours["backbone"],
        "img-size": ours["size"],
        "epochs": ours["epochs"],
        "val-interval": ours["epochs"],
        "lr": ours["rate"],
        **{"opt": "adamw", "weight-decay": 0.05, "warmup-epochs": 1, "batch-size": 32},
        **{"amp-dtype": "bfloat16", "device": device, "workers": 1, "experiment": "run"},
    }
    with tempfile.TemporaryDirectory() as folder:
        given = [f"--{name}={value}" for name, value in (flags | {"output": folder}).items()]
        given += ["--pretrained", "--amp", "--channels-last", "--scale", "0.4", "1"]
        if "dinov2" in ours["backbone"]:  # whose default size is fixed
            given += ["--model-kwargs", f"img_size={ours['size']}"]
        subprocess.run([sys.executable, "-c", _WITH_PPM, script, *given], check=True)
        *_, last = csv.DictReader(Path(folder, "run/summary.csv").read_text("utf-8").splitlines())
    same = {key: ours[key] for key in ("backbone", "size")}
    return same | {"accuracy": float(last["eval_top1"]) / 100, "milliseconds": ours["float32_ms"]}


def run_alone(
    study: Study,
    data_set: str,
    data: Path,
    work_dir: Path,
    device: str,
    arms: list[str],
    timm_script: Path | None,
) -> None:
    """Make the runs that have no stored score."""
    for name in arms or study.arms:
        arm = study.arms[name]
        if study.stored(data_set, name, _SEED) or data_set not in (arm.sets or study.sets):
            continue
        if not arm.timm_as:
            scores = _ours(
                study, name, data, work_dir / study.name / data_set / name / _SEED, device
            )
        elif timm_script and (ours := study.stored(data_set, arm.timm_as, _SEED)):
            scores = _timms(ours, data, timm_script, device)
        else:
            raise SystemExit(f"{name} needs --timm-script, and the run of {arm.timm_as}")
        study.store(data_set, name, _SEED, scores)
        print(data_set, name, json.dumps(scores))
