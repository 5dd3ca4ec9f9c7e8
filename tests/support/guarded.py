"""Run plans with every piece of memory on its own, so that a step outside any of them is caught.

On the CPU each constant, result, temporary and scratch area lies against a page that cannot be
touched. On OpenCL each is a buffer of exactly its size, whose edges Oclgrind watches.
"""

import ctypes
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np

from primforge.api import backend, creation, dispatch, gpu_backend
from primforge.ir.launch import Address, Schedule, in_order
from primforge.targets import device, device_program
from primforge.targets.cpu import program, team
from primforge.targets.words import word_of
from tests.support.compare import POISON, check, fenced, substitute

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def guarded_bytes(nbytes, at_end, zeroed=False):
    memory, first = fenced(nbytes, 0 if zeroed else POISON, at_end)
    return memory[first : first + nbytes]


class _CpuProgram(NamedTuple):
    schedule: Schedule
    buffers: list
    row: object

    def run(self, arrays, at_end):
        memory = dict(zip(self.buffers, arrays, strict=True))
        for name, size in self.schedule.temporaries.items():
            memory[name] = guarded_bytes(size, at_end)
        for number, turn in in_order(self.schedule.launches):
            launch = self.schedule.launches[number].at_turn(turn)
            kernel, values = program._compiled(launch, self.row), []
            for name, dtype in kernel.arguments:
                value = launch.arguments[name]
                if isinstance(value, Address):
                    value = memory[value.buffer].ctypes.data + value.byte_offset
                values.append(word_of(value, dtype))
            words = guarded_bytes(8 * len(values), at_end)
            words.view(np.int64)[:] = values
            # Two runs with fresh scratch show that no task relies on what an earlier one left.
            for first, stop in ((launch.tasks // 2, launch.tasks), (0, launch.tasks // 2)):
                scratch = guarded_bytes(launch.scratch_bytes, at_end)
                if first < stop:
                    _KERNEL(kernel.address)(words.ctypes.data, first, stop, scratch.ctypes.data)


class _DeviceProgram:
    def __init__(self, schedule, buffers, runtime):
        self.sizes, self.runtime = list(schedule.temporaries.values()), runtime
        places = {name: number for number, name in enumerate([*buffers, *schedule.temporaries])}
        self.inner = device_program.DeviceProgram(Schedule(schedule.launches), places, runtime)
        self.scratch_bytes, self.count = self.inner.scratch_bytes, len(buffers)

    def launchers(self, buffers, queue):
        self.held = [self.runtime.allocate(size, queue) for size in self.sizes]
        everything = [*buffers[: self.count], *self.held, *buffers[self.count :]]
        return self.inner.launchers(everything, queue)


@contextmanager
def guarded(at_end):
    """Yields a set, which gathers the names of the kernels that are planned meanwhile."""
    seen = set()

    def scheduled(owner, plan, misaligned):
        schedule = owner.schedule(plan, misaligned)
        seen.update(launch.implementation for launch in schedule.launches)
        return schedule

    def for_cpu(self, plan, buffers, misaligned):
        return _CpuProgram(scheduled(self, plan, misaligned), buffers, self.row)

    def for_device(self, plan, buffers, misaligned):
        return _DeviceProgram(scheduled(self, plan, misaligned), buffers, self.device)

    def launch(steps, result, *arrays):
        steps.run(arrays, at_end)
        return result

    def allocate(nbytes, zeroed=False):
        return guarded_bytes(nbytes, at_end, zeroed)

    def exactly(self, nbytes, queue):
        return self.buffer(self.reserve(max(nbytes, 1), queue), nbytes, queue)

    with ExitStack() as patches:
        for owner, name, replacement in [
            (backend.CpuBackend, "assemble", for_cpu),
            (team, "launch_function", lambda: launch),
            (creation, "allocate", allocate),
            (dispatch, "allocate", allocate),
            (dispatch, "_LARGEST_UNALIGNED_RESULT", -1),
            (gpu_backend.GpuBackend, "assemble", for_device),
            (device.Device, "allocate", exactly),
        ]:
            patches.enter_context(mock.patch.object(owner, name, replacement))
        dispatch.reset()
        patches.callback(dispatch.reset)
        yield seen


def check_guarded(call, configuration, at_end):
    """An operand's seed says at which end its own guard is."""

    def turned(_, operand):
        return replace(operand, seed=operand.seed & ~3 | (0 if at_end else 3))

    arguments = substitute(call.arguments, "", turned)
    with guarded(at_end) as seen:
        check(replace(call, arguments=arguments, configuration=configuration))
    return seen
