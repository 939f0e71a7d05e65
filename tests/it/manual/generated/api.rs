//! The page of routes, from the OpenAPI document that a gateway serves.

use std::collections::BTreeMap;

use super::*;

const INTRODUCTION: &str = "# HTTP API

These are the routes, with what each takes. A running gateway also describes every field of their responses, at `/docs`
and in `/openapi.json`. [Requests, responses and errors](agents/requests.md) has the headers, the error codes and the
limits that all routes share.

";

/// A route that has this many parameters of an earlier one refers to that route for them.
const REFERRED_FROM: usize = 5;

/// The name, the place, the value and the meaning of a parameter, or of a field of the body.
type Input = [String; 4];

fn inputs(operation: &Value, document: &Value) -> Vec<Input> {
    let parameters = operation["parameters"].as_array().into_iter().flatten().filter(|it| it["in"] != "path");
    let parameters = parameters.map(|parameter| {
        let meaning = parameter["description"].as_str().unwrap_or_default().into();
        let place = text(&parameter["in"]).into();
        [format!("`{}`", text(&parameter["name"])), place, kind_of(&parameter["schema"], document), meaning]
    });
    let body = &operation["requestBody"]["content"]["application/json"]["schema"];
    let required = choices(body, document).into_iter().filter_map(|it| it["required"].as_array()).flatten();
    let required: Vec<_> = required.map(text).collect();
    let fields = properties(body, document).into_iter().map(|(name, field)| {
        let place = if required.contains(&name.as_str()) { "body, required" } else { "body" };
        [format!("`{name}`"), place.into(), kind_of(field, document), description_of(field, document)]
    });
    parameters.chain(fields).collect()
}

#[test]
fn the_page_lists_every_route() {
    let document = Site::new().start().get("/openapi.json").ok();
    let mut groups: BTreeMap<&str, Vec<(String, &Value)>> = BTreeMap::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let route = format!("{} {path}", method.to_uppercase());
            groups.entry(text(&operation["tags"][0])).or_default().push((route, operation));
        }
    }
    let mut page = INTRODUCTION.to_owned();
    let (mut listed, mut undescribed): (Vec<(&str, Vec<Input>)>, Vec<String>) = Default::default();
    for (group, operations) in &groups {
        page += &format!("## {}{}\n\n", group[..1].to_uppercase(), &group[1..]);
        for (route, operation) in operations {
            let description = operation["description"].as_str().unwrap_or_default();
            page +=
                &format!("### `{route}`\n\n{}\n\n", cell(&format!("{}. {description}", text(&operation["summary"]))));

            let all_inputs = inputs(operation, &document);
            undescribed.extend(all_inputs.iter().filter(|it| it[3].is_empty()).map(|it| format!("{route} {}", it[0])));
            let mut inputs = all_inputs.clone();
            let shared_with = |earlier: &[Input]| all_inputs.iter().filter(|it| earlier.contains(it)).count();
            // Of two routes that share as many, the first has them in its own table.
            if let Some((earlier_route, earlier)) = listed.iter().rev().max_by_key(|(_, it)| shared_with(it))
                && shared_with(earlier) >= REFERRED_FROM
            {
                let same = inputs.extract_if(.., |it| earlier.contains(it)).map(|[name, ..]| name);
                page += &format!("As for `{earlier_route}`: {}.\n\n", Vec::from_iter(same).join(", "));
            }
            listed.push((route, all_inputs));
            page += &table(["Name", "In", "Value", "Meaning"], &inputs);
        }
    }
    assert_page("api.md", "the OpenAPI document, which src/http describes", &page);
    assert!(undescribed.is_empty(), "these need a description: {undescribed:#?}");
}
