"""Learned tensors that share their first dimension, with Adam's moments kept in step with their rows."""

from collections.abc import Mapping

from torch import Tensor

from ...kernels.training.adam import adam_step

BETAS = (0.8, 0.99)  # a short memory, as a fit has only a few thousand steps


class Table:
    def __init__(self, columns: Mapping[str, Tensor]) -> None:
        self._columns = {name: values.contiguous().requires_grad_() for name, values in columns.items()}
        self._moments = {name: values.new_zeros(2, *values.shape) for name, values in columns.items()}

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, name: str) -> Tensor:
        return self._columns[name]

    def descend(self, name: str, rate: float, rows: Tensor | None, step: int) -> None:
        """Spend a column's gradient, if it has one, on a step of Adam for the [N] bool `rows`."""
        column = self._columns[name]
        if column.grad is not None and column.numel():
            mean, variance = self._moments[name]
            adam_step(column.detach(), column.grad, mean, variance, rows, lr=rate, betas=BETAS, step=step)
        column.grad = None

    def take(self, rows: Tensor) -> None:
        """Keep the rows with these indices, in this order. One that is named twice is copied."""
        self._columns = {
            name: column.detach()[rows].requires_grad_() for name, column in self._columns.items()
        }
        self._moments = {name: moments[:, rows].contiguous() for name, moments in self._moments.items()}

    def state(self, prefix: str) -> dict[str, Tensor]:
        values = {f"{prefix}.{name}": column.detach() for name, column in self._columns.items()}
        return values | {f"{prefix}.{name}.moments": moments for name, moments in self._moments.items()}

    def restore(self, state: Mapping[str, Tensor], prefix: str) -> None:
        for name, column in self._columns.items():
            self._columns[name] = state[f"{prefix}.{name}"].to(column.device, copy=True).requires_grad_()
            self._moments[name] = state[f"{prefix}.{name}.moments"].to(column.device, copy=True)
