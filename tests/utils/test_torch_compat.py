"""Each private name of torch's is used in one place, and does what the public way does."""

import ast
import gc
import multiprocessing
import subprocess
import sys
import warnings
import weakref
from collections import OrderedDict
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics.wrappers import Running

from trainlib.utils import torch_compat

from kit.processes import child_environment

SOURCES = {
    path: ast.parse(path.read_text("utf-8"))
    for path in Path(torch_compat.__file__).parents[1].rglob("*.py")
}


def test_no_other_file_uses_a_private_name_that_trainlib_does_not_define():
    own = {"_fields", "_asdict", "_replace", "_repr_png_", "_exit"}  # Python's and IPython's.
    own |= {"_get_param_names", "_std", "_as"}  # scikit-learn's, and the ends of names.
    own |= {"_tuplegetter", "_abc_impl"}  # Python's again.
    used = set()
    for path, tree in SOURCES.items():
        if path.name in ("torch_compat.py", "torch_dispatch.py"):
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                own.add(node.id)
            elif isinstance(node, ast.Attribute):
                (own if isinstance(node.ctx, ast.Store) else used).add(node.attr)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                used.update(node.module.split("."), (alias.name for alias in node.names))
            elif isinstance(node, ast.Constant) and str(node.value).isidentifier():
                used.add(str(node.value))
    private = {name for name in used - own if name.startswith("_") and not name.endswith("_")}
    assert private == set()


def test_each_function_has_a_test_here():
    body = SOURCES[Path(torch_compat.__file__)].body
    names = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    text = Path(__file__).read_text("utf-8")
    assert [name for name in names if f"torch_compat.{name}(" not in text] == []


