"""Packed attention as an operator that the compiler does not look into, so that one graph serves every layout.

The operator runs the attention of uncompiled jobs, with all its kernels, and has autograd record it. Its backward
operator runs that record. A graph passes only tensors, so the layout and the record each travel as a ticket: a tensor
of one byte, whose storage stands for the object. No ticket's value is ever read, so the host never waits for a GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from transformers import AttentionInterface

from finetune_worker.compat.compiler import autograd_inside_operator
from finetune_worker.compat.torch_private import base_of
from finetune_worker.models.saved_views import SavedView, unpack

IMPLEMENTATION = "opaque_per_sequence"

_objects: WeakKeyDictionary[torch.UntypedStorage, Any] = WeakKeyDictionary()


def ticket_for(value: Any, device: torch.device) -> Tensor:
    """Returns a tensor that stands for `value`, and keeps it alive."""
    ticket = torch.empty(1, dtype=torch.uint8, device=device)
    _objects[ticket.untyped_storage()] = value
    return ticket


def _attention_forward(
    _module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    attention_ticket: Tensor,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_kwargs: Any,
) -> tuple[Tensor, None]:
    """The ticket stands for the attention function, with the layout and the layer's sliding window filled in."""
    assert s_aux is None, "Attention sinks are not compiled."
    # Autocast does not reach the operator, and a rotary embedding may have left the query and key in fp32.
    query, key, value = (states.to(value.dtype).transpose(1, 2).contiguous() for states in (query, key, value))
    return attend(query, key, value, attention_ticket, scaling, dropout, softcap, torch.is_grad_enabled())[0], None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)


@torch.library.custom_op("finetune::attend", mutates_args=())
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ticket: Tensor,
    scale: float | None,
    dropout: float,
    soft_cap: float | None,
    records: bool,
) -> tuple[Tensor, Tensor]:
    """Takes [1, tokens, heads, head size], and returns the same with the ticket of the record."""
    function = _objects[ticket.untyped_storage()]

    def run(*states: Tensor) -> Tensor:
        with torch.autocast(query.device.type, enabled=False):
            by_head = (each.transpose(1, 2) for each in states)
            return function(*by_head, None, dropout=dropout, scaling=scale, softcap=soft_cap)[0].contiguous()

    record = _Record() if records else None
    output = record.forward(run, (query, key, value)) if record else run(query, key, value)
    return output, ticket_for(record, query.device)


@attend.register_fake
def _shapes_of_attend(query: Tensor, _key: Tensor, value: Tensor, ticket: Tensor, *_options: Any) -> tuple[Tensor, ...]:
    return value.new_empty(*query.shape[:-1], value.shape[-1]), torch.empty_like(ticket)


@torch.library.custom_op("finetune::attend_backward", mutates_args=())
def attend_backward(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, ticket: Tensor
) -> list[Tensor]:
    """`output` is an argument so that the compiler leaves its memory alone, which the record may still refer to."""
    return _objects.pop(ticket.untyped_storage()).backward(grad_output, (query, key, value))


@attend_backward.register_fake
def _shapes_of_gradients(_grad_output: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [states.new_empty(states.shape) for states in tensors[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)


def _backward(ctx: Any, grad_output: Tensor, _grad_ticket: Tensor | None) -> tuple[Tensor | None, ...]:
    return *attend_backward(grad_output, *ctx.saved_tensors), None, None, None, None, None


attend.register_autograd(_backward, setup_context=_save)


class _Record:
    """Autograd's graph of one call, without its inputs: the compiler may reuse their memory, and compute them again."""

    def forward(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        # The hooks must not refer to this object, or it would outlive its ticket in a cycle.
        given_again: list[Tensor] = []
        with autograd_inside_operator():
            entered = _Enter.apply(torch.empty(0, requires_grad=True), *(each.contiguous() for each in inputs))
            with _saving_by_reference(entered, given_again):
                output = function(*entered)
            self._inputs, self._output = list(map(get_gradient_edge, entered)), get_gradient_edge(output)
        self._given_again = given_again
        return output.detach()

    def backward(self, grad_output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._given_again += [each.detach().contiguous() for each in inputs]
        with autograd_inside_operator():
            gradients = torch.autograd.grad([self._output], self._inputs, [grad_output])
        return [gradient.contiguous() for gradient in gradients]


class _Enter(torch.autograd.Function):
    """Starts a graph at some tensors. As leaves, they would be kept alive by it."""

    @staticmethod
    def forward(_ctx: Any, _leaf: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors)


def _saving_by_reference(inputs: Sequence[Tensor], given_again: list[Tensor]) -> saved_tensors_hooks:
    # Autograd holds on to the hooks, which therefore know the inputs only by their ids.
    indices = {id(each): index for index, each in enumerate(inputs)}

    def pack(tensor: Tensor) -> Tensor | SavedView:
        owner = base_of(tensor)
        if (index := indices.get(id(owner))) is None:
            return tensor.detach()
        return SavedView.of(tensor, owner, lambda: given_again[index])

    return saved_tensors_hooks(pack, unpack)
