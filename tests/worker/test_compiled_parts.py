"""What `strategy.compile` is made of, as far as that can be tested without the compiler."""

import gc
import io
import weakref
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AttentionInterface

from finetune_worker.data.layout import SequenceLayout
from finetune_worker.models import attention
from finetune_worker.models.compiled import cache, opaque_attention

CPU = torch.device("cpu")
SEQUENCES = [np.array(ids, dtype=np.int32) for ids in ([1, 2, 3, 4, 5, 6], [1, 2, 3, 7], [8, 9])]


def attention_of(layout, window=None):
    return partial(AttentionInterface()[attention.IMPLEMENTATION], None, sequence_layout=layout, sliding_window=window)


def states(tokens):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, tokens, heads, 8, generator=generator).requires_grad_() for heads in (4, 2, 2)]


@pytest.mark.parametrize("shares_prefixes", [False, True])
@pytest.mark.parametrize(("window", "soft_cap", "dropout"), [(None, None, 0.0), (None, None, 0.3), (3, 1.0, 0.3)])
def test_the_operator_gives_attentions_gradients_from_inputs_that_were_computed_again(
    shares_prefixes, window, soft_cap, dropout
):
    layout = SequenceLayout.of(SEQUENCES, shares_prefixes)
    inputs, function = states(9 if shares_prefixes else 12), attention_of(layout, window)
    torch.manual_seed(0)
    expected, _ = function(*(each.transpose(1, 2) for each in inputs), None, dropout, 0.2, softcap=soft_cap)
    upstream = torch.randn_like(expected)

    torch.manual_seed(0)
    with torch.no_grad():
        first = [each.clone() for each in inputs]
        ticket = opaque_attention.ticket_for(function, CPU)
        output, record = opaque_attention.attend(*first, ticket, 0.2, dropout, soft_cap, True)
        for each in first:
            each.fill_(torch.nan)
        gradients = opaque_attention.attend_backward(upstream, *inputs, output, record)

    torch.testing.assert_close([output, *gradients], [expected, *torch.autograd.grad(expected, inputs, upstream)])


def test_a_record_keeps_no_input_and_goes_with_its_ticket():
    inputs = [each.detach() for each in states(12)]
    storages = [weakref.ref(each.untyped_storage()) for each in inputs]
    ticket = opaque_attention.ticket_for(attention_of(SequenceLayout.of(SEQUENCES)), CPU)
    gc.disable()
    try:
        _, record_ticket = opaque_attention.attend(*inputs, ticket, None, 0.0, None, True)
        record = weakref.ref(opaque_attention._objects[record_ticket.untyped_storage()])
        inputs.clear()
        assert ([storage() for storage in storages], record() is None) == ([None] * 3, False)
        del record_ticket
        assert record() is None
    finally:
        gc.enable()


def archive_of(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in {"artifacts": b"", **files}.items():
            archive.writestr(name, content)
    return packed.getvalue()


def test_an_archive_writes_only_libraries_inside_the_cache_and_nothing_if_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    strays = {"../up.so": b"1", f"{tmp_path}/absolute.so": b"2", "ab/script.py": b"3"}
    archive = archive_of({"ab/kernel.main.so": b"first", "cd/kernel.main.so": b"second", **strays})
    with pytest.raises(zipfile.BadZipFile):
        cache.unpack(archive.replace(b"second", b"secund"))
    assert not list(tmp_path.rglob("*.*"))

    assert cache.unpack(archive) == {"ab/kernel.main.so", "cd/kernel.main.so"}
    assert sorted(path.read_bytes() for path in tmp_path.rglob("*.*")) == [b"first", b"second"]


def test_another_torch_or_gpu_has_an_archive_of_its_own(monkeypatch):
    keys = [cache.machine_key(CPU)]
    for name, index in (("H100", 0), ("H100", 1), ("A100", 0)):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _, name=name: name)
        keys.append(cache.machine_key(torch.device("cuda", index)))
    assert cache.machine_key(CPU) == keys[0]
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    assert len({*keys, cache.machine_key(CPU)}) == 5
