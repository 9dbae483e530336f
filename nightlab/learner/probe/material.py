"""The probe's subjects: which are old and which are new, and the train, dev and test text of each."""

from dataclasses import dataclass

import numpy as np

from nightlab.errors import LabError
from nightlab.learner.passages import Passages, keys_in
from nightlab.text import note

TEST_BYTES, DEV_BYTES = 2**15, 2**13


@dataclass(frozen=True)
class Material:
    train: dict[str, Passages]
    dev: dict[str, Passages]
    test: dict[str, Passages]
    old: list[str]
    new: list[str]

    @classmethod
    def of(cls, texts: dict[str, Passages], new: list[str], is_full: bool, arm_bytes: int) -> "Material":
        """Without names for the new subjects, it takes the least like the rest, and then a middling one."""
        if unknown := [name for name in new if name not in texts]:
            raise LabError(f"There is no subject {unknown[0]!r}. There are: {', '.join(texts)}.")
        test_bytes, dev_bytes = min(TEST_BYTES, arm_bytes // 2), min(DEV_BYTES, arm_bytes // 4)
        test = {name: text.sample(test_bytes) for name, text in texts.items()}
        rest = {name: text.without(keys_in(test.values())) for name, text in texts.items()}
        dev = {name: text.sample(dev_bytes) for name, text in rest.items()}
        train = {name: text.without(keys_in(dev.values())) for name, text in rest.items()}
        if short := [name for name, text in train.items() if len(text) < arm_bytes]:
            note(
                f"Left out, for having under {arm_bytes + test_bytes + dev_bytes:,} distinct bytes: {', '.join(short)}."
            )
        train, dev, test = ({name: part[name] for name in texts if name not in short} for part in (train, dev, test))
        fewest_old, count = (4, max(2, len(new))) if is_full else (3, max(1, len(new)))
        if len(train) < fewest_old + count or set(new) & set(short):
            raise LabError(
                f"The probe needs {fewest_old} old subjects and {count} new, and those long enough are: "
                f"{', '.join(train) or 'none'}. Give a folder or a file for each."
            )
        others = [name for name in _by_strangeness(test) if name not in new]
        new = [*new, *[others[0], others[len(others) // 3]][: count - len(new)]]
        return cls(train, dev, test, [name for name in train if name not in new], new)


def _by_strangeness(texts: dict[str, Passages]) -> list[str]:
    """By how far the pairs of bytes in each are from those in all of them."""
    symbols = {name: text.symbols(0, len(text)) for name, text in texts.items()}
    shares = {
        name: np.bincount(each[:-1] * 257 + each[1:], minlength=257**2) / len(each) for name, each in symbols.items()
    }
    usual = np.mean(list(shares.values()), axis=0)
    return sorted(shares, key=lambda name: -np.abs(shares[name] - usual).sum())
