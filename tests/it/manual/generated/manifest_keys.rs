//! The page of manifest keys, from the JSON Schema that the binary gives to editors.

use super::*;

const INTRODUCTION: &str = "# Manifest keys

These are the keys of a `skill.yaml`, or of the front matter of a `SKILL.md`. [Manifests](skills/manifest.md) explains
how to write one. `skillgate check --schema` prints this list as a JSON Schema for your editor.

";

fn rows(prefix: &str, schema: &Value, document: &Value) -> Vec<[String; 3]> {
    let row_and_those_below = |(name, property): (&String, &Value)| {
        let own = [format!("`{prefix}{name}`"), kind_of(property, document), description_of(property, document)];
        [vec![own], rows(&format!("{prefix}{name}."), property, document)].concat()
    };
    properties(schema, document).into_iter().flat_map(row_and_those_below).collect()
}

#[test]
fn the_page_lists_every_key() {
    let schema = parse(&Site::new().cli(&["check", "--schema"]).unwrap());
    let keys = table(["Key", "Value", "Meaning"], &rows("", &schema, &schema));
    assert_page("manifest-keys.md", "config/skill.schema.json", &format!("{INTRODUCTION}{keys}"));
}
