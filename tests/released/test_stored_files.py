"""What the first release wrote opens today, with the same outputs. make_files.py wrote it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from timm.optim import create_optimizer_v2
from timm.task import load_task_ema_checkpoint, resume_task_checkpoint

from ensemble_plugins.classification import EnsembleTask, member_outputs, wrap
from ensemble_plugins.retrieval import AdversarialLoss, BIEREmbedder
from ensemble_plugins.retrieval.losses.bier import DEFAULT_DIVERSITY_WEIGHTS
from tests.released.answers import QUERIES, assert_holds, checkpoint_of, read_json, run_options

RUNS = ["classifier", "treenet", "windows", "embedder", "retinanet", "coco", "acf"]
MODELS = [*RUNS, "timm", "mmdet"]
JOBS = ["classifier", "embedder", "retinanet"]


def check_outputs(cli, released, name, source):
    expected = (released["runs"] | released["hosts"])[name]["outputs"]
    if name == "embedder":
        expected = [{"vector": vector} for vector in expected]
    assert_holds(cli.lines("predict", source, *QUERIES, "--device", "cpu"), expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_predicts_the_same(cli, released, name):
    check_outputs(cli, released, name, checkpoint_of(released, name))


@pytest.mark.parametrize("name", [name for name in MODELS if name != "treenet"])
def test_an_export_predicts_the_same(cli, released, name):
    check_outputs(cli, released, name, f"exports/{name}")


@pytest.mark.parametrize("name", ["classifier", "timm", "coco", "acf", "mmdet"])
def test_a_checkpoint_is_exported_to_the_same_files_and_outputs(cli, released, tmp_path, name):
    written = cli.json("export", checkpoint_of(released, name), tmp_path / "export")
    assert set(written["files"]) >= set(read_json(f"exports/{name}/export.json")["files"])
    check_outputs(cli, released, name, tmp_path / "export")


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_scores_the_same(cli, released, tmp_path, name):
    expected = read_json(f"runs/{name}/metrics.json")
    expected = {key: value for key, value in expected.items() if value != -1}  # no such objects
    checkpoint = checkpoint_of(released, name)
    assert_holds(
        cli.json("test", *run_options(released, name), checkpoint, "--work-dir", tmp_path), expected
    )


@pytest.mark.parametrize("name", JOBS)
def test_a_stopped_run_takes_its_last_epoch_and_ends_as_it_would_have(
    cli, released, steps, name, monkeypatch
):
    # The embedder's run had the adversarial loss at this weight, and without its logarithm.
    monkeypatch.setitem(DEFAULT_DIVERSITY_WEIGHTS, "adversarial", 0.02)
    plain = AdversarialLoss.of_batch
    monkeypatch.setattr(AdversarialLoss, "of_batch", lambda *arguments, **_: plain(*arguments))
    stopped = torch.load(f"stopped/{name}/last.pth")["meta"]["iter"]
    whole = torch.load(f"runs/{name}/final.pth")
    cli("train", *run_options(released, name), "--work-dir", f"stopped/{name}", "--resume")
    assert 0 < len(steps) == whole["meta"]["iter"] - stopped
    resumed = torch.load(f"stopped/{name}/final.pth")
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", JOBS)
def test_a_comparison_is_reused_without_training(cli, released, steps, name):
    folder, flags = Path("comparisons", name), released["runs"][name]["compare"]
    expected = read_json(folder / "comparison.json")
    del expected["format_version"], expected["verdict"]
    cli("compare", *run_options(released, name), "--work-dir", folder, *flags)
    assert not steps
    assert_holds(read_json(folder / "comparison.json"), expected)
    assert "<img" in (folder / "report.html").read_text()


def test_a_checkpoint_of_timms_script_resumes_whole(released):
    stored = torch.load("timm.pth.tar", weights_only=False)
    args = stored["args"]
    task = EnsembleTask(timm.create_model(args.model, num_classes=6, **args.model_kwargs))
    optimizer = create_optimizer_v2(task.trainable_module, weight_decay=1e-4)
    assert resume_task_checkpoint(task, "timm.pth.tar", optimizer) == args.epochs
    task.setup_ema()
    load_task_ema_checkpoint(task, "timm.pth.tar")
    state = task.get_checkpoint_state() | task.get_checkpoint_state(ema=True)
    assert len(state) == 4
    torch.testing.assert_close(state, {key: stored[key] for key in state}, rtol=0, atol=0)
    for parameter in task.trainable_module.parameters():  # the optimiser knows them by order
        assert optimizer.state[parameter]["momentum_buffer"].shape == parameter.shape


def test_an_ensembles_state_dict_gives_the_same_logits_and_losses(released):
    stored = torch.load("own_loop.pth")
    assert len(stored["models"]) == 6
    for saved in stored["models"]:
        stock = timm.create_model("test_resnet", num_classes=3, **stored["model_kwargs"])
        model = wrap(stock, 3, **saved["settings"]).eval()
        assert list(model.state_dict()) == list(saved["weights"])
        model.load_state_dict(saved["weights"])
        for module in filter(lambda module: hasattr(module, "unit"), model.modules()):
            module.unit = 1  # the scale that the stored adversarial loss had
        outputs = EnsembleTask(model)(stored["images"], stored["labels"], torch.arange(6))
        outputs["each"] = member_outputs(model, stored["images"]).members
        torch.testing.assert_close(outputs, saved["outputs"], rtol=1e-4, atol=1e-5)


def test_an_embedders_state_dict_and_its_export_give_the_same_vectors(cli, released, tmp_path):
    stored, embedder = torch.load("own_loop.pth"), BIEREmbedder((3, 5), (4, 6))
    embedder.load_state_dict(torch.load("bier.pth"))
    cli("export", "bier.pth", tmp_path / "export")
    programs = (Path(folder, "model.pt2") for folder in ("exports/bier", tmp_path / "export"))
    for model in (embedder, *(torch.export.load(path).module() for path in programs)):
        torch.testing.assert_close(model(stored["features"]), stored["vectors"])


def test_new_embeddings_match_the_stored_ones(cli, released, tmp_path):
    cli("embed", "runs/embedder/final.pth", "photos", tmp_path / "new.npz", "--device", "cpu")
    with np.load("photos.npz") as old, np.load(tmp_path / "new.npz") as new:
        assert new["paths"].tolist() == old["paths"].tolist()
        np.testing.assert_allclose(new["vectors"], old["vectors"], atol=1e-4)


@pytest.mark.parametrize("name", ["flat", "compressed"])
def test_an_index_finds_the_same_and_is_updated_without_embedding(cli, released, tmp_path, name):
    index = shutil.copytree(f"indexes/{name}", tmp_path / "index")

    def search():
        return cli.lines("search", index, *QUERIES, "-k", 3, "--device", "cpu")

    assert_holds(search(), released["searches"][name])
    counts = cli.json("index", "runs/embedder/final.pth", "photos", index)
    factory = read_json(f"indexes/{name}/manifest.json")["factory"]
    assert_holds(counts, {"images": 36, "embedded": 0, "removed": 0, "factory": factory})
    assert_holds(search(), released["searches"][name])