@pytest.mark.slow
def test_trainlib_imports_on_a_torch_that_has_lost_the_private_names():
    script = """
import sys, torch, torch.distributed as dist
optimizer = sys.modules["torch.optim.optimizer"]
for name in [n for n in vars(torch) if n.startswith(("_foreach_", "_fused_", "_amp_"))]:
    delattr(torch, name)
del optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks
del torch.autograd.profiler._is_profiler_enabled, dist._broadcast_coalesced
del torch.autograd.Variable._execution_engine, torch._C._remove_worker_pids
sys.modules["torch._dynamo"] = None
import trainlib
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_list_kernels():
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([[12.0]])]
    assert torch_compat.total_norm(tensors) == 13
    torch_compat.foreach_mul_(tensors, 2)
    torch_compat.foreach_lerp_(tensors, [torch.zeros(2), torch.zeros(1, 1)], 0.75)
    copies = [torch.empty(2), torch.empty(1, 1)]
    torch_compat.foreach_copy_(copies, tensors)
    assert [each.tolist() for each in copies] == [[1.5, 2], [[6]]]


@pytest.mark.parametrize(("value", "raised"), [(3.0, 0), (torch.nan, 1), (-torch.inf, 1)])
def test_the_non_finite_flag(value, raised):
    flag, values = torch.zeros(()), torch.tensor([2.0, value])
    torch_compat.flag_non_finite_(values, flag, torch.ones(()))
    assert (flag, values[0]) == (raised, 2)


@pytest.mark.parametrize("kind", [Adam, AdamW])
def test_the_adam_kernel_is_adams_step_and_can_skip(kind):
    def stepped_once():
        parameters = [
            torch.ones(3, dtype=t, requires_grad=True) for t in (torch.float, torch.double)
        ]
        for parameter in parameters:
            parameter.grad = torch.arange(3).to(parameter)
        optimizer = kind(parameters, 0.1, weight_decay=0.3)
        optimizer.step()
        return parameters, optimizer

    (ours, optimizer), (theirs, plain) = stepped_once(), stepped_once()
    gradients, states = [p.grad for p in ours], list(optimizer.state.values())
    steps, *moments = ([each[key] for each in states] for key in ("step", "exp_avg", "exp_avg_sq"))
    tensors = torch_compat.KernelTensors(optimizer.param_groups[0], ours, gradients, steps, moments)
    for skip in (torch.ones(()), None):
        torch_compat.fused_adam_(tensors, skip)
    plain.step()
    torch.testing.assert_close((ours, states), (theirs, list(plain.state.values())))
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_the_sgd_kernel_is_sgds_step_and_can_skip(momentum):
    ours, theirs = (torch.ones(3, requires_grad=True) for _ in "ab")
    ours.grad = theirs.grad = torch.arange(3.0)
    plain = SGD([theirs], 0.1, momentum, weight_decay=0.3)
    moments = [[torch.zeros(3)]] if momentum else []
    tensors = torch_compat.KernelTensors(plain.param_groups[0], [ours], [ours.grad], [], moments)
    for skip in (None, torch.ones(()), None):
        torch_compat.fused_sgd_(tensors, skip)
    plain.step(), plain.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", [Adam, AdamW, SGD, torch.optim.RMSprop])
def test_an_optimizer_made_without_dynamo_is_the_usual_one(kind, monkeypatch):
    weight = torch.zeros(1, requires_grad=True)
    usual = kind([weight], lr=0.5)
    state = usual.state_dict()
    with torch_compat.dynamo_import_collected(), monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch._dynamo")
        made = torch_compat.new_optimizer(kind, [weight], lr=0.5)
        assert torch_compat.method_without_dynamo(made, "state_dict")() == state
    assert type(made) is kind and vars(made).keys() == vars(usual).keys()


def test_a_backend_learns_the_traced_code_and_compiling_can_be_turned_off():
    def doubled(x):
        return 2 * x

    traced = []
    compiled = torch.compile(
        doubled, backend=lambda graph, _: traced.extend(torch_compat.traced_code()) or graph
    )
    with torch_compat.without_compiling():
        assert compiled(torch.ones(())) == 2 and not traced
    assert compiled(torch.ones(())) == 2 and traced == [doubled.__code__]


def test_a_groups_backend_and_a_blocks_offloading_are_found():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert torch_compat.has_backend("gloo") and not torch_compat.has_backend("nccl")
        plain = fully_shard(nn.Linear(2, 2))
        offloaded = fully_shard(nn.Linear(2, 2), offload_policy=CPUOffloadPolicy(False))
        assert torch_compat.offloads_to_cpu(offloaded) and not torch_compat.offloads_to_cpu(plain)
    finally:
        dist.destroy_process_group()


def sgd():
    return SGD([torch.zeros(1, requires_grad=True)], 1.0)


def test_hooks_and_replacements_of_a_step_are_seen_but_a_schedulers_wrapper_is_not():
    optimizer = sgd()
    lr_scheduler.StepLR(optimizer, 1)
    assert not torch_compat.step_is_customised(optimizer)
    own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in (*own, register_optimizer_step_pre_hook):
        with register(lambda *_: None):
            assert torch_compat.step_is_customised(optimizer)
    optimizer.step = lambda: None
    assert torch_compat.step_is_replaced(optimizer)


def test_a_scheduler_does_not_warn_of_a_step_that_it_has_not_seen():
    scheduler = lr_scheduler.StepLR(optimizer := sgd(), 1)
    torch_compat.silence_step_order_warning(optimizer)
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1)


def test_a_plateau_forgets_and_the_rate_lists_are_all_there_are():
    plateau = lr_scheduler.ReduceLROnPlateau(sgd())
    plateau.step(1.0)
    torch_compat.reset_plateau(plateau)
    assert plateau.best == torch.inf
    torch_compat.set_plateau_mode(plateau, "max")
    plateau.step(1.0)
    plateau.step(2.0)
    assert (plateau.mode, plateau.best) == ("max", 2.0)
    state = lr_scheduler.CyclicLR(sgd(), 0.5, 2.0, cycle_momentum=False).state_dict()
    assert {key for key in state if "lr" in key and isinstance(state[key], list)} == set(
        torch_compat.SCHEDULER_RATE_LISTS
    )


def test_backward_accumulates_and_retains_as_torchs_does():
    weight = torch.tensor(3.0, requires_grad=True)
    loss = weight**2
    torch_compat.backward(loss, True)
    torch_compat.backward(loss, False)
    assert weight.grad == 12
    with pytest.raises(RuntimeError, match="a second time"):
        torch_compat.backward(loss, False)


def test_total_norm_on_host():
    assert torch_compat.total_norm_on_host([torch.tensor([3.0]), torch.ones(16).double()]) == 5


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_gradient_hooks_are_seen(register):
    weight = torch.zeros(1, requires_grad=True)
    assert not torch_compat.has_gradient_hooks(weight)
    getattr(weight, register)(lambda _: None)
    assert torch_compat.has_gradient_hooks(weight)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_reentrant_checkpoint_is_seen(reentrant):
    output = checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    assert torch_compat.is_reentrant_checkpoint(output.grad_fn) is reentrant


def test_a_function_is_labelled_only_while_the_profiler_runs():
    double = torch_compat.profiled("doubling")(lambda x: 2 * x)
    assert double(1) == 2
    with torch.profiler.profile(acc_events=True) as profile:
        assert double(x=2) == 4
    assert [event.name for event in profile.events()] == ["doubling"]


@pytest.mark.slow
def test_dynamo_takes_the_settings_and_raises_the_errors():
    def branching(x):
        return x if x.sum() > 0 else -x

    with torch_compat.dynamo_settings(), pytest.raises(torch_compat.capture_errors()):
        torch.compile(branching, fullgraph=True, backend="eager")(torch.ones(1))


@pytest.mark.slow
def test_inductor_takes_options():
    def backend(graph, inputs):
        with pytest.raises(RuntimeError, match="no_such_option"):
            torch_compat.inductor(graph, inputs, {"no_such_option": True})
        return graph.forward

    assert torch.compile(lambda x: x + 1, fullgraph=True, backend=backend)(torch.ones(1)) == 2


def test_the_timeout_that_the_script_has_chosen():
    timeout = timedelta(hours=5)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        # torch 2.14 reports a few milliseconds less than it was given.
        assert abs(torch_compat.chosen_timeout() - timeout) < timedelta(seconds=5)
    finally:
        dist.destroy_process_group()


def test_attention_can_be_given_its_first_values():
    attention = torch.nn.MultiheadAttention(8, 2)
    torch.nn.init.ones_(attention.in_proj_bias)
    torch_compat.reset_method(attention)()
    assert not attention.in_proj_bias.any()


SHORT_JOB = """
import sys, torch
from trainlib import ArrayDataset, Supervised, Trainer

