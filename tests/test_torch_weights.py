"""Weights are packed once for inference, and every kind of change to them is noticed."""

import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from primforge.torch import weights  # noqa: E402
from tests.support.pytorch import assert_close, compiled, recorded  # noqa: E402

X = torch.linspace(-1, 1, 3 * 128).reshape(3, 128)


class Model(nn.Module):
    """Its matrix is too large to be compared whole."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(128, 64), nn.BatchNorm1d(64).eval()

    def forward(self, x):
        return self.norm(self.linear(x))


@pytest.fixture
def plans():
    with recorded() as found, torch.no_grad():
        yield found


def is_packed(plans):
    return len(plans.segments()[0].graph.inputs) == 1


def optimizer_step(model):
    model.linear.weight.grad = torch.ones(64, 128)
    torch.optim.SGD(model.parameters(), 0.1, fused=True).step()


def assign_data_twice(model):
    """The second storage may well get the first one's address."""
    changed = model.linear.weight.clone()
    changed[5, 7] = 9
    model.linear.weight.data = torch.empty(0)
    model.linear.weight.data = changed.clone()


CHANGES = {
    "one element in place": lambda model: model.linear.weight[5, 7].fill_(9),
    "all through data": lambda model: model.linear.weight.data.mul_(2),
    "all through NumPy": lambda model: model.linear.weight.detach().numpy().fill(0.5),
    "one element of a bias through data": lambda model: model.linear.bias.data[9].fill_(9),
    "a statistic": lambda model: model.norm.running_var.data[9].fill_(0.01),
    "data is assigned": assign_data_twice,
    "a new parameter": lambda model: setattr(model.linear, "bias", nn.Parameter(torch.ones(64))),
    "load_state_dict": lambda model: model.load_state_dict(Model().state_dict()),
    "assigning load": lambda model: model.load_state_dict(Model().state_dict(), assign=True),
    "an optimizer": optimizer_step,
    "to another type and back": lambda model: model.bfloat16().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(plans, change):
    fast = compiled(model := Model())
    before = fast(X)
    assert torch.equal(fast(X), before) and len(plans) == 1 and is_packed(plans)
    CHANGES[change](model)
    assert not torch.allclose(model(X), before, atol=1e-4)
    assert_close(fast(X), model(X))
    assert_close(fast(X), model(X))
    assert len(plans) == 2 and is_packed(plans)


def test_weights_that_were_made_in_inference_mode(plans):
    with torch.inference_mode():
        fast = compiled(model := Model())
        fast(X)
        model.load_state_dict(Model().state_dict())
        assert_close(fast(X), model(X))
    assert len(plans) == 2 and is_packed(plans)


def test_instances_share_a_graph_and_each_is_packed_once(plans):
    models = [Model() for _ in range(6)]
    for model in models * 2:
        assert_close(compiled(model)(X), model(X))
    assert (len(plans), len({graph for graph, _ in plans}), is_packed(plans)) == (6, 1, True)


def test_sizes_share_the_packed_weights(plans):
    fast = compiled(model := Model(), dynamic=True)
    for x in (X, X[:2]):
        assert_close(fast(x), model(x))
    first, second = (plans.segments(at)[0].graph.constants for at in range(2))
    assert first and list(map(id, first.values())) == list(map(id, second.values()))


def test_packed_weights_go_with_their_model(plans):
    compiled(Model())(X)
    compiled(model := Model())(X)
    program = weakref.ref(plans.pop()[1])
    gc.collect()
    assert program() is not None
    del model
    gc.collect()
    assert program() is None


def test_weights_that_keep_changing_are_read_in_place_until_they_rest(plans):
    fast = compiled(model := Model())
    for _ in range(10):
        model.linear.weight.add_(0.01)
        assert_close(fast(X), model(X))
    assert len(plans) == weights._FORGIVEN_CHANGES + 1 and not is_packed(plans)
    for _ in range(weights._CALLS_TO_REPAY):
        fast(X)
    assert is_packed(plans)


def test_without_packing_any_write_is_seen(plans):
    fast = compiled(model := Model(), options={"pack_weights": False})
    fast(X)
    model.linear.weight.data[5, 7] = 9
    assert_close(fast(X), model(X))
    assert len(plans) == 1 and not is_packed(plans)
