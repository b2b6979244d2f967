"""Synthetic regression tasks for pretraining a small prior-fitted network.

Each sampler returns features [tasks, rows, columns] and targets [tasks, rows].
The first `support` rows of a task are its labelled context; the rest are queries.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

STAGES = 8
TASK_TYPES = 6
EPISODES = 2048
TASK_POOL = 256
PLACES = 48
WIDTH = 64


def uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.rand(shape) * (high - low) + low


def log_uniform(low: float, high: float, *shape: int) -> Tensor:
    return uniform(math.log(low), math.log(high), *shape).exp()


def chance(p: float, *shape: int) -> Tensor:
    return torch.rand(shape) < p


def standardize(x: Tensor, support: int) -> Tensor:
    context = x[:, :support]
    return (x - context.mean(1, keepdim=True)) / context.std(1, keepdim=True).clamp_min(1e-4)


def rows_of(table: Tensor, index: Tensor) -> Tensor:
    """table[b, index[b, r]] for every task b and row r."""
    return table[torch.arange(len(table))[:, None], index]


def random_layer(x: Tensor, width: int) -> Tensor:
    """A random affine map, then one activation per task."""
    tasks, _, inputs = x.shape
    h = x @ torch.randn(tasks, inputs, width) / math.sqrt(inputs)
    h = h * log_uniform(0.5, 3, tasks, 1, 1) + torch.randn(tasks, 1, width) * 0.7
    kind = torch.randint(6, (tasks, 1, 1))
    for k, value in enumerate((h.tanh(), h.relu(), h.sin(), h.abs(), h.sign())):
        h = torch.where(kind == k, value, h)
    return h


def principal_components(x: Tensor, support: int, count: int) -> Tensor:
    """Approximate PCA of the support rows, by orthogonal iteration."""
    x = standardize(x, support)
    context = x[:, :support].double()
    covariance = context.mT @ context / support + 0.05 * torch.eye(x.shape[2])
    basis = torch.randn(len(x), x.shape[2], count).double()
    for _ in range(8):
        basis = covariance @ basis
        lower = torch.linalg.cholesky_ex(basis.mT @ basis).L
        basis = torch.linalg.solve_triangular(lower, basis.mT, upper=False).mT
    return x @ basis.float()


def tables(tasks: int, support: int, queries: int, columns: int) -> tuple[Tensor, Tensor]:
    """Independent rows whose target is a random function of some of the columns."""
    rows = support + queries
    cluster = (torch.rand(tasks, rows) * log_uniform(1, 32, tasks, 1)).long().clamp_max(31)
    x = torch.where(
        chance(0.7, tasks, 1, 1), torch.randn(tasks, rows, columns), uniform(-1.7, 1.7, tasks, rows, columns)
    )
    x = x + rows_of(torch.randn(tasks, 32, columns), cluster) * log_uniform(0.05, 4, tasks, 1, 1)
    x = standardize(x, rows)
    x = torch.where(chance(0.4, tasks, 1, 1), random_layer(x, columns) + 0.1 * x, x)
    x = standardize(x, rows)
    x = torch.where(chance(0.15, tasks, 1, columns), (x * uniform(0.3, 1.2, tasks, 1, columns)).exp(), x)
    x = torch.where(chance(0.15, tasks, 1, columns), (x * log_uniform(0.7, 4, tasks, 1, columns)).round(), x)

    relevance = (torch.randn(tasks, 1, columns) * uniform(0.2, 3, tasks, 1, 1)).exp()
    relevance = relevance / relevance.square().mean(2, keepdim=True).sqrt()
    h = random_layer(standardize(x, rows).clamp(-6, 6) * relevance, 32)
    h = torch.where(chance(0.4, tasks, 1, 1), random_layer(standardize(h, rows), 32), h)
    readout = torch.randn(tasks, 32, 1) * (torch.randn(tasks, 32, 1) * uniform(0, 2, tasks, 1, 1)).exp()
    y = standardize(h @ readout, rows).squeeze(2)
    y = y + torch.randn(tasks, rows) * log_uniform(0.02, 1.5, tasks, 1)
    y = torch.where(chance(0.25, tasks, 1), (y.clamp(-5, 5) * uniform(0.2, 0.8, tasks, 1)).exp(), y)
    return x, torch.where(chance(0.2, tasks, 1), (y * log_uniform(1, 6, tasks, 1)).round(), y)


def episodes(tasks: int, support: int, queries: int, columns: int) -> tuple[Tensor, Tensor]:
    """Steps left in staged episodes. Queries come from episodes outside the support.

    Rows of one episode share its length and its nuisance features, so a network
    trained on these learns not to treat them as independent evidence.
    """
    group = torch.arange(EPISODES) // torch.randint(1, 7, (tasks, 1))
    goals = (torch.rand(tasks, EPISODES) * log_uniform(4, TASK_POOL, tasks, 1)).long()
    goal = rows_of(goals.clamp_max(TASK_POOL - 1), group)
    types = (torch.rand(tasks, TASK_POOL) * torch.randint(1, TASK_TYPES + 1, (tasks, 1))).long()
    kind = rows_of(types.clamp_max(TASK_TYPES - 1), goal)
    goal_traits = torch.randn(tasks, TASK_POOL, 8)

    used = torch.rand(tasks, TASK_TYPES, STAGES) < uniform(0.3, 0.9, tasks, 1, 1)
    used[..., 0] = used[..., -1] = True
    delay = log_uniform(0.1, 4, tasks, 1, 1) * (torch.randn(tasks, 1, STAGES) * uniform(0, 1.5, tasks, 1, 1)).exp()
    hardness = rows_of(goal_traits, goal)[..., :1] * uniform(0, 0.7, tasks, 1, 1)
    luck = torch.randn(tasks, EPISODES, 1) * uniform(0, 0.6, tasks, 1, 1)
    waits = (delay * (hardness + luck).exp()).clamp_max(15) * torch.empty(tasks, EPISODES, STAGES).exponential_()
    durations = (1 + waits.long()) * rows_of(used, kind)
    stage_ends = durations.flatten(1).cumsum(1)
    lengths = durations.sum(2)
    episode_ends = lengths.cumsum(1)

    stride = torch.where(chance(0.75, tasks, 1), 1, torch.randint(1, 5, (tasks, 1)))
    stride = torch.minimum(stride, (episode_ends[:, -1:] // (2 * support)).clamp_min(1))
    in_support = torch.arange(support) * stride
    last = torch.searchsorted(episode_ends, in_support[:, -1:].contiguous(), right=True)
    start = episode_ends.gather(1, (last + 6).clamp_max(EPISODES - 2))
    in_queries = start + (torch.rand(tasks, queries) * (episode_ends[:, -1:] - start - 1)).long()
    position = torch.cat([in_support, in_queries], 1)
    slot = torch.searchsorted(stage_ends, position, right=True).clamp_max(EPISODES * STAGES - 1)
    episode = slot // STAGES
    stage = slot % STAGES
    left = episode_ends.gather(1, episode) - position
    step = lengths.gather(1, episode) - left
    entered = stage_ends.gather(1, slot) - durations.flatten(1).gather(1, slot) == position

    rows = support + queries
    stage_shown = entered | (torch.rand(tasks, rows) < uniform(0.2, 1.6, tasks, 1))
    about_to_end = (stage_ends.gather(1, slot) - position == 1) & (
        torch.rand(tasks, rows) < uniform(-0.3, 1.2, tasks, 1)
    )
    place = (torch.rand(tasks, rows) * log_uniform(2, PLACES, tasks, 1)).long().clamp_max(PLACES - 1)
    parts = (
        rows_of(torch.randn(tasks, STAGES, WIDTH), stage) * stage_shown[..., None],
        rows_of(torch.randn(tasks, STAGES, WIDTH), stage) * entered[..., None],
        rows_of(torch.randn(tasks, STAGES, WIDTH), stage) * about_to_end[..., None] * 0.6,
        rows_of(torch.randn(tasks, TASK_TYPES, WIDTH), kind.gather(1, episode)),
        rows_of(goal_traits @ torch.randn(tasks, 8, WIDTH) / 8**0.5, goal.gather(1, episode)),
        rows_of(torch.randn(tasks, TASK_POOL, WIDTH), goal.gather(1, episode)),
        rows_of(torch.randn(tasks, PLACES, WIDTH), place),
        torch.randn(tasks, rows, WIDTH) * 0.4,
    )
    state = torch.stack([part * log_uniform(0.15, 1.5, tasks, 1, 1) for part in parts]).sum(0)
    state = standardize(state, rows)
    state = state + standardize(random_layer(state, WIDTH), rows) * uniform(0, 0.7, tasks, 1, 1)

    per_round = (last + 1) / log_uniform(1, 20, tasks, 1)
    collected = (torch.minimum(episode, last) / per_round).floor()
    collected[:, support:] += chance(0.7, tasks, 1).float()
    counters = torch.stack([step.float(), collected], 2)
    x = principal_components(state, support, columns)
    appended = torch.cat([x[..., :-2], counters], 2)
    mixed_in = principal_components(torch.cat([state, counters], 2), support, columns)
    x = torch.where(chance(0.8, tasks, 1, 1), appended, torch.where(chance(0.7, tasks, 1, 1), mixed_in, x))
    return x, left.float()


def sample(tasks: int, support: int, queries: int, columns: int) -> tuple[Tensor, Tensor]:
    """An even mix of both kinds, standardized on the support, columns shuffled."""
    kinds = (tables, episodes if columns >= 5 else tables)
    xs, ys = zip(*(kind(tasks // 2, support, queries, columns) for kind in kinds), strict=True)
    order = torch.randperm(tasks)
    x = torch.cat(xs)[order].nan_to_num(0, 0, 0)
    y = torch.cat(ys)[order].nan_to_num(0, 0, 0)
    x = x.gather(2, torch.rand(tasks, 1, columns).argsort(2).expand_as(x))
    varies = x[:, :support].std(1, keepdim=True) > 1e-4
    x = F.hardtanh(standardize(x, support) * varies, -12, 12)
    return x, standardize(y, support).clamp(-7.5, 7.5)