for epochs in (15, 16):  # The first is captured, and the second is a resume.
    torch.manual_seed(0)
    trainer = Trainer(Supervised(torch.nn.Linear(2, 1), torch.nn.functional.mse_loss), "cpu")
    data = ArrayDataset(torch.randn(500, 2), torch.randn(500, 1))
    trainer.train(data, max_epochs=epochs, stop_after_epochs=None, resume_latest=True)
    trainer.load_model("best")
    trainer.predict(data)
assert type(trainer.optimizers[0]) is torch.optim.Adam
assert "torch._dynamo" not in sys.modules
"""


@pytest.mark.slow
def test_a_job_with_the_default_optimizer_does_not_import_dynamo():
    subprocess.run([sys.executable, "-c", SHORT_JOB], env=child_environment(), check=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
def test_a_traced_module_is_left_in_no_cycle():
    gc.disable()
    try:
        model = nn.Sequential(nn.Linear(1, 1))
        x, layer = torch.ones(1), weakref.ref(model[0])
        assert torch_compat.trace(model, (x,))(x) == model(x)
        del model
        assert layer() is None
    finally:
        gc.enable()


def test_compiled_wrappers_are_seen_through():
    model = nn.Sequential(torch.compile(layer := nn.Linear(1, 1), backend="eager"))
    assert [torch_compat.uncompiled_name(key) for key in model.state_dict()] == [
        "0.weight",
        "0.bias",
    ]
    torch_compat.remove_compiled_wrappers(model)
    assert model[0] is layer


def test_a_state_dicts_module_versions_reach_load_state_dict():
    norm = nn.BatchNorm1d(1)
    state = OrderedDict(list(norm.state_dict().items())[:-1])
    norm.load_state_dict(state)  # With no version, it is taken for one that counted no batches.
    torch_compat.set_module_versions(state, torch_compat.module_versions(norm.state_dict()))
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        norm.load_state_dict(state)


@pytest.mark.slow
def test_persistent_workers_are_killed():
    loader, before = (
        DataLoader(range(9), num_workers=1, persistent_workers=True),
        multiprocessing.active_children(),
    )
    assert next(iter(loader)) == 0
    assert len(multiprocessing.active_children()) == len(before) + 1
    torch_compat.kill_workers(loader)
    assert len(multiprocessing.active_children()) == len(before)


@pytest.mark.slow
def test_a_loader_is_copied_with_another_collate_function():
    loader = DataLoader(range(3), 2, num_workers=1, persistent_workers=True, collate_fn=list)
    assert list(loader) == [[0, 1], [2]]
    assert list(torch_compat.loader_with_collate(loader, len)) == [2, 1]
    assert list(loader) == [[0, 1], [2]]
    own = type("Own", (DataLoader,), {"_get_iterator": lambda self: iter([])})(range(3))
    assert torch_compat.loader_with_collate(own, len) is None


def test_a_coalesced_broadcast_from_the_only_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        tensors = [torch.arange(3), torch.ones(2)]
        torch_compat.broadcast_coalesced(tensors, dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    assert [each.tolist() for each in tensors] == [[0, 1, 2], [1, 1]]


def test_a_summary_writer_hands_over_its_events_and_opens_no_file():
    class Events(list):
        add_event = list.append

        def get_logdir(self):
            return "logs"

    writer = torch_compat.summary_writer_over(events := Events())
    writer.add_scalar("a", 1.0, 3)
    torch_compat.add_summary(writer, Summary(value=[Summary.Value(tag="b")]), 4)
    assert [(event.step, event.summary.value[0].tag) for event in events] == [(3, "a"), (4, "b")]
    assert not Path("logs").exists()


def test_a_metrics_state_and_counters_carry_over():
    first, second = (Running(torchmetrics.SumMetric(), 2) for _ in range(2))
    for value in (1.0, 2.0, 4.0):
        first.update(value)
    members = torch_compat.stateful_metrics(second)
    for name, metric in torch_compat.stateful_metrics(first).items():
        counters = torch_compat.metric_counters(metric)
        torch_compat.set_metric_state(members[name], metric.metric_state, counters)
    second.update(8.0)
    assert second.compute() == 12
    (reduce,) = torch_compat.metric_reductions(torchmetrics.SumMetric()).values()
    assert reduce(torch.tensor([1, 2])) == 3


def test_whether_a_metric_holds_batches_and_was_computed():
    metric = torchmetrics.MetricCollection([torchmetrics.SumMetric()])

    def state():
        return torch_compat.holds_batches(metric), torch_compat.was_computed(metric)

    assert state() == (False, False)
    metric.update(1.0)
    assert state() == (True, False)
    metric.compute()
    assert state() == (True, True)
    metric.update(2.0)
    assert state() == (True, False)
    metric.reset()
    assert state() == (False, False)
    assert not torch_compat.holds_batches(object())


def test_an_unsynced_metric_exchanges_nothing():
    def twice(tensor, group):
        return [tensor, tensor]

    metric = torchmetrics.SumMetric(
        dist_sync_fn=twice, distributed_available_fn=lambda: True, compute_with_cache=False
    )
    metric.update(1.0)
    with torch_compat.metrics_unsynced(metric):
        assert metric.compute() == 1
    assert metric.compute() == 2


def test_a_modules_attributes_and_contents():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    norm.child = nn.ReLU()
    assert torch_compat.module_attributes(norm.child) == {"inplace": False}
    assert torch_compat.module_contents(norm, with_saved=False).keys() == {"child", "cache"}
    assert torch_compat.module_contents(norm, True).keys() == {"child", "cache", *norm.state_dict()}


def test_buffer_tables_and_persistent_buffers():
    shared = nn.BatchNorm1d(2)
    shared.register_buffer("cache", torch.ones(1), persistent=False)
    root = nn.Sequential(nn.Linear(2, 2), shared, nn.Sequential(shared))
    (table,) = torch_compat.buffer_tables(root)
    assert table == dict(shared.named_buffers())
    saved = {f"1.{name}" for name in shared.state_dict()} - {"1.weight", "1.bias"}
    assert torch_compat.persistent_buffers(root).keys() == saved


def test_batch_norm_base():
    for kind in (nn.BatchNorm1d, nn.SyncBatchNorm):
        assert issubclass(kind, torch_compat.batch_norm_base())
    assert not issubclass(nn.InstanceNorm1d, torch_compat.batch_norm_base())


def test_an_rnn_that_is_traced_as_a_loop_takes_any_length():
    gru, shapes = nn.GRU(2, 3).requires_grad_(False), [{0: torch.export.Dim.DYNAMIC}]
    with torch_compat.rnns_traced_as_loops(), warnings.catch_warnings(action="ignore"):
        program = torch.export.export(gru, (torch.randn(4, 2, 2),), dynamic_shapes=shapes)
    x = torch.randn(9, 2, 2)
    torch.testing.assert_close(program.module()(x), gru(x))
