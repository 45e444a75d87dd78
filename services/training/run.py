"""One run from start to finish: answers, then the head, its files and its report."""

import gc
import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec
import torch

from outrider.checkpoint.contents import weights_digest
from outrider.checkpoint.heads import REPEATS_KEY
from outrider.errors import UserError
from outrider.protocol.settings import Settings
from outrider.training.acceptance import REPEAT_LENGTHS, Acceptance, measure
from outrider.training.answering import Answerer
from outrider.training.fitting import fit
from outrider.training.gathering import gather
from outrider.training.head import Design
from outrider.training.migration import TokenizePrompts, migrate
from outrider.training.workspace import Workspace, save_tensors, writing
from outrider.worker.kernels.select import KernelChoice

ANSWERING_SHARE = 0.5  # Of the time.
ENDING_SHARE = 0.01  # For the last step, the report and the files.


@dataclass(frozen=True, slots=True)
class Budget:
    seconds: float
    sample_bytes: int
    new_tokens: int


def train(
    settings: Settings,
    prompts: list[list[int]],
    output: Path,
    budget: Budget,
    tokenize: TokenizePrompts,
) -> Acceptance:
    """Trains a head on the prompts. `tokenize` encodes them anew, to recognise an older run."""
    design = Design.for_target(settings.model)
    identity = run_identity(settings, prompts)
    migrate(output / "training", settings, tokenize, identity)
    workspace = Workspace(output / "training", identity)

    torch.set_num_threads(1 if settings.kernel_backend == "native" else settings.cpu_threads)
    with torch.no_grad():
        corpus = gather(
            workspace,
            prompts,
            lambda: Answerer(settings, design.taps, budget.new_tokens),
            ANSWERING_SHARE * budget.seconds,
            budget.sample_bytes,
        )
    if not (corpus.part(held_out=True) and corpus.part(held_out=False)):
        raise UserError("the model gave too few answers to train on; raise --minutes")
    gc.collect()  # The model's memory is the head's now.

    torch.set_num_threads(settings.cpu_threads)
    torch.set_flush_denormal(True)  # Softmax makes many, and each slows a CPU's matmul.
    seconds = max(1, (1 - ENDING_SHARE) * budget.seconds - corpus.seconds)
    with torch.enable_grad():
        head = fit(workspace, corpus, design, KernelChoice.of(settings, 0).device, seconds)
    acceptance = measure(head, corpus.part(held_out=True), repeats=REPEAT_LENGTHS)
    save_tensors(output / "model.safetensors", head.published(), {"format": "pt"})
    for name, content in (
        ("config", design.config(settings.model) | {REPEATS_KEY: acceptance.shortest_repeat}),
        ("report", asdict(acceptance)),
    ):
        with writing(path := output / f"{name}.json"):
            path.write_text(json.dumps(content, indent=2) + "\n")
    return acceptance


def run_identity(settings: Settings, prompts: list[list[int]]) -> str:
    """Returns what a saved run must share with this one to be resumed. It reads every weight."""
    weights = None if settings.load_format == "dummy" else weights_digest(settings)
    return hashlib.sha256(msgspec.json.encode([settings.fingerprint, weights, prompts])).hexdigest()
