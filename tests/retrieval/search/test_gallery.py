import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import faiss
import numpy as np
import pytest
import torch
from PIL import Image

from ensemble_plugins.api.galleries import embed_folder
from ensemble_plugins.retrieval import Gallery
from ensemble_plugins.retrieval.search import index as faiss_index
from ensemble_plugins.retrieval.search import store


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
        (lambda g: g.search(np.ones((1, 5))), r"shape \(queries, 96\)"),
        (lambda g: g.search(np.ones((32, 32, 3), np.uint8)), "PIL image"),
        (lambda g: g.search(np.eye(97, 96)), "row 96 is zero"),
        (lambda g: g.search(np.full(96, np.nan)), "NaN"),
        (lambda g: g.search(["a.jpg", np.ones(96)]), "or with vectors"),
        (lambda g: g.search(np.ones(96), k=0), "k must be"),
        (lambda g: g.add(["a.jpg", "b.jpg"], labels="ab"), "list of 2 strings"),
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
    with pytest.warns(UserWarning, match="dropped 18 of the 18"):
        gallery.remove(photos)
    assert other.search(photo) == [{"path": photo, "neighbours": []}]
    other.add([photo], labels=["tea"])
    assert gallery.labels == {photo: "tea"}


def test_threads_may_share_a_gallery(index):
    gallery = Gallery(index)
    paths = list(gallery.labels) * 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(gallery.search, paths)) == list(map(gallery.search, paths))


@pytest.mark.parametrize("name", [store.INDEX, store.VECTORS, store.MODEL])
def test_an_update_between_any_two_reads_gives_the_new_gallery(photos, index, monkeypatch, name):
    writer, read = Gallery(index), store.Manifest.file

    def update_first(manifest, folder, wanted):
        if wanted == name:
            monkeypatch.undo()
            writer.remove(photos / "class3")
        return read(manifest, folder, wanted)

    monkeypatch.setattr(store.Manifest, "file", update_first)
    assert len(scores(Gallery(index).search(photos / "class0/0.png", k=99)[0])) == 18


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


def test_the_manuals_service(snippets, photos, index, monkeypatch, capsys):
    monkeypatch.chdir(index.parent)
    for name in ("query.jpg", "new.jpg"):
        Image.open(photos / "class2/0.png").save(name, quality=100)
    (code,) = (code for code in snippets("retrieval.md") if "Gallery(" in code)
    capsys.readouterr()
    exec(code, {})
    assert capsys.readouterr().out.startswith("class2 ")


@pytest.fixture
def on_a_stand_in_gpu(monkeypatch, tmp_path):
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
        faiss_index.build_index(vectors, factory).tofile(path := tmp_path / "index.faiss")
        searcher = faiss_index.Searcher(path, factory, params, torch.device("cuda:1"))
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
