"""Recording and replaying a trace free each activation after its last use."""

import weakref

import torch

from helpers.synthetic import Wrapped, build_linear_model, make_synthetic_tensors
from robvib.models.tracing.recorder import record_trace
from robvib.models.tracing.trace import OUTPUT

DEPTH = 50


class StorageCounter:
    """Records the largest number of the tensors passed to it that were in memory at once."""

    def __init__(self):
        self.references, self.peak_count = [], 0

    def track_tensor(self, tensor):
        self.references.append(weakref.ref(tensor.untyped_storage()))
        alive = {id(storage) for reference in self.references if (storage := reference())}
        self.peak_count = max(self.peak_count, len(alive))
        return tensor


def build_deep_model(counter):
    def add_repeatedly(x):
        for _ in range(DEPTH):
            x = counter.track_tensor(x + 0.01)
        return x

    return Wrapped(build_linear_model(), add_repeatedly).requires_grad_(False)


def test_recording_and_replay_free_activations():
    recording, replay = StorageCounter(), StorageCounter()
    x, other_x = make_synthetic_tensors(10)[0].chunk(2)
    trace = record_trace(build_deep_model(recording), x, 4)

    def run_node(node, args, kwargs):
        return replay.track_tensor(node.operation(*args, **kwargs))

    (logits,) = trace.replay(other_x, [OUTPUT], run_node, {})
    assert torch.equal(logits, build_deep_model(StorageCounter())(other_x))
    assert recording.peak_count <= 3 and replay.peak_count <= 3


def test_reused_memory_does_not_inherit_tags_or_ids():
    """A freed tensor's address and Python id go to the next tensor of its size."""

    def add_constants(x):
        for _ in range(DEPTH):
            x.round().view(-1).detach()
            x = x + torch.empty(x.shape).fill_(0.01)
        return x

    x, other_x = make_synthetic_tensors(10)[0].chunk(2)
    model = Wrapped(build_linear_model(), add_constants).requires_grad_(False)
    trace = record_trace(model, x, 4)
    assert not trace.candidates[OUTPUT].tags.may_mask_gradients
    storage_ids = [node.writes[0] for node in trace.nodes if node.name in ("round", "empty")]
    assert len(set(storage_ids)) == 2 * DEPTH
    (logits,) = trace.replay(other_x, [OUTPUT], lambda n, a, k: n.operation(*a, **k), {})
    assert torch.equal(logits, model(other_x))
