"""The model, task, optimizer settings and device that all of a run's requests use."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fl_experiments.core import randomness
from fl_experiments.core.layout import Layout, Model
from fl_experiments.core.plan import Groups, Plan, Work, plan_training
from fl_experiments.data.inputs import zero_inputs
from fl_experiments.data.rows import Rows
from fl_experiments.errors import InputError
from fl_experiments.models.accelerated import forward_settings, training_settings
from fl_experiments.models.adapters import Adapters
from fl_experiments.models.structure import layers_by_use
from fl_experiments.optim.kept import KeptState
from fl_experiments.optim.optimizers import OptimizerRecipe
from fl_experiments.tasks.task import Task


@dataclass(frozen=True)
class Bptt:
    """The config's `bptt` keys, for truncated backpropagation through time."""

    mode: str = "full"
    length: int | None = None


def run_on_zeros(module: nn.Module, task: Task, device: torch.device, dtype: torch.dtype) -> Any:
    """The module's output, in eval mode, for two rows of zeros. It needs no data, so it works on a loaded model too."""
    spec = task.spec
    steps = 4
    shape = (2, steps, *spec.shape) if spec.sequential else (2, *spec.shape)
    batch = {"x": torch.zeros(shape, dtype=torch.long if spec.vocabulary else dtype, device=device)}
    batch |= zero_inputs(spec, 2, device, dtype)
    batch["y"] = torch.zeros(2, dtype=torch.long, device=device)
    module.eval()
    return task.forward(module, batch | {"length": torch.full_like(batch["y"], steps)})


