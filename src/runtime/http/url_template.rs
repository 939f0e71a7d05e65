//! Renders the URL of an `http` skill.
//!
//! Only the operator's values may choose the origin. A call's values are percent-encoded, and stay within the path
//! segment or query value where the template puts them.

use percent_encoding::{percent_decode_str, utf8_percent_encode};
use url::Url;

use super::{
    error::BuildError,
    variables::{are_set_by_operator, is_secret},
};
use crate::{
    template::{self, Expression, Template, TemplatePart, TemplateScope},
    text::RESERVED,
};

pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

pub struct UrlTemplate {
    pub parts: Vec<TemplatePart>,
    /// How many parts, from the start, it takes to settle the scheme, host and port.
    origin_parts: usize,
}

impl UrlTemplate {
    pub fn compile(source: &str) -> Result<Self, String> {
        let template = Template::compile(source.trim()).map_err(|error| error.to_string())?;
        let parts = template.into_parts().ok_or("it takes no `{% %}`; write `{{ a if condition else b }}`")?;
        let ends_origin = |part: &TemplatePart| matches!(part, TemplatePart::Literal(text) if text.replacen("://", "", 1).contains(['/', '?']));
        let origin_parts = parts.iter().position(ends_origin).map_or(parts.len(), |last| last + 1);

        // An origin that has no values in it can be checked now, before any call.
        let mut literal_origin = Some(String::new());
        for part in &parts[..origin_parts] {
            match part {
                TemplatePart::Literal(text) => literal_origin.iter_mut().for_each(|origin| origin.push_str(text)),
                TemplatePart::Value(value) if are_set_by_operator(value.variables()) => literal_origin = None,
                TemplatePart::Value(value) => {
                    return Err(format!(
                        "`{}` could change its scheme, host or port; only `settings` and `secrets` may stand before \
                         the first `/` of the path",
                        value.source()
                    ));
                }
            }
        }
        let has_scheme = |text: &str| text.split_once("://").is_some_and(|(scheme, _)| is_http(scheme));
        if matches!(parts.first(), Some(TemplatePart::Literal(start)) if !has_scheme(start))
            || literal_origin.is_some_and(|origin| parse(&origin).is_none())
        {
            return Err("it must start with http:// or https:// and a host".into());
        }
        Ok(Self { parts, origin_parts })
    }

    /// The secrets that go into the scheme, host or port, or into the user and password before those.
    pub fn secrets_in_origin(&self) -> impl Iterator<Item = String> {
        template::variables_of(&self.parts[..self.origin_parts]).into_iter().filter(|path| is_secret(path))
    }

    pub fn render(&self, scope: &TemplateScope) -> Result<Url, BuildError> {
        let (origin_parts, later_parts) = self.parts.split_at(self.origin_parts);
        let mut text = render_origin(origin_parts, scope)?;
        let not_a_url = || BuildError::Setup("its `url` does not come out as an http:// or https:// address".into());
        let origin = parse(&text).ok_or_else(not_a_url)?.origin();

        let mut value_offsets = Vec::new();
        for part in later_parts {
            match part {
                TemplatePart::Literal(literal) => text.push_str(literal),
                TemplatePart::Value(value) => {
                    value_offsets.push((text.len(), value));
                    text.push_str(&encode(&text_of(value, scope)?));
                }
            }
        }

        let path = text.split(['?', '#']).next().unwrap_or_default();
        if let Some((_, value)) =
            value_offsets.iter().find(|(at, _)| *at <= path.len() && is_empty_or_dot_segment(path, *at))
        {
            return Err(BuildError::Value(
                value.variables().clone(),
                format!("`{}` is part of a URL's path, so it cannot be empty, `.` or `..`", value.source()),
            ));
        }
        parse(&text).filter(|url| url.origin() == origin).ok_or_else(not_a_url)
    }
}

fn text_of(value: &Expression, scope: &TemplateScope) -> Result<String, BuildError> {
    value.text(scope).map_err(|error| BuildError::from_template(error, value.variables(), scope))
}

fn is_http(scheme: &str) -> bool {
    scheme.eq_ignore_ascii_case("http") || scheme.eq_ignore_ascii_case("https")
}

/// Parses an HTTP URL strictly. `Url::parse` alone finds a host in `https:///path` and `https:path`, so an empty
/// setting would make the path the host.
fn parse(text: &str) -> Option<Url> {
    let (scheme, rest) = text.split_once("://")?;
    Url::parse(text).ok().filter(|_| is_http(scheme) && !rest.starts_with(['/', '\\']))
}

