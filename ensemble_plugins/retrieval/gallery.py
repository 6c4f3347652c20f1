"""A folder of images as vectors, and as a faiss index that is kept up to date."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch
from filelock import FileLock

from ensemble_plugins.core.checks import check_count
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.io.atomic import require_unused, staged, write_json
from ensemble_plugins.io.images import expand_images, require_folder
from ensemble_plugins.retrieval.search.neighbours import GPU_MAX_DEPTH, has_faiss_gpu
from ensemble_plugins.retrieval.trained import embed_images

FORMAT_VERSION = 1
MANIFEST, _LOCK = "manifest.json", ".lock"
_MODEL, _VECTORS, _INDEX = "model.pth", "vectors.npy", "index.faiss"


@dataclass
class _Manifest:
    """Names the current generation. Replacing this one file is what commits an update."""

    format_version: int
    generation: str
    factory: str
    root: str
    images: dict[str, str]
    """Each image's path below ``root`` and the digest of its bytes, in the order of the rows."""
    files: dict[str, str]
    """The digest of each file of the generation."""

    @classmethod
    def read(cls, index_dir: Path) -> "_Manifest":
        path = index_dir / MANIFEST
        if not path.is_file():
            raise FileNotFoundError(f"no index in {index_dir}: make one with `index`")
        try:
            content = json.loads(path.read_bytes())
            version = content["format_version"]
            if version == FORMAT_VERSION:
                uuid.UUID(content["generation"])
                return cls(**content)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(f"{path} is damaged: run `index` into a new folder") from None
        raise ValueError(
            f"{path} has format version {version!r} and this release reads version "
            f"{FORMAT_VERSION}: upgrade ensemble-plugins"
        )

    def file(self, index_dir: Path, name: str) -> Path:
        path = index_dir / self.generation / name
        if not path.is_file() or _digest(path) != self.files.get(name):
            raise ValueError(f"{path} is missing or damaged: run `index` into a new folder")
        return path


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _images_below(folder: Path) -> dict[str, Path]:
    require_folder(folder)
    return {path.relative_to(folder).as_posix(): path for path in expand_images([folder])}


def embed_folder(checkpoint: Path, image_dir: Path, out: Path, device: str) -> dict[str, int]:
    """Write the arrays ``vectors`` and ``paths`` into one ``.npz`` file."""
    require_unused(out)
    images = _images_below(image_dir)
    vectors = embed_images(Checkpoint.read(checkpoint), list(images.values()), device)
    with staged(out) as scratch, scratch.open("wb") as file:
        np.savez(file, vectors=vectors, paths=list(images), format_version=FORMAT_VERSION)
    return {"images": len(vectors), "dimensions": vectors.shape[1]}


def _build_index(vectors: np.ndarray, factory: str) -> Any:
    try:
        index = faiss.index_factory(vectors.shape[1], factory, faiss.METRIC_INNER_PRODUCT)
        index.train(vectors)
        if isinstance(index, faiss.IndexIDMap | faiss.IndexIDMap2):
            index.add_with_ids(vectors, np.arange(len(vectors)))
        else:
            index.add(vectors)
    except RuntimeError as error:
        raise ValueError(
            f"faiss cannot build {factory!r} from {len(vectors):,} vectors "
            f"({str(error).rpartition(': ')[2].strip()}): correct --factory, or use Flat"
        ) from None
    return index


def _is_generation(path: Path) -> bool:
    return len(path.name) == 32 and set(path.name) <= set("0123456789abcdef") and path.is_dir()


def _previous(index_dir: Path) -> _Manifest | None:
    if (index_dir / MANIFEST).exists():
        return _Manifest.read(index_dir)
    for path in index_dir.iterdir():  # an interrupted first run leaves only files of ours
        if not (_is_generation(path) or path.name.startswith(".")):
            raise FileExistsError(f"{index_dir} holds other files than an index: name a new folder")
    return None


def update_index(
    checkpoint: Path, image_dir: Path, index_dir: Path, factory: str | None, device: str
) -> dict[str, Any]:
    """Make ``index_dir`` the index of ``image_dir``, embedding only bytes it has not seen."""
    trained, images = Checkpoint.read(checkpoint), _images_below(image_dir)
    digests = {name: _digest(path) for name, path in images.items()}
    index_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(index_dir / _LOCK):
        old, known = _previous(index_dir), {}
        if old and old.files.get(_MODEL) == _digest(checkpoint):
            stored = np.load(old.file(index_dir, _VECTORS), allow_pickle=False)
            known = dict(zip(old.images.values(), stored, strict=True))
        new = [name for name, digest in digests.items() if digest not in known]
        if new:
            embedded = embed_images(trained, [images[name] for name in new], device)
            known |= dict(zip((digests[name] for name in new), embedded, strict=True))
        vectors = np.stack([known[digest] for digest in digests.values()])
        factory = factory or (old.factory if old else "Flat")
        index = _build_index(vectors, factory)

        generation = uuid.uuid4().hex
        with staged(index_dir / generation) as scratch:
            scratch.mkdir()
            shutil.copyfile(checkpoint, scratch / _MODEL)
            np.save(scratch / _VECTORS, vectors)
            faiss.serialize_index(index).tofile(scratch / _INDEX)
            files = {path.name: _digest(path) for path in sorted(scratch.iterdir())}
        root = str(image_dir.resolve())
        manifest = _Manifest(FORMAT_VERSION, generation, factory, root, digests, files)
        write_json(index_dir / MANIFEST, asdict(manifest))
        for path in index_dir.iterdir():
            if _is_generation(path) and path.name != generation:
                shutil.rmtree(path)
    removed = len(old.images.keys() - digests.keys()) if old else 0
    return {"images": len(digests), "embedded": len(new), "removed": removed, "factory": factory}


def search_index(
    index_dir: Path, paths: Sequence[Path], k: int, params: str, device: str
) -> Iterator[dict[str, Any]]:
    """Yield each image's at most ``k`` nearest gallery images, with their cosines."""
    check_count("-k", k)
    manifest = _Manifest.read(index_dir)
    trained = Checkpoint.read(manifest.file(index_dir, _MODEL))
    vectors = np.load(manifest.file(index_dir, _VECTORS), mmap_mode="r", allow_pickle=False)
    index = faiss.deserialize_index(np.fromfile(manifest.file(index_dir, _INDEX), np.uint8))
    try:
        faiss.ParameterSpace().set_index_parameters(index, params)
    except RuntimeError:
        raise ValueError(
            f"--params {params!r} does not apply to a {manifest.factory} index: "
            "use nprobe=N for IVF, or efSearch=N for HNSW"
        ) from None
    if has_faiss_gpu(target := torch.device(device)) and k <= GPU_MAX_DEPTH:
        with suppress(RuntimeError):  # HNSW and a few others have no GPU form
            index = faiss.index_cpu_to_gpus_list(index, gpus=[target.index or 0])
    names, queries = list(manifest.images), embed_images(trained, paths, device)
    found = index.search(queries, min(k, len(names)))[1]
    for path, query, rows in zip(paths, queries, found, strict=True):
        rows = rows[rows >= 0]  # faiss pads with -1
        scores = (vectors[rows] @ query).tolist()  # a compressed index only estimates them
        neighbours = [
            {"path": str(Path(manifest.root, names[row])), "score": score}
            for score, row in sorted(zip(scores, rows, strict=True), key=lambda hit: -hit[0])
        ]
        yield {"path": str(path), "neighbours": neighbours}
