import numpy as np
import pytest
from PIL import Image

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
