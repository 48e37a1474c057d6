"""Elementary functions on whole vectors: the `xp` that formulas get on the CPU."""

import functools
import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
from llvmlite import ir

from fastbp._native import target
from fastbp._native.emitter import INT, INT32, SINGLE, Emitter, Value, Variable, joined

LN2 = Fraction("0.6931471805599453094172321214581765680755")
HALF_PI = Fraction("1.5707963267948966192313216916397514420986")
_INTERVALS, _INTERVALS_PER_UNIT = 32, 3.5  # the last begins where tanh rounds to 1 in float32


def _split(constant: Fraction, bits: int, parts: int) -> list[float]:
    """Floats that sum to the constant. All but the last are short, so their small multiples are exact."""
    if parts == 1:
        return [float(constant)]
    unit = Fraction(2) ** (math.frexp(constant)[1] - bits)
    head = round(constant / unit) * unit
    return [float(head), *_split(constant - head, bits, parts - 1)]


@functools.cache
def _exp_tail(terms: int, steps: int) -> list[float]:
    """(exp(r) - 1 - r) / r² for |r| ≤ ln(2) / (2·steps): its Taylor series, economised to so many terms."""
    taylor = np.polynomial.Polynomial([1 / math.factorial(k) for k in range(2, 18)])
    chebyshev = taylor.convert(domain=[-0.35 / steps, 0.35 / steps], kind=np.polynomial.Chebyshev)
    return list(chebyshev.truncate(terms).convert(kind=np.polynomial.Polynomial).coef)


def _bends(steps: int, mantissa: int) -> tuple[np.ndarray, np.ndarray]:
    """In units in the last place, 1 + t - 2^t at each step from 0 to 1; and what rounding that takes from 2^t."""
    exact = [(1 + t - 2**t) * 2**mantissa for t in (Decimal(n) / steps for n in range(steps))]
    return np.array([*map(round, exact)]), np.array([float(round(one) - one) / 2**mantissa for one in exact])


@functools.cache
def _tanh_table() -> np.ndarray:
    """Column n: a quintic in t for tanh((n + t) / _INTERVALS_PER_UNIT), where |t| ≤ ½."""
    nodes, table = np.polynomial.chebyshev.chebpts1(6) / 2, np.zeros((6, _INTERVALS))
    for n in range(1, _INTERVALS - 1):
        table[:, n] = np.polynomial.polynomial.polyfit(nodes, np.tanh((n + nodes) / _INTERVALS_PER_UNIT), 5)
    t = np.polynomial.chebyshev.chebpts1(5) / 4 + 0.25  # the first is t times a quartic, to be exact at 0
    table[1:, 0] = np.polynomial.polynomial.polyfit(t, np.tanh(t / _INTERVALS_PER_UNIT) / t, 4)
    table[0, -1] = 1
    return table


def _polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    """Estrin's scheme, whose latency grows with the logarithm of the degree."""
    while len(coefficients) > 1:
        pairs = [coefficients[i : i + 2] for i in range(0, len(coefficients), 2)]
        coefficients = [pair[0] if len(pair) == 1 else x * pair[1] + pair[0] for pair in pairs]
        x = x * x
    return coefficients[0]


