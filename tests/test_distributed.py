from pathlib import Path


def test_two_ranks_give_the_gradients_of_one_process(torchrun):
    assert torchrun(Path(__file__).with_name("two_ranks.py")).stdout.count("equal") == 2
