//! Numbers as text, since passing through a float would change their digits.

use serde_json::{Number, Value};

/// Validation is exact, so its cost grows with a number's magnitude. These bounds hold every float.
pub const MAX_DIGITS: usize = 1000;
pub const MAX_EXPONENT: u32 = 400;

/// The part before any exponent, and the exponent. `None` past the bounds.
fn split(number: &Number) -> Option<(&str, i32)> {
    let (digits, exponent) = match number.as_str().split_once(['e', 'E']) {
        Some((digits, exponent)) => (digits, exponent.parse::<i32>().ok()?),
        None => (number.as_str(), 0),
    };
    (digits.len() <= MAX_DIGITS && exponent.unsigned_abs() <= MAX_EXPONENT).then_some((digits, exponent))
}

pub fn all_in_range(value: &Value) -> bool {
    match value {
        Value::Number(number) => split(number).is_some(),
        Value::Array(items) => items.iter().all(all_in_range),
        Value::Object(fields) => fields.values().all(all_in_range),
        _ => true,
    }
}

pub fn is_written_as_integer(number: &Number) -> bool {
    !number.as_str().contains(['.', 'e', 'E'])
}

/// `3.0` as `3` and `1.2e3` as `1200`. `None` if there is a fraction.
pub fn as_integer(number: &Number) -> Option<Number> {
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
