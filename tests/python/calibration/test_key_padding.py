"""Padding that is given as torch's own transformers take it does not count in calibration."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thinly

pytestmark = pytest.mark.filterwarnings("ignore:.*nested")


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        block = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=batch_first)
        self.stem, self.blocks = nn.Linear(8, 8), nn.TransformerEncoder(block, 2)
        self.head = nn.Linear(8, 8)

    def forward(self, x, src_key_padding_mask=None):
        return self.head(self.blocks(self.stem(x), src_key_padding_mask=src_key_padding_mask))


class Translator(nn.Module):
    """It makes its masks itself."""

    def __init__(self, batch_first):
        super().__init__()
        self.body = nn.Transformer(8, 2, 1, 1, 12, 0.0, batch_first=batch_first)
        self.head = nn.Linear(8, 8)

    def forward(self, source, target):
        pads = [x[..., 0] == 9 for x in (source, target)]
        of_source, of_target = pads if self.body.batch_first else (each.t() for each in pads)
        masks = {"src_key_padding_mask": of_source, "tgt_key_padding_mask": of_target}
        return self.head(self.body(source, target, memory_key_padding_mask=of_source, **masks))


def padded(lengths, batch_first):
    """As many tokens as samples, so that a shape cannot tell the layout."""
    samples = [torch.randn(length, 8).double() for length in lengths]
    pads = torch.arange(len(lengths)) >= torch.tensor(lengths)[:, None]
    return samples, nn.utils.rnn.pad_sequence(samples, batch_first, 9.0), pads


def assert_same_pruning(model, batch, samples):
    expected = copy.deepcopy(model)
    for each, inputs in (model, [batch]), (expected, samples):
        assert len(thinly.prune(each, thinly.SparseGPT(0.5), calibration=inputs).layers) > 4
    assert_close(model.state_dict(), expected.state_dict(), atol=1e-7, rtol=0)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("floats", [False, True])
def test_an_encoders_padding_does_not_count(batch_first, floats):
    samples, x, pads = padded([6, 2, 5, 3, 1, 4], batch_first)
    mask = torch.where(pads, -torch.inf, 0).double() if floats else pads
    assert_same_pruning(Encoder(batch_first).double(), (x, mask), samples)


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_source_and_the_target_each_have_their_own(batch_first):
    sources, source, _ = padded([6, 2, 5, 3, 1, 4], batch_first)
    targets, target, _ = padded([1, 6, 2, 6, 5, 3], batch_first)
    samples = list(zip(sources, targets, strict=True))
    assert_same_pruning(Translator(batch_first).double(), (source, target), samples)
