"""The pages that ``train``, ``test`` and ``compare`` write."""
