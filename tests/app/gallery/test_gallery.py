import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import faiss
import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform

from ensemble_plugins.app.api.galleries import embed_folder, update_index
from ensemble_plugins.app.gallery import compaction
from ensemble_plugins.app.gallery import index as faiss_index
from ensemble_plugins.retrieval import Gallery


def scores(record):
    return {hit["path"]: hit["score"] for hit in record["neighbours"]}


def test_files_pictures_and_vectors_find_what_a_full_sort_does(model, photos, index, tmp_path):
    embed_folder(model, photos, tmp_path / "all.npz", "cpu")
    stored, gallery = np.load(tmp_path / "all.npz"), Gallery(index)
    vector, path = stored["vectors"][7], photos / stored["paths"][7]
    cosines = stored["vectors"] @ vector
    expected = {str(photos / stored["paths"][i]): cosines[i] for i in np.argsort(-cosines)[:4]}
    turned, tensor = Image.open(path).rotate(90).convert("RGBA"), torch.tensor(3 * vector)
    turned.getexif()[0x0112] = 6
    for query in [path], str(path), [turned], vector, [vector.tolist()], tensor[None], [tensor]:
        (record,) = gallery.search(query, k=4)
        assert list(scores(record)) == list(expected)
        assert scores(record) == pytest.approx(expected, abs=1e-5)
        assert record["neighbours"][0]["label"] == "class1"
    assert gallery.search([]) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.search(np.ones((1, 5))), r"shape \(count, 96\)"),
        (lambda g: g.search(np.ones((32, 32, 3), np.uint8)), "PIL image"),
        (lambda g: g.search(np.eye(97, 96)), "row 96 is zero"),
        (lambda g: g.search(np.full(96, np.nan)), "NaN"),
        (lambda g: g.search(["a.jpg", np.ones(96)]), "or else vectors"),
        (lambda g: g.search(np.ones(96), k=0), "k must be"),
        (lambda g: g.add(["a.jpg", "b.jpg"], labels="ab"), "list of 2 strings"),
        (lambda g: g.search(np.ones(96), per_label=0), "per_label must be"),
        (lambda g: g.search(np.ones(96), threshold=np.nan), "finite number"),
        (lambda g: g.search(np.ones(96), threshold="auto"), "no threshold of its own"),
        (lambda g: g.add(np.eye(2, 96), ids=["a", "a"]), "two different images"),
        (lambda g: g.remove(""), "is not in the gallery"),
        (lambda g: g.add("absent.jpg"), "absent.jpg"),
        (lambda g: g.remove(["class0/0.png", "class"]), "class is not in the gallery"),
    ],
)
def test_bad_calls_are_explained_and_change_nothing(index, call, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        call(Gallery(index))
    assert len(Gallery(index)) == 24


def test_a_gallery_can_be_emptied_and_filled(photos, index, tmp_path):
    gallery, other = Gallery(index), Gallery(index)
    photo = shutil.copy(photos / "class0/0.png", tmp_path)
    shutil.rmtree(photos / "class0")
    assert gallery.remove(photos / "class0")["removed"] == 6
    with pytest.warns(UserWarning, match="drops 18 of the 18"):
        gallery.remove(photos)
    assert other.search(photo) == [{"path": photo, "neighbours": []}]
    other.add([photo], labels=["tea"])
    assert gallery.labels == {photo: "tea"}


def test_threads_may_share_a_gallery(index):
    gallery = Gallery(index)
    paths = list(gallery.labels) * 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(gallery.search, paths)) == list(map(gallery.search, paths))


