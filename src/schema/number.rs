//! Examines JSON numbers as text, since passing them through a float would change their digits.

use serde_json::{Number, Value};

use super::instance::Instance;

/// Validation is exact, so its cost grows with a number's magnitude. This bound and `MAX_EXPONENT` limit that cost, and
/// every double is within them.
pub const MAX_DIGITS: usize = 1000;
pub const MAX_EXPONENT: u32 = 400;

/// Splits a number into the part before any exponent, and the exponent. Returns `None` if either is past its bound.
fn split(number: &str) -> Option<(&str, i32)> {
    let (digits, exponent) = match number.split_once(['e', 'E']) {
        Some((digits, exponent)) => (digits, exponent.parse::<i32>().ok()?),
        None => (number, 0),
    };
    (digits.len() <= MAX_DIGITS && exponent.unsigned_abs() <= MAX_EXPONENT).then_some((digits, exponent))
}

pub fn is_out_of_range(number: &str) -> bool {
    split(number).is_none()
}

pub fn all_in_range(value: &Value) -> bool {
    !Instance::Tree(value).any_number(is_out_of_range)
}

/// The double that a skill would read, or `None` if it surely gets the number as written. Workers keep every digit of
/// an integer, and a double keeps any 15 digits.
fn inexact_double(number: &str) -> Option<f64> {
    let is_kept = is_written_as_integer(number) || number.len() <= 16 && !number.contains(['e', 'E']);
    if is_kept { None } else { number.parse().ok() }
}

pub fn may_be_rounded(number: &str) -> bool {
    inexact_double(number).is_some()
}

/// Whether a skill would read the number as infinity.
pub fn overflows(number: &str) -> bool {
    inexact_double(number).is_some_and(f64::is_infinite)
}

/// Whether a skill would read the number as zero, although it is not.
pub fn underflows(number: &str) -> bool {
    let mut digits = number.chars().take_while(|character| !matches!(character, 'e' | 'E'));
    inexact_double(number) == Some(0.0) && digits.any(|digit| matches!(digit, '1'..='9'))
}

pub fn fits_no_double(number: &str) -> bool {
    overflows(number) || underflows(number)
}

/// Changes each number in `value` to what a skill reads. A number that overflows stays as it is.
pub fn round(value: &mut Value) {
    match value {
        Value::Number(number) => {
            if let Some(double) = inexact_double(number.as_str()).and_then(Number::from_f64) {
                *number = double;
            }
        }
        Value::Array(items) => items.iter_mut().for_each(round),
        Value::Object(fields) => fields.values_mut().for_each(round),
        _ => {}
    }
}

pub fn is_written_as_integer(number: &str) -> bool {
    !number.contains(['.', 'e', 'E'])
}

/// Rewrites `3.0` as `3` and `1.2e3` as `1200`. Returns `None` if the number has a fraction or is out of range.
pub fn as_integer(number: &str) -> Option<Number> {
    let (digits, exponent) = split(number)?;
    let (sign, digits) = digits.strip_prefix('-').map_or(("", digits), |digits| ("-", digits));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let point = whole.len().saturating_add_signed(exponent as isize);
    let digits = format!("{:0<point$}", [whole, fraction].concat());
    let (whole, fraction) = digits.split_at(point);
    if fraction.bytes().any(|digit| digit != b'0') {
        return None;
    }
    match whole.trim_start_matches('0') {
        "" => Some(0.into()),
        whole => [sign, whole].concat().parse().ok(),
    }
}
