"""The fused loss against torch's in FP64, and how it takes and leaves the place of transformers' own."""

import copy
import functools
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from ranks import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

import mxshard as mx
from mxshard.compute.loss import TokenLosses, causal_lm_loss

transformers = pytest.importorskip("transformers")
loss_utils = pytest.importorskip("transformers.loss.loss_utils")

pytestmark = pytest.mark.filterwarnings('ignore:compute="fp8" multiplies nothing', "ignore::RuntimeWarning")


def sample(device, vocabulary=37, dtype=torch.bfloat16, tokens=6):
    generator = torch.Generator().manual_seed(vocabulary)
    logits = 4 * torch.randn(tokens, vocabulary, generator=generator)
    labels = torch.randint(vocabulary, (tokens,), generator=generator)
    labels[:3] = torch.tensor([vocabulary - 1, 0, -100])
    return logits.to(device, dtype).requires_grad_(), labels.to(device)


def fused(logits, labels, **options):
    return causal_lm_loss(logits, None, logits.shape[-1], shift_labels=labels, **options)


def assert_is_torchs(logits, ours, exact):
    """Both are functions of the logits. The gradient may be off by one rounding, and by FP32's error."""
    wide = logits.detach().double().requires_grad_()
    before = logits.detach().clone()
    loss, expected = ours(logits), exact(wide)
    (grad,), (expected_grad,) = torch.autograd.grad(loss, logits), torch.autograd.grad(expected, wide)
    assert loss.dtype == torch.float32 and grad.dtype == logits.dtype
    torch.testing.assert_close(loss.double(), expected, rtol=2e-6, atol=1e-6, equal_nan=True)
    rounding = torch.finfo(logits.dtype).eps / 2
    torch.testing.assert_close(grad.double(), expected_grad, rtol=rounding + 1e-5, atol=2e-7)
    torch.testing.assert_close(logits.detach(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("vocabulary", [1, 3, 16, 37, 16411])
def test_any_vocabulary_and_dtype(device, vocabulary, dtype):
    logits, labels = sample(device, vocabulary, dtype, tokens=9)
    assert_is_torchs(logits, lambda x: fused(x, labels), lambda x: F.cross_entropy(x, labels))


@pytest.mark.parametrize("ignored", [-100, 0, 1])
@pytest.mark.parametrize("count", [None, 7, 2.5, torch.tensor(11)], ids=str)
def test_it_shifts_ignores_and_divides_as_transformers_does(device, count, ignored):
    logits, labels = sample(device)
    labels = torch.where(labels == -100, ignored, labels).view(2, 3)

    def exact(x):
        summed = F.cross_entropy(x.view(2, 3, -1)[:, :-1].mT, labels[:, 1:], ignore_index=ignored, reduction="sum")
        return summed / ((labels[:, 1:] != ignored).sum() if count is None else count)

    assert_is_torchs(logits, lambda x: causal_lm_loss(x.view(2, 3, -1), labels.cpu(), 37, count, ignored), exact)


@pytest.mark.parametrize("tokens", [0, 6])
def test_with_no_label_the_mean_is_nan_and_the_gradient_zero(device, tokens):
    logits, labels = sample(device)
    labels = torch.full_like(labels[:tokens], -100)
    assert_is_torchs(logits, lambda x: fused(x[:tokens], labels), lambda x: F.cross_entropy(x[:tokens], labels))
    assert fused(logits[:tokens], labels, num_items_in_batch=3) == 0


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :30], lambda x: x.T.contiguous().T, lambda x: x.view(-1)[1:217].view(6, 36)],
    ids=["sliced", "transposed", "unaligned"],
)
def test_logits_of_any_layout(device, view):
    logits, labels = sample(device)
    labels = labels.clamp(max=29).repeat_interleave(2)[::2]
    assert_is_torchs(logits, lambda x: fused(view(x), labels), lambda x: F.cross_entropy(view(x), labels))


