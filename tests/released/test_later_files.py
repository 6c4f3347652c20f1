"""What releases 0.2 and 0.3 wrote opens today, with the same outputs. See their make_files."""

import shutil
from pathlib import Path

import pytest
import timm
import torch

from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.classification import wrap
from ensemble_plugins.cli.parser import build_parser
from ensemble_plugins.io.formats import JOBS
from ensemble_plugins.retrieval import Gallery
from tests.released.answers import QUERIES, assert_holds, checkpoint_of, read_json, run_options

RUNS = ["classifier", "distilled", "treenet", "embedder", "vit_embedder", "retinanet", "atss"]
MODELS = [*RUNS, "acf", "averaged", "greedy", "timm"]
MISREAD = ["tiny_vit_embedder", "cait_embedder"]
EMBEDDER = "runs/embedder/final.pth"

IN_0_3 = {"classifier", "treenet", "embedder", "vit_embedder", "retinanet", "atss"}
IN_BOTH = pytest.mark.parametrize("version", ["0_2", "0_3"])


def each(names, in_0_3=IN_0_3):
    """Run a test on these models of release 0.2, and on those of them that 0.3 has."""
    cases = [("0_2", name) for name in names] + [("0_3", name) for name in names if name in in_0_3]
    return pytest.mark.parametrize(("version", "name"), cases)


def check_outputs(cli, released, name, source):
    expected = (released["runs"] | released["hosts"])[name]["outputs"]
    assert_holds(cli.lines("predict", source, *QUERIES, "--device", "cpu"), expected)


def check_gallery(cli, index, expected):
    assert {str(path): label for path, label in Gallery(index).labels.items()} == expected["labels"]
    found = cli.lines("search", index, *QUERIES, "-k", 3, "--device", "cpu")
    assert_holds(found, expected["search"])


@each(MODELS)
def test_a_checkpoint_and_its_export_predict_the_same(cli, release, name):
    for source in (checkpoint_of(release, name), f"exports/{name}"):
        check_outputs(cli, release, name, source)


@each(MISREAD)
def test_an_embedder_keeps_the_reading_of_its_blocks_that_it_was_trained_on(
    cli, release, tmp_path, name
):
    checkpoint = checkpoint_of(release, name)
    check_outputs(cli, release, name, checkpoint)
    cli("index", checkpoint, "queries", tmp_path / "index")  # which stores the model anew
    vectors = [record["vector"] for record in release["runs"][name]["outputs"]]
    for query in (vectors, QUERIES):
        best = [record["neighbours"][0] for record in Gallery(tmp_path / "index").search(query)]
        assert [hit["score"] for hit in best] == pytest.approx([1, 1], abs=1e-5)


@each(["classifier", "treenet", "embedder", "retinanet", "timm"])
def test_a_checkpoint_is_exported_to_the_same_files_and_outputs(cli, release, tmp_path, name):
    written = cli.json("export", checkpoint_of(release, name), tmp_path / "export")
    assert set(written["files"]) >= set(read_json(f"exports/{name}/export.json")["files"])
    check_outputs(cli, release, name, tmp_path / "export")


@each(RUNS)
def test_a_checkpoint_scores_the_same_and_keeps_its_history(cli, release, version, tmp_path, name):
    expected = read_json(f"runs/{name}/metrics.json")
    if version == "0_2" and name in ("distilled", "vit_embedder"):
        del expected["flops"]  # the release did not count a ViT's attention
    options = *run_options(release, name), checkpoint_of(release, name)
    assert_holds(cli.json("test", *options, "--work-dir", tmp_path), expected)


@each(["classifier", "treenet", "embedder", "retinanet"], {"classifier", "embedder"})
def test_a_stopped_run_takes_its_last_epoch_and_ends_as_it_would_have(cli, release, steps, name):
    (last,) = Path("stopped", name).rglob("last.pth")
    stopped = torch.load(last)["meta"]
    cli("train", *run_options(release, name), "--work-dir", f"stopped/{name}", "--resume")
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


@IN_BOTH
@pytest.mark.parametrize("name", ["edited", "listed", "compressed", "kept"])
def test_an_index_keeps_its_labels_and_answers_through_an_update(cli, release, tmp_path, name):
    index = shutil.copytree(f"indexes/{name}", tmp_path / "index")
    expected = release["indexes"][name][0]
    check_gallery(cli, index, expected)
    counts = cli.json("index", EMBEDDER, "voc/3.jpg", index, "--add")
    factory = {"listed": "HNSW8", "compressed": "IVF2,SQ8"}.get(name, "Flat")
    images = len(expected["labels"]) + 1
    assert_holds(counts, {"images": images, "embedded": 1, "removed": 0, "factory": factory})
    Gallery(index).remove(["voc/3.jpg"])
    check_gallery(cli, index, expected)


@IN_BOTH
@pytest.mark.parametrize("updated", [False, True])
def test_an_index_brings_back_each_gallery_that_it_kept(cli, release, version, tmp_path, updated):
    index = shutil.copytree("indexes/kept", tmp_path / "index")
    if updated:
        cli("index", EMBEDDER, "voc/3.jpg", index, "--add")
    _, listed, of_another_model = release["indexes"]["kept"]
    for expected in (listed, of_another_model):
        cli("restore", index)
        if updated and version == "0_3" and expected is listed:  # its format keeps later images
            assert str(Path("voc/3.jpg").resolve()) in Gallery(index).labels
            Gallery(index).remove(["voc/3.jpg"])
        check_gallery(cli, index, expected)


@IN_BOTH
def test_the_manuals_command_lines_parse_and_its_configs_load(release, version):
    lines = [build_parser().parse_args(line) for line in release["command_lines"]]
    named = {(name, ()) for name in release["configs"]}
    named |= {(a.config, tuple(a.cfg_options)) for a in lines if getattr(a, "config", None)}
    assert (len(lines), len(release["configs"])) == {"0_2": (24, 37), "0_3": (33, 14)}[version]
    for name, options in sorted(pair for pair in named if Path(pair[0]).parent.name in JOBS):
        assert load_config(name, list(options)).job == Path(name).parent.name


@pytest.mark.parametrize("version", ["0_3"])
def test_a_state_dict_loads_into_a_model_that_is_wrapped_with_the_defaults(release):
    stored = torch.load("own_loop.pth")
    model = wrap(timm.create_model("test_resnet", num_classes=3, **stored["model_kwargs"]))
    model.load_state_dict(stored["weights"])
    torch.testing.assert_close(model.eval()(stored["images"]), stored["logits"])
