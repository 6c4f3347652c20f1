import shutil
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from ensemble_plugins.io.labels.cutting import cut_classes, cut_images, hold_out
from ensemble_plugins.io.labels.samples import Sample, class_names, read_labelled


def test_an_exact_share_does_not_depend_on_order_and_no_class_is_emptied():
    counts = {"one": 1, "two": 2, "many": 30}
    samples = [Sample(Path(f"{c}/{i}"), c) for c, count in counts.items() for i in range(count)]
    kept, held = hold_out(samples, 0.1)
    assert Counter(s.label for s in held) == {"two": 1, "many": 3}
    assert sorted(kept + held) == sorted(samples)
    assert set(hold_out(samples[::-1], 0.1)[1]) == set(held)
    assert hold_out(samples, 0) == cut_images(samples, "test", 0) == (samples, [])


def test_an_image_keeps_its_side_as_others_come_and_as_it_is_renamed(tmp_path, write_classes):
    samples = read_labelled(write_classes(tmp_path, classes=3, images=60))
    held = {sample.path for sample in cut_images(samples, "test", 1 / 3)[1]}
    assert len(held) == pytest.approx(60, abs=15)
    some = samples[::2]
    assert {s.path for s in cut_images(some, "test", 1 / 3)[1]} == held & {s.path for s in some}
    renamed = [s._replace(path=s.path.rename(s.path.with_stem(f"x{s.path.stem}"))) for s in samples]
    again = cut_images(renamed, "test", 1 / 3)[1]
    assert {s.path.with_stem(s.path.stem[1:]) for s in again} == held


def test_copies_of_a_picture_stay_on_one_side(tmp_path, write_classes):
    for path in sorted(write_classes(tmp_path, classes=2, images=20).rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
        Image.open(path).save(path.with_suffix(".jpg"))
    sides = cut_images(read_labelled(tmp_path), "test", 1 / 3)
    kept, held = (Counter((s.label, s.path.stem.split()[0]) for s in side) for side in sides)
    assert {*kept.values()} == {*held.values()} == {3}


def test_a_group_stays_on_one_side_and_every_class_has_both():
    samples = [Sample(Path(str(n)), f"c{n % 20}", group=f"g{n % 40}") for n in range(200)]
    kept, held = cut_images(samples, "val", 0.1)
    assert {s.group for s in kept}.isdisjoint(s.group for s in held)
    assert len(class_names(kept)) == len(class_names(held)) == 20


def test_a_product_keeps_its_side_as_the_catalogue_grows():
    samples = [Sample(Path(str(n)), f"product{n}", group=f"family{n // 2}") for n in range(80)]
    held = set(class_names(cut_classes(samples, "test", 0.5, 4)[1]))
    assert len(held) == pytest.approx(40, abs=14)
    assert all((f"product{n}" in held) == (f"product{n + 1}" in held) for n in range(0, 80, 2))
    older = samples[30:]
    assert set(class_names(cut_classes(older, "test", 0.5, 4)[1])) == held & {*class_names(older)}
