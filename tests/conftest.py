import gc
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

import ensemble_plugins
from ensemble_plugins.cli import main
from tests.startup.fork_server import REMOVABLE, TIMEOUT, ForkServer

STARTUP = str(Path(__file__).with_name("startup"))
CAN_FORK = sys.platform == "linux" and not torch.cuda.is_available()  # CUDA survives no fork

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.set_threshold(100_000)
    gc.freeze()


def pytest_runtest_setup():
    """Each run collects garbage several times. Keep it from walking what earlier tests left."""
    gc.collect()
    gc.freeze()


def _quickest(job):
    return (
        f"{job}/{dict(classification='split_head', retrieval='bier', detection='grid')[job]}_demo"
    )


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    from ensemble_plugins.io import remembered

    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:  # XDG_CACHE_HOME would move timm's weights too
        patch.setattr(remembered, "user_cache_path", lambda *_, **__: folder)
        patch.setattr("platformdirs.user_cache_path", lambda *_, **__: folder)
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """Return a folder of the research data, which is not part of this project."""

    def find(name):
        root = os.environ.get("ENSEMBLE_PLUGINS_DATA")
        if not root or not Path(root, name).exists():
            pytest.skip(f"set ENSEMBLE_PLUGINS_DATA to a folder that holds {name}")
        return Path(root, name)

    return find


class Command:
    """The command line, run in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def _run(self, arguments):
        self.capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *self.capsys.readouterr()

    def __call__(self, *arguments):
        status, out, err = self._run(arguments)
        assert status == 0, err
        return out

    def json(self, *arguments):
        return json.loads(self(*arguments))

    def lines(self, *arguments):
        return [json.loads(line) for line in self(*arguments).splitlines()]

    def error(self, *arguments):
        status, _, err = self._run(arguments)
        assert status != 0
        assert "Traceback" not in err
        return err.splitlines()[-1]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """Return the work directory of a job's demo, trained briefly and only once."""
    runs = {}

    def run(job):
        if job not in runs:
            folder = tmp_path_factory.mktemp(job)
            epochs = "train_cfg.max_epochs=" + ("8" if job == "classification" else "3")
            arguments = [
                "train",
                _quickest(job),
                "--work-dir",
                str(folder),
                "--cfg-options",
                epochs,
            ]
            assert main([*arguments, "--device", "cpu"]) == 0
            runs[job] = folder
        return runs[job]

    return run


@pytest.fixture
def small_demos(request, monkeypatch):
    """Have the demos write a quarter of their images, and return a function that writes a job's.

    A test that takes ``demo_run`` is left the whole data, on which that run was trained.
    """
    from sklearn import datasets

    from ensemble_plugins.app.api.jobs import job_named

    if "demo_run" not in request.fixturenames:
        digits = datasets.load_digits()
        digits.images, digits.target = digits.images[:401], digits.target[:401]
        monkeypatch.setattr(datasets, "load_digits", lambda: digits)
        monkeypatch.setattr("ensemble_plugins.app.jobs.detection.demo._IMAGES_PER_FOLD", 10)

    def write(job):
        job_named(job).write_demo_data(Path("demo_data"))
        return Path("demo_data")

    return write


def _with_startup(env):
    return {**env, "PYTHONPATH": os.pathsep.join(filter(None, [STARTUP, env.get("PYTHONPATH")]))}


@pytest.fixture(scope="session")
def python():
    """Run another Python process, in which the modules ``without`` cannot be imported.

    It is forked from one that has the hosts imported. With ``fresh``, an ``env`` or one of
    ``subprocess.run``'s other options, it starts from nothing, which takes seconds longer.
    """
    server = ForkServer(_with_startup(os.environ))

    def run(*arguments, without=(), status=0, cwd=".", fresh=False, env=None, **options):
        arguments = [*map(str, arguments)]
        if without:
            blocked = f"import sys; sys.modules.update(dict.fromkeys({list(without)!r}))\n"
            arguments = ["-c", blocked + arguments[0], *arguments[1:]]
        forks = CAN_FORK and REMOVABLE.issuperset(without) and not (fresh or env or options)
        env = _with_startup(env or os.environ)
        if forks and not server.busy.locked():
            done = server.run(arguments, without, env, cwd)
        else:
            options |= {"capture_output": True, "text": True, "timeout": TIMEOUT}
            done = subprocess.run([sys.executable, *arguments], env=env, cwd=cwd, **options)
        assert done.returncode == status, done.stderr[-3000:]
        return done

    yield run
    server.close()


