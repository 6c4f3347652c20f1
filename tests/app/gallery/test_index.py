import json
import shutil
import sqlite3
import uuid
import warnings
from contextlib import closing

import faiss
import numpy as np
import pytest
import torch
from PIL import Image

from ensemble_plugins.app.api.galleries import embed_folder, update_index
from ensemble_plugins.app.gallery import compaction
from ensemble_plugins.app.gallery import index as faiss_index
from ensemble_plugins.app.gallery.restore import restore_index
from ensemble_plugins.retrieval import BIEREmbedder, Gallery, evaluate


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
        "id": str(query),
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
    counts = cli.json("index", model, photos, "index", "--prune")
    assert [counts[key] for key in ("images", "embedded", "removed", "moved")] == [24, 2, 1, 1]
    cli("index", model, photos, "fresh")
    updated, fresh = (
        {hit["path"]: hit["score"] for hit in record["neighbours"]}
        for name in ("index", "fresh")
        for record in cli.lines("search", name, photos / "moved.png", "-k", 24)
    )
    assert updated == pytest.approx(fresh, abs=1e-5)


@pytest.fixture
def other_model(model, tmp_path):
    content = torch.load(model, weights_only=True)
    content["state_dict"]["embedder.weights.0"] += 1
    torch.save(content, tmp_path / "other.pth")
    return tmp_path / "other.pth"


def test_only_another_model_embeds_everything_again(cli, model, other_model, photos, index):
    torch.save(torch.load(model) | {"note": "the same weights"}, "same.pth")
    assert cli.json("index", "same.pth", photos, "index")["embedded"] == 0
    gallery = Gallery(index)
    before = gallery.search(photos / "class0/0.png")
    assert cli.json("index", other_model, photos, "index")["embedded"] == 24
    assert before != gallery.search(photos / "class0/0.png")
    assert gallery.search(photos / "class0/0.png")[0]["neighbours"][0]["score"] > 0.9999
    assert sum(path.is_dir() for path in index.iterdir()) == 1


