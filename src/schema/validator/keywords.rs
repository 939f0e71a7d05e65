//! The keywords that are checked here rather than by the `jsonschema` crate, because its own are slow or unbounded.
//!
//! The message of each one's error is the keyword's value, which `wording` puts into a sentence.

use std::cmp::Ordering;

use jsonschema::{Keyword, ValidationError};
use serde_json::Value;

use super::representation::{Metered, MeteredNode};
use crate::schema::{decimal::Decimal, instance::Instance, pattern::Pattern, work};

/// The test of how a valid number compares to a limit.
type Comparison = fn(Ordering) -> bool;

/// The keywords that bound a number.
pub const NUMBER_BOUNDS: [(&str, Comparison); 4] = [
    ("minimum", Ordering::is_ge),
    ("maximum", Ordering::is_le),
    ("exclusiveMinimum", Ordering::is_gt),
    ("exclusiveMaximum", Ordering::is_lt),
];

type Compiled = Result<Box<dyn for<'i> Keyword<'i, Metered>>, ValidationError<'static>>;

pub fn number_bound(limit: &Value, holds: Comparison) -> Compiled {
    let limit = limit.as_number().ok_or_else(|| ValidationError::schema("the limit is not a number"))?.to_string();
    keyword(limit.clone(), move |instance| {
        instance.as_number().is_none_or(|number| holds(Decimal::new(number).cmp(&Decimal::new(&limit))))
    })
}

/// Whether [`multiple_of`] takes this divisor. One with dozens of digits is left to the crate.
pub fn is_short_divisor(divisor: &Value) -> bool {
    divisor.as_number().is_some_and(|number| Decimal::new(number.as_str()).as_divisor().is_some())
}

pub fn multiple_of(divisor: &Value) -> Compiled {
    let written = divisor.to_string();
    let divisor = divisor.as_number().and_then(|number| Decimal::new(number.as_str()).as_divisor());
    let divisor = divisor.ok_or_else(|| ValidationError::schema("the divisor is not a positive number"))?;
    keyword(written, move |instance| {
        instance.as_number().is_none_or(|number| {
            work::spend(number.len());
            divisor.divides(Decimal::new(number))
        })
    })
}

pub fn pattern(source: &Value) -> Compiled {
    let source = source.as_str().unwrap_or_default();
    let pattern = Pattern::new(source).ok_or_else(|| unusable_pattern(source))?;
    keyword(source.into(), move |instance| instance.as_text().is_none_or(|text| pattern.is_match(&text)))
}

pub fn unusable_pattern(source: &str) -> ValidationError<'static> {
    ValidationError::schema(format!("{} is not an ECMAScript regular expression", Value::from(source)))
}

fn keyword(value: String, accepts: impl Fn(Instance) -> bool + Send + Sync + 'static) -> Compiled {
    Ok(Box::new(Check { value, accepts }))
}

struct Check<Accepts> {
    value: String,
    accepts: Accepts,
}

impl<'i, Accepts: Fn(Instance) -> bool + Send + Sync> Keyword<'i, Metered> for Check<Accepts> {
    fn validate(&self, node: MeteredNode<'i>) -> Result<(), ValidationError<'i>> {
        if self.is_valid(node) { Ok(()) } else { Err(ValidationError::custom(&self.value)) }
    }

    fn is_valid(&self, node: MeteredNode<'i>) -> bool {
        work::spend(2);
        (self.accepts)(node.instance)
    }
}
