"""Modules that several tests of the engines and devices train."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Branching(nn.Module):
    """It cannot be traced, so it is stacked through vmap."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(4, 4)
        self.out = nn.Linear(4, 3)

    def forward(self, x):
        return self.out(self.hidden(x.flatten(1) if x.dim() > 2 else x).tanh())


class Encoder(nn.Module):
    """For a table's rows as four tokens, or for sequences."""

    batch_first = True

    def __init__(self, inputs=1, dropout=0.0, masks=True):
        super().__init__()
        self.first = nn.Linear(inputs, 4)
        self.last = nn.Linear(4, 3)
        self.masks = masks
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, dropout, batch_first=True), 2)

    def forward(self, x, lengths=None):
        if lengths is None:
            return self.last(self.encoder(self.first(x[..., None])).mean(1))
        hidden = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
        return self.last(self.encoder(self.first(x), src_key_padding_mask=hidden if self.masks else None))


class Packing(nn.Module):
    batch_first = True

    def __init__(self, dropout=0.0, packs=True):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, 2, batch_first=True, dropout=dropout, bidirectional=True)
        self.last = nn.Linear(6, 3)
        self.packs = packs

    def forward(self, x, lengths):
        if not self.packs:
            return self.last(self.lstm(x)[0])
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return self.last(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])
