"""The paper's data sets, from a folder that you name or else from their publishers."""

from jdsim.datasets.corruptions import CORRUPTIONS, cifar10_c, corrupt
from jdsim.datasets.images import Images, cifar10, domainnet, pacs
from jdsim.datasets.sentences import SentencePairs, stsb

__all__ = [
    "CORRUPTIONS",
    "Images",
    "SentencePairs",
    "cifar10",
    "cifar10_c",
    "corrupt",
    "domainnet",
    "pacs",
    "stsb",
]
