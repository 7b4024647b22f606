"""Load a causal language model into a ZeRO-3 engine, and export it as a folder that `from_pretrained` reads.

torchrun --standalone --nproc-per-node 2 scripts/export.py openai-community/gpt2 out
"""

import torch
from load import loaded_engine, parser, say, train_one_step
from transformers import AutoTokenizer

import zeroload

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("destination", help="the folder to write")
    options.add_argument("--train", action="store_true", help="train one step first")
    options.add_argument("--max-shard-size", default="5GB")
    arguments = options.parse_args()

    engine = loaded_engine(arguments.model)
    if arguments.train:
        train_one_step(engine, arguments.model)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    say(zeroload.save(engine, arguments.destination, max_shard_size=arguments.max_shard_size, processor=tokenizer))
    torch.distributed.destroy_process_group()
