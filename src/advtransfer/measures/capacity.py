"""A surrogate's errors on the clean images, to relate its capacity to its attack success rate."""

import pandas as pd

from advtransfer.core.errors import InputError
from advtransfer.core.parts import register_part
from advtransfer.engine.victim import VictimRunner
from advtransfer.evaluation.predictions import compute_predictions
from advtransfer.measures.measure import Measure, MeasureInput, MeasureSetup
from advtransfer.measures.model_arguments import join_model_names


@register_part("capacity")
class Capacity(Measure):
    """Attack success rate against each surrogate's parameter count and clean error rate."""

    def check_setup(self, spec: str, setup: MeasureSetup) -> None:
        if not setup.can_measure_error:
            raise InputError(
                f"{spec} measures each surrogate's error rate. It needs labels, surrogates that have all the labels' "
                "classes, and no --only-correct."
            )

    def estimate_passes(self, attack_passes: int) -> int:
        return 1

    def compute(self, inputs: MeasureInput) -> pd.DataFrame:
        runner = VictimRunner(inputs.surrogate, inputs.images.shape[1:], inputs.device)
        labels = inputs.labels[join_model_names(inputs.surrogate)]
        is_misclassified = compute_predictions(runner(inputs.images)) != labels
        return pd.DataFrame({"image": range(len(labels)), "wrong": is_misclassified.numpy()})