@pytest.fixture(scope="session")
def snippets():
    """Return the blocks of Python in a page of the manual."""

    def read(page):
        text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
        return re.findall(r"```python\n(.*?)```", text, re.DOTALL)

    return read


@pytest.fixture(scope="session")
def torchrun(python):
    """Run two ranks on the loopback interface."""

    def run(*arguments):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        if arguments[:2] == ("--nproc-per-node", "2"):
            arguments = arguments[2:]
        if CAN_FORK:  # torchrun forks its ranks too, but only those of a script
            launcher += ["--start-method=fork", "--run-path"]
            if arguments[:2] == ("-m", "ensemble_plugins"):
                arguments = Path(ensemble_plugins.__file__).with_name("__main__.py"), *arguments[2:]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            return python(*launcher, "--nproc-per-node=2", *arguments)

    return run


@pytest.fixture(scope="session")
def write_classes():
    """Write a folder per class, of noisy pictures whose colour gives the class away."""

    def write(root, classes=4, images=6):
        random = np.random.default_rng(0)
        for label in range(classes):
            (root / f"class{label}").mkdir(parents=True)
            colour = random.integers(40, 215, 3)
            for number in range(images):
                pixels = (colour + random.integers(-40, 40, (32, 32, 3))).astype(np.uint8)
                Image.fromarray(pixels).save(root / f"class{label}" / f"{number}.png")
        return root

    return write


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def tiny(cli, tmp_path, write_classes):
    """Return a function that trains on a few images, in seconds, and returns the metrics."""
    write_classes(tmp_path / "data", classes=4, images=12)

    def train(work_dir="run", *, job="classification", options=None, **arguments):
        options = {"train_cfg.max_epochs": 1, "amp": False, **(options or {})}
        if job == "classification":
            options = {"train_dataloader.batch_size": 8, **options}
        arguments = {"data": "data", "device": "cpu", "work_dir": work_dir, **arguments}
        return ensemble_plugins.train(_quickest(job), cfg_options=options, **arguments)

    return train


@pytest.fixture
def room_for():
    """Return a context in which no file can grow past a size, as on a disk that fills up."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def limit(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit


@pytest.fixture(scope="session")
def photo():
    """Return a picture of smooth noise, in which no two places look alike."""

    def draw(width, height, seed=0):
        noise = np.random.default_rng(seed).integers(256, size=(20, 20, 3), dtype=np.uint8)
        return Image.fromarray(noise).resize((width, height))

    return draw


@pytest.fixture(scope="session")
def save_turned():
    """Save a picture on its side, with the EXIF tag that turns it upright again."""

    def save(picture, path):
        exif = Image.Exif()
        exif[0x0112] = 6
        picture.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)

    return save


@pytest.fixture
def untrained_candidates(monkeypatch):
    """Candidates keep their random weights, and `test_convnext` fails to download."""
    from ensemble_plugins.app.engine import backbones

    def create(name, pretrained, real=backbones.create_network, **options):
        if pretrained and name == "test_convnext":
            raise RuntimeError("cannot get pretrained weights")
        torch.manual_seed(0)
        return real(name, False, **options)

    monkeypatch.setattr(backbones, "create_network", create)


@pytest.fixture
def any_speed_up(monkeypatch):
    """A tiny network is no faster in 8 bits, and no test may depend on a time."""
    monkeypatch.setattr("ensemble_plugins.app.engine.deploy.int8._LEAST_SPEED_UP", 0)
