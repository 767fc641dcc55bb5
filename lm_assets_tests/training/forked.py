"""Runs a function in several processes over gloo. They are forked, and so have nothing to import."""

import multiprocessing
import os
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as distributed
from accelerate.state import AcceleratorState

from lm_assets.backends.worker_process import group_settings
from lm_assets.data.dataset.order import Budget
from lm_assets.models.adapters.adapted import NewAdapter
from lm_assets.models.adapters.target_layers import target_layers
from lm_assets.models.distributed import process_group
from lm_assets.models.distributed.sharding import shard
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.network import Network
from lm_assets.recipe.schema import Adapter, Tracking, Train
from lm_assets.training.checkpoint.checkpoints import Checkpoints
from lm_assets.training.checkpoint.run_state import RunState
from lm_assets.training.loop import Loop
from lm_assets.training.trackers import Trackers

CPU = torch.device("cpu")


def together(size, work, precision="fp32"):
    """What `work(group)` gives in each process."""

    def run(rank):
        torch.set_num_threads(1)
        os.environ |= group_settings(rank, size, rank, size, f"file://{scratch}/rendezvous")
        os.environ["OMP_NUM_THREADS"] = "1"
        AcceleratorState._reset_state(reset_partial_state=True)  # An earlier test may have left one.
        process_group._TIMEOUT = timedelta(seconds=120)
        torch.save(work(process_group.ProcessGroup.join(precision)), Path(scratch, str(rank)))
        distributed.barrier()

    with TemporaryDirectory() as scratch:
        processes = [multiprocessing.get_context("fork").Process(target=run, args=[n]) for n in range(size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0] * size
        return [torch.load(Path(scratch, str(rank))) for rank in range(size)]


def loop_of(model, group, folder, examples=(), sharded=False, lora=False, tokens=(), url=None, **settings):
    train = Train(**{"steps": 4, "batch_size": 4, "learning_rate": 1e-3, "checkpoint_every": 2} | settings)
    precision = settings.get("precision", "fp32")
    if sharded:
        shard(model.requires_grad_(not lora), torch.float32, CPU, torch_dtype(precision))
    network = Network(model, precision, 256, train.micro_batch_tokens, group)
    if lora:
        torch.manual_seed(0)
        adapter = Adapter(init="default")
        with network.vocabulary.gathered():
            NewAdapter(model, adapter, target_layers(model, adapter), None, list(tokens), 0)
    budget, state = Budget(train, len(examples) or 4, 1, 1), RunState(network.micro_batch_tokens)
    trackers = Trackers(Tracking(), folder, "", {}, print)
    return Loop(
        network, train, budget, examples, examples[:3], None, state, Checkpoints(folder, url), trackers, print
    )
