"""The detector's training data: windows cut once from the images, and kept in memory."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import DATASETS
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from ensemble_plugins.core.checks import check_count, check_weight
from ensemble_plugins.detection.acf import shapes
from ensemble_plugins.detection.acf.channels import FACE, WINDOW, ChannelSampler, mirrored
from ensemble_plugins.detection.acf.erasing import erase, noise_windows
from ensemble_plugins.detection.acf.refiner import CROP
from ensemble_plugins.detection.data.dataset import load_image
from ensemble_plugins.io.images import expand_images
from ensemble_plugins.io.progress import track

BACKGROUND_IOU = 0.3
"""A window is background if it overlaps every face by less."""
_CROP_SHIFT = 4  # cells by which a refiner's crop may be off centre


def faces_of(record: dict[str, Any]) -> Tensor:
    """Return a record's ``(n, 5)`` faces: its ``ellipses`` if it has them, or else its boxes."""
    if "ellipses" in record:
        return shapes.from_ellipses(torch.tensor(record["ellipses"]).float())
    boxes = [face["bbox"] for face in record.get("instances", ())]
    return shapes.from_boxes(torch.tensor(boxes).float().view(-1, 4))


def is_background(windows: Tensor, faces: Tensor) -> Tensor:
    overlaps = shapes.overlaps(shapes.to_boxes(windows), shapes.to_boxes(faces))
    return (overlaps < BACKGROUND_IOU).all(1)


def sampler_of(record: dict[str, Any], device: torch.device | str = "cpu") -> ChannelSampler:
    if "img" not in record or "flip" in record or record["img"].shape[:2] != record["ori_shape"]:
        raise ValueError(
            "the pipeline of FaceWindows' source must load the image, and must not resize, crop, "
            "flip or pack it: the windows are scaled, turned and mirrored as they are cut"
        )
    return ChannelSampler(torch.from_numpy(record["img"]).to(device).permute(2, 0, 1))


def _half_mirrored(channels: Tensor) -> tuple[Tensor, Tensor]:
    """Mirror every second sample in place. Also return -1 for those, and 1 for the others."""
    channels[::2] = mirrored(channels[::2])
    return channels, 1 - 2 * (torch.arange(len(channels)) % 2 == 0).float()


