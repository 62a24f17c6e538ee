"""How a dataset is split: which client and which role each row gets."""

import logging
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context, Decimal

import numpy as np

from fl_experiments.core import randomness
from fl_experiments.core.plan import Groups
from fl_experiments.data.dataset import LEFT_OUT, Dataset, fingerprint
from fl_experiments.data.federation import Federation, training_data_mask
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.magnitude import with_magnitude
from fl_experiments.data.partitions import Auto, Natural, Partition
from fl_experiments.data.repeats import Repeats, first_in_unit, repeats_in
from fl_experiments.data.roles import (
    TRAINING_ROLES,
    Role,
    Splitting,
    deal_held_rows,
    held_out_clients,
    share_of_each,
)
from fl_experiments.data.split_files import FromFile
from fl_experiments.data.windows import require_order_kept
from fl_experiments.errors import InputError

log = logging.getLogger(__name__)

FEWEST_SERVER_ROWS = 10
"""On small data, an algorithm's share is raised to give the server so many rows or groups."""
MOST_RAISED_SHARE = 0.25
"""It is raised no further than this, since the clients need rows too."""


def federate(
    dataset: Dataset,
    partition: Auto | Natural | FromFile | Partition,
    splitting: Splitting,
    seed: int,
    is_protected: bool = False,
) -> Federation:
    """Split a dataset. The label of a test row never affects the role or the client of another row.

    Copies, and the rows of a group, stay together: the draws see only the first of them, and the others follow it.
    If the data `is_protected` by differential privacy, no scaler or vocabulary sees any row.
    """
    if not isinstance(partition, Auto | Natural | FromFile | Partition):
        raise InputError("partition._target_ must be a subclass of fl_experiments.Partition.")
    auto = None
    if isinstance(partition, Auto):
        auto = partition
        partition = auto.choose(dataset)
    if partition.seed is not None:
        seed = partition.seed
    repeats = None
    if not (dataset.is_published or dataset.by_time or splitting.allow_repeats):
        repeats = repeats_in(dataset)
        if repeats.doubt:
            raise InputError(repeats.doubt)

    split = _Split(dataset, splitting, seed, units=repeats.units if repeats else dataset.group)
    split.take_given(partition)
    split.set_aside(Role.TEST, splitting.test_share)
    split.set_aside(Role.SERVER, splitting.server_fraction)
    if isinstance(partition, Partition):
        split.deal_training_rows(partition, auto)
    split.hold_out_clients()
    split.deal_held_out_rows()
    split.set_aside(Role.VAL, splitting.val_fraction)
    split.hide_labels()
    if splitting.server_fraction and not (split.role == Role.SERVER).any():
        raise InputError(
            f"A share of {splitting.server_fraction} gives the server no row, since each client keeps at least one. "
            "Raise data.server_fraction, or replay.fraction if that is set."
        )
    has_server_data = dataset.is_server is not None
    if has_server_data:
        split.drop_server_copies(repeats, clients_are_drawn=isinstance(partition, Partition))
    split.require_held_out_rows()
    if repeats:
        split.require_no_leaks(repeats)

    fitted_on = np.flatnonzero(training_data_mask(split.role, has_server_data))
    if is_protected:
        fitted_on = fitted_on[:0]
    rows, spec = dataset.encode(fitted_on, split.client)
    return Federation(
        rows=rows,
        spec=with_magnitude(spec, rows, fitted_on),
        names=split.names,
        natural=split.names is dataset.client_names,
        client=split.client,
        role=split.role,
        classes=dataset.classes,
        train=split.by_client(Role.TRAIN),
        unlabelled=split.by_client(Role.UNLABELLED),
        val=split.by_client(Role.VAL),
        test=split.by_client(Role.TEST),
        holdout=split.by_client(Role.HOLDOUT),
        fingerprint=f"{dataset.fingerprint}-{fingerprint(split.client, split.role)}",
        test_sets=dataset.test_sets,
        indices=dataset.indices,
        repeats=repeats,
        is_protected=is_protected,
        server_fraction=splitting.server_fraction,
        has_server_data=has_server_data,
        given_roles=frozenset(split.given_roles),
    )


def sufficient_share(wanted: float, dataset: Dataset, splitting: Splitting) -> float:
    """The server's share for an algorithm that asks for `wanted`: that, or more if the data is small.

    It depends on no seed, so a sweep can state one share for all its jobs.
    """
    trains = np.ones(dataset.size, bool) if dataset.classes is None else dataset.classes != LEFT_OUT
    for marks in (dataset.is_val, dataset.is_test):
        if marks is not None:
            trains &= ~marks
    units = dataset.group if dataset.is_published or splitting.allow_repeats else repeats_in(dataset).units
    is_leader, _, _ = _unit_leaders(trains, units)
    count = float(np.count_nonzero(is_leader))
    if dataset.is_test is None:
        count *= 1 - splitting.test_share
    exact = Decimal(f"{FEWEST_SERVER_ROWS / max(count, 1):.9g}")
    enough = Context(2, ROUND_CEILING).plus(exact)  # two significant digits, since a user may have to type it
    return max(wanted, min(float(enough), MOST_RAISED_SHARE))


