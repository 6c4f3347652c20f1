import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from ensemble_plugins.io import images

COLOUR = (204, 51, 102)


@pytest.mark.parametrize(
    ("mode", "name"), [("RGB", "a.WEBP"), ("CMYK", "a.jpg"), ("RGBA", "a.png"), ("P", "a.gif")]
)
def test_every_mode_gives_the_colour_a_person_sees(tmp_path, mode, name):
    Image.new("RGB", (8, 8), COLOUR).convert(mode).save(tmp_path / name, quality=100)
    assert images.read_image(tmp_path / name).getpixel((4, 4)) == pytest.approx(COLOUR, abs=3)


@pytest.mark.parametrize(
    ("stored", "seen"),
    [
        (Image.new("L", (2, 2), 100), 100),
        (Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)), 100),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), 255),
    ],
)
def test_grey_and_transparent_images(tmp_path, stored, seen):
    stored.save(tmp_path / "a.png")
    assert images.read_image(tmp_path / "a.png").getpixel((0, 0)) == (seen,) * 3


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    assert images.read_image(tmp_path / "a.jpg").size == (20, 40)
    assert images.image_size(tmp_path / "a.jpg") == (20, 40)


def test_a_truncated_image_is_named(tmp_path):
    path = tmp_path / "cut.jpg"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(ValueError, match=r"cut\.jpg"):
        images.read_image(path)


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 10000 9000 255 ")
    with pytest.raises(ValueError, match="80,000,000 pixels"):
        images.read_image(tmp_path / "a.pgm")


def test_hidden_and_stray_files_are_left_out(tmp_path):
    for name in ("é b.JPG", "._a.jpg", "notes.txt", ".cache/c.png", "__MACOSX/d.png", "sub/e.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [path.name for path in images.list_images(tmp_path)] == ["e.png", "é b.JPG"]


PATTERN = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


@pytest.mark.parametrize(
    "values",
    [
        PATTERN.astype(np.float32) / 255,
        PATTERN.astype(np.float32),
        PATTERN.astype(np.int32),
        PATTERN.astype(np.int32) * 257,
        PATTERN.astype(np.uint16) * 257,
    ],
)
def test_a_deep_tiff_gives_its_greys(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert (np.asarray(images.read_image(tmp_path / "a.tif"))[..., 0] == PATTERN).all()


@pytest.mark.parametrize("name", ["a.png", "a.pgm", "a.tif"])
def test_a_dark_16_bit_image_stays_dark(tmp_path, name):
    Image.fromarray(np.full((2, 2), 200, np.uint16)).save(tmp_path / name)
    assert images.read_image(tmp_path / name).getpixel((0, 0)) == (1, 1, 1)


@pytest.mark.parametrize("values", [(-1, 1), (0, np.nan), (0, 1e6), (0, 3.7)])
def test_a_float_image_of_no_known_range_is_named(tmp_path, values):
    Image.fromarray(np.array([values], np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif \(its values run from"):
        images.read_image(tmp_path / "a.tif")


def test_a_preview_shows_a_deep_image_over_its_own_range(tmp_path):
    Image.fromarray(np.array([[-20.5, 36.6]] * 2, np.float32)).save(tmp_path / "a.tif")
    assert images.read_preview(tmp_path / "a.tif", 2).convert("L").getextrema() == (0, 255)
    Image.fromarray(np.array([[0, np.nan]], np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif \(some of its values are not finite"):
        images.read_preview(tmp_path / "a.tif", 2)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {}),
        ("a.tif", {"compression": "tiff_lzw"}),
        ("a.png", {}),
        ("a.avif", {"quality": 100}),
    ],
)
def test_every_format_turns_as_pillow_turns_a_picture(tmp_path, name, options, orientation):
    stored = Image.fromarray(PATTERN)
    stored.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    stored.save(tmp_path / name, exif=stored.getexif(), **options)
    (path,) = images.list_images(tmp_path)
    seen = np.asarray(images.read_image(path))[..., 0]
    np.testing.assert_allclose(seen.astype(int), np.asarray(upright), atol=3)
    assert images.image_size(path) == upright.size


@pytest.mark.parametrize(
    ("exif", "size"),
    [
        (  # orientation 6, and XResolution as text
            b"II*\0\x08\0\0\0\x02\0"
            + struct.pack("<HHII", 0x0112, 3, 1, 6)
            + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
            + bytes(4),
            (20, 40),
        ),
        (b"not a TIFF header", (40, 20)),
    ],
)
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_bad_exif_does_not_stop_a_sound_photo(tmp_path, name, exif, size):
    Image.new("RGB", (40, 20)).save(tmp_path / name, exif=b"Exif\0\0" + exif)
    assert images.read_image(tmp_path / name).size == images.image_size(tmp_path / name) == size


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["avif", "bmp", "gif", "jpg", "png", "ppm", "tif", "webp"])
def test_any_damage_gives_a_picture_or_the_name_of_the_file(tmp_path, suffix):
    path, random = tmp_path / f"a.{suffix}", np.random.default_rng(0)
    Image.fromarray(PATTERN).convert("RGB").save(path)
    sound, refusals = np.fromfile(path, np.uint8), []
    for _ in range(40):
        damaged = sound.copy()
        damaged[random.integers(len(sound), size=3)] = random.integers(256, size=3)
        damaged.tofile(path)
        try:
            assert images.read_image(path).mode == "RGB"
        except ValueError as error:
            refusals.append(str(error))
    assert refusals
    assert all(str(path) in message for message in refusals)


def test_a_sliver_that_would_fill_the_memory_is_named(tmp_path):
    Image.new("L", (1, 60_000)).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"a\.png .*1 x 60000"):
        images.read_image(tmp_path / "a.png")


def test_links_lead_to_each_file_once(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/b.png").touch()
    (tmp_path / "a.png").symlink_to("real/b.png")
    (tmp_path / "alias").symlink_to("real")
    (tmp_path / "real/loop").symlink_to("..")
    assert images.list_images(tmp_path) == [tmp_path / "real/b.png"]
