"""The rules of chess, and standard algebraic notation.

Square 0 is a1 and 63 is h8. White's pieces are capitals, as in FEN, and an empty square is a dot.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

Move = tuple[int, int, str]  # origin, target, and the piece that lands there

EMPTY = "."
PIECES = {True: "PNBRQK", False: "pnbrqk"}  # by whether they are White's
SQUARES = [file + rank for rank in "12345678" for file in "abcdefgh"]
STRAIGHT = ((0, 1), (1, 0), (0, -1), (-1, 0))
DIAGONAL = ((1, 1), (1, -1), (-1, -1), (-1, 1))
JUMPS = ((1, 2), (2, 1), (2, -1), (1, -2), (-1, -2), (-2, -1), (-2, 1), (-1, 2))


def _rays(steps: Sequence[tuple[int, int]], reach: int) -> list[list[list[int]]]:
    """For each square, the squares along each direction, nearest first."""

    def ray(square: int, across: int, up: int) -> list[int]:
        places = ((square % 8 + across * far, square // 8 + up * far) for far in range(1, reach + 1))
        return [file + 8 * rank for file, rank in places if 0 <= file < 8 and 0 <= rank < 8]

    return [[squares for step in steps if (squares := ray(square, *step))] for square in range(64)]


RAYS = {"N": _rays(JUMPS, 1), "B": _rays(DIAGONAL, 7), "R": _rays(STRAIGHT, 7)}
RAYS |= {"Q": _rays(STRAIGHT + DIAGONAL, 7), "K": _rays(STRAIGHT + DIAGONAL, 1)}
RAYS |= {piece.lower(): rays for piece, rays in RAYS.items()}
RAYS |= {"P": _rays([(-1, 1), (1, 1)], 1), "p": _rays([(-1, -1), (1, -1)], 1)}  # where a pawn captures
# A square is attacked from wherever a piece on it could capture one of its own kind.
ATTACKERS = {
    True: [(RAYS["p"], "P"), (RAYS["B"], "BQ"), (RAYS["R"], "RQ"), (RAYS["N"], "N"), (RAYS["K"], "K")],
    False: [(RAYS["P"], "p"), (RAYS["B"], "bq"), (RAYS["R"], "rq"), (RAYS["N"], "n"), (RAYS["K"], "k")],
}


class Position(NamedTuple):
    board: list[str]
    white: bool  # is to move
    castles: frozenset[int]  # the squares of the rooks that still may
    passed: int | None = None  # the square that a pawn has just skipped

    def candidates(self) -> list[Move]:
        """The legal moves, and those that would be but for leaving the king in check."""
        board, own = self.board, PIECES[self.white]
        moves = self._castlings()
        for origin, piece in enumerate(board):
            if piece == own[0]:
                self._add_pawn_moves(origin, moves)
            elif piece in own:
                for ray in RAYS[piece][origin]:
                    for target in ray:
                        if (occupant := board[target]) not in own:
                            moves.append((origin, target, piece))
                        if occupant != EMPTY:
                            break
        return moves

    def after(self, move: Move) -> "Position | None":
        """None if that candidate leaves the king in check."""
        (origin, target, landing), board = move, self.board.copy()
        kind, castles, passed = board[origin].upper(), self.castles, None
        board[origin], board[target] = EMPTY, landing
        if kind == "P" and target == self.passed:
            board[origin // 8 * 8 + target % 8] = EMPTY
        elif kind == "P" and abs(target - origin) == 16:
            passed = (origin + target) // 2
        elif kind == "K":
            castles -= {0, 7} if self.white else {56, 63}
            if abs(target - origin) == 2:
                corner = origin + 3 if target > origin else origin - 4
                board[corner], board[(origin + target) // 2] = EMPTY, board[corner]
        if is_in_check(board, self.white):
            return None
        return Position(board, not self.white, castles - {origin, target}, passed)

    def notation(self, move: Move, candidates: Iterable[Move]) -> str:
        """Without the mark for check or mate."""
        origin, target, landing = move
        kind, (file, rank) = self.board[origin].upper(), tuple(SQUARES[origin])
        if kind == "P":
            promotion = f"={landing.upper()}" if landing.upper() != "P" else ""
            return (f"{file}x" if origin % 8 != target % 8 else "") + SQUARES[target] + promotion
        if kind == "K" and abs(target - origin) == 2:
            return "O-O" if target > origin else "O-O-O"
        alike = (other for other in candidates if other[1] == target and self.board[other[0]] == landing)
        rivals = "".join(SQUARES[other[0]] for other in alike if other != move and self.after(other))
        which = "" if not rivals else file if file not in rivals else rank if rank not in rivals else file + rank
        return kind + which + ("x" if self.board[target] != EMPTY else "") + SQUARES[target]

    def _add_pawn_moves(self, origin: int, moves: list[Move]) -> None:
        board, pawn = self.board, self.board[origin]
        step, advanced = (8, origin // 8) if self.white else (-8, 7 - origin // 8)
        targets = []
        if board[origin + step] == EMPTY:
            targets.append(origin + step)
            if advanced == 1 and board[origin + 2 * step] == EMPTY:
                targets.append(origin + 2 * step)
        for (target,) in RAYS[pawn][origin]:
            if board[target] in PIECES[not self.white] or target == self.passed:
                targets.append(target)
        for target in targets:
            for landing in PIECES[self.white][1:5] if advanced == 6 else pawn:
                moves.append((origin, target, landing))

    def _castlings(self) -> list[Move]:
        board, king = self.board, 4 if self.white else 60
        return [
            (king, king + 2 * step, board[king])
            for corner, step in ((king + 3, 1), (king - 4, -1))
            if corner in self.castles
            and set(board[king + step : corner : step]) == {EMPTY}
            and not any(is_attacked(board, square, not self.white) for square in (king, king + step))
        ]


START = Position(list("RNBQKBNR" + "P" * 8 + EMPTY * 32 + "p" * 8 + "rnbqkbnr"), True, frozenset({0, 7, 56, 63}))


def is_in_check(board: list[str], white: bool) -> bool:
    return is_attacked(board, board.index("K" if white else "k"), not white)


def is_attacked(board: list[str], square: int, by_white: bool) -> bool:
    for rays, attackers in ATTACKERS[by_white]:
        for ray in rays[square]:
            for other in ray:
                if (piece := board[other]) != EMPTY:
                    if piece in attackers:
                        return True
                    break
    return False
