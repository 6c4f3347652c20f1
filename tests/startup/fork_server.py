"""Starts the tests' Python processes by forking one that has already imported the hosts.

Importing them takes a new process several seconds, which is more than most of these tests need for
their work. This package is not imported here, so each process still imports it from scratch.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import types
from functools import cached_property
from pathlib import Path

PRELOADED = (
    *("torch", "torch.distributed.run", "torchvision", "timm", "timm.data", "timm.task"),
    *("mmengine.runner", "pytorch_metric_learning.losses", "faiss"),
    *("matplotlib.figure", "scipy.stats", "sklearn.datasets"),
)
# No preloaded module of another package needs these, so a forked process can be denied them.
REMOVABLE = {"ensemble_plugins", "timm", "pytorch_metric_learning", "faiss", "optuna"}
REMOVABLE |= {"mmengine", "mmcv", "mmdet"}
TIMEOUT = 300


class ForkServer:
    """The tests' end of the server, which runs one process at a time."""

    def __init__(self, env):
        self.env, self.busy = {**env, "OMP_NUM_THREADS": "1"}, threading.Lock()

    @cached_property
    def process(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([sys.executable, __file__], text=True, env=self.env, **pipes)

    def run(self, arguments, without, env, cwd):
        with self.busy, tempfile.TemporaryDirectory() as folder:
            outputs = [os.path.join(folder, name) for name in ("stdout", "stderr")]
            request = [arguments, list(without), env, os.path.abspath(cwd), outputs]
            print(json.dumps(request), file=self.process.stdin, flush=True)
            status = int(self.process.stdout.readline())
            printed = (Path(path).read_text("utf-8") for path in outputs)
            return subprocess.CompletedProcess(arguments, status, *printed)

    def close(self):
        if "process" in vars(self):
            self.process.communicate()


def seed_anew():
    """Start from random seeds as a new process does, or two ranks would agree by accident."""
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()


def serve():
    """Fork for each request, and return that request in the child."""
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    os.register_at_fork(after_in_child=seed_anew)
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def run_as_python(arguments, without, env, cwd, outputs):
    """Do what ``python ARGUMENTS`` does, for ``-c``, ``-m`` or a script."""
    signal.alarm(TIMEOUT)
    for number, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for name in [name for name in sys.modules if name.partition(".")[0] in without]:
        del sys.modules[name]
    first, *rest = arguments
    sys.path[0] = cwd if first in ("-c", "-m") else str(Path(first).resolve().parent)
    if first == "-c":
        sys.argv, sys.modules["__main__"] = ["-c", *rest[1:]], types.ModuleType("__main__")
        exec(rest[0], vars(sys.modules["__main__"]))
    elif first == "-m":
        sys.argv = rest
        sys.modules.pop(rest[0], None)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    run_as_python(*serve())
