//! Compares a script's `requires-python` with the version of the gateway's Python.

use std::cmp::Ordering;

use crate::skill::Diagnostic;

/// A `requires-python`, and where it is written.
#[derive(Clone)]
pub struct RequiredPython {
    pub specifiers: String,
    pub file: String,
    pub line: Option<usize>,
}

/// Warns if `version` is ruled out. The script still runs, because the gateway has only one Python, and authors often
/// state the version that they happen to have.
pub fn check(RequiredPython { specifiers, file, line }: &RequiredPython, version: &str) -> Option<Diagnostic> {
    let actual = numbers(version)?;
    specifiers.split(',').any(|specifier| allows(specifier.trim(), &actual) == Some(false)).then(|| {
        Diagnostic::warning("python-version", format!("{file} requires Python {specifiers}, and runs on {version}"))
            .at(file, *line)
            .hint("set `workers.python` to a version that it allows")
    })
}

/// Returns `None` for a specifier that is more than an operator and numbers, such as one with a pre-release.
fn allows(specifier: &str, actual: &[u32]) -> Option<bool> {
    let (operator, version) = specifier.split_at(specifier.find(|c: char| c.is_ascii_digit())?);
    let stated = numbers(version.trim_end_matches(".*"))?;
    let padded = |numbers: &[u32]| [0, 1, 2].map(|index| numbers.get(index).copied().unwrap_or(0));
    let order = padded(actual).cmp(&padded(&stated));
    let is_equal = if version.ends_with(".*") { actual.starts_with(&stated) } else { order == Ordering::Equal };
    match operator.trim() {
        ">=" => Some(order.is_ge()),
        ">" => Some(order.is_gt()),
        "<=" => Some(order.is_le()),
        "<" => Some(order.is_lt()),
        "==" => Some(is_equal),
        "!=" => Some(!is_equal),
        "~=" => Some(order.is_ge() && actual.starts_with(&stated[..stated.len() - 1])),
        _ => None,
    }
}

fn numbers(version: &str) -> Option<Vec<u32>> {
    version.trim().split('.').map(|part| part.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_version_that_is_ruled_out_warns() {
        let warns = |specifiers: &&str| {
            check(&RequiredPython { specifiers: (*specifiers).into(), file: "a.py".into(), line: None }, "3.11.7")
                .is_some()
        };
        assert_eq!(
            [">=3.9", ">= 3.11, <4", "==3.11.*", "~=3.9", "!=3.10.*", ">=3.13rc1", ""].into_iter().find(warns),
            None
        );
        assert!([">=3.12", ">=3.9,<3.11", "==3.10.*", "~=3.9.2", "!=3.11.*", "<=3.11"].iter().all(warns));
    }
}
