import io
import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

import fedpoint as fp
from fedpoint.data import files, splits


def write_images(root, parts=("",), count=5):
    """Cats are red and dogs are blue. Green numbers the image."""
    for part in parts:
        for name, (red, blue) in {"cat": (200, 0), "dog": (0, 200)}.items():
            (root / part / name).mkdir(parents=True)
            for number in range(count):
                Image.new("RGB", (6, 4), (red, number, blue)).save(root / part / name / f"{number}.png")
    return root


def pixels(data, part="train"):
    return (getattr(data, part)[0] * data.std + data.mean).round()


def assert_same(first, second):
    torch.testing.assert_close(first[:2], second[:2], rtol=0, atol=0)
    assert first.classes == second.classes


@pytest.fixture
def folder(tmp_path):
    return write_images(tmp_path / "pets", ("train", "test"))


def test_folders_give_classes_parts_and_channels_first(folder):
    data = fp.datasets.images(folder)
    assert data.classes == ["cat", "dog"]
    assert data.train[0].shape == data.test[0].shape == (10, 3, 4, 6)
    assert data.train[1].tolist() == [0] * 5 + [1] * 5
    assert data.mean.ravel().tolist() == [100, 2, 100]
    assert pixels(data)[6, :, 0, 0].tolist() == [0, 1, 200]


def test_without_a_test_folder_the_seed_holds_out_a_fifth_of_each_class(tmp_path):
    folder = write_images(tmp_path, count=20)
    first, other = fp.datasets.load(folder), fp.datasets.load(folder, seed=1)
    assert first.test[1].bincount().tolist() == [4, 4] and len(first.train[1]) == 32
    assert_same(first, fp.datasets.load(folder))
    assert not torch.equal(pixels(first, "test"), pixels(other, "test"))


@pytest.mark.parametrize("parts", [("Training", "Testing"), ("train", "val"), ("train", "test", "valid")])
def test_other_names_of_the_parts(folder, tmp_path, parts):
    assert_same(fp.datasets.images(write_images(tmp_path / "other", parts)), fp.datasets.images(folder))


@pytest.mark.parametrize("kind", ["tar", "gztar", "xztar", "zip"])
def test_archives_with_stray_files_read_like_the_clean_folder(folder, tmp_path, kind):
    clean = fp.datasets.images(folder)
    strays = [".DS_Store", "train/cat/._0.png", "train/Thumbs.db", "README.txt", "../__MACOSX/pets/a/0.png"]
    for stray in [*strays, "train/.ipynb_checkpoints/0.png"]:
        (folder / stray).parent.mkdir(parents=True, exist_ok=True)
        (folder / stray).write_text("stray")
    (folder / "train/cat/0.png").rename(folder / "train/cat/0.PNG")
    (folder / "train/dog/4.png").unlink()
    (folder / "train/dog/4.png").hardlink_to(folder / "test/dog/4.png")
    assert_same(fp.datasets.load(folder), clean)
    packed = tmp_path / "packed"
    shutil.move(tmp_path / "__MACOSX", packed / "__MACOSX")
    shutil.move(folder, packed / "pets")
    assert_same(fp.datasets.load(shutil.make_archive(str(packed), kind, packed)), clean)


def test_a_link_back_to_the_top_adds_nothing(folder):
    clean = fp.datasets.images(folder)
    (folder / "train/cat/loop").symlink_to(folder)
    assert_same(fp.datasets.images(folder), clean)


def test_every_mode_reads_as_a_viewer_shows_it(folder):
    Image.new("L", (6, 4), 70).save(folder / "train/cat/0.png")
    Image.new("RGBA", (6, 4), (9, 9, 9, 0)).save(folder / "train/cat/1.png")
    Image.new("RGB", (6, 4), (0, 255, 0)).convert("P").save(folder / "train/cat/2.png")
    Image.new("I;16", (6, 4), 257 * 30).save(folder / "train/cat/3.png")
    expected = [[70] * 3, [255] * 3, [0, 255, 0], [30] * 3]
    assert pixels(fp.datasets.images(folder))[:4, :, 0, 0].tolist() == expected


def test_gray_images_have_one_channel(folder):
    for path in folder.rglob("*.png"):
        Image.open(path).convert("L").save(path)
    assert fp.datasets.images(folder).train[0].shape == (10, 1, 4, 6)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_exif_rotation_is_applied(folder, suffix):
    on_its_side = np.zeros((6, 4, 3), np.uint8)
    on_its_side[:3] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view, which puts the top on the right.
    Image.fromarray(on_its_side).save(folder / f"train/cat/-.{suffix}", exif=exif)
    upright = pixels(fp.datasets.images(folder))[0]
    assert upright[:, :, :3].max() < 50 and upright[:, :, 3:].min() > 200


def test_mixed_sizes_are_refused_unless_resized(folder):
    Image.new("RGB", (9, 9)).save(folder / "train/dog/9.png")
    with pytest.raises(fp.InputError, match=r"train/dog/9.png is 9 x 9 pixels, but .* is 6 x 4.*size="):
        fp.datasets.images(folder)
    assert fp.datasets.images(folder, size=5).train[0].shape == (11, 3, 5, 5)


@pytest.mark.parametrize(
    ("name", "length", "message"),
    [
        ("train/cat/9.png", 0, "train/cat/9.png is damaged"),
        ("train/cat/9.png", 45, "train/cat/9.png is damaged"),
        ("train/cat/9.heic", 0, "one of the formats"),
        ("train/9.png", None, "train/9.png .* has no class"),
        ("extra/cat/9.png", None, "extra/cat/9.png .* has no class"),
        ("test/fox/9.png", None, "class 'fox', but no training images"),
    ],
)
def test_bad_files_are_named(folder, name, length, message):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes((folder / "train/cat/0.png").read_bytes()[:length])
    with pytest.raises(fp.InputError, match=message):
        fp.datasets.images(folder)


@pytest.mark.parametrize("kind", ["tar", "gztar", "xztar", "zip"])
def test_a_cut_archive_is_refused(folder, tmp_path, kind):
    path = tmp_path / shutil.make_archive(str(tmp_path / "cut"), kind, folder)
    whole = path.read_bytes()
    for length in (0, len(whole) // 2, 512 * (len(whole) // 1500)):
        path.write_bytes(whole[:length])
        with pytest.raises(fp.InputError, match=r"damaged|whole tar or zip"):
            fp.datasets.load(path)


def test_a_link_out_of_an_archive_is_not_followed(folder, tmp_path):
    link = tarfile.TarInfo("cat/0.png")
    link.type, link.linkname = tarfile.SYMTYPE, str(folder / "train/cat/0.png")
    with tarfile.open(tmp_path / "links.tar", "w") as archive:
        archive.addfile(link, io.BytesIO())
    with pytest.raises(fp.InputError, match="link to a file outside"):
        fp.datasets.images(tmp_path / "links.tar")


@pytest.mark.parametrize(
    ("module", "limit"), [(files, "MOST_FILES"), (files, "MOST_BYTES"), (splits, "MOST_VALUES")]
)
def test_limits(folder, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 10)
    with pytest.raises(fp.InputError, match="limit"):
        fp.datasets.images(folder)


def test_no_images_or_one_class(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(fp.InputError, match="holds no images"):
        fp.datasets.load(tmp_path / "empty")
    with pytest.raises(fp.InputError, match="two classes or more"):
        fp.datasets.load(folder / "train/cat")
