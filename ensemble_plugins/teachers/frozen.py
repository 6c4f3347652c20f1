"""Several frozen networks, which run on each batch or are fitted to a data set once."""

import os
import time
from collections.abc import Mapping, Sequence, Sized
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ensemble_plugins.core.checks import MAX_MEMBERS, check_count
from ensemble_plugins.core.objectives import as_rows
from ensemble_plugins.core.sizes import Size, check_size
from ensemble_plugins.teachers.committee import WIDTH, Committee, Examples, fit_committee
from ensemble_plugins.teachers.loading import LARGEST_SIDE, Source, load_teacher
from ensemble_plugins.teachers.passing import Passed, pass_images

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_MOST_OWN_LOGITS = 2**26  # images times classes


def _dataset(data: Any) -> Any:
    if not isinstance(data, DataLoader):
        return data
    chosen, whole = getattr(data.sampler, "indices", data.sampler), cast(Sized, data.dataset)
    if isinstance(chosen, Sequence | Tensor | np.ndarray) and len(chosen) < len(whole):
        raise ValueError("teachers read a loader's whole data set: use a Subset, and not a sampler")
    return whole


def _examples(passed: Passed, seen: Tensor | None) -> Examples:
    if any(label is None for label in passed.labels):
        raise ValueError("train and val need a label for each image: give the others as unlabelled")
    if ((labels := torch.tensor(passed.labels)) < 0).any():
        raise ValueError("train and val have a label below 0: give such images as unlabelled")
    return Examples(passed.vectors, labels.long(), seen)


