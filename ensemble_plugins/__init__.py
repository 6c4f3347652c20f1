"""The gain of an ensemble at the inference cost of one model.

Import the subpackage for your host: ``classification`` (timm), ``retrieval``
(pytorch-metric-learning) or ``detection`` (mmdet). This module imports none of them.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
