"""A warm ``Gallery.search``, against the bare model and faiss call, and an update's bytes."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import torch
from PIL import Image
from timing import Bench, Rows, row

from ensemble_plugins.app.api.galleries import update_index
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.data.images import image_transform
from ensemble_plugins.app.gallery.index import read_index
from ensemble_plugins.app.jobs.retrieval.checkpoints import load_model
from ensemble_plugins.app.jobs.retrieval.model import TimmEmbedder
from ensemble_plugins.retrieval import Gallery

_K, _UPDATES = 5, 20


def _write_model(path: Path, size: int) -> None:
    """Write the default recipe's network. Random weights take the same time as trained ones."""
    config = load_config("retrieval/bier_resnet18")
    config.model.update(pretrained=False, num_classes=2, image_size=size)
    model = TimmEmbedder(**{key: value for key, value in config.model.items() if key != "type"})
    torch.save({"meta": {"cfg": config.pretty_text}, "state_dict": model.state_dict()}, path)


def _write_gallery(folder: Path, vectors: np.ndarray, factory: str) -> Path:
    """Write a gallery of the vectors, with the model that ``folder`` has."""
    path, model = folder / f"{factory}_{len(vectors)}", folder / "final.pth"
    numbers = range(len(vectors))
    labels, ids = [f"product{number // 10}" for number in numbers], [*map(str, numbers)]
    (gallery := Gallery.create(path, model, device="cpu")).add(vectors, labels, ids)
    update_index(model, folder / "query.jpg", path, factory, "cpu")  # which sets the factory
    gallery.remove(folder / "query.jpg")
    return path


@torch.no_grad()
def _race(bench: Bench, folder: Path, vectors: np.ndarray, factory: str, params: str) -> Rows:
    """The peer's index is on the CPU, so on a GPU only the models compare."""
    path = _write_gallery(folder, vectors, factory)
    gallery = Gallery(path, device=bench.device, params=params)
    stored = next(path.glob("*/index.faiss"), None)
    index = read_index(stored) if stored else faiss.IndexFlatIP(vectors.shape[1])
    index.reset()
    index.add(vectors)
    faiss.ParameterSpace().set_index_parameters(index, params)
    model = load_model(Checkpoint.read(folder / "final.pth")).to(bench.device)
    network, transform = model.network(), image_transform(model.image_size)
    photo = folder / "query.jpg"

    def bare() -> np.ndarray:
        pixels = transform(Image.open(photo).convert("RGB"))[None]
        return index.search(network(model.data_preprocessor.scale(pixels)).cpu().numpy(), _K)[1]

    for name, query, peer in [
        ("a photo", [photo], bare),
        ("a vector", vectors[:1], lambda: index.search(vectors[:1], _K)[1]),
    ]:
        ours, theirs = bench.race([partial(gallery.search, query, _K), peer], share=0.3)
        found = {int(hit["id"]) for hit in gallery.search(query, _K)[0]["neighbours"]}
        note = "the same neighbours" if found == set(peer()[0]) else "other neighbours"
        yield row(f"Gallery.search: {name}, {len(vectors):,} in {factory}", ours, theirs, note=note)


@contextmanager
def _scene(size: int) -> Iterator[Path]:
    """Yield a folder with a model and a photo."""
    with tempfile.TemporaryDirectory() as name:
        _write_model(Path(name, "final.pth"), size)
        coarse = torch.randint(256, (48, 64, 3), dtype=torch.uint8).numpy()
        Image.fromarray(coarse).resize((640, 480)).save(Path(name, "query.jpg"))
        yield Path(name)


def _vectors(count: int) -> np.ndarray:
    return torch.nn.functional.normalize(torch.randn(count, 512)).numpy()


def rows(bench: Bench) -> Rows:
    count, lists, size = (2000, 16, 64) if bench.small else (100_000, 256, 224)
    vectors = _vectors(count)
    with _scene(size) as folder:
        yield from _race(bench, folder, vectors, "Flat", "")
        yield from _race(bench, folder, vectors, f"IVF{lists},SQ8", "nprobe=16")


def _bytes_written() -> int:
    """Return how much this process has handed to write calls, which Linux counts."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["wchar"])


def _bytes_to_add(folder: Path, count: int, factory: str) -> np.ndarray:
    """Return the bytes that each of several updates writes, to add one new photo."""
    gallery, written = Gallery(_write_gallery(folder, _vectors(count), factory), device="cpu"), []
    for number in range(_UPDATES):
        Image.new("RGB", (64, 48), (number, 0, 0)).save(photo := folder / f"new{number}.png")
        before = _bytes_written()
        gallery.add([photo], ["new product"])
        written.append(_bytes_written() - before)
    return np.array(written)


def updates(bench: Bench) -> Rows:
    """A large gallery's bytes, against a small one's as the peer."""
    small, large = (100, 2000) if bench.small else (1000, 100_000)
    with _scene(64) as folder:
        for factory in ("Flat", "IVF16,SQ8"):
            ours, peer = (_bytes_to_add(folder, count, factory) for count in (large, small))
            sizes = [f"{written.mean() / 1000:,.0f} kB" for written in (ours, peer)]
            name = f"Gallery.add: one photo to {large:,} in {factory}, against {small:,}"
            most = f"at most {ours.max() / 1000:,.0f} and {peer.max() / 1000:,.0f} kB"
            yield [name, *sizes, f"{ours.mean() / peer.mean():.2f}", "", most]
