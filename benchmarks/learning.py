"""Check that every architecture learns: train each briefly, and count its correct predictions on held-out images.

python benchmarks/learning.py --data mnist-train --test mnist --out runs/learning [ARCHITECTURE ...]
"""

import tempfile
from pathlib import Path

from benchmark_utils import make_parser

import advtransfer as at
from advtransfer.models.small.architectures import list_architectures

TEST_IMAGE_COUNT = 300
TRAINING_SETTINGS = {
    "limit": 1024,
    "size": 16,
    "epochs": 1,
    "batch_size": 16,
    "optimizer": "adam",
    "learning_rate": 0.001,
}


def main():
    parser = make_parser(__doc__)
    parser.add_argument("architectures", nargs="*", default=list(list_architectures()))
    for option in ("--data", "--test", "--out"):
        parser.add_argument(option, required=True)
    options = parser.parse_args()

    for architecture in options.architectures:
        model_directory = Path(options.out, architecture)
        at.train(architecture, options.data, model_directory, **TRAINING_SETTINGS)
        # The summary of any study has the clean accuracy, and `noise` costs no passes.
        card = str(model_directory / "model.yaml")
        study = at.Study(images=options.test, limit=TEST_IMAGE_COUNT, surrogate=card, attack="noise", check=False)
        with tempfile.TemporaryDirectory() as run_directory:
            row = at.run_study(study, run_directory).iloc[0]
        print(f"{architecture}: {row['correct']} of {row['images']} correct", flush=True)


if __name__ == "__main__":
    main()
