//! Tests and filters that fail on a value which is missing or null, where the engine's own would give a false answer.

use minijinja::{
    Environment, Error, ErrorKind,
    value::{Value as Jinja, ValueKind},
};

/// Starts the detail of an error that is known to quote no value, which the engine's own may do.
pub const OWN_ERROR: &str = "rule: ";

/// Passes any value on that is there, even null.
pub const DEFINED: &str = "require_defined";
/// Passes any value on that is there and is not null.
pub const PRESENT: &str = "require_present";

pub fn add_to(engine: &mut Environment<'static>) {
    engine.add_filter(DEFINED, |value: &Jinja| defined(value).cloned());
    engine.add_filter(PRESENT, |value: &Jinja| match defined(value)?.is_none() {
        true => Err(error("it needs a value, and got null")),
        false => Ok(value.clone()),
    });
    for (name, is_equal) in [("eq", true), ("equalto", true), ("==", true), ("ne", false), ("!=", false)] {
        engine.add_test(name, move |left: &Jinja, right: &Jinja| equals(left, right).map(|it| it == is_equal));
    }
    engine.add_test("in", is_in);
}

/// An argument that was left null must not count as naming the end user of a request that has none.
fn equals(left: &Jinja, right: &Jinja) -> Result<bool, Error> {
    match (defined(left)?.is_none(), defined(right)?.is_none()) {
        (true, true) => Err(error("it compares two values that are both null")),
        _ => Ok(left == right),
    }
}

fn is_in(value: &Jinja, container: &Jinja) -> Result<bool, Error> {
    match (defined(value)?.as_str(), defined(container)?.kind()) {
        (Some(part), ValueKind::String) => Ok(container.as_str().is_some_and(|text| text.contains(part))),
        (_, ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) => {
            container.try_iter()?.checked().try_fold(false, |is_found, item| Ok(is_found || equals(value, &item?)?))
        }
        _ => Err(error("`in` needs a list, an object, or two texts")),
    }
}

pub fn error(problem: &str) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("{OWN_ERROR}{problem}"))
}

fn defined(value: &Jinja) -> Result<&Jinja, Error> {
    if value.is_undefined() { Err(ErrorKind::UndefinedError.into()) } else { Ok(value) }
}
