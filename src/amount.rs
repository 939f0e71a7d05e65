//! Exact decimal numbers, for the money and other quantities that rules compare and add up.

use std::{fmt, ops, str::FromStr};

use bigdecimal::{BigDecimal, Signed, ToPrimitive, Zero};
use serde::{Serialize, Serializer};
use serde_json::Number;

/// The most digits on each side of the point. Without a limit, `1e999999999` would take all the memory there is.
const MAX_DIGITS: i64 = 100;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount(BigDecimal);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NotAnAmount {
    #[error("it is not a number")]
    NoNumber,
    #[error("it has more than {MAX_DIGITS} digits before or after the point")]
    TooLong,
}

impl Amount {
    pub fn is_negative(&self) -> bool {
        self.0.is_negative()
    }

    pub fn is_zero(&self) -> bool {
        self.0.is_zero()
    }

    pub fn whole_part(&self) -> Self {
        Self(self.0.with_scale(0))
    }

    /// The nearest double, for metrics and meters.
    pub fn to_f64(&self) -> f64 {
        self.0.to_f64().unwrap_or(f64::MAX)
    }

    /// Reads what `Display` wrote. A sum may have grown past the limit on digits.
    pub fn from_stored(text: &str) -> Result<Self, NotAnAmount> {
        text.parse().map(Self).map_err(|_| NotAnAmount::NoNumber)
    }
}

/// Reads a number as JSON writes it.
impl FromStr for Amount {
    type Err = NotAnAmount;

    fn from_str(text: &str) -> Result<Self, NotAnAmount> {
        text.parse::<Number>().map_err(|_| NotAnAmount::NoNumber)?;
        let short = Some(text).filter(|text| text.len() as i64 <= 3 * MAX_DIGITS);
        let number: BigDecimal = short.and_then(|text| text.parse().ok()).ok_or(NotAnAmount::TooLong)?;
        let after_point = number.fractional_digit_count();
        let before_point = (number.digits() as i64).saturating_sub(after_point);
        (after_point.max(before_point) <= MAX_DIGITS).then_some(Self(number)).ok_or(NotAnAmount::TooLong)
    }
}

impl From<u32> for Amount {
    fn from(count: u32) -> Self {
        Self(count.into())
    }
}

/// Writes the number with no exponent, and no zeros at the end of its fraction.
impl fmt::Display for Amount {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.normalized().write_plain_string(formatter)
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_string().parse::<Number>().map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl ops::$name for &Amount {
            type Output = Amount;

            fn $method(self, other: Self) -> Amount {
                Amount(ops::$name::$method(&self.0, &other.0))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul);

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        Self(amounts.map(|amount| amount.0).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_read_in_any_of_jsons_spellings_and_in_no_other() {
        for (written, plain) in [("1.50", "1.5"), ("1e3", "1000"), ("-0", "0"), ("25E-3", "0.025"), ("0.00", "0")] {
            assert_eq!(written.parse::<Amount>().unwrap().to_string(), plain);
        }
        for written in ["", "1,000", "1_000", "NaN", "inf", "0x10", "$5", "1 "] {
            assert_eq!(written.parse::<Amount>(), Err(NotAnAmount::NoNumber), "{written}");
        }
        for written in ["1e100", "1e-101", "1e999999999", "1e-9223372036854775807", "1e99999999999999999999999"] {
            assert_eq!(written.parse::<Amount>(), Err(NotAnAmount::TooLong), "{written}");
        }
    }

    #[test]
    fn sums_of_cents_are_those_of_whole_numbers() {
        let mut random = fastrand::Rng::with_seed(23);
        let in_units = |cents: u64| format!("{}.{:02}", cents / 100, cents % 100).parse::<Amount>().unwrap();
        for _ in 0..200 {
            let cents = Vec::from_iter((0..random.usize(..50)).map(|_| random.u64(..1 << 56)));
            let total: Amount = cents.iter().copied().map(in_units).sum();
            assert_eq!(total, in_units(cents.iter().sum()));
            assert_eq!(Amount::from_stored(&total.to_string()), Ok(total));
        }
    }
}
