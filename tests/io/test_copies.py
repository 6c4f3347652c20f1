import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from ensemble_plugins.io.copies import (
    are_copies,
    copy_groups,
    near_copy_groups,
    without_near_copies,
)
from ensemble_plugins.io.signatures import signatures_of


def photo(seed, cells=12):
    coarse = np.random.default_rng(seed).integers(0, 255, (cells, cells, 3), np.uint8)
    return Image.fromarray(coarse).resize((96, 96), Image.Resampling.BICUBIC)


@pytest.fixture
def save(tmp_path):
    def save(image, name):
        image.save(tmp_path / name)
        return tmp_path / name

    return save


def test_copies_and_near_copies_are_told_from_other_photos(save, tmp_path):
    first = save(photo(0), "a.png")
    paths = [
        shutil.copy(first, tmp_path / "a (1).png"),
        save(photo(0).resize((80, 80)), "smaller.jpg"),
        save(photo(0).crop((2, 0, 96, 96)), "burst.png"),
        save(photo(0).point(lambda level: level // 2), "dark.png"),
        *(save(photo(seed), f"{seed}.png") for seed in range(1, 30)),
    ]
    found = are_copies(signatures_of(paths), signatures_of([first]))
    assert np.flatnonzero(found).tolist() == [0, 1]
    assert without_near_copies(paths, [first]) == paths[4:]
    assert without_near_copies(paths, []) == paths
    for near, together in (False, 2), (True, 4):
        groups = copy_groups(signatures_of(paths), near=near).tolist()
        assert groups[:together] == groups[:1] * together
        assert len(set(groups)) == len(paths) - together + 1


@pytest.mark.parametrize(("scene", "count"), [(photo(0), 24), (Image.new("RGB", (96, 96)), 4)])
def test_a_fixed_cameras_pictures_and_blank_ones_are_copies_only_by_their_bytes(save, scene, count):
    paths = []
    for number in range(count):
        (marked := scene.copy()).putpixel((3 * number, 40), (255, 0, 0))
        paths.append(save(marked, f"{number}.png"))
    signatures = signatures_of(paths)
    assert len(set(copy_groups(signatures, near=True).tolist())) == count
    half = count // 2
    assert are_copies(signatures[: half + 1], signatures[half:]).tolist() == [False] * half + [True]
    assert without_near_copies(paths[:half], paths[half:]) == paths[:half]


@pytest.mark.parametrize("turn", Image.Transpose)
def test_a_turned_picture_is_a_copy_within_its_class(save, turn):
    pictures = [photo(seed).resize((150, 101)) for seed in range(4)]
    paths = [save(picture, f"{number}.png") for number, picture in enumerate(pictures)]
    paths.append(save(pictures[0].transpose(turn), "turned.jpg"))
    for labels, is_copy in [("66666", True), ("", True), ("66669", False)]:
        signatures = signatures_of(paths, labels)
        assert are_copies(signatures[:4], signatures[4:]).tolist() == [is_copy, *[False] * 3]
        assert are_copies(signatures[4:], signatures[:4]).tolist() == [is_copy]
        assert len(set(copy_groups(signatures).tolist())) == 5 - is_copy


def test_all_that_augmentation_makes_of_a_picture_is_one_group(save):
    paths = [
        save(turned.point(lambda level, gain=gain: int(level * gain)), f"{seed} {n} {gain}.png")
        for seed in range(3)
        for n, turned in enumerate([photo(seed), *map(photo(seed).transpose, Image.Transpose)])
        for gain in (1, 0.7)
    ]
    groups = copy_groups(signatures_of(paths), near=True).reshape(3, 16)
    assert (groups == groups[:, :1]).all()
    assert len(np.unique(groups)) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.point(lambda level: min(255, level + 10)),
        lambda image: image.point(lambda level: int(0.6 * level)),
        lambda image: image.crop((2, 0, 96, 96)),
        lambda image: image.convert("L").transpose(Image.Transpose.ROTATE_90),
    ],
)
def test_any_number_of_near_copies_of_held_out_images_is_left_out(save, change):
    held_out = [save(photo(seed), f"{seed}.png") for seed in range(20)]
    changed = [save(change(photo(seed)), f"changed {seed}.png") for seed in range(22)]
    assert without_near_copies(changed, held_out) == changed[20:]


def test_a_file_that_changes_is_read_again(save):
    before = signatures_of([save(photo(0), "a.png")])
    assert not are_copies(signatures_of([save(photo(1), "a.png")]), before).any()


@pytest.mark.parametrize("cells", [4, 8, 96])
@pytest.mark.parametrize("curve", [lambda v: 255 * (v / 255) ** 0.6, lambda v: min(255, v + 40)])
def test_a_jpeg_of_a_held_out_image_is_left_out_under_any_light(save, cells, curve):
    held_out = [save(photo(seed, cells), f"{seed}.jpg") for seed in range(20)]
    relit = [save(photo(seed, cells).point(curve), f"relit {seed}.jpg") for seed in range(24)]
    assert without_near_copies(relit, held_out) == relit[20:]


def test_the_turns_of_a_smooth_jpeg_are_one_group(save):
    paths = [
        save(turned, f"{seed} {number}.jpg")
        for seed in range(12)
        for picture in [photo(seed, 4).resize((64, 64))]
        for number, turned in enumerate([picture, *map(picture.transpose, Image.Transpose)])
    ]
    groups = near_copy_groups(paths).reshape(12, 8)
    assert (groups == groups[:, :1]).all()
    assert len(np.unique(groups)) == 12


def test_symmetric_shapes_are_not_taken_for_augmented_data(save):
    digits = load_digits()
    for digit in 0, 1, 8:
        pictures = (15 * digits.images[digits.target == digit]).astype(np.uint8)
        paths = [save(Image.fromarray(each), f"{digit} {n}.png") for n, each in enumerate(pictures)]
        assert (near_copy_groups(paths) == copy_groups(signatures_of(paths), near=True)).all()
