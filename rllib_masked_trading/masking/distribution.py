"""The masked distribution over any action space: a product of categoricals and Gaussians.

A chain of dependent choices is one categorical over its combinations, whose log-probabilities are
the sums of its links'. Its entropy and KL are then exact, with no sampling of the earlier choice.
"""

import torch
from torch import Tensor
from torch.distributions import Categorical, Normal, kl_divergence

from rllib_masked_trading.masking import categorical
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.parts import Choices

LOG_DEVIATION_LIMIT = 20.0  # RLlib's own, for a Box by itself


def masked_parameters(layout: ActionLayout, outputs: Tensor, mask: Tensor) -> Tensor:
    """`[..., parameter_size]`, from a network's `[..., output_size]` and a flat boolean mask.

    What is illegal has a logit of -inf, so stored parameters carry their step's mask.
    """
    flags, pieces = iter(mask.split(layout.mask_sizes, -1)), []
    for part, piece in zip(layout.parts, outputs.split(layout.output_sizes, -1), strict=True):
        if isinstance(part, Choices):
            logits, legal = (
                each.unflatten(-1, (part.repeats, -1)) for each in (piece, next(flags))
            )
            if len(part.sizes) == 1:
                piece = categorical.mask_logits(logits, legal).flatten(-2)
            else:
                piece = _chain(part, logits, legal).flatten(-2)
        pieces.append(piece)
    return torch.cat(pieces, -1)


class MaskedDistribution:
    """Actions are float32 `[..., columns]`, and all else is `[...]`."""

    def __init__(self, layout: ActionLayout, parameters: Tensor) -> None:
        self._parts = layout.parts
        self._each: list[Categorical | Normal] = []
        pieces = parameters.split(layout.parameter_sizes, -1)
        for part, piece in zip(layout.parts, pieces, strict=True):
            if isinstance(part, Choices):
                logits = piece.unflatten(-1, (part.repeats, part.cells))
                self._each.append(Categorical(logits=logits, validate_args=False))
            else:
                mean, log_deviation = piece.chunk(2, -1)
                deviation = log_deviation.clamp(-LOG_DEVIATION_LIMIT, LOG_DEVIATION_LIMIT).exp()
                self._each.append(Normal(mean, deviation, validate_args=False))
        # The parts in the order of their columns.
        self._order = sorted(range(len(pieces)), key=lambda i: isinstance(self._each[i], Normal))

    @torch.no_grad()
    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        columns = []
        for part, own in zip(self._parts, self._each, strict=True):
            if isinstance(part, Choices):
                rows = own.probs.reshape(-1, part.cells)  # type: ignore[union-attr]
                cell = torch.multinomial(rows, 1, True, generator=generator).view(own.batch_shape)
                columns.append(_indices(part, cell))
            else:
                columns.append(torch.normal(own.mean, own.stddev, generator=generator))
        return self._joined(columns)

    @torch.no_grad()
    def greedy(self) -> Tensor:
        """Each link of a chain takes its likeliest choice in turn, and a Box takes its mean."""
        columns = []
        for part, own in zip(self._parts, self._each, strict=True):
            if not isinstance(part, Choices):
                columns.append(own.mean)
                continue
            log_p, chosen = own.logits, []  # type: ignore[union-attr]
            for size in part.sizes:
                table = log_p.unflatten(-1, (size, -1))
                chosen.append(table.logsumexp(-1).argmax(-1))
                log_p = table.take_along_dim(chosen[-1][..., None, None], -2).squeeze(-2)
            columns.append(torch.stack(chosen, -1).flatten(-2))
        return self._joined(columns)

    def log_prob(self, actions: Tensor) -> Tensor:
        """-inf for an illegal action."""
        terms, start = {}, 0
        for i in self._order:
            part = self._parts[i]
            stop = start + (
                part.repeats * len(part.sizes) if isinstance(part, Choices) else part.size
            )
            taken = actions[..., start:stop]
            taken = _cell(part, taken.long()) if isinstance(part, Choices) else taken
            terms[i], start = self._each[i].log_prob(taken), stop
        return _total([terms[i] for i in sorted(terms)])

    def entropy(self) -> Tensor:
        return _total(
            [
                categorical.entropy(categorical.legal_part(own.logits, _legal(own)), own.probs)
                if isinstance(own, Categorical)
                else own.entropy()
                for own in self._each
            ]
        )

    def kl(self, other: "MaskedDistribution") -> Tensor:
        """KL(self ‖ other). Their masks may differ on rows that the caller ignores."""
        return _total(
            [
                categorical.kl(p.probs, p.logits, q.logits, _legal(p) & _legal(q))
                if isinstance(p, Categorical) and isinstance(q, Categorical)
                else kl_divergence(p, q)
                for p, q in zip(self._each, other._each, strict=True)
            ]
        )

    def _joined(self, columns: list[Tensor]) -> Tensor:
        return torch.cat([columns[i].float() for i in self._order], -1)


def _chain(part: Choices, logits: Tensor, legal: Tensor) -> Tensor:
    """The log-probability of each combination. A choice is legal if some legal one follows it."""
    log_p = logits.new_zeros(*logits.shape[:-1], 1)
    for size, table in zip(part.sizes, logits.split(part.tables, -1), strict=True):
        leads_on = legal.unflatten(-1, (log_p.shape[-1], size, -1)).any(-1)
        given_earlier = categorical.log_probabilities(table.unflatten(-1, (-1, size)), leads_on)
        log_p = (log_p.unsqueeze(-1) + given_earlier).flatten(-2)
    return log_p


def _indices(part: Choices, cell: Tensor) -> Tensor:
    """The columns `[..., repeats × links]` of the combinations `[..., repeats]`."""
    strides = (part.cells // table for table in part.tables)
    links = [cell // stride % size for stride, size in zip(strides, part.sizes, strict=True)]
    return torch.stack(links, -1).flatten(-2)


def _cell(part: Choices, indices: Tensor) -> Tensor:
    cell, *later = indices.unflatten(-1, (part.repeats, -1)).unbind(-1)
    for size, index in zip(part.sizes[1:], later, strict=True):
        cell = cell * size + index
    return cell


def _legal(own: Categorical) -> Tensor:
    return ~own.logits.isneginf()


def _total(terms: list[Tensor]) -> Tensor:
    first, *others = (term.sum(-1) for term in terms)
    return sum(others, first)
