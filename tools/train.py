"""``ensemble-plugins train``, where OpenMMLab users look for it."""

import sys

from ensemble_plugins.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