class Teachers(nn.Module):
    """Frozen networks of any architecture, for knowledge distillation.

    Calling it on a batch of images returns a list with each teacher's vectors, ``(batch, width)``.
    After ``fit`` the list has one entry, that of their committee, or none if no teacher helps.
    The networks follow the images' device. They are not children of this module, so they stay out
    of every state dict, optimiser and EMA copy.

    Args:
        teachers: timm names, which may start with ``hf-hub:`` or ``local-dir:``, checkpoints,
            folders of an export or of timm's ``save_for_hf``, or modules. Modules are copied.
        normalisation: the ``mean`` and ``std`` of the images that it will be given, such as the
            student's ``pretrained_cfg``. The default is that of ``fit``'s student, or ImageNet's.
        size: the largest input size, in pixels, for a teacher that is given by its timm name.

    Attributes:
        weights: each teacher's share. After ``fit``, all are 0 if none beats the student.
        accuracies: after ``fit``, the held-out accuracy of each teacher, of the frozen student,
            and of the committee. It is None for one that trained on the images that could tell.
    """

    def __init__(
        self,
        teachers: Source | Sequence[Source],
        normalisation: Mapping[str, Any] | None = None,
        size: Size = LARGEST_SIDE,
    ) -> None:
        super().__init__()
        one = isinstance(teachers, str | os.PathLike) or not isinstance(teachers, Sequence)
        sources: Any = [teachers] if one else teachers
        check_count("the number of teachers", len(sources), MAX_MEMBERS)
        check_size("the teachers' size", size)
        self.teachers = [load_teacher(source, size) for source in sources]
        self.normalisation = IMAGENET if normalisation is None else normalisation
        self.weights = [1 / len(sources)] * len(sources)
        self.accuracies: list[float | None] = []
        self.committee: Committee | None = None
        self.seconds = 0.0
        self._stored: list[Tensor] = []

    def __deepcopy__(self, memo: dict[int, object]) -> "Teachers":
        return self

    @property
    def widths(self) -> list[int]:
        """The width of each entry that a call returns."""
        if self.committee:
            return [WIDTH] * any(self.weights)
        return [teacher.width for teacher in self.teachers]

    def fit(
        self,
        train: Any,
        *,
        student: Source | None = None,
        val: Any = None,
        unlabelled: Any = None,
        seen: Mapping[str, Tensor] | None = None,
        weigh: bool = True,
        device: torch.device | str | None = None,
    ) -> Self:
        """Pass each image through the teachers once, weigh them, and return these ``Teachers``.

        The vectors are kept for ``Indexed``'s sample ids, and cached on disk by their content.
        Under DDP every rank must call this, with the whole data sets.

        Args:
            train: a data set or loader of normalised images and labels, without augmentation.
            student: the model as it starts. A teacher counts only if it beats these features.
            val: held-out images on which to weigh the teachers. They may be of other classes,
                if they have a ``classes`` list or other labels. Without them, each training image
                is scored by a fit that left it out.
            unlabelled: a data set of images that the teachers will label.
            seen: under ``"train"`` and ``"val"``, which images each teacher and then the student
                trained on, ``(teachers + 1, images)``. By default, a file or a classifier with as
                many classes is taken to have trained on all of ``train``.
            weigh: with False, all the teachers count equally.
            device: where they run. The default is the student's device, or else the CPU.
        """
        frozen = [] if student is None else [load_teacher(student)]
        if frozen and self.normalisation is IMAGENET and "mean" in frozen[0].normalisation:
            self.normalisation = frozen[0].normalisation
        place = torch.device(device or (frozen[0].device if frozen else "cpu"))
        names = getattr(_dataset(train), "classes", None)
        count = sum(len(_dataset(each)) for each in (train, unlabelled) if each is not None)
        if _dataset(val) is _dataset(train):
            raise ValueError("val is the training data set: give other images, or none")
        # A model may have more outputs than the data has classes. One from a file gets new ones.
        outputs = getattr(student, "num_classes", 0)
        fits = outputs <= len(names or ()) and count * len(names or ()) <= _MOST_OWN_LOGITS
        has_head = [fits and bool(names) and each.classes == names for each in self.teachers]
        readers = [*zip(self.teachers, has_head, strict=True)]

        def read(data: Any, *, judged: bool = True) -> Passed:
            students = [(each, False) for each in frozen if judged]
            passed = pass_images(readers + students, data, self.normalisation, place)
            self.seconds += passed.seconds
            if judged and not frozen:  # a student that can only guess
                passed.vectors.append(torch.zeros(len(passed.labels), 1))
            return passed

        trained, held, other = _examples(read(train), (seen or {}).get("train")), None, None
        labels = trained.labels
        classes = labels.shape[1] if labels.ndim > 1 else int(labels.max()) + 1
        classes = max(classes, len(names or ()), outputs)
        if seen is None:
            doubted = torch.tensor([*(each.may_know(classes) for each in self.teachers), False])
            trained = trained._replace(seen=doubted[:, None].expand(-1, len(labels)))
        is_alike = getattr(_dataset(val), "classes", names) == names or names is None
        if val is not None and (is_alike or (trained.seen is not None and trained.seen.any())):
            held = _examples(read(val), (seen or {}).get("val"))
            if not is_alike or (labels.ndim == 1 and not torch.isin(held.labels, labels).any()):
                held, other = None, held
            else:
                classes = max(classes, int(held.labels.max()) + 1)
        stored = [trained.vectors[:-1]]
        if count > len(labels):
            stored.append(read(unlabelled, judged=False).vectors)
        started = time.monotonic()
        with torch.autocast("cpu", enabled=False):
            self._stored = [*map(torch.cat, zip(*stored, strict=True))]
            self.committee = fit_committee(trained, held, classes, has_head, weigh, other)
        self.weights, self.accuracies = self.committee.shares.tolist(), self.committee.accuracies
        self.seconds += time.monotonic() - started
        return self

    def _vectors(self, images: Tensor, sample_ids: Tensor | None) -> list[Tensor]:
        """Return each teacher's own vectors, and bring the committee to their device."""
        if self.committee and self.committee.weights.device != images.device:
            self.committee = self.committee.to(images.device)
        if self.committee and sample_ids is not None:
            self._stored = [each.to(sample_ids.device) for each in self._stored]
            try:
                return [v[sample_ids].to(images.device, non_blocking=True) for v in self._stored]
            except IndexError:
                raise ValueError(
                    f"the teachers were fitted on {len(self._stored[0]):,} images, and a sample id "
                    "is beyond those: give Indexed the same data sets"
                ) from None
        heads = self.committee.heads if self.committee else [None] * len(self.teachers)
        return [
            each.vectors(
                each.adapt(images, self.normalisation), with_logits=bool(head and head.own)
            )
            for each, head in zip(self.teachers, heads, strict=True)
        ]

    @torch.no_grad()
    def forward(self, images: Tensor, sample_ids: Tensor | None = None) -> list[Tensor]:
        """Once fitted, the teachers run only for a batch that comes without its ``sample_ids``."""
        if not self.committee:
            return self._vectors(images, None)
        return self.targets(images, None, sample_ids)[0] if any(self.weights) else []

    @torch.no_grad()
    def targets(
        self, images: Tensor, labels: Tensor | None, sample_ids: Tensor | None = None
    ) -> tuple[list[Tensor], Any]:
        """Return fitted teachers' vectors, and the labels as rows of class probabilities.

        Where the label is -1, the probabilities are the committee's.
        """
        vectors, committee = self._vectors(images, sample_ids), self.committee
        if committee is None:
            raise ValueError("only fitted teachers can label images: call fit first")
        with torch.autocast(images.device.type, enabled=False):
            if labels is not None:
                guesses, labels = committee.probabilities(vectors), labels.to(images.device)
                is_blank = labels.view(len(labels), -1) < 0
                labels = torch.where(is_blank, guesses, as_rows(labels, guesses.shape[1]))
            return [committee.targets(vectors)], labels

    def outputs(self, images: Tensor) -> list[Tensor]:
        """Return what each network itself returns, such as a classifier's logits."""
        return [each.outputs(each.adapt(images, self.normalisation)) for each in self.teachers]