class _Split:
    """A split in the making. Its methods are the steps of `federate`, and change `client` and `role` in place.

    Attributes:
        units: A number for each row, the same for rows that stay together. None if every row stands alone.
        role: Each row's `Role`.
        client: Each row's client, as a position in `names`, or -1.
        given_roles: The roles that the data or a file of the split gives, and that are therefore not drawn.
        keeps_no_client: The mask of the held-out rows that are not dealt out if they have no client.
    """

    def __init__(self, dataset: Dataset, splitting: Splitting, seed: int, units: np.ndarray | None) -> None:
        self.dataset = dataset
        self.splitting = splitting
        self.seed = seed
        self.units = units
        self.role: np.ndarray = np.full(dataset.size, Role.TRAIN, np.int8)
        self.client: np.ndarray = np.zeros(dataset.size, np.int32)
        self.names: Sequence[str] = dataset.client_names
        self.given_roles: set[Role] = set()
        self.keeps_no_client: np.ndarray = np.zeros(dataset.size, bool)

    def take_given(self, partition: Natural | FromFile | Partition) -> None:
        """Take the roles and clients that the data and any file of the split give."""
        dataset = self.dataset
        if dataset.by_time:
            self.role = dataset.by_time(self.splitting)
            self.given_roles = {Role.VAL, Role.TEST}
            require_order_kept(partition, self.splitting)
        for role, marks, name in ((Role.VAL, dataset.is_val, "val"), (Role.TEST, dataset.is_test, "test")):
            if marks is None:
                continue
            key = f"{name}_fraction"
            if getattr(self.splitting, key) != getattr(Splitting, key):
                raise InputError(f"data.{key} does not apply, because this data brings its own {name} set. Remove it.")
            self.role[marks] = role
            self.given_roles.add(role)
        if dataset.is_server is not None:
            self.role[dataset.is_server] = Role.SERVER

        if isinstance(partition, Natural):
            if dataset.client is None:
                raise InputError(
                    "partition=natural needs data that names its clients. Set data.client, or use partition=iid."
                )
            self.client = dataset.client.astype(np.int32)
            if dataset.unknown_client is not None:
                self.keeps_no_client = dataset.unknown_client
        elif isinstance(partition, FromFile):
            given = partition.read(dataset)
            self.client = given.client
            self.names = given.names
            self.role, roles_in_file = given.merge_roles(self.role, self.splitting)
            self.given_roles |= roles_in_file
            if given.states_roles:
                self.keeps_no_client = given.role >= 0

        if dataset.is_server is not None:
            self.client[dataset.is_server] = -1
        if dataset.classes is not None:
            self.role[dataset.classes == LEFT_OUT] = Role.UNUSED

    def set_aside(self, role: Role, fraction: float) -> None:
        """Give a role to a random share of each client's training units, unless that role is given."""
        if fraction <= 0 or role in self.given_roles:
            return
        is_leader, followers, leaders = _unit_leaders(self.role == Role.TRAIN, self.units)
        drawn = share_of_each(is_leader, self.client, fraction, 1, randomness.key(self.seed, role.name))
        self.role[drawn] = role
        self.role[followers] = self.role[leaders]

    def deal_training_rows(self, partition: Partition, auto: Auto | None) -> None:
        """Let the partition choose each training unit's client. `auto` is the option that chose it, if any."""
        is_leader, followers, leaders = _unit_leaders(self.role == Role.TRAIN, self.units)
        rows = np.flatnonzero(is_leader)
        if auto:
            partition = auto.limit_clients(partition, len(rows))
        self.client = _deal(partition, self.dataset, rows, randomness.generator(self.seed, "partition"))
        self.client[followers] = self.client[leaders]
        self.names = [str(number) for number in range(partition.clients)]

    def hold_out_clients(self) -> None:
        """Apply `data.holdout_clients`."""
        role = self.role
        if Role.HOLDOUT not in self.given_roles:
            rng = randomness.generator(self.seed, "holdout")
            is_held_out = np.isin(self.client, held_out_clients(self.splitting.holdout_clients, self.names, rng))
            if self.dataset.by_time:  # the other clients have trained on the earlier times
                role[is_held_out & (role != Role.TEST)] = Role.UNUSED
            if self.splitting.server_has_holdout:
                is_held_out &= role != Role.SERVER
            role[is_held_out & (role != Role.UNUSED)] = Role.HOLDOUT
        if not (role == Role.TRAIN).any():
            raise InputError("No training rows are left. Lower data.holdout_clients, or give more data.")

    def deal_held_out_rows(self) -> None:
        """Give clients to the test and validation rows that have none, for the scores by client."""
        for role, purpose in ((Role.TEST, "test rows"), (Role.VAL, "validation rows")):
            has_no_client = (self.role == role) & (self.client < 0)
            if count := np.count_nonzero(has_no_client & self.keeps_no_client):
                log.warning(
                    "%d %s belong to no client that trains. They count in the pooled scores only.", count, purpose
                )
            rows = np.flatnonzero(has_no_client & ~self.keeps_no_client)
            rng = randomness.generator(self.seed, purpose)
            deal_held_rows(rows, self.role, self.client, self.dataset.classes, rng)

    def hide_labels(self) -> None:
        """Apply `data.labelled_fraction`."""
        labelled = self.splitting.labelled_fraction or 1
        if labelled != 1 and Role.UNLABELLED not in self.given_roles:
            key = randomness.key(self.seed, Role.UNLABELLED.name)
            drawn = share_of_each(self.role == Role.TRAIN, self.client, 1 - labelled, 0, key)
            self.role[drawn] = Role.UNLABELLED
        if not (self.role == Role.TRAIN).any():
            raise InputError(f"data.labelled_fraction={labelled} leaves no labelled row. Raise it.")

    def drop_server_copies(self, repeats: Repeats | None, clients_are_drawn: bool) -> None:
        """Leave out the rows of `data.server_path` that copy a row which was drawn to be held out, or share its group.

        The draw is not made to avoid them, since the split would then depend on the server's rows.
        """
        drawn_roles = {Role.VAL, Role.TEST}
        if clients_are_drawn:
            drawn_roles.add(Role.HOLDOUT)
        is_held_out = np.isin(self.role, [*(drawn_roles - self.given_roles)])
        is_server = self.role == Role.SERVER
        units = repeats.units_with_server if repeats else self.dataset.group
        if units is not None and (is_copy := is_server & np.isin(units, units[is_held_out])).any():
            log.warning(
                "%d of the server's %d rows are not used: they copy a row that is held out, or share its data.group.",
                is_copy.sum(),
                is_server.sum(),
            )
            self.role[is_copy] = Role.UNUSED
            is_server &= ~is_copy
        if not is_server.any():
            raise InputError("None of the rows in data.server_path is left for the server. Name other rows.")
        if repeats and is_held_out.any():  # rows with few inputs form no units, so the two sets are compared as wholes
            repeats.require_unseen({"held-out": (is_held_out, is_server)}, is_server)

    def require_held_out_rows(self) -> None:
        """Refuse a split that was meant to hold rows out, and holds out none."""
        shares = {Role.VAL: self.splitting.val_fraction, Role.TEST: self.splitting.test_share}
        is_wanted = any(share and role not in self.given_roles for role, share in shares.items())
        has_any = self.dataset.test_sets or np.isin(self.role, (Role.VAL, Role.TEST, Role.HOLDOUT)).any()
        if is_wanted and not has_any:
            raise InputError(
                "No row is left to validate or test on: each client has too few rows, sequences or groups to spare "
                "one. Give more data, or score whole clients with data.holdout_clients=0.2. To forecast long series, "
                "use data=series. To train without any score, set data.val_fraction=0 data.test_fraction=0."
            )

    def require_no_leaks(self, repeats: Repeats) -> None:
        """Refuse copies in the held-out rows that the data, a file or the choice of clients gives.

        Rows that were drawn need no such check, since a draw keeps units together.
        """
        is_training = np.isin(self.role, TRAINING_ROLES)
        is_val = self.role == Role.VAL
        is_test = self.role == Role.TEST
        held = {"held-out clients'": (self.role == Role.HOLDOUT, is_training | is_val)}
        if Role.TEST in self.given_roles:
            held["test"] = is_test, is_training | is_val
        if Role.VAL in self.given_roles:
            held["validation"] = is_val, is_training | is_test
        repeats.require_unseen({kind: (rows, seen) for kind, (rows, seen) in held.items() if rows.any()}, is_training)

    def by_client(self, role: Role) -> Groups:
        """Each client's rows of a role."""
        return Groups.by_client((self.role == role) & (self.client >= 0), self.client, len(self.names))