class VectorMath:
    def __init__(self, e: Emitter) -> None:
        self.e = e
        self.where, self.minimum, self.maximum = e.where, e.minimum, e.maximum
        self.single = e.real == SINGLE
        self.mantissa, self.exponent_bias, self.bits = (23, 127, INT32) if self.single else (52, 1023, INT)
        self.rounder = 1.5 * 2**self.mantissa  # adding it leaves a whole number in the low bits
        self.has_avx512 = target.HAS_MASKS and target.SHAPE.size == 64
        # exp looks up so many steps between two powers of two, and needs a shorter series for the rest.
        self.steps = 2 * e.lanes if self.has_avx512 else 1
        self.tail = _exp_tail((2 if self.single else 5) if self.has_avx512 else 5 if self.single else 10, self.steps)

    def abs(self, x: Value) -> Value:
        return self.e.math("fabs", x)

    def sqrt(self, x: Value) -> Value:
        return self.e.math("sqrt", x)

    def divide(self, x: Value, divisor: Value) -> Value:
        """By Newton's method from AVX-512's estimate, which leaves the slow divider to `sqrt`."""
        if not self.has_avx512:
            return x / divisor
        name, every_lane = f"llvm.x86.avx512.rcp14.{'ps' if self.single else 'pd'}.512", ir.IntType(self.e.lanes)(-1)
        estimate = self.e.call(name, x.type, divisor, divisor, x.wrap(every_lane))
        quotient, error = x * estimate, 1 - divisor * estimate
        if not self.single:
            quotient, error = quotient + quotient * error, error * error
        return quotient + quotient * error

    def _look_up(self, table: np.ndarray, index: Value) -> Value:
        """Among two vectors of floats or integers, by the index's low bits, in one instruction."""
        is_float = table.dtype.kind == "f"
        if index.type.count > self.e.lanes:
            return joined([self._look_up(table, part) for part in self.e.split(index)])
        kind = self.e.vector(0).type if is_float else index.type
        suffix = ("ps" if self.single else "pd") if is_float else ("d" if self.single else "q")
        low, high = (index.wrap(kind(half.tolist())) for half in np.split(table, 2))
        return self.e.call(f"llvm.x86.avx512.vpermi2var.{suffix}.512", kind, low, index, high)

    def _reduce(self, x: Value, parts: int) -> tuple[Value, Value, Value]:
        """2^(n / steps), r and the bits of n, such that x = n / steps · ln(2) + r."""
        rounder = self.rounder + self.exponent_bias * self.steps
        shifted = x * float(self.steps / LN2) + rounder
        for part in _split(LN2 / self.steps, self.mantissa // 2, parts):
            x = x - (shifted - rounder) * part
        # Shifted into place, n makes a number that runs straight between powers of two. The table bends it.
        n = shifted.reinterpret(self.bits)
        power = n << self.mantissa - self.steps.bit_length() + 1
        if self.steps > 1:
            power -= self._look_up(_bends(self.steps, self.mantissa)[0], n)
        return power.reinterpret(self.e.real), x, n

    def exp(self, x: Value) -> Value:
        # At these limits 2ⁿ is 0 and infinity.
        lowest, highest = -self.exponent_bias * float(LN2), (self.exponent_bias + 1) * float(LN2)
        power, r, _ = self._reduce(self.minimum(self.maximum(x, lowest), highest), parts=2)
        return power * _polynomial(r, [1, 1, *self.tail])

    def tanh(self, x: Value) -> Value:
        """From exp(2x) - 1, so it is accurate near 0 and never leaves [-1, 1]."""
        if self.has_avx512 and self.single:
            return self._tanh_by_table(x)
        power, r, n = self._reduce(self.minimum(2 * self.abs(x), 20 if self.single else 40), parts=1)
        small, less_one = r * r * _polynomial(r, self.tail) + r, power - 1
        if self.steps > 1:  # near 0, subtracting 1 lays the table's rounding bare
            less_one += self._look_up(_bends(self.steps, self.mantissa)[1], n)
        return self.e.math("copysign", (power * small + less_one) / (power * small + (power + 1)), x)

    def _tanh_by_table(self, x: Value) -> Value:
        """AVX-512 looks a number up among 32 in one instruction, which beats a division by 20 cycles."""
        size = self.minimum(self.abs(x), (_INTERVALS - 0.51) / _INTERVALS_PER_UNIT)
        shifted = self.e.math("fma", size, _INTERVALS_PER_UNIT, self.rounder)
        t, interval = self.e.math("fma", size, _INTERVALS_PER_UNIT, self.rounder - shifted), shifted.reinterpret(INT32)
        c = [self._look_up(row, interval) for row in _tanh_table()]
        magnitude = (((t * c[5] + c[4]) * (t * t) + (t * c[3] + c[2])) * (t * t) + (t * c[1] + c[0])).reinterpret(INT32)
        return (magnitude | x.reinterpret(INT32) & -(2**31)).reinterpret(SINGLE)

    def log1p(self, x: Value) -> Value:
        """For x in [0, 1] only."""
        z = x / (2 + x)
        return z * _polynomial(z * z, [2 / (2 * k + 1) for k in range(7 if self.single else 17)])

    def log(self, x: Value) -> Value:
        """For finite x ≥ 1 only. A NaN passes through."""
        bits, one = x.reinterpret(self.bits), x.like(1).reinterpret(self.bits)
        fraction = bits & (1 << self.mantissa) - 1
        exponent = (bits - fraction - one).cast(self.e.real) * 2.0**-self.mantissa
        return x * 0 + exponent * float(LN2) + self.log1p((fraction | one).reinterpret(self.e.real) - 1)

    def sin(self, x: Value) -> Value:
        return self._wave(x, "sin")

    def cos(self, x: Value) -> Value:
        return self._wave(x, "cos")

    def _wave(self, x: Value, name: str) -> Value:
        # x = quarters·π/2 + r, with an even number of quarters for sin and an odd one for cos.
        turns = x * (1 / math.pi)
        shifted = (turns if name == "sin" else turns + 0.5) + self.rounder
        quarters = (shifted - self.rounder) * 2 - (name == "cos")
        r = x
        for part in _split(HALF_PI, self.mantissa // 2, 3):
            r = r - quarters * part
        series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7 if self.single else 11)]
        sine = self.minimum(self.maximum(r * _polynomial(r * r, series), -1), 1)
        sign = shifted.reinterpret(self.bits) << self.bits.width - 1
        result = Variable((sine.reinterpret(self.bits) ^ sign).reinterpret(self.e.real))

        too_large = self.abs(x) > 2 ** (self.mantissa // 2 + 1)  # `quarters * part` would round
        with self.e.when(self.e.any(too_large), likely=False), self.e.loop(0, x.type.count) as lane:
            this_lane = self.e.lane_numbers(INT32, x.type.count) == lane
            result.value = self.where(too_large & this_lane, x.like(self.e.math(name, x.lane(lane))), result.value)
        return result.value
