"""Explaining a download of weights that failed."""

from collections.abc import Iterator
from contextlib import contextmanager

_FAULTS_OF_THE_CALL = AssertionError, AttributeError, KeyError, TypeError, ValueError


@contextmanager
def explaining_download(what: str, advice: str) -> Iterator[None]:
    """Give one message for whatever the Hub's HTTP client or a weights file's reader raises.

    Their errors share no base class, and the Hub's releases use different clients.
    """
    try:
        yield
    except _FAULTS_OF_THE_CALL:
        raise
    except Exception as error:
        reason = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
        raise ValueError(
            f"cannot {what} ({reason}): check the network and any proxy, delete a damaged "
            f"download from its cache, or {advice}"
        ) from error