def _unit_leaders(chosen: np.ndarray, units: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mask of each unit's leader, its first chosen row; the other chosen rows; and the leader of each of those."""
    if units is None:
        return chosen, np.zeros(0, np.int64), np.zeros(0, np.int64)
    first = first_in_unit(units, chosen)
    is_leader = first == np.arange(len(chosen))
    followers = np.flatnonzero(chosen & ~is_leader)
    return is_leader, followers, first[followers]


def _deal(partition: Partition, dataset: Dataset, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The client of each row of the dataset: the partition's choice for `rows`, and -1 for the others."""
    check_limit(partition.clients, "clients", "partition.clients", "Lower it.")
    classes = None if dataset.classes is None else dataset.classes[rows]
    dealt = np.asarray(partition.deal(rows.copy(), classes, rng))
    if dealt.shape != rows.shape or dealt.dtype.kind not in "iu" or ((dealt < 0) | (dealt >= partition.clients)).any():
        raise InputError(
            f"{type(partition).__name__}.deal must return one integer from 0 to {partition.clients - 1} for each of "
            f"its {len(rows):,} rows, but gave {np.array2string(dealt, threshold=8)} of the shape {dealt.shape}."
        )
    client = np.full(dataset.size, -1, np.int32)
    client[rows] = dealt
    return client
