//! Exact comparisons and arithmetic, as the tests and filters that a rule's operators are rewritten to.

use std::cmp::Ordering;

use minijinja::{
    Environment, Error, State,
    value::{Kwargs, Value as Jinja, ValueKind},
};

use super::checks;
use crate::{
    amount::Amount,
    json::JsonText,
    template::scope::{as_json, from_json},
};

pub const ADD: &str = "exact_add";
pub const SUBTRACT: &str = "exact_subtract";
pub const MULTIPLY: &str = "exact_multiply";
/// Turns a number that is written as text into one, for the operators that stay the engine's own.
pub const AS_NUMBER: &str = "as_number";

pub fn add_to(engine: &mut Environment<'static>) {
    let mut add_tests = |names: &[&'static str], holds: fn(Ordering) -> bool| {
        for name in names {
            engine.add_test(*name, move |state: &State, left: &Jinja, right: &Jinja| {
                compare(state, left, right).map(holds)
            });
        }
    };
    add_tests(&["lt", "lessthan", "<"], Ordering::is_lt);
    add_tests(&["le", "<="], Ordering::is_le);
    add_tests(&["gt", "greaterthan", ">"], Ordering::is_gt);
    add_tests(&["ge", ">="], Ordering::is_ge);
    let mut add_operator = |name, compute: fn(&Amount, &Amount) -> Amount| {
        engine.add_filter(name, move |state: &State, left: &Jinja, right: &Jinja| {
            to_engine(state, &compute(&amount(state, left)?, &amount(state, right)?))
        });
    };
    add_operator(SUBTRACT, |left, right| left - right);
    add_operator(MULTIPLY, |left, right| left * right);
    engine.add_filter(ADD, add);
    engine.add_filter(AS_NUMBER, |state: &State, value: &Jinja| to_engine(state, &amount(state, value)?));
    for (name, keeps_fraction) in [("int", false), ("float", true)] {
        engine.add_filter(name, move |state: &State, value: &Jinja, default: Option<Jinja>| {
            convert(state, value, keeps_fraction).or_else(|error| default.ok_or(error))
        });
    }
    engine.add_filter("sum", sum);
    for (name, wanted) in [("max", Ordering::Greater), ("min", Ordering::Less)] {
        engine.add_filter(name, move |state: &State, values: &Jinja, named: Kwargs| {
            extreme(state, values, &named, wanted)
        });
    }
}

/// Money often travels as text, so text that is a number counts as one.
pub fn amount_of(value: &JsonText) -> Result<Amount, String> {
    let view = value.view();
    let digits = view.as_number().map(Into::into).or_else(|| view.as_text());
    let digits = digits.ok_or_else(|| format!("it needs a number, and got {}", view.type_name()))?;
    digits.trim().parse().map_err(|problem| format!("it needs a number, and {problem}"))
}

fn amount(state: &State, value: &Jinja) -> Result<Amount, Error> {
    amount_of(&as_json(state, value)?).map_err(|problem| checks::error(&problem))
}

fn to_engine(state: &State, amount: &Amount) -> Result<Jinja, Error> {
    from_json(state, JsonText::of(amount))
}

/// The engine's own `int` and `float` make zero of whatever is no number.
fn convert(state: &State, value: &Jinja, keeps_fraction: bool) -> Result<Jinja, Error> {
    let amount = amount(state, value)?;
    to_engine(state, &if keeps_fraction { amount } else { amount.whole_part() })
}

/// Two texts that are not both numbers compare as text, which suits dates. Everything else must be a number.
fn compare(state: &State, left: &Jinja, right: &Jinja) -> Result<Ordering, Error> {
    if let Some((left, right)) = left.as_i64().zip(right.as_i64()).filter(|_| left.is_integer() && right.is_integer()) {
        return Ok(left.cmp(&right));
    }
    match (amount(state, left), amount(state, right), left.as_str().zip(right.as_str())) {
        (Err(_), Err(_), Some((left, right))) => Ok(left.cmp(right)),
        (left, right, _) => Ok(left?.cmp(&right?)),
    }
}

/// `+` also joins two lists, or two texts that are not both numbers.
fn add(state: &State, left: &Jinja, right: &Jinja) -> Result<Jinja, Error> {
    if [left.kind(), right.kind()] == [ValueKind::Seq; 2] {
        return Ok(left.try_iter()?.chain(right.try_iter()?).collect());
    }
    match (amount(state, left), amount(state, right), left.as_str().zip(right.as_str())) {
        (Ok(left), Ok(right), _) => to_engine(state, &(&left + &right)),
        (.., Some((left, right))) => Ok([left, right].concat().into()),
        (Err(error), ..) | (_, Err(error), _) => Err(error),
    }
}

fn sum(state: &State, values: &Jinja, attribute: Option<&str>, named: Kwargs) -> Result<Jinja, Error> {
    let attribute = attribute.or(named.get("attribute")?);
    named.assert_all_used()?;
    let term = |item: Result<Jinja, Error>| amount(state, &attribute_of(item?, attribute)?);
    to_engine(state, &values.try_iter()?.checked().map(term).sum::<Result<_, _>>()?)
}

/// The first of the greatest items, or of the least. An empty list has none.
fn extreme(state: &State, values: &Jinja, named: &Kwargs, wanted: Ordering) -> Result<Jinja, Error> {
    let (attribute, mut best) = (named.get("attribute")?, None::<(Jinja, Jinja)>);
    named.assert_all_used()?;
    for item in values.try_iter()?.checked() {
        let item = item?;
        let key = attribute_of(item.clone(), attribute)?;
        if best.as_ref().map_or(Ok(wanted), |(_, best)| compare(state, &key, best))? == wanted {
            best = Some((item, key));
        }
    }
    Ok(best.map_or(Jinja::UNDEFINED, |(item, _)| item))
}

fn attribute_of(item: Jinja, path: Option<&str>) -> Result<Jinja, Error> {
    path.into_iter().flat_map(|path| path.split('.')).try_fold(item, |value, name| value.get_attr(name))
}
