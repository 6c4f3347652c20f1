"""Galleries of format versions 1 and 2 in states that the released files in tests/released lack."""

import json
import shutil

import faiss
import numpy as np
import pytest
import torch

from ensemble_plugins.app.api.galleries import embed_folder, update_index
from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.retrieval import Gallery


@pytest.fixture
def write_old(model, photos, tmp_path):
    embed_folder(model, photos, tmp_path / "all.npz", "cpu")
    vectors, names = (np.load(tmp_path / "all.npz")[key] for key in ("vectors", "paths"))

    def write(checkpoint=model, factory="Flat", **changes):
        (folder := tmp_path / "old" / ("a" * 32)).mkdir(parents=True)
        shutil.copy(checkpoint, folder / "model.pth")
        np.save(folder / "vectors.npy", vectors)
        index = faiss.index_factory(96, factory, faiss.METRIC_INNER_PRODUCT)
        index.train(vectors)
        index.add(vectors)
        faiss.write_index(index, str(folder / "index.faiss"))
        manifest = {"format_version": 1, "generation": folder.name, "factory": factory}
        manifest["images"] = {name: file_digest(photos / name) for name in names.tolist()}
        manifest["files"] = {path.name: file_digest(path) for path in folder.iterdir()}
        text = json.dumps({**manifest, "root": str(photos), **changes})
        (folder.parent / "manifest.json").write_text(text)
        return folder.parent

    return write


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


def test_only_an_update_that_succeeds_migrates(write_old, photos, index, room_for):
    gallery = Gallery(old := write_old())
    before, expected = contents(old), Gallery(index).search(photos / "class0")
    assert gallery.search(photos / "class0") == expected
    with pytest.raises(ValueError, match="not in the gallery"):
        gallery.remove("absent")
    with room_for(70_000), pytest.raises(OSError, match="cannot write"):
        gallery.add(np.random.default_rng(0).normal(size=(500, 96)))
    assert contents(old) == before
    Gallery(old).add(-np.ones(96), ids=["new"])
    assert (len(gallery), gallery.search(photos / "class0")) == (25, expected)
    assert {path.name for path in contents(old)} == {"gallery.sqlite", "manifest.json", "model.pth"}


def test_a_label_that_no_folder_gave_stays(write_old, model, photos):
    labels = {"class0/0.png": "oat milk", "class0/1.png": "class0"}
    old = write_old(format_version=2, labels=labels)
    (photos / "class0").rename(photos / "tea")
    update_index(model, photos, old, None, "cpu")
    found = Gallery(old).labels
    assert [found[str(photos / "tea" / name)] for name in ("0.png", "1.png")] == ["oat milk", "tea"]


def test_an_index_that_misranks_by_inner_product_is_built_again(write_old, model, photos):
    counts = update_index(model, photos, old := write_old(factory="PCA23,Flat"), None, "cpu")
    assert (counts["embedded"], counts["recall"]) == (0, 1)
    assert faiss.read_index(str(next(old.glob("*/index.faiss")))).metric_type == faiss.METRIC_L2


def test_version_1_is_searched_in_the_normalisation_that_made_it(write_old, model, photos, index):
    expected, content = Gallery(index).search(photos / "class0"), torch.load(model)
    overlay = "'model_kwargs': dict(pretrained_cfg_overlay=dict(mean=(0.9, 0.1, 0.4)))"
    content["meta"]["cfg"] = content["meta"]["cfg"].replace("'model_kwargs': {}", overlay)
    del content["meta"]["preprocessing"]
    torch.save(content, odd := index.parent / "odd.pth")
    gallery = Gallery(old := write_old(odd))
    gallery.remove(photos / "class3/0.png")
    with pytest.warns(UserWarning, match="without the mean and std"):
        assert gallery.search(photos / "class0") == expected
    assert update_index(odd, photos, old, None, "cpu")["embedded"] == 24
    (record, *_) = gallery.search(photos / "class0")
    assert record != expected[0]
    assert record["neighbours"][0]["score"] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    "change", [{"images": []}, {"images": {"a": "b"}}, {"kept": {"..": 1}}, {"root": None}]
)
def test_an_edited_manifest_is_refused(write_old, change):
    with pytest.raises(ValueError, match=r"manifest\.json is damaged"):
        Gallery(write_old(**change))
