//! Compares and divides JSON numbers exactly, in one pass over their digits.
//!
//! The `jsonschema` crate reduces each number to a fraction of big integers, which takes far longer for a number with
//! many digits or a large exponent.

use std::{
    cmp::Ordering,
    hash::{Hash, Hasher},
};

/// The most digits of a divisor for which ten times a remainder fits in a `u128`.
const MAX_DIVISOR_DIGITS: usize = 37;

/// A number in a form that is the same however it was written, so that `1`, `1.0` and `10e-1` are equal.
#[derive(Debug, Clone, Copy)]
pub struct Decimal<'a> {
    is_negative: bool,
    /// The digits from the first to the last that is not zero, perhaps with a point among them. Zero has none.
    significant: &'a str,
    /// The number is `0.DIGITS` times ten to this power.
    magnitude: i64,
}

impl<'a> Decimal<'a> {
    /// Reads a valid JSON number.
    pub fn new(written: &'a str) -> Self {
        let unsigned = written.trim_start_matches('-');
        let end = unsigned.bytes().position(|byte| matches!(byte, b'e' | b'E')).unwrap_or(unsigned.len());
        let (digits, exponent) = (&unsigned.as_bytes()[..end], unsigned.get(end + 1..).unwrap_or("0"));
        let is_significant = |byte: &u8| matches!(byte, b'1'..=b'9');
        let Some((first, last)) = digits.iter().position(is_significant).zip(digits.iter().rposition(is_significant))
        else {
            return Self { is_negative: false, significant: "", magnitude: 0 };
        };
        // A number whose exponent does not fit is refused as out of range before anything compares it.
        let exponent = exponent.parse().unwrap_or(if exponent.starts_with('-') { i32::MIN } else { i32::MAX });
        let point = digits.iter().position(|byte| *byte == b'.').unwrap_or(end);
        Self {
            is_negative: unsigned.len() < written.len(),
            significant: &unsigned[first..=last],
            magnitude: i64::from(exponent) + point as i64 - first as i64 + i64::from(first > point),
        }
    }

    fn digits(self) -> impl Iterator<Item = u8> {
        self.significant.bytes().filter(|byte| *byte != b'.').map(|byte| byte - b'0')
    }

    /// The power of ten that the last significant digit stands for.
    fn last_place(self) -> i64 {
        self.magnitude - self.digits().count() as i64
    }

    pub fn is_integer(self) -> bool {
        self.last_place() >= 0
    }

    /// About how many digits the number has when it is written without an exponent.
    pub fn plain_length(self) -> usize {
        self.significant.len() + self.magnitude.unsigned_abs() as usize
    }

    /// Returns `None` for zero, and for a number with too many digits.
    pub fn as_divisor(self) -> Option<Divisor> {
        (1..=MAX_DIVISOR_DIGITS).contains(&self.digits().count()).then(|| Divisor {
            digits: self.digits().fold(0, |number, digit| number * 10 + u128::from(digit)),
            last_place: self.last_place(),
        })
    }
}

/// The value of a `multipleOf`: `digits` times ten to the power of `last_place`.
#[derive(Debug, Clone, Copy)]
pub struct Divisor {
    digits: u128,
    last_place: i64,
}

impl Divisor {
    pub fn divides(self, number: Decimal) -> bool {
        let Ok(zeros) = usize::try_from(number.last_place() - self.last_place) else {
            return number.significant.is_empty();
        };
        // Zeros only supply factors of two and five, and the divisor has fewer of those than it has bits.
        let zeros = std::iter::repeat_n(0, zeros.min(self.digits.ilog2() as usize));
        number.digits().chain(zeros).fold(0, |rest, digit| (rest * 10 + u128::from(digit)) % self.digits) == 0
    }
}

impl Ord for Decimal<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        let sign = |it: &Self| if it.is_negative { -1 } else { i8::from(!it.significant.is_empty()) };
        sign(self).cmp(&sign(other)).then_with(|| {
            let by_size = self.magnitude.cmp(&other.magnitude).then_with(|| self.digits().cmp(other.digits()));
            if self.is_negative { by_size.reverse() } else { by_size }
        })
    }
}

impl PartialOrd for Decimal<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Decimal<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Decimal<'_> {}

impl Hash for Decimal<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.is_negative, self.magnitude).hash(hasher);
        self.digits().for_each(|digit| hasher.write_u8(digit));
    }
}