def test_a_gallery_of_products_takes_files_pictures_and_vectors(model, photos, tmp_path):
    gallery, upload = Gallery.create(tmp_path / "shop", model), tmp_path / "upload.png"
    assert gallery.search(np.ones(96)) == [{"path": None, "neighbours": []}]
    shutil.copy(photos / "class0/0.png", upload)
    picture, odd = Image.open(photos / "class1/0.png"), "caf\udce9'; --"
    assert gallery.add([upload, picture], ["tea", odd], [None, odd])["ids"] == [str(upload), odd]
    gallery.add(torch.eye(2, 96), np.array([7, 8]), [70, 80])
    (hit,) = gallery.search(photos / "class1/0.png", k=1)[0]["neighbours"]
    assert hit == {"id": odd, "path": None, "score": pytest.approx(1, abs=1e-5), "label": odd}

    shutil.copy(photos / "class2/0.png", upload)
    for labels in ["milk"], None:
        with pytest.raises(ValueError, match="in the gallery as 'tea'"):
            gallery.add([upload], labels)
    gallery.add([upload], ["milk"], ["milk 1"])
    assert gallery.search(photos / "class0/0.png")[0]["neighbours"][0]["label"] == "tea"
    gallery.add([upload], ["rice"], replace=True)
    gallery.remove([70, odd])
    assert gallery.labels == {"80": "8", "milk 1": "milk", str(upload): "rice"}
    with pytest.raises(FileExistsError, match="holds a gallery already"):
        Gallery.create(tmp_path / "shop", model)


@pytest.mark.parametrize("factory", ["Flat", "IVF1,Flat"])
def test_any_history_is_searched_as_a_full_sort_would(
    model, photos, tmp_path, monkeypatch, factory
):
    monkeypatch.setattr(compaction, "_LEAST_CHANGES", 90)
    update_index(model, photos / "class0", tmp_path / "index", factory, "cpu")
    gallery, random, held = Gallery(tmp_path / "index"), np.random.default_rng(0), {}
    with pytest.warns(UserWarning, match="drops 6"):
        gallery.remove(photos)
    for _ in range(12):
        ids, labels = random.choice(99, 20, replace=False), random.integers(4, size=20)
        vectors = torch.nn.functional.normalize(torch.randn(20, 96)).numpy()
        gallery.add(vectors, labels, ids, replace=True)
        held |= {str(n): (str(label), v) for n, label, v in zip(ids, labels, vectors, strict=True)}
        query = vectors[0]
        ranked = sorted(held, key=lambda name: -held[name][1] @ query)
        gallery.remove(ranked[:7])
        held, ranked = {name: held[name] for name in ranked[7:]}, ranked[7:]
        firsts = {held[name][0]: name for name in reversed(ranked)}.values()
        for options, expected in [
            ({"k": 3}, ranked[:3]),
            ({"per_label": 1}, [name for name in ranked if name in firsts]),
            ({"k": 99, "threshold": 0.05}, [n for n in ranked if held[n][1] @ query >= 0.05]),
        ]:
            assert [h["id"] for h in gallery.search(query, **options)[0]["neighbours"]] == expected


def test_a_search_starts_again_if_the_model_changes_under_it(model, photos, index, monkeypatch):
    content, search = torch.load(model), faiss_index.Searcher.search
    content["state_dict"]["embedder.weights.0"] += 1
    torch.save(content, other := index.parent / "other.pth")

    def update_first(*arguments):
        monkeypatch.undo()
        update_index(other, photos, index, None, "cpu")
        return search(*arguments)

    monkeypatch.setattr(faiss_index.Searcher, "search", update_first)
    found = scores(Gallery(index).search(photos / "class0/0.png", k=99)[0])
    assert (len(found), max(found.values())) == (24, pytest.approx(1, abs=1e-5))


def test_writers_take_turns(index):
    def add(number):
        Gallery(index).add(np.eye(96)[number], ids=[number])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(12)))
    assert len(Gallery(index)) == len(Gallery(index).labels) == 36


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("room", [0, 10_000, 100_000, 300_000])
def test_a_writer_that_is_killed_in_mid_write_changes_nothing(index, room_for, room):
    gallery, vectors = Gallery(index), np.random.default_rng(0).normal(size=(2000, 96))
    before = gallery.search(np.ones(96), k=99)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # dies at the first byte past the limit
            with room_for(room):
                gallery.add(vectors)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ
    assert gallery.search(np.ones(96), k=99) == Gallery(index).search(np.ones(96), k=99) == before
    assert gallery.add(vectors[0])["images"] == 25


