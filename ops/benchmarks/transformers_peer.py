"""transformers on a static batch, in process, in float32 and bfloat16."""

import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ops.benchmarks.peers import Task, answer_tasks


class TransformersPeer:
    def __init__(self, folder: Path, threads: int) -> None:
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self._models = [AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)]
        if torch.cpu._is_avx512_bf16_supported():  # Elsewhere it is several times slower.
            self._models.append(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16))

    def __call__(self, task: Task) -> float:
        return min(_time(model, task) for model in self._models)


def _time(model: Any, task: Task) -> float:
    start = time.perf_counter()
    cache = None
    if task.shared:
        cache = model(torch.tensor([task.shared]), logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(len(task.prompts))
    tokens = torch.tensor(task.prompts)
    for _ in range(task.output_tokens):
        step = model(tokens, cache=cache, logits_to_keep=1)
        tokens, cache = step.logits.argmax(-1), step.past_key_values
    return time.perf_counter() - start


if __name__ == "__main__":
    answer_tasks(TransformersPeer)
