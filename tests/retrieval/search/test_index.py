import json
import shutil
import warnings

import faiss
import numpy as np
import pytest
import torch
from PIL import Image

from ensemble_plugins.api.galleries import embed_folder, update_index
from ensemble_plugins.retrieval import BIEREmbedder, Gallery, evaluate
from ensemble_plugins.retrieval.search import store
from ensemble_plugins.retrieval.search.store import restore_index


def test_embed_gives_the_vectors_that_were_tested(cli, model):
    for digit in "56789":
        shutil.copytree(model.parent / "data" / digit, f"digits/{digit}")
    cli("embed", model, "digits", "vectors.npz")
    stored = np.load("vectors.npz")
    scores = evaluate(stored["vectors"], [path[0] for path in stored["paths"]])
    tested = json.loads((model.parent / "metrics.json").read_text())
    assert scores["map@r"] == pytest.approx(tested["map@r"], abs=1e-4)
    assert "already exists" in cli.error("embed", model, "digits", "vectors.npz")


@pytest.mark.parametrize("in_features", [8, (3, 5)])
def test_an_embedder_saved_by_a_stock_trainer_is_exported(cli, in_features):
    embedder, features = BIEREmbedder(in_features, (4, 6)), torch.randn(5, 8)
    torch.save(embedder.state_dict(), "embedder_1.pth")
    cli("export", "embedder_1.pth", "export")
    exported = torch.export.load("export/model.pt2").module()
    torch.testing.assert_close(exported(features), embedder(features))


@pytest.mark.parametrize("factory", ["Flat", "HNSW8", "IVF2,SQ8", "IDMap,Flat"])
def test_search_finds_the_query_and_never_pads(cli, model, photos, tmp_path, factory):
    cli("index", model, photos, "index", "--factory", factory)
    query = photos / "class2/3.png"
    (record,) = cli.lines("search", "index", query, "-k", 99, "--draw", "drawn")
    assert record["neighbours"][0] == {
        "path": str(query),
        "score": pytest.approx(1, abs=1e-5),
        "label": "class2",
    }
    assert len({hit["path"] for hit in record["neighbours"]}) == len(record["neighbours"]) <= 24
    assert len(list((tmp_path / "drawn").iterdir())) == 1


def test_an_update_embeds_only_what_changed_and_equals_a_new_index(cli, model, photos):
    assert cli.json("index", model, photos, "index")["embedded"] == 24
    assert cli.json("index", model, photos, "index")["embedded"] == 0
    (photos / "class0/0.png").unlink()
    (photos / "class0/1.png").rename(photos / "moved.png")
    Image.new("RGB", (32, 32), "red").save(photos / "class1/0.png")
    Image.new("RGB", (32, 32), "blue").save(photos / "new é.PNG")
    counts = cli.json("index", model, photos, "index")
    assert (counts["images"], counts["embedded"], counts["removed"]) == (24, 2, 2)
    cli("index", model, photos, "fresh")
    updated, fresh = (
        {hit["path"]: hit["score"] for hit in record["neighbours"]}
        for name in ("index", "fresh")
        for record in cli.lines("search", name, photos / "moved.png", "-k", 24)
    )
    assert updated == pytest.approx(fresh, abs=1e-5)


def test_another_model_embeds_everything_again(cli, model, photos):
    cli("index", model, photos, "index")
    content = torch.load(model, weights_only=True)
    content["state_dict"]["embedder.weights.0"] += 1
    torch.save(content, "other.pth")
    assert cli.json("index", "other.pth", photos, "index")["embedded"] == 24


