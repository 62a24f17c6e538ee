"""Keyed randomness: a draw depends on its seed, purpose, round and client, and on nothing drawn before it.

The hashes work on whole arrays, so that a block of clients draws at once what each would draw alone.
"""

import hashlib
import math
import random
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.transfer import to_device

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
GOLDEN = 0x9E3779B97F4A7C15
MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def key(*parts: int | str) -> int:
    """A 63-bit number for one purpose, such as `key(seed, "cohort", round)`."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


def repetition(earlier: int) -> tuple[int, ...]:
    """The further parts of a key for a draw that a round has made so many times before. The first draw has none."""
    return (earlier,) if earlier else ()


def generator(*parts: int | str) -> np.random.Generator:
    """A NumPy generator for one purpose, as `key` names it."""
    return np.random.default_rng(key(*parts))


_states_at_first_use: dict[torch.device, Tensor] = {}
"""For each accelerator that has been seeded, the state of its generator just before. No other one is ever touched."""


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed torch's generators of the CPU and of this device, which are behind initialisation and dropout.

    `torch.manual_seed` would seed every GPU of the machine, and is too slow to call for each client.
    """
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        device = torch.device(device.type, device.index or 0)
        if device not in _states_at_first_use:
            _states_at_first_use[device] = backend.get_rng_state(device)
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            backend.manual_seed(seed)


def seed_globals(seed: int, device: torch.device) -> None:
    """Seed torch's, NumPy's and Python's global generators, from which a user's own code may draw."""
    seed_torch(seed, device)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


def seed_generator(generator: Any, seed: int) -> None:
    """Seed one of the `GENERATORS` in place."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState | random.Random):
        generator.seed(seed & 0xFFFFFFFF)


class GlobalGenerators:
    """The state that the global generators of Python, NumPy and torch had when this was made.

    An accelerator counts once it has been seeded, since asking for its state earlier would initialise it.
    """

    def __init__(self) -> None:
        self.python = random.getstate()
        self.numpy = np.random.get_state()
        self.torch = torch.get_rng_state()
        self.devices = {each: torch.get_device_module(each).get_rng_state(each) for each in _states_at_first_use}

    def have_moved(self) -> bool:
        """Whether anything has been drawn from them since."""
        now = GlobalGenerators()
        devices = _states_at_first_use | self.devices
        same_numpy = all(map(np.array_equal, self.numpy, now.numpy))
        same_devices = all(torch.equal(state, now.devices[device]) for device, state in devices.items())
        return not (same_numpy and same_devices and self.python == now.python and torch.equal(self.torch, now.torch))

    def restore(self) -> None:
        """Put them back."""
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)
        for device, state in (_states_at_first_use | self.devices).items():
            torch.get_device_module(device).set_rng_state(state, device)


def mix(keys: np.ndarray | int, numbers: np.ndarray | int) -> np.ndarray:
    """A new uint64 key for each key and number, broadcast together."""
    state = np.atleast_1d(numbers).astype(np.uint64) * np.uint64(GOLDEN) + np.asarray(keys, dtype=np.uint64)
    for shift, factor in MIXING_ROUNDS:
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    return state ^ (state >> np.uint64(31))


def fractions(keys: np.ndarray | int, numbers: np.ndarray | int) -> np.ndarray:
    """One draw from [0, 1) for each key and number."""
    return (mix(keys, numbers) >> np.uint64(11)) * 2.0**-53


def shuffled_within(groups: np.ndarray, positions: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The order that shuffles each run of equal `groups` by that group's key.

    The hash is a bijection of the positions, so no two tie, and the other groups have no say in a group's order.
    """
    state = positions.astype(np.uint32)
    for half in (keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32)):
        state ^= half[groups]
        for factor in (0x85EBCA6B, 0xC2B2AE35):
            state *= np.uint32(factor)
            state ^= state >> np.uint32(15)
    return np.argsort((groups << 32) | state)


def _signed(number: int) -> int:
    """The int64 with the bits of this unsigned number, since torch has no arithmetic on uint64."""
    return number - (1 << 64) if number >> 63 else number


def _hashes(keys: Tensor, purpose: str, count: int) -> Tensor:
    """So many 64-bit hashes of each key and the purpose, along a new last axis."""
    counters = torch.arange(count, device=keys.device) * _signed(GOLDEN)
    state = (keys ^ key(purpose)).unsqueeze(-1) + counters
    for shift, factor in MIXING_ROUNDS:
        state ^= (state >> shift) & ((1 << (64 - shift)) - 1)  # torch shifts the sign in
        state *= _signed(factor)
    return state


def uniform(keys: Tensor, purpose: str, *shape: int) -> Tensor:
    """Float32 draws from [0, 1) of the given shape for each int64 key, made on the keys' device."""
    state = _hashes(keys, purpose, math.prod(shape))
    return (((state >> 40) & 0xFFFFFF).float() * 2.0**-24).reshape(*keys.shape, *shape)


def keeps(keys: Tensor, purpose: str, chance: float, count: int) -> Tensor:
    """For each int64 key, which of `count` values a dropout of this chance keeps. One hash gives four 16-bit draws."""
    return _hashes(keys, purpose, -(-count // 4)).view(torch.int16)[..., :count] >= lowest_kept(chance)


def lowest_kept(chance: float) -> int:
    """The signed 16-bit number below which a draw lies with this chance."""
    return min(round(chance * 2**16), 2**16 - 1) - 2**15


def normal(keys: Tensor, purpose: str, *shape: int) -> Tensor:
    """Standard normal draws, as `uniform` makes them."""
    draws = uniform(keys, purpose, *shape).clamp_(min=2.0**-25)
    try:
        return torch.special.ndtri(draws)
    except NotImplementedError:  # Apple's MPS has no kernel for it, and another formula would give other values
        return to_device(torch.special.ndtri(draws.cpu()), draws.device)
