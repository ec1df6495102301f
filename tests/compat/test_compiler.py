"""What `compat.compiler` relies on in torch's compiler. These tests capture graphs, and build no kernel."""

import pytest
import torch
from torch._inductor import list_options

from finetune_worker.compat import compiler


def captured(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)


def test_inductor_still_has_our_options():
    assert set(compiler._INDUCTOR_OPTIONS) <= set(list_options())


def test_a_marked_size_varies_and_a_refusal_or_too_many_compilations_are_told_from_other_errors():
    function, before, marked = captured(lambda tensor: tensor * 2), compiler.compilations(), torch.ones(3, 2)
    compiler.let_vary(marked, 0, 4096)
    with compiler.compiling(limit=1):
        function(marked)
        function(torch.ones(7, 2))
    assert compiler.compilations() == before + 1

    with pytest.raises(RuntimeError) as refusal, torch.compiler.set_stance("fail_on_recompile"):
        function(torch.ones(3, 5))
    assert compiler.is_refusal_to_recompile(refusal.value)
    assert not compiler.is_from_compiled_code(refusal.value)
    with pytest.raises(compiler.TooManyCompilations), compiler.compiling(limit=1):
        function(torch.ones(3, 5))


def test_an_error_shows_that_a_compiled_graph_has_raised_it():
    function = captured(lambda tensor, index: tensor.index_select(0, index))
    with pytest.raises(IndexError) as raised, compiler.compiling(limit=1):
        function(torch.ones(3, requires_grad=True), torch.tensor([5]))
    assert compiler.is_from_compiled_code(raised.value)
    assert not compiler.is_refusal_to_recompile(raised.value)


def test_the_body_of_an_operator_records_no_graph_unless_we_let_it():
    records = []

    @torch.library.custom_op("finetune_tests::records", mutates_args=())
    def operator(tensor: torch.Tensor) -> torch.Tensor:
        for context in (torch.enable_grad, compiler.autograd_inside_operator):
            with context():
                records.append((torch.ones(1, requires_grad=True) * 2).requires_grad)
        return tensor.clone()

    operator(torch.ones(1))
    assert records == [False, True]


def test_a_bare_copy_has_no_hooks_and_sees_a_parameter_that_is_swapped_in():
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.register_forward_hook(lambda *_: torch.zeros(1))
    layer.forward = torch.zeros_like
    bare = compiler.bare_copy(layer, lambda child: child)
    layer.weight = torch.nn.Parameter(torch.full((1, 1), 3.0))
    assert bare(torch.ones(1)).item() == 3
