//! Reads from a template's text where its value comes from.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::PathSegment;
use crate::{
    template::{Expression, Template},
    text::pattern,
};

/// A variable's root, and the path below it.
pub type Variable = (String, Vec<PathSegment>);

/// The variables whose values can end up in what a template gives. A condition or an index only chooses among them.
///
/// The template engine follows only dots, and would say that `params['card-pin']` reads all of `params`. So each
/// subscript is first written as a dot and a made-up name.
pub fn variables(code: &str) -> Vec<Variable> {
    static CONDITION: LazyLock<Regex> = LazyLock::new(|| pattern(r"\b((?:el)?if)\s[^{}(),%]*?(\selse\b|\s*-?[%}]\})"));
    static SUBSCRIPT: LazyLock<Regex> =
        LazyLock::new(|| pattern(r#"\[\s*(?:"([^"\\]*)"|'([^'\\]*)'|[^\[\]]*?)\s*\]|\.\d+\b"#));
    const MADE_UP: &str = "skillgate_subscript_";

    let (unconditional, mut subscripts) = (CONDITION.replace_all(code, "$1 true $2"), Vec::new());
    let dotted = SUBSCRIPT.replace_all(&unconditional, |found: &Captures| {
        let before = &unconditional[..found.get_match().start()];
        let word = before.rsplit(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap_or_default();
        // Anything else is a list or a decimal number.
        let follows_a_name = before.ends_with(']') || word.starts_with(|it: char| !it.is_ascii_digit());
        match found.get(1).or(found.get(2)) {
            _ if !follows_a_name => return found[0].to_owned(),
            Some(name) => subscripts.push(PathSegment::Field(name.as_str().into())),
            // A slice keeps the shape of its list.
            None if found[0].contains(':') => return String::new(),
            None => subscripts.push(PathSegment::Each),
        }
        format!(".{MADE_UP}{}", subscripts.len() - 1)
    });
    let part = |name: &str| {
        let subscript = name.strip_prefix(MADE_UP).and_then(|number| subscripts.get(number.parse::<usize>().ok()?));
        subscript.cloned().unwrap_or_else(|| PathSegment::Field(name.into()))
    };
    let variable = |dotted: String| {
        let mut names = dotted.split('.');
        (names.next().unwrap_or_default().to_owned(), names.map(part).collect())
    };
    let template = Template::compile(&dotted).or_else(|_| Template::compile(code));
    template.map(|it| it.variables()).unwrap_or_default().into_iter().map(variable).collect()
}

/// The variable, if the template is nothing else.
pub fn only_variable(template: &Template) -> Option<Variable> {
    static PATH: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\w+(\.\w+|\[[^\[\]]*\])*$"));
    template.whole_expression().filter(|it| PATH.is_match(it.source())).and_then(|_| variables(&template.code()).pop())
}

/// The fields that a template takes out of a computed value, as `(rows | first).pin` and `map(attribute='pin')` do.
pub fn picked_fields(code: &str) -> Vec<&str> {
    static PICK: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r#"\)(?:\.\w+)*\.(\w+)|\b(?:map|join)\([^()]*attribute\s*=\s*["'](?:[^"']*\.)?([^"'.]+)["']"#)
    });
    PICK.captures_iter(code).map(|found| found.extract::<1>().1[0]).collect()
}

/// The keys of the objects that a template builds, as `{'pin': code}` and `dict(pin=code)` do. Each comes with a
/// template for its value.
pub fn built_fields(code: &str) -> Vec<(&str, String)> {
    static KEY: LazyLock<Regex> = LazyLock::new(|| pattern(r#"[{(,]\s*(?:["']([^"']+)["']\s*:|(\w+)\s*=)"#));
    let field = |key: Captures<'_>| {
        let rest = &code[key.get_match().end()..];
        let mut candidates = rest.match_indices([',', '}', ')']).map(|(end, _)| &rest[..end]);
        let value = candidates.find(|value| Expression::compile(value).is_ok());
        value.map_or_else(|| code.to_owned(), |value| ["{{ ", value, " }}"].concat())
    };
    KEY.captures_iter(code).map(|key| (key.extract::<1>().1[0], field(key))).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_spelling_of_a_path_gives_its_parts(
            steps in vec(("x[a-z_]{0,5}", 0..6), 1..5),
            form in prop::sample::select(vec!["{{ @ }}", "{{ @ | trim }}", "{{ @ if other.n > 1.5 else '' }}", "{% if other %}{{ @[1:] }}{% endif %}"]),
        ) {
            let spell = |(name, style): &(String, i32)| match style {
                0 => (format!(".{name}"), PathSegment::Field(name.clone())),
                1 => (format!("['{name}-1']"), PathSegment::Field(format!("{name}-1"))),
                2 => (format!("[\"{name} 库\"]"), PathSegment::Field(format!("{name} 库"))),
                3 => ("[0]".into(), PathSegment::Each),
                4 => ("[index + 1]".into(), PathSegment::Each),
                _ => (format!("[other.{name}]"), PathSegment::Each),
            };
            let (spelled, parts): (String, Vec<_>) = steps.iter().map(spell).unzip();
            prop_assert_eq!(variables(&form.replace('@', &format!("params{spelled}"))), [("params".into(), parts)]);
        }
    }
}