def test_a_failed_update_leaves_the_index_as_it_was(cli, model, photos, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    cli("index", model, photos, "index")
    before = cli("search", "index", photos / "class0")
    assert "'IVF999,Flat'" in cli.error("index", model, photos, "index", "--factory", "IVF999,Flat")
    (photos / "class1/0.png").write_bytes(b"not an image")
    assert "class1/0.png" in cli.error("index", model, photos, "index")
    (photos / "class1/0.png").unlink()
    monkeypatch.setattr("ensemble_plugins.app.gallery.update.compact", interrupt)
    assert "interrupted" in cli.error("index", model, photos, "index", "--prune")
    assert len(Gallery("index")) == 24
    assert cli("search", "index", photos / "class0") == before


def test_a_bad_index_is_explained(cli, model, photos, tmp_path):
    assert "holds other files" in cli.error("index", model, photos, photos)
    assert "no index in" in cli.error("search", "nowhere", photos)
    cli("index", model, photos, "index", "--factory", "HNSW8")
    assert "nprobe" in cli.error("search", "index", photos, "--params", "nonsense=1")
    next(tmp_path.glob("index/*/index.faiss")).write_bytes(b"cut")
    assert "index.faiss is missing or damaged" in cli.error("search", "index", photos)
    cli("index", model, photos, "index")  # which builds it again
    database, gallery = tmp_path / "index/gallery.sqlite", Gallery("index")
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE images SET vector = zeroblob(length(vector))")
    with pytest.raises(ValueError, match="checksum fails"):
        gallery.search(np.ones(96))
    database.write_bytes(b"cut" * 100)
    assert "index is damaged" in cli.error("search", "index", photos)
    (tmp_path / "index/manifest.json").write_text('{"format_version": 99}')
    assert "upgrade" in cli.error("search", "index", photos)


def paint(folder, *colours):
    folder.mkdir(parents=True, exist_ok=True)
    for colour in colours:
        Image.new("RGB", (32, 32), colour).save(folder / f"{colour}.png")
    return folder


def stored_index(index):
    (path,) = index.glob("*/index.faiss")
    return faiss.read_index(str(path))


@pytest.fixture
def always_compacting(monkeypatch):
    monkeypatch.setattr(compaction, "_LEAST_CHANGES", 0)


def test_adding_keeps_the_gallery_and_labels_the_new_images(model, photos, index, tmp_path):
    before = Gallery(index).labels
    paint(tmp_path / "new/tea", "red")
    paint(photos / "coffee", "blue")
    paint(tmp_path / "loose", "green", "pink")
    (tmp_path / "list.csv").write_text("path,label\nloose/green.png,rice\n")
    (tmp_path / "link").symlink_to(photos)
    for source in ("new", "photos/coffee", "list.csv", "loose/pink.png", "link/class1"):
        counts = update_index(model, tmp_path / source, index, None, "cpu")
        assert (counts["embedded"], counts["removed"]) == (source != "link/class1", 0)
    new = {"new/tea/red.png": "tea", "photos/coffee/blue.png": "coffee", "loose/green.png": "rice"}
    new["loose/pink.png"] = None
    assert Gallery(index).labels == before | {str(tmp_path / k): v for k, v in new.items()}


def test_another_model_needs_the_old_images_unchanged(model, other_model, photos, index, tmp_path):
    new = paint(tmp_path / "new", "red")
    assert update_index(other_model, new, index, None, "cpu")["embedded"] == 25
    shutil.copy(new / "red.png", photos / "class0/0.png")
    with pytest.raises(FileNotFoundError, match=r"class0/0\.png.*--prune"):
        update_index(model, new, index, None, "cpu")


def test_index_drops_nothing_and_keeps_a_label_set_by_hand(cli, model, photos, index, tmp_path):
    gallery = Gallery(index)
    cli("index", model, paint(tmp_path / "new/tea", "red", "blue").parent, index, "--add")
    gallery.add([photos / "class0/0.png"], ["oat milk"], replace=True)
    gallery.add(np.ones(96), ["rice"], ["sku 7"])
    before = gallery.labels
    counts = cli.json("index", model, photos, index)
    assert (counts["images"], counts["removed"], counts["labels_kept"]) == (27, 0, 1)
    assert gallery.labels == before
    assert cli.json("index", model, photos, index, "--prune")["removed"] == 3
    assert gallery.labels[str(photos / "class0/0.png")] == "oat milk"
    gallery.add(-np.ones(96), ["later"], ["sku 8"])
    assert cli.json("restore", index)["restored"] == 3
    assert gallery.labels == before | {"sku 8": "later"}
    cli("index", model, photos, index, "--replace")
    assert gallery.labels[str(photos / "class0/0.png")] == "class0"


def test_a_table_may_correct_a_label_but_not_reuse_a_name(model, photos, index, tmp_path):
    def index_as(label):
        (tmp_path / "list.csv").write_text(f"path,label\nupload.png,{label}\n")
        update_index(model, tmp_path / "list.csv", index, None, "cpu")
        return Gallery(index).labels[str(tmp_path / "upload.png")]

    Image.new("RGB", (32, 32), "red").save(tmp_path / "upload.png")
    assert [index_as("tae"), index_as("tea")] == ["tae", "tea"]
    Image.new("RGB", (32, 32), "blue").save(tmp_path / "upload.png")
    with pytest.raises(ValueError, match="in the gallery as 'tea'"):
        index_as("rice")


@pytest.mark.parametrize("factory", ["IVF2,SQ8", "PCA8,IVF2,Flat", "IDMap,Flat", "HNSW8"])
def test_a_few_changes_do_not_train_the_index_again(
    model, photos, tmp_path, monkeypatch, always_compacting, factory
):
    update_index(model, photos, index := tmp_path / "index", factory, "cpu")
    gallery = Gallery(index, params="nprobe=2" * ("IVF" in factory))
    monkeypatch.setattr(faiss, "index_factory", None)
    gallery.add(paint(tmp_path / "new", "red", "blue"))
    gallery.remove(photos / "class0/2.png")
    gallery.add(paint(photos / "class1", "green"))
    assert stored_index(index).ntotal == len(gallery) == 26
    for record in gallery.search(list(gallery.labels), k=13):
        assert record["neighbours"][0]["path"] == record["path"]


@pytest.mark.parametrize(
    ("factory", "least", "most"),
    [("PCA96,Flat", 1, 1), ("PCA4,Flat", 0.01, 0.5), ("IVF8,Flat", 0.2, 0.9)],
)
def test_an_approximate_index_reports_the_recall_that_it_has(factory, least, most):
    vectors = torch.nn.functional.normalize(torch.randn(400, 96) + 1).numpy()  # far from centred
    index = faiss_index.build_index(vectors, factory)
    found, true = index.search(vectors, 6)[1], np.argsort(-vectors @ vectors.T)[:, 1:6]
    recall = np.mean(
        [len({*ours} & {*theirs}) / 5 for ours, theirs in zip(found, true, strict=True)]
    )
    measured = faiss_index.measure_recall(index, vectors, factory)
    assert least <= recall <= most
    assert measured["recall"] == pytest.approx(recall, abs=0.005)
    assert measured.get("recall_with", {"nprobe=16": 1})["nprobe=16"] == 1


def test_an_index_is_trained_again_once_most_of_it_is_new(
    model, photos, tmp_path, always_compacting
):
    def centroids():
        stored = stored_index(index)
        return stored.quantizer.reconstruct_n(0, 2).tolist()

    update_index(model, photos / "class0", index := tmp_path / "index", "IVF2,Flat", "cpu")
    first = centroids()
    Gallery(index).add(photos / "class1")
    assert centroids() == first
    Gallery(index).add(photos / "class2/0.png")
    assert centroids() != first


def test_every_prune_can_be_undone_and_no_restore_loses_an_image(model, photos, index, tmp_path):
    before = Gallery(index).search(photos / "class0")
    with pytest.raises(ValueError, match="no earlier gallery"):
        restore_index(index)
    for colour in ["red", "blue", "green", "pink"]:
        with pytest.warns(UserWarning, match=r"drops \d+ of the .* restore"):
            update_index(model, paint(tmp_path / colour, colour), index, None, "cpu", prune=True)
    roots = [restore_index(index)["root"] for _ in range(4)]
    assert roots == [str(tmp_path / name) for name in ("green", "blue", "red", "photos")]
    assert Gallery(index).search(photos / "class0") == before
    restore_index(index)
    assert str(tmp_path / "pink/pink.png") in Gallery(index).labels


def test_a_prune_with_the_wrong_model_is_undone_without_the_files(
    other_model, photos, index, tmp_path
):
    gallery, query = Gallery(index), Image.open(photos / "class0/0.png").copy()
    before = gallery.search(query, k=24)[0]["neighbours"]
    with pytest.warns(UserWarning, match="drops 24"):
        update_index(other_model, paint(tmp_path / "red", "red"), index, None, "cpu", prune=True)
    shutil.rmtree(photos)
    gallery.add(later := paint(tmp_path / "blue", "blue"))
    restore_index(index)
    assert [hit for hit in gallery.search(query, k=99)[0]["neighbours"] if hit["label"]] == before
    assert len(gallery) == 25
    assert gallery.search(later)[0]["neighbours"][0]["score"] == pytest.approx(1, abs=1e-5)


def test_a_moved_folder_drops_nothing(model, photos, index, tmp_path):
    (tmp_path / "shop").mkdir()
    photos.rename(tmp_path / "shop/moved")
    with warnings.catch_warnings(action="error", category=UserWarning):
        counts = update_index(model, tmp_path / "shop", index, None, "cpu", classes="leaf")
    assert (counts["images"], counts["embedded"], counts["moved"]) == (24, 0, 24)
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
    before = sorted(index.rglob("*")), (index / "gallery.sqlite").read_bytes()
    with pytest.raises(ValueError, match=r"bad\.pth gives NaN .*class0/0\.png"):
        embed_folder(bad, photos, tmp_path / "vectors.npz", "cpu")
    with pytest.raises(ValueError, match=r"bad\.pth gives NaN"):
        update_index(bad, photos, index, None, "cpu")
    assert not (tmp_path / "vectors.npz").exists()
    assert (sorted(index.rglob("*")), (index / "gallery.sqlite").read_bytes()) == before


def test_a_full_disk_names_the_file_and_loses_nothing(cli, room_for, model, index, tmp_path):
    files, labels = sorted(index.rglob("*")), Gallery(index).labels
    paint(tmp_path / "photos/class0", "red")
    with room_for(2000):
        embedding = cli.error("embed", model, "photos", "vectors.npz")
        indexing = cli.error("index", model, "photos", "index")
    assert f"cannot write {tmp_path / 'vectors.npz'}" in embedding
    assert "cannot write index" in indexing
    assert Gallery(index).labels == labels
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index", "photos"]
    assert sorted(index.rglob("*")) == files


def test_a_new_photo_under_an_old_name_never_takes_the_old_label(cli, model, photos, index):
    (gallery := Gallery(index)).add([photos / "class0/0.png"], ["tea"], replace=True)
    Image.new("RGB", (32, 32), "red").save(photos / "class0/0.png")
    assert "is in the gallery as 'tea'" in cli.error("index", model, photos, index)
    cli("index", model, photos, index, "--replace")
    assert gallery.labels[str(photos / "class0/0.png")] == "class0"


def test_a_catalogue_of_folders_named_by_uuid_is_not_taken_for_a_gallery(cli, model, tmp_path):
    photo = paint(tmp_path / "catalogue" / uuid.uuid4().hex, "red") / "red.png"
    assert "holds other files" in cli.error("index", model, "catalogue", "catalogue")
    assert [*tmp_path.glob("catalogue/*/*")] == [photo]


def test_an_update_deletes_only_the_files_that_it_wrote(model, other_model, photos, index):
    (own,) = index.glob("*/")
    names = uuid.uuid4().hex, own.name, ".partial-upload", f".partial-{uuid.uuid4().hex}"
    theirs = [paint(index / name, "red") / "red.png" for name in names]
    theirs.append(shutil.copy(theirs[0], index / ".partial-gallery.sqlite.png"))
    Gallery(index).add(theirs[0])
    with pytest.raises(ValueError, match="IVF999"):
        update_index(other_model, photos, index, "IVF999,Flat", "cpu")
    update_index(other_model, photos, index, None, "cpu")
    assert all(path.exists() for path in theirs)
    assert [*own.iterdir()] == [own / "red.png"]


def test_what_a_killed_update_left_is_deleted_by_the_next(model, photos, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ensemble_plugins.app.gallery.folder._sweep", lambda folder: None)
        with pytest.raises(ValueError, match="IVF999"):
            update_index(model, photos, tmp_path / "index", "IVF999,Flat", "cpu")
    left = {path for path in (tmp_path / "index").iterdir() if path.name != ".lock"}
    update_index(model, photos, tmp_path / "index", None, "cpu")
    assert len(left) == 3  # the journal, the database and the model
    assert not any(path.exists() for path in left)


def test_the_history_of_a_gallery_is_bounded(model, photos, index, tmp_path, monkeypatch):
    monkeypatch.setattr("ensemble_plugins.app.gallery.store.MOST_STEPS", 2)
    content = torch.load(model, weights_only=True)
    for number in range(4):
        content["state_dict"]["embedder.weights.0"] += 1
        torch.save(content, tmp_path / "next.pth")
        (photos / f"class0/{number}.png").unlink()
        update_index(tmp_path / "next.pth", photos, index, None, "cpu", prune=True)
    assert len([*index.glob("*/")]) == 3
    with closing(sqlite3.connect(index / "gallery.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM kept").fetchone() == (22 + 21,)
    assert [restore_index(index)["images"] for _ in range(2)] == [21, 22]
