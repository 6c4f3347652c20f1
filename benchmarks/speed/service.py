"""A warm ``Gallery.search``, against the bare model and faiss call."""

import tempfile
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import torch
from PIL import Image
from timing import Bench, Rows, row

from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.config.loading import load_config
from ensemble_plugins.engine.data.images import image_transform
from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.retrieval import Gallery
from ensemble_plugins.retrieval.runner.checkpoints import load_model
from ensemble_plugins.retrieval.runner.model import TimmEmbedder
from ensemble_plugins.retrieval.search import store
from ensemble_plugins.retrieval.search.index import build_index

_K = 5


def _write_model(path: Path, size: int) -> None:
    """Write the default recipe's network. Random weights take the same time as trained ones."""
    config = load_config("retrieval/bier_resnet18")
    config.model.update(pretrained=False, num_classes=2, image_size=size)
    model = TimmEmbedder(**{key: value for key, value in config.model.items() if key != "type"})
    torch.save({"meta": {"cfg": config.pretty_text}, "state_dict": model.state_dict()}, path)


def _write_gallery(folder: Path, model: Path, vectors: np.ndarray, index: np.ndarray) -> None:
    names = [f"product{number // 10}/{number}.jpg" for number in range(len(vectors))]
    manifest = store.Manifest(
        factory="",
        root=str(folder),
        images={name: name for name in names},
        labels={name: name.partition("/")[0] for name in names},
        files={store.MODEL: file_digest(model)},
    )
    with store.updating(folder):
        store.commit(folder, None, manifest, model, vectors, index)


@torch.no_grad()
def _race(bench: Bench, folder: Path, vectors: np.ndarray, factory: str, params: str) -> Rows:
    """The peer's index is on the CPU, so on a GPU only the models compare."""
    serialised = build_index(vectors, factory)
    _write_gallery(folder / factory, folder / "final.pth", vectors, serialised)
    gallery = Gallery(folder / factory, device=bench.device, params=params)
    index = faiss.deserialize_index(serialised)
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
        found = {int(Path(hit["path"]).stem) for hit in gallery.search(query, _K)[0]["neighbours"]}
        note = "the same neighbours" if found == set(peer()[0]) else "other neighbours"
        yield row(f"Gallery.search: {name}, {len(vectors):,} in {factory}", ours, theirs, note=note)


def rows(bench: Bench) -> Rows:
    count, lists, size = (2000, 16, 64) if bench.small else (100_000, 256, 224)
    vectors = torch.nn.functional.normalize(torch.randn(count, 512)).numpy()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_model(folder / "final.pth", size)
        coarse = torch.randint(256, (48, 64, 3), dtype=torch.uint8).numpy()
        Image.fromarray(coarse).resize((640, 480)).save(folder / "query.jpg")
        yield from _race(bench, folder, vectors, "Flat", "")
        yield from _race(bench, folder, vectors, f"IVF{lists},SQ8", "nprobe=16")
