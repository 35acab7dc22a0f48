"""What Inductor really makes of the jobs in compile_jobs.py. Prints a line of JSON for each ``NAME:MODE``.

For the CPU the generated program runs, so memory is measured. Its C++ loops are left empty unless ``--build`` is
given: they allocate nothing, and building them takes most of the time. For a GPU, the graphs that AOTAutograd
gives are moved to fake CUDA tensors and scheduled as for an H100. Nothing runs, so there are only counts.
"""

import itertools
import json
import sys

import compile_jobs as jobs
import torch
from torch._inductor import async_compile, compile_fx, config, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import MockFXGraphCacheOutput
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only

CUDA = torch.device("cuda", 0)
kernel_bytes = []


def note_kernels():
    """The bytes are those that torch._inductor.metrics adds up, of the generated kernels alone."""
    schedule = scheduler.Scheduler.__init__

    def noting(self, *args, **kwargs):
        schedule(self, *args, **kwargs)
        generated = (n for n in self.nodes if not n.is_extern() and not isinstance(n, scheduler.NopKernelSchedulerNode))
        kernel_bytes.extend(node.get_read_write_buffers_sizes() for node in generated)

    scheduler.Scheduler.__init__ = noting


def pretend_to_have_an_h100():
    DeviceProperties.create = staticmethod(lambda _: DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32))
    scheduler.has_triton = lambda: True
    torch.cuda.get_device_capability = lambda *_: (9, 0)


class Unrun(MockFXGraphCacheOutput):
    def __call__(self, _inputs):
        results = [node and node.meta["val"] for node in self.gm.graph.output_node().args[0]]
        return tree_map_only(torch.Tensor, lambda each: like(each, "cpu"), results)


def like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def schedule_for_triton(module, inputs, is_backward=False, is_inference=False, **_):
    fake = torch._guards.detect_fake_mode(inputs)
    for node in module.graph.nodes:
        arguments = node.args, node.kwargs
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            arguments, lambda a: CUDA if type(a) is torch.device else a
        )
        if "val" in node.meta:
            with fake:
                node.meta["val"] = tree_map_only(torch.Tensor, lambda each: like(each, CUDA), node.meta["val"])
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    with V.set_fake_mode(fake), DebugContext():
        compile_fx.view_to_reshape(module)
        compile_fx.record_original_output_strides(module)
        compile_fx._recursive_post_grad_passes(module, is_inference=is_inference)
        graph = GraphLowering(module, inputs, fake.shape_env, is_backward=is_backward, is_inference=is_inference)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            graph.init_wrapper_code()
            graph._update_scheduler()
    return Unrun(module)


def counts(name, mode, backend):
    torch._dynamo.reset()
    kernel_bytes.clear()
    model = torch.compile(jobs.build(name, mode), backend=backend)
    jobs.step(model, name, mode)
    return model, {"kernels": len(kernel_bytes), "moved_bytes": sum(kernel_bytes)}


def live_bytes(function, *arguments):
    """After each allocation and free, while the result is still held."""
    with torch.profiler.profile(profile_memory=True) as profile:
        _held = function(*arguments)
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return list(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def measure(name, mode):
    _, cuda = counts(name, mode, lambda *graph: compile_fx.compile_fx(*graph, inner_compile=schedule_for_triton))
    model, cpu = counts(name, mode, "inductor")
    cpu["peak_bytes"] = max(live_bytes(jobs.step, model, name, mode))
    cpu["saved_bytes"] = live_bytes(jobs.forward, model, name, mode)[-1]
    return {"cpu": cpu, "cuda": cuda}


if __name__ == "__main__":
    config.force_disable_caches, config.compile_threads = True, 1
    if "--build" not in sys.argv:
        async_compile.AsyncCompile.cpp_pybinding = lambda *_: lambda *_: None
    note_kernels()
    pretend_to_have_an_h100()
    for case in sys.argv[1:]:
        if case != "--build":
            print(json.dumps(measure(*case.split(":"))), flush=True)
