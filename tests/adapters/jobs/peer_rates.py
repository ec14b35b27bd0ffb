"""Runs other trainers' own schedulers for 100 steps, and prints their rates as JSON."""

import importlib
import importlib.util
import json
import os
import sys
import types

import torch

from paceline.torch import Scheduler

os.environ["DS_ACCELERATOR"] = "cpu"


def part_of_a_package(name, *, first=None, without=None):
    """One module alone. The rest of these packages needs GPUs, or clients for cloud storage."""
    for absent, names in (without or {}).items():
        sys.modules[absent] = types.SimpleNamespace(**names)
    for end in (i for i, letter in enumerate(name) if letter == "."):
        if name[:end] not in sys.modules:
            spec = importlib.util.find_spec(name[:end])
            sys.modules[name[:end]] = importlib.util.module_from_spec(spec)
    importlib.import_module(first or name)
    return vars(importlib.import_module(name))


def rates(opt, after_update):
    used = []
    for done in range(1, 101):
        used.append(opt.param_groups[0]["lr"])
        opt.step()
        after_update(done)
    return used


def timm(code, opt):
    return rates(opt, eval(code, {**part_of_a_package("timm.scheduler"), "opt": opt}).step)


def deepspeed(code, opt):
    scheduler = eval(
        code, {**vars(importlib.import_module("deepspeed.runtime.lr_schedules")), "opt": opt}
    )
    return rates(opt, lambda _: scheduler.step())


def titan_container():
    configurable = type("Configurable", (), {"Config": object})
    without = {
        "torchtitan.config": {"Configurable": configurable},
        "torchtitan.components.optim.optimizer": {"OptimizersContainer": list},
    }
    name = "torchtitan.components.optim.lr_scheduler"
    return part_of_a_package(name, without=without)["LRSchedulersContainer"]


def torchtitan(code, opt):
    config = eval(code, {"Config": titan_container().Config})
    container = config.build(optimizers=[opt], training_steps=100)
    return rates(opt, lambda _: container.step())


def megatron(code, opt):
    name, first = "megatron.core.optimizer_param_scheduler", "megatron.core.parallel_state"
    kind = part_of_a_package(name, first=first)["OptimizerParamScheduler"]
    fixed = {"init_lr": 0, "max_lr": 0.1, "lr_decay_steps": 100, "start_wd": 0, "end_wd": 0}
    scheduler = kind(opt, **fixed | eval(code), wd_incr_steps=1, wd_incr_style="constant")
    return rates(opt, lambda _: scheduler.step(increment=1))


def olmo(code, _):
    without = {
        "cached_path": {"cached_path": None},
        "olmo_core.distributed.utils": {"get_rank": None},
        "olmo_core.optim.config": {"INITIAL_LR_FIELD": "initial_lr", "LR_FIELD": "lr"},
    }
    scheduler = eval(code, dict(part_of_a_package("olmo_core.optim.scheduler", without=without)))
    return [scheduler.get_lr(0.1, step, 100) for step in range(100)]


def held_by_torchtitan(opt):
    container = titan_container()([opt], lambda _: 1)
    container.schedulers = [Scheduler(opt, "0.5 ** step")]
    container.step()
    container.step()
    seen = [container.get_metrics(), container.state_dict()]
    container.load_state_dict({"last_epoch": 3})
    return [*seen, container.get_metrics()]


def sgd():
    return torch.optim.SGD([torch.zeros(1)], lr=0.1)


PEERS = {"timm": timm, "DeepSpeed": deepspeed, "torchtitan": torchtitan}
PEERS |= {"Megatron-LM": megatron, "OLMo-core": olmo}
results = {peer + code: PEERS[peer](code, sgd()) for peer, code, _ in json.loads(sys.argv[1])}
print(json.dumps({**results, "held": held_by_torchtitan(sgd())}))
