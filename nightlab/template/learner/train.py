"""The experiment: nightlab's continual learner, on raw bytes. Run it with `python train.py`."""

import time
from dataclasses import asdict, dataclass

import prepare
from nightlab.learner.growth import tend
from nightlab.learner.lab_model import LabModel
from nightlab.learner.recipe import PRESETS
from prepare import DEVICE, MAX_SEQ_LEN, SEED, TIME_BUDGET

COOLDOWN = 0.6  # the share of the run over which the rate falls; unlike a life, a run has an end
WINDOW = 256  # bytes of context
ROWS = 4  # windows in each update


@dataclass(frozen=True)
class Knobs:
    """Any field of nightlab.learner.recipe.Recipe can be added. The rest are those of the preset `small`."""

    width: int = 128
    prelude: int = 2
    max_depth: int = 4
    expert_width: int = 128
    top_k: int = 2
    resident: int = 8
    rate: float = 0.002
    trunk: float = 1.0
    weight_decay: float = 0.1
    halt_prior: float = 0.4
    halt_weight: float = 0.01


def main() -> None:
    began, tokenizer, window = time.monotonic(), prepare.Tokenizer.from_directory(), min(WINDOW, MAX_SEQ_LEN)
    if tokenizer.encode("naïve") != list("naïve".encode()) or tokenizer.get_vocab_size() > 260:
        raise SystemExit("The learner reads bytes. Put `vocabulary: bytes` in lab.yaml.")
    lengths = {"chunk": ROWS * window, "context_start": window, "context_end": window}
    recipe = PRESETS["small"].changed(**lengths | asdict(Knobs()))
    model = LabModel(recipe, tokenizer.get_vocab_size(), DEVICE, SEED)
    learner, state = model.learner, model.learner.state
    batches = prepare.make_dataloader(tokenizer, 1, ROWS * window, "train")

    prepare.start_clock()
    tended, shown = 0, 0.0
    while (seconds := prepare.elapsed()) < TIME_BUDGET:
        state.pace = min(1, (1 - seconds / TIME_BUDGET) / COOLDOWN)
        inputs, targets, epoch = next(batches)
        loss = model.learn(inputs, targets)
        if state.read - tended >= recipe.growth_every:
            state.control.gap = 0 if epoch == 1 else None  # in the first epoch, the training loss is on unread text
            tend(learner, wanted=set())
            tended = state.read
        if seconds - shown >= 1:
            prepare.log_loss(state.loss or loss)
            print(f"\r{seconds:4.0f} s  loss {state.loss:.3f}  {len(state.experts)} experts", end="", flush=True)
            shown = seconds

    val_bpb = prepare.evaluate_bpb(model, tokenizer, 8)
    print(f"\n{model.summary(val_bpb, seconds, time.monotonic() - began)}")


if __name__ == "__main__":
    main()
