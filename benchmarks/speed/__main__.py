"""Time each kind of work beside its peer, and print the table of docs/speed.md."""

import argparse
import os
import warnings
from pathlib import Path

import deployed
import search
import service
import torch
import training
from timing import Bench

from ensemble_plugins.cli.allocator import keep_freed_memory
from ensemble_plugins.engine.runner.devices import choose_device

PARTS = {
    "exports": deployed.exports,
    "steps": training.steps,
    "losses": training.losses,
    "metrics": lambda bench: search.rows(bench, 60_502, 0),
    "gallery": lambda bench: search.rows(bench, 10_000, 600_000),
    "service": service.rows,
    "faces": deployed.faces,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, help="default: all whose files are given")
    add("--device", help="default: a GPU if any")
    add("--seconds", type=float, default=30, help="the least time to spend on each contender")
    add("--small", action="store_true", help="shrink all work, to check that it runs")
    add("--fddb", type=Path, help="for faces: FDDB as distributed")
    add("--yunet", type=Path, help="for faces: yunet_s_640_640.onnx, of libfacedetection.train")
    add("--detectors", type=Path, nargs="+", help="for faces: the final.pth of runs on FDDB")
    args = parser.parse_args()
    files = [args.fddb, args.yunet, args.detectors]
    parts = args.only or [part for part in PARTS if part != "faces" or any(files)]
    if "faces" in parts and not all(files):
        parser.error("faces needs --fddb, --yunet and --detectors")
    args.device = choose_device(args.device)
    if args.device == "cpu":
        keep_freed_memory()
    warnings.simplefilter("ignore")
    os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler announces each start
    print(f"On {args.device}, with {torch.get_num_threads()} threads, in float32.\n")
    print("| Work | Ours | Peer | Ratio | Peak memory | Note |\n|---|---|---|---|---|---|")
    for part in parts:
        torch.manual_seed(0)
        for row in PARTS[part](Bench(**vars(args))):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