@pytest.mark.parametrize("masked", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_masked_and_huge_logits(device, masked):
    logits, labels = sample(device)
    labels[:] = 20
    with torch.no_grad():
        logits[0, :19] = masked
        logits[1] += 30000
        logits[2] = torch.finfo(torch.bfloat16).min
    assert_is_torchs(logits, lambda x: fused(x, labels), lambda x: F.cross_entropy(x, labels))


@pytest.mark.parametrize("column", [0, 20, 36])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_shows_unless_its_token_is_ignored(device, value, column):
    logits, labels = sample(device)
    with torch.no_grad():
        logits[1:3, column] = value
    losses = TokenLosses.apply(logits, logits.detach(), labels, -100)
    losses.sum().backward()
    assert losses.isnan().tolist() == logits.grad.isnan().all(1).tolist() == [False, True, False, False, False, False]
    assert not logits.grad[2].any()


@pytest.mark.parametrize("label", [-1, 37, 2**32 + 5, -(2**40)])
def test_a_label_outside_of_the_vocabulary_is_refused_and_never_read(device, label):
    logits, labels = sample(device)
    labels[5] = label
    losses = TokenLosses.apply(logits, logits.detach(), labels, -100)
    losses.sum().backward()
    assert losses.isnan().tolist() == logits.grad.isnan().all(1).tolist() == [False] * 5 + [True]
    with pytest.raises(RuntimeError, match="labels from 0 to 36"):  # a GPU's assertion would end the process
        fused(logits.cpu(), labels.cpu())


def test_labels_of_another_count_or_dtype_are_refused():
    logits, labels = sample("cpu")
    with pytest.raises(ValueError, match="5 labels for the logits of 6 tokens"):
        fused(logits, labels[:5])
    with pytest.raises(TypeError, match=r"pass torch\.int64"):
        fused(logits, labels.int())


def test_logits_that_were_changed_before_the_backward_pass_are_refused():
    leaf, labels = sample("cpu")
    loss = fused(logits := leaf * 1, labels)
    logits.detach()[:, 0] = -torch.inf
    with pytest.raises(RuntimeError, match="fused loss needs them; change a clone"):
        loss.backward()


def test_a_scaled_loss_with_another_use_of_the_logits_twice_backward(device):
    logits, labels = sample(device, dtype=torch.float32)

    def ours(x):
        loss = fused(x, labels)
        loss.backward(retain_graph=True)
        return 0.3 * loss + x.square().mean()

    assert_is_torchs(logits, ours, lambda x: 0.3 * F.cross_entropy(x, labels) + x.square().mean())


@pytest.mark.parametrize("holder", ["nobody", "the caller", "a view", "another node", "the graph"])
def test_the_gradient_takes_the_place_of_logits_that_nobody_else_holds(device, holder):
    leaf, labels = sample(device, vocabulary=101)
    (expected,) = torch.autograd.grad(fused(leaf, labels), leaf)
    logits, seen = leaf * 1, []
    address = logits.data_ptr()
    logits.register_hook(lambda grad: seen.append(grad.data_ptr()))
    loss = fused(logits, labels)
    held = {"the caller": logits, "a view": logits.detach()[1:], "another node": logits.square().sum()}.get(holder)
    del logits
    (found,) = torch.autograd.grad(loss, leaf, retain_graph=holder == "the graph")
    assert torch.equal(found, expected) and (seen == [address]) == (holder == "nobody")
    assert holder not in ("the caller", "a view") or torch.equal(held[-5:], leaf[1:])


def test_a_second_derivative(device):
    logits, labels = sample(device, dtype=torch.float32)

    def penalty(loss_of, x):
        return torch.autograd.grad(loss_of(x, labels), x, create_graph=True)[0].square().sum()

    assert_is_torchs(logits, functools.partial(penalty, fused), functools.partial(penalty, F.cross_entropy))


def test_it_keeps_only_the_logits_and_a_few_numbers_for_each_token(device):
    logits, labels = sample(device, 1000)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        fused(logits, labels)
    assert sum(x.nbytes for x in kept if x.data_ptr() != logits.data_ptr()) <= 20 * len(logits)


@pytest.mark.gpu
def test_a_cuda_graph_replays_it_on_new_labels():
    logits, labels = sample("cuda", 1001)

    def both():
        leaf = logits.detach().requires_grad_()
        loss = fused(leaf, labels)
        return loss.detach(), torch.autograd.grad(loss, leaf)[0]

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = both()
    labels[3:] = -100
    graph.replay()
    assert all(map(torch.equal, replayed, both()))


@pytest.mark.gpu
@pytest.mark.large
def test_offsets_past_32_bits():
    last, labels = sample("cuda", 151_937)
    logits = last.new_zeros(14_200, 151_937)
    logits[-6:] = last.detach()
    logits.requires_grad_()
    loss = fused(logits, F.pad(labels, (len(logits) - 6, 0), value=-100))
    expected = F.cross_entropy(last.double(), labels)
    torch.testing.assert_close(loss.double(), expected, rtol=2e-6, atol=0)
    (grad,) = torch.autograd.grad(loss, logits)
    torch.testing.assert_close(grad[-6:], torch.autograd.grad(expected, last)[0], rtol=2**-7, atol=1e-9)
    assert not grad[:-6].any()


def llama(device="cpu"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=37, **sizes)).to(device)


