"""A stand-in for CUDA that records each call, and is as unforgiving as the real thing.

A copy from pinned memory runs only when its event is waited for, and pinned memory is overwritten once it is let go.
"""

import contextlib
import ctypes
import threading
import weakref

import numpy as np
import torch

from shardflow.execute import cuda


class _Event:
    def __init__(self, gpu, copies):
        self._gpu = gpu
        self._copies = copies

    def query(self):
        return not self._copies

    def synchronize(self):
        with self._gpu.lock:
            for target, address in self._copies:
                ctypes.memmove(target.data_ptr(), address, target.nbytes)
            self._copies = []


class _Stream:
    def __init__(self, gpu, name):
        self._gpu = gpu
        self.name = name
        self.copies = []

    def record_event(self):
        event = _Event(self._gpu, self.copies)
        self.copies = []
        self._gpu.note("event", self.name)
        return event

    def wait_event(self, event):
        self._gpu.note("wait", self.name)
        event.synchronize()


class RecordingCuda:
    """Tensors on its devices are ordinary ones, whose addresses it knows."""

    def __init__(self, monkeypatch, count=4):
        self.calls = []  # the call, its subject, and the thread
        self.lock = threading.RLock()
        self.is_initialized = False
        self.current = 0
        self.reserved = {}
        self.side_streams = []
        self._loops = _Stream(self, "loop's")
        self._local = threading.local()
        self._pinned = []
        self._placed = {}
        self._real = {"to": torch.Tensor.to, "empty": torch.empty, "empty_like": torch.empty_like}
        functions = {
            "is_available": self._start,
            "is_initialized": lambda: self.is_initialized,
            "device_count": lambda: count,
            "current_device": lambda: self.current,
            "set_device": self.set_device,
            "memory_reserved": lambda index: self.reserved.get(index, 0),
            "device": lambda device: contextlib.nullcontext(),
            "Stream": self._new_stream,
            "stream": self._on_stream,
            "current_stream": lambda device: self._loops,
        }
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch, "empty", self._empty)
        monkeypatch.setattr(torch, "empty_like", self._empty_like)
        monkeypatch.setattr(torch.Tensor, "to", lambda *arguments, **options: self._to(*arguments, **options))
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: self._is_pinned(tensor))
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: self.device_of(tensor) is not None))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: self._record(tensor, stream))
        monkeypatch.setattr(cuda, "side_stream", cuda.functools.cache(cuda.side_stream.__wrapped__))

    def note(self, call, subject):
        self.calls.append((call, subject, threading.current_thread().name))

    def subjects(self, call):
        return [subject for each, subject, _ in self.calls if each == call]

    def _start(self):
        self.note("start", None)  # after is_available, a forked child can no longer use CUDA
        return True

    def set_device(self, index):
        self.is_initialized = True
        self.current = index

    def _new_stream(self, device):
        self.side_streams.append(_Stream(self, f"side {device.index}"))
        return self.side_streams[-1]

    @contextlib.contextmanager
    def _on_stream(self, stream):
        self._local.stream = stream
        yield
        self._local.stream = None

    def _pin(self, size):
        memory = np.zeros(size + 1, np.uint8)
        self._pinned.append(memory)
        view = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(view, memory.fill, 0xAB)
        self.note("pin", size)
        return torch.from_numpy(view)

    def _empty(self, *shape, pin_memory=False, **options):
        return self._pin(*shape) if pin_memory else self._real["empty"](*shape, **options)

    def _empty_like(self, tensor, pin_memory=False):
        like = self._real["empty_like"](tensor)
        return self._pin(like.nbytes).view(like.dtype).as_strided(like.shape, like.stride()) if pin_memory else like

    def _is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - memory.ctypes.data < len(memory) for memory in self._pinned)

    def device_of(self, tensor):
        found = self._placed.get(cuda.dense_parts(tensor)[-1].data_ptr())
        return found and found[0]

    def _to(self, tensor, device=None, *others, non_blocking=False, **options):
        if not isinstance(device, torch.device) or device.type != "cuda":
            return self._real["to"](tensor, *filter(None, [device]), *others, **options)
        stream = getattr(self._local, "stream", None) or self._loops
        is_deferred = non_blocking and tensor.layout is torch.strided and self._is_pinned(tensor)
        target = self._real["empty_like"](tensor).zero_() if is_deferred else tensor.clone()
        if is_deferred:
            stream.copies.append((target, tensor.data_ptr()))
        self._placed[cuda.dense_parts(target)[-1].data_ptr()] = device.index, target
        self.note("copy" if is_deferred else "blocking copy", stream.name)
        return target.detach()

    def _record(self, tensor, stream):
        assert tensor.layout is torch.strided, "torch has no record_stream for other layouts"
        self.note("record", stream.name)
