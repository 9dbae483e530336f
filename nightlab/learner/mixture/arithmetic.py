"""Arithmetic problems, each with its worked steps."""

import math
from collections.abc import Iterator
from fractions import Fraction
from random import Random
from typing import NamedTuple

PLACES = ("ones", "tens", "hundreds", "thousands", "ten thousands", "hundred thousands")


class Problem(NamedTuple):
    question: str
    steps: list[str]
    answer: object


def problems(dice: Random) -> Iterator[str]:
    kinds = (add, subtract, multiply, divide, add_fractions, common_divisor, brackets, percentage, solve)
    while True:
        question, steps, answer = dice.choice(kinds)(dice)
        yield "\n".join([f"Question: {question}", *steps, f"Answer: {answer}"])


def add(dice: Random) -> Problem:
    a, b = _number(dice, 2, 6), _number(dice, 2, 6)
    steps, carry = [], 0
    for place, top, bottom in _columns(a, b):
        terms = [top, bottom] + [1] * carry
        carry, digit = divmod(sum(terms), 10)
        steps.append(f"{place}: {_sum(terms)}, write {digit}" + ", carry 1" * carry)
    return Problem(f"{a} + {b}", steps, a + b)


def subtract(dice: Random) -> Problem:
    b, a = sorted([_number(dice, 2, 6), _number(dice, 2, 6)])
    steps, owed = [], 0
    for place, top, bottom in _columns(a, b):
        borrowed = int(top < bottom + owed)
        top += 10 * borrowed
        steps.append(f"{place}: {'borrow 1, ' * borrowed}{top} - {bottom}{' - 1' * owed} = {top - bottom - owed}")
        owed = borrowed
    return Problem(f"{a} - {b}", steps, a - b)


def multiply(dice: Random) -> Problem:
    a, b = _number(dice, 2, 4), _number(dice, 1, 3)
    parts = [int(digit) * 10**power for power, digit in enumerate(reversed(str(b))) if digit != "0"]
    steps = [f"{a} * {part} = {a * part}" for part in parts]
    if len(parts) > 1:
        steps.append(_sum([a * part for part in parts]))
    return Problem(f"{a} * {b}", steps, a * b)


def divide(dice: Random) -> Problem:
    a, b = _number(dice, 3, 5), _number(dice, 1, 2)
    steps: list[str] = []
    left = 0
    for digit in str(a):
        part = 10 * left + int(digit)
        times, left = divmod(part, b)
        if times or steps:
            steps.append(f"{b} into {part}: {times} * {b} = {times * b}, {part} - {times * b} = {left}")
    return Problem(f"{a} / {b}", steps, f"{a // b} remainder {left}" if left else a // b)


def add_fractions(dice: Random) -> Problem:
    a, b = (Fraction(dice.randrange(1, below), below) for below in (dice.randint(2, 30), dice.randint(2, 30)))
    common = math.lcm(a.denominator, b.denominator)
    steps = [f"{each} = {each * common}/{common}" for each in (a, b) if each.denominator != common]
    steps.append(f"{a * common}/{common} + {b * common}/{common} = {(a + b) * common}/{common}")
    if (a + b).denominator != common:
        steps.append(f"{(a + b) * common}/{common} = {a + b}")
    return Problem(f"{a} + {b}", steps, a + b)


def common_divisor(dice: Random) -> Problem:
    factor = dice.randint(1, 30)
    b, a = sorted(factor * dice.randint(2, 99) for _ in range(2))
    question, steps = f"gcd({a}, {b})", []
    while b:
        steps.append(f"{a} = {a // b} * {b} + {a % b}")
        a, b = b, a % b
    return Problem(question, steps, a)


def brackets(dice: Random) -> Problem:
    a, b, c, d = (_number(dice, 1, 2) for _ in range(4))
    sign, inner = dice.choice([("+", a + b), ("-", a - b)])
    steps = [f"{a} {sign} {b} = {inner}", f"{inner} * {c} = {inner * c}", _sum([d, inner * c])]
    return Problem(f"{d} + ({a} {sign} {b}) * {c}", steps, d + inner * c)


def percentage(dice: Random) -> Problem:
    share = dice.randint(1, 99)
    whole = 100 // math.gcd(share, 100) * _number(dice, 1, 3)
    part = share * whole // 100
    return Problem(f"{share}% of {whole}", [f"{share} * {whole} = {100 * part}", f"{100 * part} / 100 = {part}"], part)


def solve(dice: Random) -> Problem:
    a, b, x = dice.randint(2, 20), _number(dice, 1, 3), dice.randint(-99, 99)
    sign, inverse, total = dice.choice([("+", "-", a * x + b), ("-", "+", a * x - b)])
    steps = [f"{a} * x = {total} {inverse} {b} = {a * x}", f"x = {a * x} / {a} = {x}"]
    return Problem(f"solve {a} * x {sign} {b} = {total}", steps, x)


def _number(dice: Random, least_digits: int, most_digits: int) -> int:
    """Each length is equally likely."""
    digits = dice.randint(least_digits, most_digits)
    return dice.randrange(max(2, 10 ** (digits - 1)), 10**digits)


def _columns(a: int, b: int) -> list[tuple[str, int, int]]:
    return [(PLACES[power], a // 10**power % 10, b // 10**power % 10) for power in range(len(str(max(a, b))))]


def _sum(terms: list[int]) -> str:
    return f"{' + '.join(map(str, terms)).replace('+ -', '- ')} = {sum(terms)}"
