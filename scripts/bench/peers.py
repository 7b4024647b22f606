"""Other loaders, each filling the same partitions from the same ranges. Each function makes a contender."""

import math

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file

from bench.harness import Absent, own_ranges, own_slices

_NOT_INSTALLED = Absent("it needs the `bench` extra")


def gathered_recipe(model, path):
    """What DeepSpeed's documentation advises: rank 0 maps the file, and fills each module while it is gathered."""
    import deepspeed

    def run():
        if dist.get_rank() == 0:
            state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, mmap=True)
        for prefix, module in model.named_modules():
            parameters = dict(module.named_parameters(prefix, recurse=False))
            with deepspeed.zero.GatheredParameters(list(parameters.values()), modifier_rank=0), torch.no_grad():
                for name, parameter in parameters.items() if dist.get_rank() == 0 else ():
                    parameter.copy_(state[name])

    return run


def get_slice(model, path):
    slices = list(own_slices(model))

    def run():
        with safe_open(path, "pt") as file:
            for name, start, values in slices:
                stored = file.get_slice(name)
                row = math.prod(stored.get_shape()[1:])
                rows = stored[start // row : -(-(start + len(values)) // row)]
                values.copy_(rows.view(-1)[start % row :][: len(values)])

    return run


def sharded_state(model):
    """The partitions, as `torch.distributed.checkpoint` takes them."""
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    parts = {name: parameter.ds_tensor.detach() for name, parameter in model.named_parameters()}
    mesh = DeviceMesh.from_group(dist.group.WORLD, next(iter(parts.values())).device.type)
    return {name: DTensor.from_local(part, mesh, [Shard(0)]) for name, part in parts.items()}


def dcp(model, folder):
    """From its own format, to which the model is first saved."""
    from torch.distributed import checkpoint

    state = sharded_state(model)
    if not (folder / ".metadata").exists():
        checkpoint.save(state, checkpoint_id=folder)
    return lambda: checkpoint.load(state, checkpoint_id=folder)


def fastsafetensors(model, path):
    """Through its copier, since its loader reads only whole tensors."""
    try:
        from fastsafetensors import SafeTensorsFileLoader, SafeTensorsMetadata
    except ImportError:
        return _NOT_INSTALLED
    slices = list(own_slices(model))
    ranges = sorted((position, position + values.nbytes) for values, position in own_ranges(model, path))

    def run():
        loader = SafeTensorsFileLoader(None, str(slices[0][2].device), nogds=True)
        header = SafeTensorsMetadata.from_file(str(path), loader.framework)
        copier = loader.copier_constructor(header, loader.device, loader.framework)
        copier.set_byte_ranges(ranges)
        buffer = copier.submit_io(False, 16 << 20)
        tensors = copier.wait_io(buffer)
        for name, start, values in slices:
            values.copy_(tensors[name].get_raw().view(-1)[start : start + len(values)])
        loader.framework.free_tensor_memory(buffer, loader.device)
        loader.close()

    return run


def model_streamer(model, path, url=None):
    """With a URL, it reads the copy of the file that is there."""
    try:
        from runai_model_streamer import FileChunks, FileStreamer
    except ImportError:
        return _NOT_INSTALLED
    ranges = sorted(own_ranges(model, path), key=lambda one: one[1])
    positions, sizes = [position for _, position in ranges], [values.nbytes for values, _ in ranges]
    request = FileChunks(0, url or str(path), positions, sizes)

    def run():
        with FileStreamer() as streamer:
            streamer.stream_files([request], owned=False)  # So that it reuses its buffers.
            for _, index, data in streamer.get_chunks():
                ranges[index][0].view(torch.uint8).copy_(data.view(-1))

    return run
