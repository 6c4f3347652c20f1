import pytest
import torch

from ensemble_plugins.app.jobs.retrieval.dataset import RetrievalImages


def test_a_catalogue_with_one_photo_of_each_product_trains(tiny, tmp_path, write_classes):
    data = write_classes(tmp_path / "catalogue", classes=12, images=1)
    with pytest.warns(UserWarning, match="queries are augmented views"):
        metrics = tiny(job="retrieval", data=data, options={"train_dataloader.sampler.images": 50})
    assert (metrics["queries"], metrics["queries_without_match"]) == (4 * 6, 0)
    assert metrics["recall@1"] > 2 / 6


def test_views_differ_from_one_another_and_not_between_readings(tmp_path, write_classes):
    data = str(write_classes(tmp_path / "catalogue", classes=3, images=1))
    first, second = (
        torch.stack([*images.unaugmented(range(len(images)))])
        for images in (RetrievalImages(data, "all", size=16) for _ in range(2))
    )
    assert first.equal(second)
    assert len(first.unique(dim=0)) == len(first) == 3 * 20


def test_a_few_classes_with_one_photo_get_no_views(tmp_path, write_classes):
    data = write_classes(tmp_path / "catalogue", classes=3, images=2)
    (data / "class0/0.png").unlink()
    assert len(RetrievalImages(str(data), "all", size=16)) == 5
