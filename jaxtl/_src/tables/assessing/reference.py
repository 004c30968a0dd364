"""The bounded samples that an adapted fit keeps, to check later rows against."""

import itertools
from typing import Any, Self

import numpy as np

from jaxtl._src.base.results import Result, static_field
from jaxtl._src.tables.fitting.evidence import some_rows
from jaxtl._src.tables.fitting.preparing import Prepared
from jaxtl._src.tables.fitting.problem import Problem
from jaxtl._src.tables.reading.columns import Column
from jaxtl._src.tables.reading.data_rows import left_out
from jaxtl._src.tables.reading.encoder import ColumnCode, Pair, TableEncoder, encoder_of
from jaxtl._src.tables.reading.inputs import LEVELS, Inputs
from jaxtl._src.tables.reading.outcomes import Outcome

_ROWS, _FEWEST_ROWS, _CELLS = 2048, 256, 2**20


class KeptRows(Result, tag="jaxtl/kept-rows"):
    """Raw rows, with a level as its place in the code; and their weights and groups, if any."""

    values: np.ndarray
    weights: np.ndarray | None
    groups: np.ndarray | None

    @classmethod
    def of(cls, inputs: Inputs, pairs: list[Pair], side: int, rows: np.ndarray) -> Self:
        """Keeps some rows of one domain."""
        weights, groups = inputs.weights[side], inputs.groups[side]
        return cls(
            values=np.array([pair.values[side][rows] for pair in pairs]),
            weights=None if weights is None else weights[rows],
            groups=None if groups is None else np.asarray(groups)[rows],
        )

    def columns(self, codes: tuple[ColumnCode, ...]) -> list[Column]:
        """Gives the columns as they were read."""
        return [
            Column(None, values)
            if np.isnan(values).all()
            else Column("categories" if code.levels else code.kind, values, code.levels + code.rare)
            for code, values in zip(codes, self.values, strict=True)
        ]


class Reference(Result, tag="jaxtl/reference"):
    """What later rows are checked against.

    Attributes:
        target: Rows of the target, for the shift.
        labelled: The rows that the risk came from, for the metrics.
        y: Their labels, as columns.
        predicted: Their held-out predictions.
        time: The column that moves on, if one does.
        ids: The columns that number the rows.
        whose: In words, which rows those are.
    """

    target: KeptRows
    labelled: KeptRows
    y: np.ndarray
    predicted: np.ndarray
    time: str | None = static_field()
    ids: tuple[str, ...] = static_field()
    whose: str = static_field()

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        pairs: list[Pair],
        problem: Problem,
        predicted: np.ndarray,
        by_labels: bool,
        prepared: Prepared,
    ) -> Self:
        """``pairs`` are the columns that the models took, and ``predicted`` is held out."""
        count = int(np.clip(_CELLS // len(pairs), _FEWEST_ROWS, _ROWS))
        weights = problem.labels if by_labels else problem.scored(predicted).weights
        rows = some_rows(weights, count)
        own = np.flatnonzero(problem.known)[rows - len(inputs.y[0])] if by_labels else rows
        target = np.ones(len(inputs.y[1])) if inputs.weights[1] is None else inputs.weights[1]
        return cls(
            target=KeptRows.of(inputs, pairs, 1, some_rows(target, count)),
            labelled=KeptRows.of(inputs, pairs, int(by_labels), own),
            y=problem.rows.y[rows],
            predicted=predicted[rows],
            time=prepared.moving[-1] if prepared.moving else None,
            ids=prepared.ids,
            whose="labelled target" if by_labels else "held-out source",
        )

    def inputs(
        self, fitted: TableEncoder, outcome: Outcome, new: list[Column], y: Any, rows: np.ndarray
    ) -> tuple[Inputs, Inputs]:
        """With new rows as the target: the labelled rows as the source; and the earlier target.

        ``rows`` says which of the user's rows those are.
        """
        codes, count = fitted._codes, len(new[0].values)
        labels = np.full((count, self.y.shape[1]), np.nan) if y is None else outcome.read(y, rows)
        new = [v.as_levels() if code.levels else v for code, v in zip(codes, new, strict=True)]
        tables = [kept.columns(codes) for kept in (self.labelled, self.target)]
        parts = {
            code.name: dict(zip(("the source", "the target", "x"), own, strict=True))
            for code, *own in zip(codes, *tables, new, strict=True)
        }
        encoder, (*tables, new) = encoder_of(parts, fitted._named, LEVELS)
        # These tables may share rows, so only the fit's own counts say which levels are common.
        encoder = encoder._replace(_codes=tuple(map(_as_common_as, encoder._codes, codes)))
        known, earlier = int(np.sum(~np.isnan(labels[:, 0]))), self.target.values.shape[1]
        counts = (
            f"The target here is the new rows: {count:,}, with {known:,} labelled. The shift is "
            f"from {earlier:,} of the fit's target rows, and the source is {len(self.y):,} of its "
            f"{self.whose} rows."
        )

        def against(kept: KeptRows, columns: list[Column], y: np.ndarray) -> Inputs:
            return Inputs(
                encoder=encoder,
                outcome=outcome,
                pairs=[*map(Pair, encoder._codes, columns, new)],
                y=(y, labels),
                weights=(kept.weights, None),
                groups=(kept.groups, None),
                kept=(np.ones(len(y), bool), rows),
                counts=counts,
                notes=left_out("x", rows),
                label_name="y",
                ids=self.ids,
            )

        unknown = np.full((earlier, self.y.shape[1]), np.nan)
        return against(self.labelled, tables[0], self.y), against(self.target, tables[1], unknown)


def _as_common_as(code: ColumnCode, fitted: ColumnCode) -> ColumnCode:
    common = set((fitted.levels + fitted.rare)[: fitted.num_common])
    first = itertools.takewhile(common.__contains__, code.levels + code.rare)
    return code._replace(num_common=len([*first]))
