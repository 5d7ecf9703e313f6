"""The canary's way into torch training: every gradient of the model's parameters is replaced."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import numpy as np

from fedsemi.apps.protocol import Model


class Gradients:
    """Parameters are recognised by their values, which are at first those of the model that the client received."""

    def __init__(self, received: Model, gradients: Model) -> None:
        """A tensor that `gradients` lacks has a gradient of zero."""
        self._unmatched = {name: values for name, values in received.items() if values.dtype.kind == "f"}
        self.received, self._gradients = dict(self._unmatched), gradients
        self._seen: dict[int, Any] = {}
        self.entered: set[str] = set()
        self.steps = 0

    @contextmanager
    def replaced(self, cut: bool = False) -> Iterator[None]:
        """With `cut`, each pass over a DataLoader ends after one batch."""
        with ExitStack() as self._undo:
            if torch := sys.modules.get("torch"):
                for name in ("backward", "grad"):
                    self._patch(torch.autograd, name, self._watching)
                if cut:
                    loader = torch.utils.data.DataLoader
                    self._patch(loader, "__iter__", lambda iterate: lambda one: islice(iterate(one), 1))
            yield

    def _patch(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, wrap(getattr(owner, name)))

    def _watching(self, differentiate: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any, **options: Any) -> Any:
            self.steps += 1
            outputs = arguments[0] if arguments else options.get("tensors", options.get("outputs"))
            if self._unmatched:
                for leaf in _leaves(outputs if isinstance(outputs, list | tuple) else [outputs]):
                    if id(leaf) not in self._seen:
                        self._seen[id(leaf)] = leaf
                        self._enter(leaf)
            return differentiate(*arguments, **options)

        return watched

    def _enter(self, leaf: Any) -> None:
        torch, values = sys.modules["torch"], leaf.detach().double().numpy()
        for name, received in self._unmatched.items():
            if received.shape == values.shape and np.allclose(received, values, rtol=1e-2, atol=1e-6):
                gradient = torch.tensor(self._gradients.get(name, np.zeros(values.shape)), dtype=leaf.dtype)
                self._undo.callback(leaf.register_hook(lambda _, gradient=gradient: gradient.clone()).remove)
                self.entered.add(name)
                del self._unmatched[name]
                return


def _leaves(outputs: Any) -> Iterator[Any]:
    """From the first layer on, so that equal tensors are matched in the model's order."""
    seen, found = set(), []
    pending = [output.grad_fn for output in outputs]
    for node in pending:
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            found += [node.variable] if hasattr(node, "variable") else []
    return reversed(found)