def test_a_failed_update_leaves_the_index_as_it_was(cli, model, photos, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    cli("index", model, photos, "index")
    before = cli("search", "index", photos / "class0")
    assert "'IVF999,Flat'" in cli.error("index", model, photos, "index", "--factory", "IVF999,Flat")
    (photos / "class1/0.png").write_bytes(b"not an image")
    assert "class1/0.png" in cli.error("index", model, photos, "index")
    (photos / "class1/0.png").unlink()
    monkeypatch.setattr(store, "write_json", interrupt)
    assert "interrupted" in cli.error("index", model, photos, "index")
    assert cli("search", "index", photos / "class0") == before


def test_a_bad_index_is_explained(cli, model, photos, tmp_path):
    assert "holds other files" in cli.error("index", model, photos, photos)
    assert "no index in" in cli.error("search", "nowhere", photos)
    cli("index", model, photos, "index")
    assert "nprobe" in cli.error("search", "index", photos, "--params", "nonsense=1")
    next(tmp_path.glob("index/*/index.faiss")).write_bytes(b"cut")
    assert "index.faiss is missing or damaged" in cli.error("search", "index", photos)
    (tmp_path / "index/manifest.json").write_text('{"format_version": 99}')
    assert "upgrade" in cli.error("search", "index", photos)


def paint(folder, *colours):
    folder.mkdir(parents=True, exist_ok=True)
    for colour in colours:
        Image.new("RGB", (32, 32), colour).save(folder / f"{colour}.png")
    return folder


def stored_index(index):
    return faiss.read_index(str(index / store.Manifest.read(index).generation / "index.faiss"))


def test_adding_keeps_the_gallery_and_labels_the_new_images(model, photos, index, tmp_path):
    before = Gallery(index).labels
    paint(tmp_path / "new/tea", "red")
    paint(photos / "coffee", "blue")
    paint(tmp_path / "loose", "green", "pink")
    (tmp_path / "list.csv").write_text("path,label\nloose/green.png,rice\n")
    (tmp_path / "link").symlink_to(photos)
    for source in ("new", "photos/coffee", "list.csv", "loose/pink.png", "link/class1"):
        counts = update_index(model, tmp_path / source, index, None, "cpu", add=True)
        assert (counts["embedded"], counts["removed"]) == (source != "link/class1", 0)
    new = {"new/tea/red.png": "tea", "photos/coffee/blue.png": "coffee", "loose/green.png": "rice"}
    new["loose/pink.png"] = None
    assert Gallery(index).labels == before | {str(tmp_path / k): v for k, v in new.items()}


def test_adding_with_another_model_needs_the_old_images(model, photos, index, tmp_path):
    content = torch.load(model, weights_only=True)
    content["state_dict"]["embedder.weights.0"] += 1
    torch.save(content, other := tmp_path / "other.pth")
    new = paint(tmp_path / "new", "red")
    assert update_index(other, new, index, None, "cpu", add=True)["embedded"] == 25
    (photos / "class0/0.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"class0/0\.png"):
        update_index(model, new, index, None, "cpu", add=True)


@pytest.mark.parametrize("factory", ["IVF2,SQ8", "PCA8,IVF2,Flat", "IDMap,Flat", "HNSW8"])
def test_a_few_changes_do_not_train_the_index_again(model, photos, tmp_path, monkeypatch, factory):
    update_index(model, photos, index := tmp_path / "index", factory, "cpu")
    gallery = Gallery(index, params="nprobe=2" * ("IVF" in factory))
    monkeypatch.setattr(faiss, "index_factory", None)
    gallery.add(paint(tmp_path / "new", "red", "blue"))
    gallery.remove(photos / "class0/2.png")
    gallery.add(paint(photos / "class1", "green"))
    assert stored_index(index).ntotal == len(gallery) == 26
    for record in gallery.search(list(gallery.labels), k=26):
        assert record["neighbours"][0]["path"] == record["path"]
    if "PCA" not in factory:  # the rows are still the index's ids
        vectors = store.Manifest.read(index).vectors(index)
        found = stored_index(index).search(vectors, 13)[1]
        assert all(row in rows for row, rows in enumerate(found))


def test_an_index_is_trained_again_once_most_of_it_is_new(model, photos, tmp_path):
    def centroids():
        stored = stored_index(index)
        return stored.quantizer.reconstruct_n(0, 2).tolist()

    update_index(model, photos / "class0", index := tmp_path / "index", "IVF2,Flat", "cpu")
    first = centroids()
    Gallery(index).add(photos / "class1")
    assert centroids() == first
    Gallery(index).add(photos / "class2/0.png")
    assert centroids() != first


def test_an_update_that_drops_most_warns_and_can_be_undone(model, photos, index, tmp_path):
    before = Gallery(index).search(photos / "class0")
    with pytest.raises(ValueError, match="no earlier gallery"):
        restore_index(index)
    colours = ["red", "blue", "green", "pink"]
    for colour in colours:
        with pytest.warns(UserWarning, match=r"dropped \d+ of the .* restore"):
            update_index(model, paint(tmp_path / colour, colour), index, None, "cpu")
    update_index(model, tmp_path / "pink", index, None, "cpu")
    assert sum(path.is_dir() for path in index.iterdir()) == 4
    roots = [restore_index(index)["root"] for _ in range(3)]
    assert roots == [str(tmp_path / name) for name in ("green", "blue", "photos")]
    assert Gallery(index).search(photos / "class0") == before
    assert restore_index(index)["root"] == str(tmp_path / "pink")


def test_a_moved_folder_drops_nothing(model, photos, index, tmp_path):
    (tmp_path / "shop").mkdir()
    photos.rename(tmp_path / "shop/moved")
    with warnings.catch_warnings(action="error", category=UserWarning):
        counts = update_index(model, tmp_path / "shop", index, None, "cpu", classes="leaf")
    assert (counts["embedded"], sum(path.is_dir() for path in index.iterdir())) == (0, 1)
    assert "moved/class0" in Gallery(index).labels.values()


def test_splits_and_lists_give_the_labels(model, tmp_path, write_classes):
    for part in ("train", "test"):
        write_classes(tmp_path / "set" / part, classes=2, images=1)
    paint(tmp_path / "set/icons", "red")
    (tmp_path / "set/icons/blue.heic").touch()
    counts = update_index(model, tmp_path / "set", tmp_path / "a", None, "cpu")
    assert list(Gallery(tmp_path / "a").labels.values()) == [None, *["class0", "class1"] * 2]
    assert "blue.heic" in counts["skipped"][0]
    (tmp_path / "set/some.txt").write_text("icons/red.png, 7\ntest/class0/0.png, 8\n")
    update_index(model, tmp_path / "set/some.txt", tmp_path / "b", None, "cpu")
    assert Gallery(tmp_path / "b").labels[str(tmp_path / "set/icons/red.png")] == "7"


def test_vectors_that_are_not_finite_are_never_written(model, photos, index, tmp_path):
    content = torch.load(model, weights_only=True)
    for name, value in content["state_dict"].items():
        if name.startswith("trunk") and value.ndim == 4:
            value *= 1e20  # finite weights, whose products overflow
    torch.save(content, bad := tmp_path / "bad.pth")
    before = (index / "manifest.json").read_bytes()
    with pytest.raises(ValueError, match=r"bad\.pth gives NaN .*class0/0\.png"):
        embed_folder(bad, photos, tmp_path / "vectors.npz", "cpu")
    with pytest.raises(ValueError, match=r"bad\.pth gives NaN"):
        update_index(bad, photos, index, None, "cpu")
    assert not (tmp_path / "vectors.npz").exists()
    assert (index / "manifest.json").read_bytes() == before


def test_a_full_disk_names_the_file_and_loses_nothing(cli, room_for, model, index, tmp_path):
    files = sorted(index.rglob("*"))
    with room_for(2000):
        embedding = cli.error("embed", model, "photos", "vectors.npz")
        indexing = cli.error("index", model, "photos", "index")
    assert f"cannot write {tmp_path / 'vectors.npz'}" in embedding
    assert f"cannot write {index}" in indexing
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index", "photos"]
    assert sorted(index.rglob("*")) == files


def as_version_1(index):
    content = json.loads((index / "manifest.json").read_text())
    first = {key: content[key] for key in ("generation", "factory", "root", "images", "files")}
    first["files"]["model.pth"] = store.digest(index / first["generation"] / "model.pth")
    (index / "manifest.json").write_text(json.dumps({"format_version": 1, **first}))


def test_an_index_of_version_1_opens_and_takes_more(model, photos, index, tmp_path):
    expected = Gallery(index).search(photos / "class0")
    as_version_1(index)
    gallery = Gallery(index)
    assert gallery.search(photos / "class0") == expected
    assert gallery.add(paint(tmp_path / "new", "red"))["embedded"] == 1
    assert gallery.labels[str(photos / "class3/0.png")] == "class3"
    assert update_index(model, photos, index, None, "cpu")["embedded"] == 0


def test_version_1_is_searched_in_the_normalisation_that_made_it(model, photos, index, tmp_path):
    expected, content = Gallery(index).search(photos / "class0"), torch.load(model)
    overlay = "model_kwargs=dict(pretrained_cfg_overlay=dict(mean=(0.9, 0.1, 0.4)))"
    content["meta"]["cfg"] = content["meta"]["cfg"].replace("model_kwargs=dict()", overlay)
    del content["meta"]["preprocessing"]
    torch.save(content, odd := tmp_path / "odd.pth")
    shutil.copy(odd, index / store.Manifest.read(index).generation / "model.pth")
    as_version_1(index)
    gallery = Gallery(index)
    gallery.remove(photos / "class3/0.png")
    with pytest.warns(UserWarning, match="without the mean and std"):
        assert gallery.search(photos / "class0") == expected
    assert update_index(odd, photos, index, None, "cpu")["embedded"] == 24
    (record, *_) = gallery.search(photos / "class0")
    assert record != expected[0]
    assert record["neighbours"][0]["score"] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    "change", [{"images": []}, {"images": {"a": "b"}}, {"kept": {"..": 1}}, {"root": None}]
)
def test_an_edited_manifest_is_refused(index, change):
    content = json.loads((index / "manifest.json").read_text())
    (index / "manifest.json").write_text(json.dumps(content | change))
    with pytest.raises(ValueError, match=r"manifest\.json is damaged"):
        Gallery(index)
