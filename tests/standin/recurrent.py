"""The recurrent cells that torch fuses on a card, and has no kernel for on the CPU."""

import torch

_library = torch.library.Library("aten", "IMPL")


def install():
    # Above autograd, which then differentiates the formulas itself.
    _library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    _library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")


def _lstm_cell(of_input, of_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(of_input, input_bias) + _biased(of_hidden, hidden_bias)
    admit, forget, new, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = _biased(of_input, input_bias).chunk(3, 1), _biased(of_hidden, hidden_bias).chunk(3, 1)
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return new + update * (hidden - new), reset


def _biased(gates, bias):
    return gates if bias is None else gates + bias
