"""llama.cpp with F16 weights, in process: it pays nothing for HTTP, and gets its best settings."""

import ctypes
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from ops.benchmarks.gguf_file import convert
from ops.benchmarks.peers import Task, answer_tasks


class LlamaPeer:
    def __init__(self, folder: Path, threads: int) -> None:
        self._threads = threads
        self._silence = llama_cpp.llama_log_callback(lambda *_: None)
        llama_cpp.llama_log_set(self._silence, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as scratch:
            convert(folder, path := Path(scratch) / "model.gguf")
            params = llama_cpp.llama_model_default_params()
            self._model = llama_cpp.llama_model_load_from_file(bytes(path), params)
        if not self._model:
            sys.exit("llama.cpp could not load the converted model")
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        print(llama_cpp.llama_print_system_info().decode(), file=sys.stderr)

    def __call__(self, task: Task) -> float:
        """Flash attention on and off; a prefix copied to each sequence, and shared in one cache."""
        layouts = (False, True) if task.shared else (False,)
        return min(self._time(task, flash, one) for flash in (True, False) for one in layouts)

    def _time(self, task: Task, flash: bool, unified: bool) -> float:
        context = self._open(task, flash, unified)
        memory = llama_cpp.llama_get_memory(context)
        self._step(context, [[0] * 8], 0)
        llama_cpp.llama_memory_clear(memory, True)

        start, cpu_start = time.perf_counter(), time.process_time()
        if task.shared:
            self._step(context, [task.shared], 0)
            for sequence in range(1, len(task.prompts)):
                llama_cpp.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
        rows, position = task.prompts, len(task.shared)
        for _ in range(task.output_tokens):
            tokens = self._step(context, rows, position)
            rows, position = [[token] for token in tokens], position + len(rows[0])
        seconds = time.perf_counter() - start
        # Its threads spin, so on an idle machine they are always busy.
        if (busy := (time.process_time() - cpu_start) / seconds / self._threads) < 0.9:
            print(f"warning: llama.cpp had its cores only {busy:.0%} of the time", file=sys.stderr)
        llama_cpp.llama_free(context)
        return seconds

    def _open(self, task: Task, flash: bool, unified: bool) -> Any:
        sequences, own = len(task.prompts), len(task.prompts[0])
        params = llama_cpp.llama_context_default_params()
        copies = 1 if unified else sequences
        params.n_ctx = copies * len(task.shared) + sequences * (own + task.output_tokens)
        params.n_batch = max(len(task.shared), sequences * own)
        params.n_ubatch = 128 if sequences == 1 else 512
        params.n_seq_max = sequences
        params.n_threads = params.n_threads_batch = self._threads
        params.flash_attn_type = int(flash)
        params.kv_unified = unified
        return llama_cpp.llama_init_from_model(self._model, params) or sys.exit("no context")

    def _step(self, context: Any, rows: Sequence[Sequence[int]], position: int) -> list[int]:
        """Appends rows[i] to sequence i, and returns each one's likeliest next token."""
        width = len(rows[0])
        batch = llama_cpp.llama_batch_init(len(rows) * width, 0, 1)
        batch.n_tokens = len(rows) * width
        for index in range(batch.n_tokens):
            sequence, offset = divmod(index, width)
            batch.token[index], batch.pos[index] = rows[sequence][offset], position + offset
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            batch.logits[index] = offset == width - 1
        if status := llama_cpp.llama_decode(context, batch):
            sys.exit(f"llama_decode returned {status}")
        ends = range(width - 1, batch.n_tokens, width)
        llama_cpp.llama_batch_free(batch)
        logits = (llama_cpp.llama_get_logits_ith(context, end) for end in ends)
        return [int(np.ctypeslib.as_array(row, (self._vocab,)).argmax()) for row in logits]


if __name__ == "__main__":
    answer_tasks(LlamaPeer)
