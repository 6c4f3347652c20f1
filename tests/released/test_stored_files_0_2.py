"""What release 0.2 wrote opens today, with the same outputs. make_files_0_2.py wrote it."""

import shutil
from pathlib import Path

import pytest
import torch

from ensemble_plugins.cli.parser import build_parser
from ensemble_plugins.engine.config.loading import load_config
from ensemble_plugins.retrieval import Gallery
from tests.released.answers import QUERIES, assert_holds, checkpoint_of, read_json, run_options

RUNS = ["classifier", "distilled", "treenet", "embedder", "vit_embedder", "retinanet", "atss"]
MODELS = [*RUNS, "acf", "averaged", "greedy", "timm"]
MISREAD = ["tiny_vit_embedder", "cait_embedder"]
EMBEDDER = "runs/embedder/final.pth"


def check_outputs(cli, released, name, source):
    expected = (released["runs"] | released["hosts"])[name]["outputs"]
    assert_holds(cli.lines("predict", source, *QUERIES, "--device", "cpu"), expected)


def check_gallery(cli, index, expected):
    assert {str(path): label for path, label in Gallery(index).labels.items()} == expected["labels"]
    found = cli.lines("search", index, *QUERIES, "-k", 3, "--device", "cpu")
    assert_holds(found, expected["search"])


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_and_its_export_predict_the_same(cli, released_0_2, name):
    for source in (checkpoint_of(released_0_2, name), f"exports/{name}"):
        check_outputs(cli, released_0_2, name, source)


@pytest.mark.parametrize("name", MISREAD)
def test_an_embedder_keeps_the_reading_of_its_blocks_that_it_was_trained_on(
    cli, released_0_2, tmp_path, name
):
    checkpoint = checkpoint_of(released_0_2, name)
    check_outputs(cli, released_0_2, name, checkpoint)
    cli("index", checkpoint, "queries", tmp_path / "index")  # which stores the model anew
    vectors = [record["vector"] for record in released_0_2["runs"][name]["outputs"]]
    for query in (vectors, QUERIES):
        best = [record["neighbours"][0] for record in Gallery(tmp_path / "index").search(query)]
        assert [hit["score"] for hit in best] == pytest.approx([1, 1], abs=1e-5)


@pytest.mark.parametrize("name", ["classifier", "treenet", "embedder", "retinanet", "timm"])
def test_a_checkpoint_is_exported_to_the_same_files_and_outputs(cli, released_0_2, tmp_path, name):
    written = cli.json("export", checkpoint_of(released_0_2, name), tmp_path / "export")
    assert set(written["files"]) >= set(read_json(f"exports/{name}/export.json")["files"])
    check_outputs(cli, released_0_2, name, tmp_path / "export")


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_scores_the_same_and_keeps_its_history(cli, released_0_2, tmp_path, name):
    expected = read_json(f"runs/{name}/metrics.json")
    if name in ("distilled", "vit_embedder"):
        del expected["flops"]  # the release did not count a ViT's attention
    options = *run_options(released_0_2, name), checkpoint_of(released_0_2, name)
    assert_holds(cli.json("test", *options, "--work-dir", tmp_path), expected)


@pytest.mark.parametrize("name", ["classifier", "treenet", "embedder", "retinanet"])
def test_a_stopped_run_takes_its_last_epoch_and_ends_as_it_would_have(
    cli, released_0_2, steps, name
):
    (last,) = Path("stopped", name).rglob("last.pth")
    stopped = torch.load(last)["meta"]
    cli("train", *run_options(released_0_2, name), "--work-dir", f"stopped/{name}", "--resume")
    assert len(steps) == stopped["iter"] / stopped["epoch"]
    resumed, whole = (torch.load(f"{folder}/{name}/final.pth") for folder in ("stopped", "runs"))
    if name in ("treenet", "embedder"):
        torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], rtol=1e-3, atol=1e-4)
        return
    # The others augment, and release 0.2 drew its augmentations in another way.
    ours, theirs = (
        torch.cat([value.flatten() for key, value in run["state_dict"].items() if "weight" in key])
        for run in (resumed, whole)
    )
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("name", ["edited", "listed", "compressed", "kept"])
def test_an_index_keeps_its_labels_and_answers_through_an_update(cli, released_0_2, tmp_path, name):
    index = shutil.copytree(f"indexes/{name}", tmp_path / "index")
    expected = released_0_2["indexes"][name][0]
    check_gallery(cli, index, expected)
    counts = cli.json("index", EMBEDDER, "voc/3.jpg", index, "--add")
    factory = read_json(f"indexes/{name}/manifest.json")["factory"]
    images = len(expected["labels"]) + 1
    assert_holds(counts, {"images": images, "embedded": 1, "removed": 0, "factory": factory})
    Gallery(index).remove(["voc/3.jpg"])
    check_gallery(cli, index, expected)


@pytest.mark.parametrize("updated", [False, True])
def test_an_index_brings_back_each_gallery_that_it_kept(cli, released_0_2, tmp_path, updated):
    index = shutil.copytree("indexes/kept", tmp_path / "index")
    if updated:
        cli("index", EMBEDDER, "voc/3.jpg", index, "--add")
    _, listed, of_another_model = released_0_2["indexes"]["kept"]
    for expected in (listed, of_another_model):
        cli("restore", index)
        check_gallery(cli, index, expected)


def test_the_manuals_command_lines_parse_and_its_configs_load(released_0_2):
    lines = [build_parser().parse_args(line) for line in released_0_2["command_lines"]]
    named = {(name, ()) for name in released_0_2["configs"]}
    named |= {(a.config, tuple(a.cfg_options)) for a in lines if getattr(a, "config", None)}
    assert (len(lines), len(released_0_2["configs"])) == (24, 37)
    for name, options in sorted(named - {("CONFIG", ())}):
        assert load_config(name, list(options)).job == Path(name).parent.name
