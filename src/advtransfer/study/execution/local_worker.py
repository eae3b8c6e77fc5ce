"""The `Worker` that runs models in the current process."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from advtransfer.attacks import Attack, Linf, Square
from advtransfer.attacks.methods.search import compute_class_margins
from advtransfer.core.errors import InputError
from advtransfer.core.label_space import Indices
from advtransfer.core.png import Pixels, Shape, compute_digest, get_image_shape
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.tensors import convert_to_float, convert_to_uint8
from advtransfer.defenses import Defense
from advtransfer.engine.batching import compute_image_batch_size
from advtransfer.engine.devices import describe_device, estimate_seconds_per_pass, reset_torch_modes, select_device
from advtransfer.engine.gradients import GradientEngine
from advtransfer.engine.tracing.model_state import fork_all_rngs, preserve_state
from advtransfer.engine.tracing.profiling import use_eval_mode
from advtransfer.engine.victim import VictimRunner
from advtransfer.evaluation.predictions import compute_predictions, compute_top5, compute_victim_logits
from advtransfer.measures import MeasureInput
from advtransfer.models.model import Model
from advtransfer.storage.manifest import ModelRecord
from advtransfer.study.execution.worker import (
    AttackRequest,
    HardwareInfo,
    MeasureRequest,
    ModelInfo,
    ModelNames,
    SurrogateInfo,
    VictimRequest,
    Worker,
)

# The number of logits per image in a model's signature, and of projections in its gradient signature.
_SIGNATURE_LENGTH = 16
# Replaces an infinite margin, as of a unanimous vote or an abstention, so that margins can be averaged.
_MAX_MARGIN = 1e9


class LocalWorker(Worker):
    def __init__(self, models: Mapping[str, Model], device_name: str | None = None) -> None:
        self.progress_callback: Callable[[float], object] = lambda pass_count: None
        self._models = models
        self._device_name = device_name
        self._victim_runners: dict[tuple[ModelNames, Shape], VictimRunner] = {}
        self._engines: dict[tuple[ModelNames, Shape, str], GradientEngine] = {}

    @cached_property
    def device(self) -> torch.device:
        return select_device(self._device_name)

    def describe_hardware(self, shape: Shape) -> HardwareInfo:
        return HardwareInfo(describe_device(self.device), compute_image_batch_size(shape[1] * shape[2], self.device))

    def describe_model(self, name: str, shape: Shape) -> ModelInfo:
        model, runner = self._models[name], self._get_victim_runner((name,), shape)
        logits = compute_victim_logits(runner, None, _make_signature_images(shape), [])
        logits = logits[:, :_SIGNATURE_LENGTH].nan_to_num(0, 0, 0)
        (profile,), (running_model,) = runner.profiles, runner.models
        record = ModelRecord(
            weights=model.compute_digest(),
            preprocessing=compute_digest(model.traits.model_dump_json(exclude_defaults=True).encode()),
            signature=(logits - logits.mean(1, keepdim=True)).flatten().tolist(),
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            classes=runner.class_count,
            source=model.source,
            output_format=running_model.output_format,
            logits_key=running_model.logits_key,
            is_random=profile.is_random,
            changes_buffers=profile.changes_buffers,
            batch_size_range=running_model.batch_size_range,
        )
        return ModelInfo(record, estimate_seconds_per_pass(profile.flops, profile.activation_count, self.device))

    def compute_gradient_signature(self, name: str, shape: Shape) -> list[float]:
        (model,) = self._get_victim_runner((name,), shape).models
        weight = model.get_first_weight()
        with reset_torch_modes(self.device), use_eval_mode(model), fork_all_rngs("signature"), preserve_state(model):
            images = _make_signature_images(shape).requires_grad_()
            logits = model(images.to("cpu" if weight is None else weight.device))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*deterministic")  # signatures are compared with a tolerance
                (gradient,) = torch.autograd.grad((logits[:, 0] - logits[:, -1]).sum(), images)
        signs = np.random.RandomState(0).choice([-1, 1], gradient.numel())
        signed_gradient = gradient.nan_to_num(0, 0, 0).flatten().numpy() * signs
        return [float(segment.sum()) for segment in np.array_split(signed_gradient, _SIGNATURE_LENGTH)]

    def predict_classes(self, names: ModelNames, pixels: Pixels, traits: Mapping[str, Any] | None = None) -> Indices:
        shape = get_image_shape(pixels)
        if traits:
            runner = VictimRunner([self._models[name].replace_traits(**traits) for name in names], shape, self.device)
        else:
            runner = self._get_victim_runner(names, shape)
        return compute_predictions(compute_victim_logits(runner, None, convert_to_float(pixels), [])).numpy()

    def check_gradient(self, names: ModelNames, precision: str, pixels: Pixels) -> SurrogateInfo:
        return self._run_probe_attack(Attack(threat=Linf(), steps=1), names, precision, pixels)

    def check_scores(self, names: ModelNames, precision: str, pixels: Pixels) -> SurrogateInfo:
        return self._run_probe_attack(Attack(method=Square(), steps=1), names, precision, pixels)

    def check_surrogates(self, attack: Attack, names: ModelNames, shape: Shape) -> None:
        engine = self.get_engine(names, shape, attack.engine_precision)
        try:
            attack.check_surrogates(engine)
        except InputError as error:
            raise InputError(f"{attack.name}: {error}") from None

    def run_attack(self, request: AttackRequest) -> tuple[Pixels, pd.DataFrame]:
        engine = self.get_engine(request.model_names, get_image_shape(request.clean), request.attack.engine_precision)
        engine.progress_callback = self.progress_callback
        start_time = time.perf_counter()
        images, classes = convert_to_float(request.clean), torch.tensor(request.attack_classes)
        query_victim = partial(self._query_victim, request.victim) if request.victim else None
        result = request.attack.run_on_engine(engine, images, classes, request.targeted, request.rng, query_victim)
        seconds_per_image = (time.perf_counter() - start_time) / len(images)
        if engine.precision != request.precision:
            raise InputError(
                f"{'+'.join(request.model_names)} runs in {engine.precision} on this worker, but the example set was "
                f"planned in {request.precision}. Set --precision, so that all workers agree."
            )
        columns = {
            "passes": result.passes.numpy(),
            "queries": result.queries.numpy(),
            "seconds": seconds_per_image,
            "flag": result.flags,
            # It differs from the planned variant after a fallback, or on other hardware.
            "variant": ",".join(engine.variants.values()),
        }
        if request.victim:
            columns["extensions"] = result.extensions.numpy()
        return convert_to_uint8(result.images), pd.DataFrame(columns)

    def score_images(self, name: str, defense: Defense | None, pixels: Pixels, ids: Sequence[str]) -> pd.DataFrame:
        runner = self._get_victim_runner((name,), get_image_shape(pixels))
        logits = compute_victim_logits(runner, defense, convert_to_float(pixels), ids)
        columns = {
            "prediction": compute_predictions(logits).numpy(),
            "confidence": logits.softmax(1).amax(1).numpy().astype(np.float64),
            "top5": compute_top5(logits),
        }
        return pd.DataFrame(columns)

    def compute_margins(self, victim: VictimRequest, pixels: Pixels, classes: Indices, draw_count: int) -> np.ndarray:
        runner, images = self._get_victim_runner((victim.name,), get_image_shape(pixels)), convert_to_float(pixels)
        margins = []
        for draw_index in range(draw_count):
            ids = [f"{image_id}\0draw {draw_index}" for image_id in victim.image_ids]
            logits = compute_victim_logits(runner, victim.defense, images, ids, seeds_each_image=False)
            margins.append(compute_class_margins(logits, torch.tensor(classes), targeted=False))
        return torch.stack(margins, 1).double().clamp(-_MAX_MARGIN, _MAX_MARGIN).numpy()

    def compute_measure(self, request: MeasureRequest) -> pd.DataFrame:
        measure_input = MeasureInput(
            surrogate=[self._models[name] for name in request.surrogate_names],
            victims=[self._models[name] for name in request.victim_names],
            images=convert_to_float(request.clean),
            labels={name: torch.tensor(labels) for name, labels in request.labels.items()},
            ids=request.image_ids,
            seed=request.seed,
            device=self.device,
            attack=request.attack,
            adversarial=convert_to_float(request.adversarial),
        )
        return request.measure.compute(measure_input)

    def get_engine(self, names: ModelNames, shape: Shape, precision: str) -> GradientEngine:
        """Return the engine of the surrogates `names`, which is created once."""
        key = names, shape, precision
        if key not in self._engines:
            self._engines[key] = GradientEngine([self._models[name] for name in names], shape, precision, self.device)
        return self._engines[key]

    def _run_probe_attack(self, attack: Attack, names: ModelNames, precision: str, pixels: Pixels) -> SurrogateInfo:
        engine = self.get_engine(names, get_image_shape(pixels), precision)
        labels = torch.zeros(len(pixels), dtype=torch.int64)
        rng = RandomStreams.from_image_ids(0, range(len(pixels)))
        attack.run_on_engine(engine, convert_to_float(pixels), labels, False, rng).raise_if_all_failed(names)
        return SurrogateInfo(engine.precision, engine.variants)

    def _query_victim(self, victim: VictimRequest, images: Tensor, image_indices: Tensor) -> Tensor:
        """Return the logits in the surrogate's class order. A random victim repeats its draws for the same images."""
        runner = self._get_victim_runner((victim.name,), (images.shape[1], images.shape[2], images.shape[3]))
        ids = [f"{victim.image_ids[index]}\0query" for index in image_indices.tolist()]
        # Defenses run on the CPU.
        images = images.detach().cpu() if victim.defense else images.detach()
        logits = compute_victim_logits(runner, victim.defense, images, ids, seeds_each_image=False)
        return logits[:, victim.class_index_map.argsort()]

    def _get_victim_runner(self, names: ModelNames, shape: Shape) -> VictimRunner:
        key = names, shape
        if key not in self._victim_runners:
            self._victim_runners[key] = VictimRunner([self._models[name] for name in names], shape, self.device)
        return self._victim_runners[key]


def _make_signature_images(shape: Shape) -> torch.Tensor:
    """Return two fixed (C, H, W) patterns. Run directories store logits on them, so they must never change."""
    return torch.arange(2 * torch.Size(shape).numel()).view(2, *shape).square() // 997 % 251 / 250