/// Renders the parts up to the start of the path. A value before an `@` is a user or a password, and is encoded. Any
/// other is inserted as it is, except for spaces around it and a final slash that the template would repeat.
fn render_origin(parts: &[TemplatePart], scope: &TemplateScope) -> Result<String, BuildError> {
    let mut text = String::new();
    for (index, part) in parts.iter().enumerate() {
        let mut later = parts[index + 1..].iter();
        match part {
            TemplatePart::Literal(literal) => text.push_str(literal),
            TemplatePart::Value(value) => {
                let value = text_of(value, scope)?;
                if later.clone().any(|part| matches!(part, TemplatePart::Literal(text) if text.starts_with('@'))) {
                    text.push_str(&encode(&value));
                } else if matches!(later.next(), Some(TemplatePart::Literal(next)) if next.starts_with('/')) {
                    text.push_str(value.trim().trim_end_matches('/'));
                } else {
                    text.push_str(value.trim());
                }
            }
        }
    }
    Ok(text)
}

/// Whether the path segment around the offset `at` is empty, `.` or `..`, so that the URL would name another resource.
/// Some proxies decode `%2F` before they resolve dots, so dots between encoded slashes count too.
pub fn is_empty_or_dot_segment(path: &str, at: usize) -> bool {
    let start = path[..at].rfind(['/', '\\']).map_or(0, |slash| slash + 1);
    let segment = path[start..].split(['/', '\\']).next().unwrap_or_default();
    let decoded = percent_decode_str(segment).decode_utf8_lossy();
    let mut pieces = decoded.split(['/', '\\']);
    pieces.clone().all(str::is_empty) || pieces.any(|piece| matches!(piece, "." | ".."))
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::config::{Config, Limits};

    fn render(template: &str, setting: &str, a: &str, b: &str) -> Option<Url> {
        static LIMITS: LazyLock<Limits> = LazyLock::new(|| Config::defaults().limits);
        let (settings, params) = (json!({"s": setting}), json!({"a": a, "b": b}));
        let scope = TemplateScope::new([("settings", settings.into()), ("params", params.into())], &LIMITS);
        UrlTemplate::compile(template).unwrap().render(&scope).ok()
    }

    #[test]
    fn a_calls_values_cannot_stand_in_the_origin() {
        for template in [
            "{{ params.url }}",
            "https://{{ params.host }}/x",
            "https://a.example{{ params.path }}",
            "https://a.example:{{ params.port }}/",
            "https://{{ context.conversation_id }}.example/",
            "{{ settings.base }}{{ params.path }}",
            "{{ settings.bases[params.region] }}/x",
            "{{ settings.base ~ params.path }}/x",
            "https:/{{ params.host }}",
            "https:///{{ params.host }}",
            "file:///tmp/{{ params.name }}",
            "a.example/x",
            "",
        ] {
            assert!(UrlTemplate::compile(template).is_err(), "{template}");
        }
    }

    #[test]
    fn the_operator_may_supply_the_origin() {
        let check = |template, setting, expected: Option<&str>| {
            assert_eq!(render(template, setting, "b.example", "").as_ref().map(Url::as_str), expected);
        };
        check("{{ settings.s }}/x/{{ params.a }}", "http://a.example/v1/", Some("http://a.example/v1/x/b.example"));
        check("{{ settings.s }}?q={{ params.b }}", "http://a.example/v1/", Some("http://a.example/v1/?q="));
        check("https://u:{{ settings.s }}@a.example", "p/@#", Some("https://u:p%2F%40%23@a.example/"));
        check("https://{{ settings.s }}/{{ params.a }}", "", None);
        check("https://{{ settings.s }}/v1/{{ params.a }}", "", None);
        check("{{ settings.s }}/{{ params.a }}", "https://", None);
        check("{{ settings.s }}/{{ params.a }}", "ftp://a.example", None);
    }

    #[test]
    fn values_cannot_be_dot_segments() {
        let split = "http://a.example/x/{{ params.a }}{{ params.b }}/y";
        for (a, b) in [("..", ""), (".", "."), ("", "."), ("", ""), ("a/.", "./b"), ("..\\", "b"), ("/", "")] {
            assert_eq!(render(split, "", a, b), None, "{a} {b}");
        }
        assert_eq!(render("http://a.example/x/%2e{{ params.a }}", "", ".", ""), None);
        assert_eq!(render("http://a.example/x/{{ params.a }}?q", "", "", ""), None);
        assert_eq!(render(split, "", "%2e", "...").unwrap().path(), "/x/%252e.../y");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_value_is_refused_or_arrives_whole_in_its_place(a in r"[./\\%2e?#@:&= \t\n测]{0,6}", b in "\\PC{0,6}") {
            if let Some(url) = render("http://a.example/x/{{ params.a }}/y?q={{ params.b }}", "", &a, &b) {
                let segments: Vec<_> =
                    url.path_segments().unwrap().map(|text| percent_decode_str(text).decode_utf8_lossy()).collect();
                prop_assert_eq!(segments, ["x", &a, "y"]);
                prop_assert_eq!(url.query_pairs().into_owned().collect::<Vec<_>>(), [("q".to_owned(), b)]);
            } else {
                prop_assert!(a.contains('.') || a.trim_matches(['/', '\\']).is_empty());
            }
        }
    }
}
