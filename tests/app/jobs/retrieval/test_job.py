import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch._subclasses import FakeTensorMode

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.deploy.export import write_program
from ensemble_plugins.app.jobs.retrieval.job import RetrievalJob
from ensemble_plugins.app.jobs.retrieval.metric import RetrievalMetric
from ensemble_plugins.io.images import read_image

JOB = RetrievalJob()
CONFIG = """
_base_ = "{demo}"
demo_data = False
overlay = dict(mean=(0.9, 0.1, 0.4), std=(0.1, 0.6, 0.3))
model = dict(model_kwargs=dict(pretrained_cfg_overlay=overlay))
train_cfg = dict(max_epochs=1)
train_dataloader = dict(sampler=dict(images=100), dataset=dict(size=40, stable_splits=False))
test_dataloader = dict(dataset=dict(size=40, crop_share=0.7, interpolation="nearest"))
"""
BY_ONNX = """
import onnxruntime
session = onnxruntime.InferenceSession("exported/model.onnx")
(by_onnx,) = session.run(["vector"], {"input": transform(photo)[None].numpy()})
print(json.dumps([vector[0].tolist(), by_onnx[0].tolist()]))
"""


def on_fake_cuda(path, shape):
    """Run a program with what ``.to("cuda")`` moves: its parameters and its buffers."""
    module = torch.export.load(path).module()
    held = dict(module.named_parameters()) | dict(module.named_buffers())
    with FakeTensorMode(allow_non_fake_inputs=True):
        moved = {k: torch.empty(v.shape, dtype=v.dtype, device="cuda") for k, v in held.items()}
        return torch.func.functional_call(module, moved, torch.empty(shape, device="cuda"))


def test_every_way_from_a_file_gives_the_tested_vector(cli, python, snippets, photos, monkeypatch):
    upright = Image.linear_gradient("L").resize((48, 72))
    upright = Image.merge("RGB", [upright, upright.rotate(90), upright.rotate(180)])
    exif = Image.Exif()
    exif[0x0112] = 6
    for path in Path("query.jpg"), photos / "class3/turned.jpg":
        upright.rotate(90, expand=True).save(path, exif=exif)
    demo = Path(__file__).parents[4] / "configs/retrieval/published/bier_demo.py"
    Path("odd.py").write_text(CONFIG.format(demo=demo.as_posix()))
    tested, score = [], RetrievalMetric.compute_metrics

    def record(metric, results):
        tested.extend(row[0].numpy() for row in results if row[-1].endswith("turned.jpg"))
        return score(metric, results)

    monkeypatch.setattr(RetrievalMetric, "compute_metrics", record)
    cli("train", "odd.py", "--data", photos, "--work-dir", "run")
    Path("plain.py").write_text(
        Path("odd.py").read_text().replace("pretrained_cfg_overlay=overlay", "")
    )
    cli("test", "plain.py", "run/final.pth", "--data", photos, "--work-dir", "again")
    cli("embed", "run/final.pth", photos, "all.npz")
    cli("index", "run/final.pth", photos, "index")
    cli("export", "run/final.pth", "exported", "--onnx")

    (code,) = (code for code in snippets("gallery.md") if "sqlite3" in code)
    absent = ["ensemble_plugins", "pytorch_metric_learning", "mmengine"]
    found, exported = map(json.loads, python(code + BY_ONNX, without=absent).stdout.splitlines())
    stored, photo = np.load("all.npz"), read_image(Path("query.jpg"))
    sources = Checkpoint.read("run/final.pth"), Path("exported")
    predicted = [JOB.predictor(source, "cpu")(photo)["vector"] for source in sources]
    in_training, in_test = tested
    for vector in in_test, stored["vectors"][-1], *predicted, *exported:
        np.testing.assert_allclose(vector, in_training, atol=1e-4)
    assert json.loads(Path("exported/config.json").read_text())["mean"] == [0.9, 0.1, 0.4]
    (ours,) = cli.lines("search", "index", "query.jpg")
    assert found[str(photos / "class3/turned.jpg")] == pytest.approx(1, abs=1e-4)
    assert found == pytest.approx(
        {hit["path"]: hit["score"] for hit in ours["neighbours"]}, abs=1e-4
    )
    assert on_fake_cuda("exported/model.pt2", (3, 3, 40, 40)).is_cuda


class _NamesItsDevice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = torch.tensor([1.0, 2.0, 3.0])

    def forward(self, x):
        filled = torch.zeros(x.shape[0], 3, device=x.device)
        filled[:, 0] = x[:, 1]
        literal = torch.tensor([4.0, 5.0, 6.0], device=x.device)
        steps = torch.arange(3).to(x.device, x.dtype) + torch.ones(3).to(x)
        return (x.double().float() * self.plain.to(x) + filled) * literal + steps


def test_a_program_computes_wherever_its_input_is(tmp_path):
    assert write_program(_NamesItsDevice(), torch.randn(2, 3), tmp_path) == 0
    assert on_fake_cuda(tmp_path / "model.pt2", (5, 3)).is_cuda