def output_of(model):
    ids = torch.arange(8, device=next(model.parameters()).device).view(2, 4)
    return model(input_ids=ids, labels=ids, use_cache=False)


def is_fused(loss):
    return "TokenLosses" in loss.grad_fn.next_functions[0][0].next_functions[0][0].name()


@pytest.mark.parametrize("compute", ["decoded", "auto", "fp8"])
def test_a_model_gets_it_where_it_pays_until_mxshard_is_removed(compute):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = llama(device)
    handle = mx.enable(model, compute=compute)
    output = output_of(model)
    expected = compute == "fp8" or (compute == "auto" and device == "cuda")
    assert is_fused(output.loss) == (handle.report().loss == "fused") == expected
    assert ("Loss: " in str(handle)) == (compute != "decoded")
    own = loss_utils.ForCausalLMLoss(output.logits, torch.arange(8).view(2, 4), 37)
    torch.testing.assert_close(output.loss, own)
    handle.remove()
    assert "_loss_function" not in vars(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_own_loss_and_can_be_fused_in_turn(duplicate):
    model = llama()
    mx.enable(model, compute="fp8")
    twin = duplicate(model)
    assert twin.loss_function is loss_utils.ForCausalLMLoss
    handle = mx.enable(twin, compute="fp8")
    assert is_fused(output_of(twin).loss) and is_fused(output_of(model).loss)
    handle.remove()
    assert twin.loss_function is loss_utils.ForCausalLMLoss


def test_it_works_through_peft():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    mx.enable(model, compute="fp8")
    assert is_fused(output_of(model).loss)


@pytest.mark.parametrize("is_patched_first", [True, False])
@pytest.mark.parametrize("target", ["cross_entropy", "fixed_cross_entropy", "LOSS_MAPPING", "loss_function"])
def test_a_patched_loss_stays_in_use(monkeypatch, target, is_patched_first):
    model = llama()
    handle = None if is_patched_first else mx.enable(model, compute="fp8")
    patched = functools.wraps(loss_utils.ForCausalLMLoss)(lambda *_, **__: torch.tensor(-1.0))
    if target == "LOSS_MAPPING":
        monkeypatch.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", patched)
    elif target == "loss_function":
        model.loss_function = patched
    else:
        monkeypatch.setattr(F if target == "cross_entropy" else loss_utils, target, patched)
    handle = handle or mx.enable(model, compute="fp8")
    assert output_of(model).loss == -1
    assert handle.report().loss.startswith("not fused: ")
    handle.remove()
    assert output_of(model).loss == -1


def test_a_forward_with_its_own_head_is_not_reported_as_fused():
    model = llama()
    model.forward = types.MethodType(lambda self, input_ids, **_: self.model(input_ids), model)
    handle = mx.enable(model, compute="fp8")
    output_of(model)
    assert handle.report().loss.startswith("fused once the model calls its loss_function")


def test_the_compiler_gets_transformers_own_code_in_one_graph():
    model = llama()
    mx.enable(model, compute="fp8")
    logits, labels = sample("cpu")
    compiled = torch.compile(
        lambda x: model.loss_function(x, None, 37, shift_labels=labels), backend="aot_eager", fullgraph=True
    )
    assert_is_torchs(logits, compiled, lambda x: F.cross_entropy(x, labels))


def sharded_logits():
    model = llama()
    handle = mx.enable(model, compute="fp8")
    mesh = init_device_mesh("cpu", (1,))
    logits, labels = sample("cpu")
    sharded = [DTensor.from_local(each, mesh, [Replicate()]) for each in (logits, labels)]
    loss = model.loss_function(sharded[0], None, 37, shift_labels=sharded[1])
    assert loss.full_tensor() == F.cross_entropy(logits.float(), labels)
    assert handle.report().loss == "not fused: the logits are a DTensor"


@pytest.mark.slow
def test_sharded_logits_take_the_plain_path():
    run_ranks(1, sharded_logits)