@dataclass(eq=False)
class TrainingContext:
    """The model, task, optimizer settings and device that all of a run's requests use.

    Attributes:
        module: The `nn.Module`. Engines use it as scratch space, so its trainable values mean nothing in between.
        layout: The module's `Layout`: where its tensors lie in the flat vectors, and which are its head and body.
        task: The `Task`. `task.spec` is the data's `Spec`.
        optimizer: The clients' optimizer: its class as `make`, its keys as `settings`, and whether it is `plain_sgd`.
        work: The `Work` of an ordinary fit, which is the config's `local` keys.
        rate_scales: The multiple of the rate for each trainable tensor.
        server_only: The names of the weights that no fit trains and no client sends. See `Traits.merges_adapters`.
        device: Where the weights lie.
        dtype: Their float type.
    """

    module: nn.Module
    task: Task
    optimizer: OptimizerRecipe = field(default_factory=OptimizerRecipe)
    work: Work = field(default_factory=Work)
    rate_scales: Sequence[float] = ()
    decay_scales: Sequence[float] = ()
    bptt: Bptt = field(default_factory=Bptt)
    gradient_statistics: bool = False
    layer_norms: bool = False
    bfloat16: bool = False
    pretrained: bool = False
    seed: int = 0
    layers_as_declared: bool = False  # runs of format 1 chose their head so, and keep it when they resume
    server_only: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self.deterministic = False  # whether training on an accelerator takes deterministic kernels only
        self.layout = Layout(self.module, self._layers)
        self._has_recurrent_layer = any(isinstance(layer, nn.RNNBase) for layer in self.module.modules())
        self.device = self.layout.weights.device
        self.dtype = self.layout.weights.dtype
        ones = [1.0] * len(self.layout.weights.names)
        self.rate_scales = self.rate_scales or ones
        self.decay_scales = self.decay_scales or ones
        if (self.bptt.mode == "full") != (self.bptt.length is None):
            raise InputError("Truncated BPTT needs both bptt.mode (chunked or streaming) and bptt.length. Set both.")
        if self.bptt.length and not self.task.recurrent:
            raise InputError(
                f"bptt.mode={self.bptt.mode} needs sequences and a model with a state, such as lstm or lstm_lm. "
                "Remove the bptt keys."
            )

    @cached_property
    def adapters(self) -> Adapters:
        """The module's LoRA layers. Raises InputError if it has none that train."""
        return Adapters(self.layout)

    def _layers(self) -> list[nn.Module]:
        """The layers that have parameters, with the head last among the linear ones."""
        if self.layers_as_declared:
            return [layer for layer in self.module.modules() if list(layer.parameters(recurse=False))]
        if isinstance(self.module, torch.jit.ScriptModule):
            raise InputError(
                "The algorithm needs the model's layers, and TorchScript hides them. Give the module as it was before "
                "torch.jit.script or torch.jit.trace."
            )
        layers = layers_by_use(self.module, self._run_on_zeros)
        # A narrower layer after the one that gives the logits, such as a learned temperature, is not the head.
        linear = [layer for layer in layers if isinstance(layer, nn.Linear)]
        outputs = self.task.spec.outputs
        fitting = [layer for layer in linear if layer.out_features == outputs]
        if fitting and linear[-1].out_features < outputs:
            layers.remove(fitting[-1])
            layers.append(fitting[-1])
        return layers

    def _run_on_zeros(self) -> Any:
        modes = [(layer, layer.training) for layer in self.module.modules()]
        try:
            return run_on_zeros(self.module, self.task, self.device, self.dtype)
        finally:
            for layer, training in modes:
                layer.training = training

    def head_gives_logits(self) -> bool:
        """Whether the model's output is that of its head, with one logit for each of the data's outputs.

        A softmax after the head does no harm if it gives log-probabilities, since the losses normalise again.
        """
        head = self.layout.head_layer
        if head is None or head.out_features != self.task.spec.outputs:
            return False
        planted: list[Tensor] = []

        def plant_known_values(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            planted.append(torch.linspace(-3, 3, output.numel()).to(output).view_as(output))
            return planted[-1]

        with torch.no_grad(), head.register_forward_hook(plant_known_values):
            output = self._run_on_zeros()
        if not isinstance(output, Tensor) or len(planted) != 1 or output.shape != planted[0].shape:
            return False
        return torch.allclose(output.log_softmax(1), planted[0].log_softmax(1), atol=1e-4)

    def fresh_models(self, first: Model, count: int) -> Model:
        """Several initial models that differ from each other, keyed by the run's seed.

        Args:
            first: The first of them. In the others, each layer has called its `reset_parameters` again. If the run
                starts from pretrained weights, only the head has.
            count: How many.

        Returns:
            A `Model` whose vectors have a leading axis of this length.
        """
        layers: Sequence[Any] = [self.layout.head_layer] if self.pretrained else self.layout.layers
        models = [first]
        for number in range(1, count):
            self.layout.write(first)
            randomness.seed_torch(randomness.key(self.seed, "initial weights", number), self.device)
            frozen = {name: tensor.clone() for name, tensor in self.layout.frozen.items()}
            for layer in layers:
                if hasattr(layer, "reset_parameters"):
                    layer.cpu()  # as for the first model, so that the draws are the same on every device
                    layer.reset_parameters()
                    layer.to(self.device)
            self.module.load_state_dict(frozen, strict=False)
            models.append(Model(self.layout.read().weights, first.buffers))
            if torch.equal(models[-1].weights, first.weights):
                raise InputError("Several models need other initial weights each. Give a layer reset_parameters().")
        return Model(torch.stack([model.weights for model in models]), first.buffers.repeat(count, 1))

    def plan(self, rows: Rows, groups: Groups, keys: np.ndarray, work: Work, effort: np.ndarray | None = None) -> Plan:
        """The batches in which clients with these `groups` of rows do this work. See `plan_training`."""
        if self.bptt.mode == "streaming":  # a step is then a chunk, so the samples are counted as they pass
            work = replace(work, max_samples=None)
        return plan_training(groups, keys, work, self.task.units(rows), effort)

    def kept_state(self, variables: Mapping[str, Tensor]) -> KeptState:
        """The layout of a client's optimizer state, for the weights and an objective's variables."""
        of_one_client = [variable[0] for variable in variables.values()]
        return KeptState(self.optimizer, [*self.layout.weights.tensors, *of_one_client])

    def autocast(self) -> AbstractContextManager[Any]:
        """The context for a forward pass, with the precision that the device and the config ask for."""
        if self.device.type == "cpu" and not self.bfloat16:
            return nullcontext()
        return forward_settings(self.device, self.bfloat16, self._has_recurrent_layer)

    def training(self, under_vmap: bool) -> AbstractContextManager[Any]:
        """The context for whole steps, with the kernels that an accelerator may use in them."""
        return nullcontext() if self.device.type == "cpu" else training_settings(self.deterministic, under_vmap)

    def full_precision(self, output: Any) -> Any:
        """A forward pass's output in float32, if the pass was in bfloat16."""
        return tree_map_only(Tensor, lambda part: part.float(), output) if self.bfloat16 else output
