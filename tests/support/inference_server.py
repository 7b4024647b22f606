"""Stands in for SGLang: a process outside the training group that takes weights by broadcast, on SGLang's routes.

What it has received goes into a plain transformers model. Run it with a port.
"""

import json
import math
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
import torch.distributed as dist


def init_custom_process_group(backend, init_method, world_size, rank, group_name):
    """A group that has nothing to do with the default one."""
    host, port = init_method.removeprefix("tcp://").split(":")
    store = dist.PrefixStore(group_name, dist.TCPStore(host, int(port), world_size, is_master=rank == 0))
    group = dist.distributed_c10d._new_process_group_helper(
        world_size, rank, [], backend, store, group_name, timeout=dist.default_pg_timeout
    )[0]
    dist.distributed_c10d._world.pg_group_ranks[group] = {one: one for one in range(world_size)}
    return group


class Routes:
    def init_weights_update_group(self, master_address, master_port, rank_offset, world_size, group_name, backend):
        address = f"tcp://{master_address}:{master_port}"
        self.group = init_custom_process_group(backend, address, world_size, rank_offset, group_name)

    def begin_weight_update(self):
        self.arriving = {}

    def update_weights_from_distributed(self, names, dtypes, shapes, load_format):
        assert load_format == "flattened_bucket"
        dtypes = [getattr(torch, dtype) for dtype in dtypes]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        dist.broadcast(flat := torch.empty(sum(sizes), dtype=torch.uint8), src=0, group=self.group)
        for name, dtype, shape, part in zip(names, dtypes, shapes, flat.split(sizes), strict=True):
            self.arriving[name] = part.view(dtype).view(shape)

    def end_weight_update(self):
        self.weights = vars(self).pop("arriving")

    def logits(self, config, tokens):
        import transformers

        cls = getattr(transformers, config["architectures"][0])
        model, info = cls.from_pretrained(
            None,
            config=cls.config_class(**config, experts_implementation="eager"),
            state_dict=dict(self.weights),
            output_loading_info=True,
        )
        assert not any(info.values()), info
        return {"names": list(self.weights), "logits": model.eval()(torch.tensor(tokens)).logits.tolist()}


class Handler(BaseHTTPRequestHandler):
    routes = Routes()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = json.dumps(getattr(self.routes, self.path[1:])(**body)).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer)


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    server = HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    print("ready", flush=True)
    server.serve_forever()
