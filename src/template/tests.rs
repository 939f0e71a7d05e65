//! Tests of compiling and rendering templates.

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::config::Limits;

fn render(template: Value, params: &Value) -> Result<Option<Value>, Error> {
    static LIMITS: LazyLock<Limits> = LazyLock::new(|| crate::config::Config::defaults().limits);
    let scope = TemplateScope::new([("params", JsonText::of(params))], &LIMITS);
    let rendered = JsonTemplate::compile(&template)?.render(&scope, &|path| path.starts_with("params.optional"))?;
    Ok(rendered.map(|json| json.view().to_value()))
}

#[track_caller]
fn check(template: &str, params: &str, expected: &str) {
    let rendered = render(template.into(), &params.parse().unwrap());
    assert_eq!(rendered.unwrap().unwrap().to_string(), expected);
}

#[test]
fn a_whole_expression_keeps_its_type() {
    check("{{ params.a }}", r#"{"a": [1, null]}"#, "[1,null]");
    check("{{ params.a | length > 1 }}\n", r#"{"a": [1, null]}"#, "true");
    check("{{ params | default(0) }}", r#"{"z": 1, "a": {"y": "1"}}"#, r#"{"z":1,"a":{"y":"1"}}"#);
    check("{{ {'a': {'b': '}}'}} }}", "{}", r#"{"a":{"b":"}}"}}"#);
    check("{{ 12 }}", "{}", "12");
    check("{{ params.a }} ", r#"{"a": 1}"#, r#""1 ""#);
}

#[test]
fn text_shows_values_as_json_with_or_without_statements() {
    let params = r#"{"a": true, "b": null, "c": ["x", 1.50]}"#;
    let expected = r#""true||[\"x\",1.50]\n""#;
    check("{{ params.a }}|{{ params.b }}|{{ params.c }}\n", params, expected);
    check("{% if true %}{{ params.a }}|{{ params.b }}|{{ params.c }}{% endif %}\n", params, expected);
}

#[test]
fn numbers_keep_their_digits() {
    for number in ["9007199254740993", "18446744073709551617", "19.90", "0.10000000000000000001", &"7".repeat(400)] {
        let params = format!(r#"{{"n": {number}}}"#);
        check("{{ params.n }}", &params, number);
        check("{{ params.n | default(0) }}", &params, number);
        check("{% if params.n > 0 %}{{ params.n }}{% endif %}", &params, &format!("\"{number}\""));
    }
    check("{{ params.n * 2 }}", r#"{"n": 1.25}"#, "2.5");
    check("{{ params or 0 }}", r#"{"a": 1.0, "b": 1.00}"#, r#"{"a":1.0,"b":1.00}"#);
}

#[test]
fn only_optional_whole_values_are_left_out() {
    let template = json!({
        "a": "{{ params.optional }}",
        "b": ["{{ params.optional.inner }}", "{{ params.optional | join(',') }}", 1],
        "c": "{{ params.optional | upper }}",
        "d": "{{ 1 if params.other }}",
        "e": "{{ params.optional | default(2) }}",
    });
    assert_eq!(render(template, &json!({})), Ok(Some(json!({"b": [1], "e": 2}))));
    for template in ["{{ params.other }}", "{{ params['other'] }}", "x{{ params.optional }}", "{{ [nothing] }}"] {
        assert!(matches!(render(template.into(), &json!({})), Err(Error::Undefined(_))), "{template}");
    }
}

#[test]
fn work_and_output_are_bounded() {
    let params = json!({"n": 90_000, "text": "x".repeat(1 << 20)});
    let endless = "{% for a in range(params.n) %}{% for b in range(params.n) %}{% endfor %}{% endfor %}";
    assert!(render(endless.into(), &params).unwrap_err().to_string().contains("steps"));
    for large in [
        "{% for a in range(9) %}{{ params.text }}{% endfor %}",
        "{{ [params.text] * 9 }}",
        &"{{ params.text }}".repeat(9),
    ] {
        assert_eq!(render(large.into(), &params), Err(Error::TooLarge), "{large}");
    }
    assert_eq!(render("{{ (params.text ~ params.text) | upper | length }}".into(), &params), Ok(Some(json!(2 << 20))));
}

#[test]
fn filters_that_multiply_two_arguments_are_refused_before_they_run() {
    let params = json!({"text": "a".repeat(1 << 20), "list": vec![0; 20_000]});
    for large in ["{{ params.text | replace('a', params.text) }}", "{{ params.list | join(params.text) }}"] {
        assert!(render(large.into(), &params).unwrap_err().to_string().contains("steps"), "{large}");
    }
    check("{{ params.a | join('-') | replace('-', '+') }}", r#"{"a": [1, "b"]}"#, r#""1+b""#);
}

#[test]
fn a_search_of_one_long_list_for_each_item_of_another_is_stopped() {
    let params = json!({"a": vec![0; 5000], "b": vec!["x".repeat(1000); 1000]});
    let quadratic = "{% for item in params.a %}{{ item in params.b }}{% endfor %}";
    assert_eq!(render(quadratic.into(), &params), Err(Error::TooMuchWork));
}

#[test]
fn containers_can_be_indexed_sliced_and_looped_over() {
    let params = r#"{"a": [3, 1.50, {"z": 1, "\"": [2], "b": null}]}"#;
    check("{{ params.a[-1]['\"'][0] }}", params, "2");
    check("{{ params.a[:2] | reverse }}", params, "[1.50,3]");
    check("{{ params.a[2] | list }}", params, r#"["z","\"","b"]"#);
    check("{{ params.a[2] | items | first }}", params, r#"["z",1]"#);
    check(
        "{{ [params.a | length, 'b' in params.a[2], params.a[:1] == [3], params.a[9] is defined] }}",
        params,
        "[3,true,true,false]",
    );
    check("{% for a in params.a %}{{ loop.revindex }}{% endfor %}", params, r#""321""#);
}

#[test]
fn a_syntax_error_quotes_its_source() {
    let error = |source| Template::compile(source).err().unwrap().to_string();
    assert_eq!(error("a {{ params.x }"), "`{{ params.x }` has no closing `}}`");
    assert!(error("{{ params. }}").starts_with("`params.`: syntax error"));
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn values_are_never_evaluated(text in r#"(\{\{|\}\}|\{%|%\}|params|7\*7|[ "'\\测<&]){0,12}"#) {
        let params = json!({"a": text});
        for template in ["{{ params.a }}", "{{ params.a }}{{ '' }}", "{% set b = params.a %}{{ b }}"] {
            prop_assert_eq!(render(template.into(), &params), Ok(Some(text.clone().into())));
        }
    }

    #[test]
    fn no_source_panics(source in r#"(\{\{|\}\}|\{%|%\}|params|[-. "'\\测{}\[\]|a1]){0,16}"#) {
        _ = render(source.into(), &json!({"a": 1}));
    }
}
