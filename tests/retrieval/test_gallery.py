import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from ensemble_plugins.retrieval import BIEREmbedder, evaluate, gallery


@pytest.fixture
def model(demo_run):
    return demo_run("retrieval") / "final.pth"


@pytest.fixture
def photos(tmp_path, write_classes):
    return write_classes(tmp_path / "photos")


def test_embed_gives_the_vectors_that_were_tested(cli, model):
    for digit in "56789":
        shutil.copytree(model.parent / "data" / digit, f"digits/{digit}")
    cli("embed", model, "digits", "vectors.npz")
    stored = np.load("vectors.npz")
    scores = evaluate(stored["vectors"], [path[0] for path in stored["paths"]])
    tested = json.loads((model.parent / "metrics.json").read_text())
    assert scores["map@r"] == pytest.approx(tested["map@r"], abs=1e-4)
    assert "already exists" in cli.error("embed", model, "digits", "vectors.npz")


def test_the_manuals_search_runs_without_this_package(cli, python, snippets, model, photos):
    cli("export", model, "exported", "--onnx")
    cli("index", model, photos, "index")
    Image.open(photos / "class1/0.png").save("query.jpg")
    (ours,) = cli.lines("search", "index", "query.jpg")
    absent = ["ensemble_plugins", "pytorch_metric_learning"]
    theirs = json.loads(python(snippets("retrieval.md")[2], without=absent).stdout)
    expected = {hit["path"]: hit["score"] for hit in ours["neighbours"]}
    assert {str(photos / name): s for name, s in theirs.items()} == pytest.approx(
        expected, abs=1e-4
    )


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
    assert record["neighbours"][0] == {"path": str(query), "score": pytest.approx(1, abs=1e-5)}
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
    monkeypatch.setattr(gallery, "write_json", interrupt)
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
