"""Chess games between two hasty players, who develop, castle, take what is offered and seldom give pieces away."""

import math
from collections import Counter
from collections.abc import Iterator
from random import Random

from nightlab.learner.mixture.chess import EMPTY, START, Move, Position, is_attacked, is_in_check

DRAW = "1/2-1/2"
MOST_PLIES = 140  # then a draw is agreed, before the 75-move rule can apply
# In pawns.
WORTH = {"P": 1, "N": 3, "B": 3, "R": 5, "Q": 9, "K": 0, EMPTY: 0}
WORTH |= {piece.lower(): worth for piece, worth in WORTH.items()}
WHIM = 0.35  # the most that chance adds to a move's appeal
HOPELESS = 12  # a player who is so far behind resigns; each counts the pieces at every fifth move


def _appeal(piece: str, square: int) -> float:
    """What a piece is worth on a square."""
    file, advanced = square % 8, square // 8 if piece.isupper() else 7 - square // 8
    central = 3.5 - abs(file - 3.5)
    active = central + 3.5 - abs(advanced - 3.5)
    bonus = {
        "P": advanced * (0.02 + 0.006 * central**3) if advanced < 4 else 0.03 * advanced**2,
        "N": 0.09 * active,
        "B": 0.04 * active + 0.12 * (advanced > 0),
        "R": 0.05 * central,
        "Q": 0.02 * active,
        "K": 0.6 * (file in (1, 2, 6)) - 0.2 * advanced,
    }
    return WORTH[piece] + bonus[piece.upper()]


APPEAL = {piece: [_appeal(piece, square) for square in range(64)] for piece in WORTH if piece != EMPTY}


def games(dice: Random) -> Iterator[str]:
    """Each is one line of PGN movetext, which ends with the result."""
    while True:
        yield " ".join(_play(dice))


def _play(dice: Random) -> list[str]:
    position, words = START, list[str]()
    seen = Counter(["".join(START.board)])
    for ply in range(MOST_PLIES + 1):
        candidates, loss = position.candidates(), "0-1" if position.white else "1-0"
        choice, is_check = _choose(position, candidates, dice), is_in_check(position.board, position.white)
        if is_check:
            words[-1] += "+" if choice else "#"
        if not choice:
            return [*words, loss if is_check else DRAW]
        pieces = "".join(position.board)
        if ply % 10 < 2 and _lead(pieces) * (1 if position.white else -1) <= -HOPELESS:
            return [*words, loss]
        if ply == MOST_PLIES or seen[pieces] >= 3 or not any(piece in pieces for piece in "PRQprq"):
            break
        words += [f"{ply // 2 + 1}."] * position.white + [position.notation(choice[0], candidates)]
        position = choice[1]
        seen["".join(position.board)] += 1
    return [*words, DRAW]


def _choose(position: Position, candidates: list[Move], dice: Random) -> tuple[Move, Position] | None:
    """The most appealing legal move, if there is one. Only the few that could be best are tried on the board."""
    board, chance = position.board, dice.random
    hopes = [
        APPEAL[landing][target] - APPEAL[board[origin]][origin] + WORTH[board[target]] + WHIM * chance()
        for origin, target, landing in candidates
    ]
    best, choice = -math.inf, None
    for index in sorted(range(len(hopes)), key=hopes.__getitem__, reverse=True):
        if hopes[index] <= best:
            break
        _, target, landing = move = candidates[index]
        risk = WORTH[landing] if is_attacked(board, target, not position.white) else 0
        if risk == 1 and is_attacked(board, target, position.white):  # a guarded pawn is only traded
            risk = 0
        if hopes[index] - risk > best and (after := position.after(move)):
            best, choice = hopes[index] - risk, (move, after)
    return choice


def _lead(pieces: str) -> int:
    """White's, in material."""
    return sum(WORTH[piece] * (pieces.count(piece) - pieces.count(piece.lower())) for piece in "PNBRQ")