def test_a_search_during_another_processs_updates_sees_a_whole_gallery(index):
    code = """
import sys; sys.modules.update(mmengine=None, timm=None)
from ensemble_plugins.retrieval import Gallery
gallery = Gallery(sys.argv[1])
print(flush=True)
for path in list(gallery.labels)[:20]:
    gallery.remove(path)
    input()
"""
    gallery, query, seen = Gallery(index), np.ones(96), {24}
    paths, whole = list(gallery.labels), scores(gallery.search(query, k=99)[0])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", code, index], **pipes) as writer:
        writer.stdout.readline()
        while writer.poll() is None:
            for reader in gallery, Gallery(index):
                found = scores(reader.search(query, k=99)[0])
                assert found == pytest.approx({p: whole[p] for p in paths[-len(found) :]}, abs=1e-6)
                if len(found) not in seen:
                    seen.add(len(found))
                    writer.stdin.write(b"\n")
    assert (writer.returncode, seen) == (0, set(range(4, 25)))


def test_the_manuals_own_loop_serves_the_manuals_gallery(cli, snippets, photos, capsys):
    for name, photo in {
        "query.jpg": "class2/0",
        "tea.jpg": "class2/0",
        "milk.jpg": "class1/0",
    }.items():
        Image.open(photos / f"{photo}.png").save(name, quality=100)
    names = {}
    exec(snippets("retrieval.md")[0], names)
    for code in snippets("gallery.md"):
        if "ensemble_plugins" in code:
            exec(code, names)
    assert capsys.readouterr().out.splitlines()[-1].startswith("green tea 1.00")
    transform = create_transform(**json.loads(Path("exported/config.json").read_text()))
    network = torch.nn.Sequential(names["trunk"], names["embedder"]).eval()
    vector = network(transform(Image.open("tea.jpg"))[None])
    assert names["gallery"].search(vector)[0]["neighbours"][0]["score"] > 0.99999


@pytest.fixture
def on_a_stand_in_gpu(monkeypatch):
    """faiss-gpu's limits around a CPU index. What would abort the process fails an assertion."""
    depths = []

    def clone(index, co, gpus):
        assert gpus == [1]
        if isinstance(index, faiss.IndexHNSW):
            raise RuntimeError("GpuCloner.cpp: This index type is not implemented on GPU.")
        if isinstance(index, faiss.IndexIVFPQ) and index.pq.M > 48 and not co.useFloat16:
            raise RuntimeError("GpuIndexIVFPQ.cu: too little shared memory")

        def search(queries, k):
            assert k <= (512 if isinstance(index, faiss.IndexIVFScalarQuantizer) else 2048)
            depths.append(k)
            return index.search(queries, k)

        return SimpleNamespace(search=search)

    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 2)
    monkeypatch.setattr(faiss, "index_cpu_to_gpus_list", clone)
    monkeypatch.setattr(
        faiss, "GpuMultipleClonerOptions", lambda: SimpleNamespace(useFloat16=False), raising=False
    )

    def search(factory, count, k, params=""):
        vectors = torch.randn(count, 64).numpy()
        index = faiss_index.build_index(vectors, factory)
        searcher = faiss_index.Searcher(index, factory, params, torch.device("cuda:1"))
        assert searcher.search(vectors[:2], k).shape == (2, k)
        return depths

    return search


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("factory", "count", "k"),
    [("Flat", 2100, 2048), ("IVF2,SQ8", 600, 512), ("IVF1,PQ64np", 256, 5)],
)
def test_the_gpu_searches_where_it_can(on_a_stand_in_gpu, factory, count, k):
    assert on_a_stand_in_gpu(factory, count, k) == [k]


@pytest.mark.parametrize(
    ("factory", "k", "params", "reason"),
    [
        ("Flat", 2049, "", "at most 2,048"),
        ("IVF2,SQ8", 513, "", "at most 512"),
        ("IDMap,IVF2,SQ8", 513, "", "at most 512"),
        ("IVF2,Flat", 5, "nprobe=3000", "probes at most"),
        ("HNSW4", 5, "", "not implemented on GPU"),
    ],
)
def test_the_cpu_takes_over_aloud(on_a_stand_in_gpu, factory, k, params, reason):
    with pytest.warns(UserWarning, match=f"searched on the CPU: .*{reason}"):
        assert on_a_stand_in_gpu(factory, 2100, k, params) == []
