//! Tests and filters that fail on a value which is missing or null, where the engine's own would give a false answer.

use minijinja::{Environment, Error, ErrorKind, value::Value as Jinja};

/// Starts the detail of an error that is known to quote no value, which the engine's own may do.
pub const OWN_ERROR: &str = "rule: ";

/// Passes any value on that is there, even null.
pub const DEFINED: &str = "require_defined";
/// Passes any value on that is there and is not null.
pub const PRESENT: &str = "require_present";
/// Compares two values of which neither is written in the expression.
pub const SAME: &str = "known_to_equal";

pub fn add_to(engine: &mut Environment<'static>) {
    engine.add_filter(DEFINED, |value: &Jinja| defined(value).cloned());
    engine.add_filter(PRESENT, |value: &Jinja| match defined(value)?.is_none() {
        true => Err(error("it needs a value, and got null")),
        false => Ok(value.clone()),
    });
    // An argument that was left null must not count as naming the end user of a request that has none.
    engine.add_test(SAME, |left: &Jinja, right: &Jinja| match defined(left)?.is_none() && defined(right)?.is_none() {
        true => Err(error("it compares two values that are both null")),
        false => Ok(left == defined(right)?),
    });
    for (name, is_equal) in [("eq", true), ("equalto", true), ("==", true), ("ne", false), ("!=", false)] {
        engine.add_test(name, move |left: &Jinja, right: &Jinja| {
            Ok::<_, Error>((defined(left)? == defined(right)?) == is_equal)
        });
    }
}

pub fn error(problem: &str) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("{OWN_ERROR}{problem}"))
}

fn defined(value: &Jinja) -> Result<&Jinja, Error> {
    if value.is_undefined() { Err(ErrorKind::UndefinedError.into()) } else { Ok(value) }
}
