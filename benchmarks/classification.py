"""Prints a table of every way to build and train a classifier ensemble.

Each row is one seed of a narrow CIFAR-10 Quick, scored on the validation split. Finished runs in
the work directory are reused.
"""

import argparse
from pathlib import Path
from typing import Any

from ensemble_plugins.classification import job
from ensemble_plugins.classification.settings import DEFAULT_DIVERSITY_WEIGHTS, OBJECTIVES
from ensemble_plugins.engine.config import load_config, set_data_root, use_validation_split
from ensemble_plugins.engine.machine import choose_device
from ensemble_plugins.engine.run import train


def ensembles() -> dict[str, dict[str, Any] | None]:
    """Return each row's keywords of ``wrap``."""
    rows: dict[str, dict[str, Any] | None] = {"single model": None}
    rows |= {f"last layer, {name}": {"diversity": name} for name in DEFAULT_DIVERSITY_WEIGHTS}
    rows["last layer, activation, with supervised layers"] = {
        "supervised_layers": ["stages.2", "neck.1"]
    }
    rows["last layer, activation, with windows"] = {"window_layer": "stages.2"}
    for layer in ("stages.2", "stages.1", "stages.0", "input"):
        for name in ("none", "activation"):
            rows[f"branched after {layer}, {name}"] = {"branch_after": layer, "diversity": name}
    tree = {"branch_after": "stages.2", "diversity": "none"}
    rows |= {f"branched after stages.2, {o}": {**tree, "objective": o} for o in OBJECTIVES[1:]}
    rows["branched after stages.0, distillation, activation"] = {
        "branch_after": "stages.0",
        "objective": "distillation",
    }
    rows["branched after stages.2, bagging"] = {**tree, "bagging": True}
    rows["branched after stages.2, bagging alone"] = {
        **tree,
        "bagging": True,
        "branch_init": "copy",
    }
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-10, a folder per class")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/benchmark"))
    parser.add_argument("--width", type=float, default=0.5)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device")
    args = parser.parse_args()
    options = [f"model.model_kwargs.width={args.width}", f"train_cfg.max_epochs={args.epochs}"]
    config, device = load_config("classification/quick_cifar", options), choose_device(args.device)
    set_data_root(config, args.data)
    use_validation_split(config)
    print("| Four members | Accuracy | Member | Oracle | NLL | MFLOPs |\n|---|---|---|---|---|---|")
    for name, ensemble in ensembles().items():
        config.model.ensemble = ensemble
        scores = train(job, config, args.work_dir / name, device=device, resume=True)
        keys = "accuracy", "member_accuracy", "oracle_accuracy"
        cells = [f"{100 * scores[key]:.1f}" if key in scores else "" for key in keys]
        cells += [f"{scores['nll']:.2f}", f"{scores['flops'] / 1e6:.1f}"]
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