@DATASETS.register_module()
class FaceWindows(Dataset):
    """Faces and background as windows of channels. An item is one step's random batch.

    Args:
        source: an mmdet data set of faces, whose pipeline only loads and perhaps recolours or
            covers the image. A record may give ``ellipses``, and each instance its ``yaw``.
        data_root: passed on to ``source``, if given.
        split: the same.
        source_root: takes the place of ``data_root``, to train on other data than the test's.
        backgrounds: a folder of images with no people. Without it, background comes from the
            source's images, away from their faces.
        steps: the length of an epoch.
        faces: the face windows in a step.
        negatives: the background windows in a step.
        crops: the refiner's crops in a step.
        share: of the faces, to train on.
        min_face: faces that are less tall, in pixels, are left out.
        copies: how many jittered windows are cut of each face, for each of ``rolls``.
        blurred: how many more are cut at a quarter of the resolution, like a face out of focus.
        rolls: the angles in degrees by which faces are turned, clockwise.
        random_negatives: how many background windows to start with.
        erasing: the chance that a step fills a tenth to a half of a window's face box with noise.
        leave_out: the paths of images that ``source`` is to skip.
    """

    negatives: Tensor
    is_seeded = False
    """Whether the loader seeds each epoch differently, as ours does."""

    def __init__(
        self,
        source: dict[str, Any],
        data_root: str | None = None,
        split: str | None = None,
        source_root: str | None = None,
        backgrounds: str | None = None,
        steps: int = 500,
        faces: int = 32,
        negatives: int = 96,
        crops: int = 0,
        share: float = 1.0,
        min_face: float = 32,
        copies: int = 4,
        blurred: int = 0,
        rolls: Sequence[float] = (0,),
        random_negatives: int = 10_000,
        erasing: float = 0.0,
        leave_out: Sequence[str] = (),
    ) -> None:
        counts = {"steps": steps, "faces": faces, "negatives": negatives, "copies": copies}
        for name, count in {**counts, "random_negatives": random_negatives}.items():
            check_count(name, count)
        for name, count in {"crops": crops, "blurred": blurred}.items():
            if count:
                check_count(name, count)
        check_weight("min_face", min_face)
        if not isinstance(share, int | float) or not 0 < share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, got {share!r}")
        if not isinstance(erasing, int | float) or not 0 <= erasing <= 1:
            raise ValueError(f"erasing must be from 0 to 1, got {erasing!r}")
        self.source = self.images_only(source, data_root, split, source_root, leave_out)
        self.metainfo = self.source.metainfo
        self.backgrounds = expand_images([Path(backgrounds)]) if backgrounds else []
        self.steps, self.batch = steps, (faces, negatives, crops)
        self.turns = np.radians([*np.repeat(rolls, copies), *np.repeat(rolls, blurred)])
        self.sharp = copies * len(rolls)
        self.random = np.random.default_rng(torch.initial_seed())
        self._cut(self._choose_faces(share, min_face), random_negatives)
        self.erasing, self.noise = erasing, noise_windows() if erasing else None

    @staticmethod
    def images_only(
        source: dict[str, Any],
        data_root: str | None = None,
        split: str | None = None,
        source_root: str | None = None,
        leave_out: Sequence[str] = (),
        **_: Any,
    ) -> Any:
        """Return the data set from which the windows are cut."""
        where = {"data_root": source_root or data_root, "split": split, "leave_out": leave_out}
        return DATASETS.build({**source, **{k: v for k, v in where.items() if v}})

    @property
    def background_count(self) -> int:
        return len(self.backgrounds or self.source)

    def background(self, index: int) -> dict[str, Any]:
        """Return the record of an image from which background may be taken."""
        if self.backgrounds:
            return load_image({"img_path": str(self.backgrounds[index])})
        return self.source[index]

    def add_negatives(self, windows: Tensor) -> None:
        self.negatives = torch.cat([self.negatives, windows.to("cpu", torch.bfloat16)])

    def _choose_faces(self, share: float, min_face: float) -> dict[int, list[int]]:
        """Return the numbers of the faces to train on, by image."""
        usable = []
        for index in range(len(self.source)):
            record = self.source.get_data_info(index)
            for number, height in enumerate((2 * faces_of(record)[:, 3]).tolist()):
                if height >= max(min_face, 1) and not record["instances"][number]["ignore_flag"]:
                    usable.append((index, number))
        if not usable:
            raise ValueError(f"the training data has no face of {min_face} px: lower min_face")
        chosen: dict[int, list[int]] = {}
        for pick in self.random.permutation(len(usable))[: math.ceil(share * len(usable))]:
            chosen.setdefault(usable[pick][0], []).append(usable[pick][1])
        return chosen

    def _cut(self, chosen: dict[int, list[int]], negatives: int) -> None:
        # Ten windows or more from an image, since loading one costs as much as cutting those.
        images = self.random.permutation(self.background_count)[: math.ceil(negatives / 10)]
        each, waiting = math.ceil(negatives / len(images)), set(images.tolist())
        parts, background = [], []
        for index in track(sorted(chosen), "cut faces", len(chosen)):
            record = self.source[index]
            image, faces = sampler_of(record), faces_of(record)
            for number in chosen[index]:
                yaw = record["instances"][number].get("yaw", math.nan)
                face = faces[number].tolist()
                parts.append((*self._windows(image, face, yaw), *self._crops(image, face)))
            if index in waiting and not self.backgrounds:
                waiting.remove(index)
                background.append(self._random_windows(image, faces, each))
        for index in sorted(waiting):
            record = self.background(index)
            background.append(self._random_windows(sampler_of(record), faces_of(record), each))
        self.positives, self.poses, self.crops, self.faces = map(
            torch.cat, zip(*parts, strict=True)
        )
        self.negatives = torch.cat(background)
        if not len(self.negatives):
            raise ValueError("faces fill the training images: set backgrounds to a folder")

    def _windows(self, image: ChannelSampler, face: list[float], yaw: float) -> tuple[Tensor, ...]:
        """Cut a face about as far off as the nearest window of a pyramid can be."""
        x, y, _, half, roll = face
        places, poses = [], []
        for turn in self.turns:
            right, down, zoom, tilt = self.random.uniform(-1, 1, 4)
            cell, angle = 2 * half / FACE * 2 ** (zoom / 7), turn + 0.2 * tilt
            places.append([x + 0.6 * cell * right, y + 0.6 * cell * down, cell, -angle])
            poses.append([yaw, roll + angle])
        sharp = image.cut(places[: self.sharp], WINDOW, WINDOW)
        blurred = image.cut(places[self.sharp :], WINDOW, WINDOW, blur=2)
        return torch.cat([sharp, blurred]).bfloat16(), torch.tensor(poses).float()

    def _crops(self, image: ChannelSampler, face: list[float]) -> tuple[Tensor, ...]:
        """Cut a face for the refiner, with room to shift it, and give it in the crop's units."""
        x, y, half_width, half_height, roll = face
        # Drawn even with no refiner, so that the windows are the same with one and without.
        zoom, tilt = self.random.uniform(-1, 1, 2)
        unit, angle = half_height * 2 ** (0.45 * zoom), 0.2 * tilt
        places = [[x, y, unit / FACE, -angle]] if self.batch[2] else []
        side = CROP + 2 * _CROP_SHIFT
        target = torch.tensor([[0, 0, half_width / unit, half_height / unit, roll + angle]])
        return image.cut(places, side, side).bfloat16(), target[: len(places)].float()

    def _random_windows(self, image: ChannelSampler, faces: Tensor, count: int) -> Tensor:
        x, y, size = torch.from_numpy(self.random.random((3, count))).float()
        shorter = min(image.width, image.height)
        half = min(24, shorter / 2) * max(1, shorter / 96) ** size
        x, y = x * image.width, y * image.height
        windows = torch.stack([x, y, shapes.ASPECT * half, half, 0 * x], 1)
        places = torch.stack([x, y, 2 * half / FACE, 0 * x], 1)[is_background(windows, faces)]
        return image.cut(places.tolist(), WINDOW, WINDOW).bfloat16()

    def _refiner_batch(self, count: int) -> dict[str, Tensor]:
        if not count:
            return {"crops": self.crops, "faces": self.faces}
        picks = torch.randint(len(self.crops), (count,))
        left, top = torch.randint(_CROP_SHIFT + 1, (2, 2, count)).sum(0)  # mostly near the centre
        shifted = self.crops.unfold(2, CROP, 1).unfold(3, CROP, 1)
        crops, side = _half_mirrored(shifted[picks, :, top, left])
        faces = self.faces[picks]
        faces[:, 0], faces[:, 1] = side * (_CROP_SHIFT - left) / FACE, (_CROP_SHIFT - top) / FACE
        faces[:, 4] *= side
        return {"crops": crops, "faces": faces}

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index >= self.steps:
            raise IndexError(index)
        if (worker := get_worker_info()) and not self.is_seeded:
            # mmengine gives a worker the same seed every epoch, which would repeat every batch.
            torch.manual_seed(worker.seed)
            self.is_seeded = True
        faces, negatives, crops = self.batch
        picks = torch.randint(len(self.positives), (faces,))
        background = self.negatives.index_select(
            0, torch.randint(len(self.negatives), (negatives,))
        )
        windows, side = _half_mirrored(
            torch.cat([self.positives.index_select(0, picks), background])
        )
        if self.noise is not None:  # background too, or noise would be a sign of a face
            windows = erase(windows, self.noise, self.erasing)
        poses = torch.cat([self.poses[picks], torch.full((negatives, 2), math.nan)])
        signs = torch.cat([torch.ones(faces), -torch.ones(negatives)])
        labels = {"signs": signs, "poses": poses * side[:, None], **self._refiner_batch(crops)}
        return {"inputs": windows, "data_samples": labels}
