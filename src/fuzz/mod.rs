//! Checks of what must hold for any input to the parsers and converters. `tests/fuzz/run` feeds them, and a check that
//! fails panics.

mod content;
mod documents;
mod expressions;
mod generator;
mod group;
mod json;
mod replies;
mod settings;

use std::{
    fs,
    sync::{Arc, LazyLock},
};

use generator::Generator;
use group::Group;
use serde_json::{Value, json};
use strum::VariantArray;

use crate::{
    config::Config,
    envelope::{Envelope, Meta},
    json::{JsonText, json_text},
    provider::{CallImages, Definition, Provider, ResultOptions, ResultWriter, StrictBudget},
    schema::{self, Bounds, Parameters, Rejection},
    skill::{self, Diagnostic, Run, Skill, Snapshot},
};

static CONFIG: LazyLock<Config> = LazyLock::new(Config::defaults);

const GROUPS: [(&str, Group); 6] = [
    ("content", content::GROUP),
    ("documents", documents::GROUP),
    ("expressions", expressions::GROUP),
    ("json", json::GROUP),
    ("replies", replies::GROUP),
    ("settings", settings::GROUP),
];

/// libFuzzer calls this once. It writes the seeds of the check into the directory that the variable `CORPUS` names.
#[cfg(fuzzing)]
#[unsafe(export_name = "LLVMFuzzerInitialize")]
extern "C" fn write_seeds(_argument_count: *mut i32, _arguments: *mut *mut *mut u8) -> i32 {
    let [check, corpus] = ["CHECK", "CORPUS"].map(|name| std::env::var(name).unwrap());
    let seeds = GROUPS.iter().filter(|(name, _)| *name == check).flat_map(|(_, group)| group.seeds());
    seeds.enumerate().for_each(|(number, seed)| fs::write(format!("{corpus}/seed-{number}"), seed).unwrap());
    0
}

/// The entry point that libFuzzer calls. The environment variable `CHECK` names the check.
#[cfg(fuzzing)]
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
unsafe extern "C" fn feed(start: *const u8, length: usize) -> i32 {
    // SAFETY: libFuzzer passes an input that lives until this returns.
    let input = unsafe { std::slice::from_raw_parts(start, length) };
    match &*std::env::var("CHECK").unwrap() {
        "manifest" => manifest(input),
        "turn" => turn(input),
        "arguments" => arguments(input),
        "converters" => converters(input),
        check => _ = GROUPS.iter().find(|(name, _)| *name == check).expect("there is no such check").1.check(input),
    }
    0
}

/// Checks that a manifest loads or says why not, and that a byte-order mark and Windows line ends change neither its
/// name nor its diagnostics.
fn manifest(bytes: &[u8]) {
    let file = if bytes.trim_ascii_start().starts_with(b"-") { "SKILL.md" } else { "skill.yaml" };
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("run.py"), "def run(params): pass").unwrap();
    let load = |bytes: &[u8]| {
        fs::write(dir.path().join(file), bytes).unwrap();
        let snapshot = Snapshot { dir: dir.path().into(), files: vec![file.into(), "run.py".into()], libraries: None };
        skill::manifest::load(Arc::new(snapshot), "digest", "folder", &CONFIG.limits)
    };
    let loaded = load(bytes);
    match &loaded.skill {
        Some(skill) => drop((skill::injection::scan(skill, &[]), tools(skill))),
        None => assert!(loaded.diagnostics.iter().any(Diagnostic::is_error)),
    }
    // A file with NULs is refused either way, but only one with no byte-order mark can be taken for UTF-16.
    if let Some(text) = str::from_utf8(bytes).ok().filter(|text| !text.contains(['\r', '\0'])) {
        let saved = load(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes());
        assert_eq!((loaded.name, loaded.diagnostics), (saved.name, saved.diagnostics));
    }
}

/// Checks that a turn is refused, or that each of its calls gets a result.
fn turn(bytes: &[u8]) {
    let output = Generator::new(bytes).value(generator::TURN_WORDS);
    for provider in Provider::VARIANTS {
        let Ok(calls) = provider.calls(&output, usize::MAX) else { continue };
        for (position, call) in calls.iter().enumerate() {
            assert!(!call.name.is_empty() || call.refusal.is_some(), "{output}");
            let decoded = schema::decode(call.arguments.clone(), CONFIG.limits.nesting, &mut Vec::new());
            let data = json_text!({"position": format!("<{position}>"), "arguments": decoded.ok()});
            let mut writer = ResultWriter::new(*provider, ResultOptions::default());
            let result =
                writer.result(position, call, &Envelope::new(Ok(data), Meta::default()), &CallImages::default());
            let message = [writer.start(), result.json(), &writer.end()].concat();
            let message = JsonText::read(message.as_bytes(), usize::MAX).unwrap();
            assert!(message.json().contains(&format!("<{position}>")), "{output}");
        }
    }
}

/// Checks that arguments are refused with a reason, or that any change to them is recorded. They must also decode to
/// the same object when they are sent as JSON text.
fn arguments(bytes: &[u8]) {
    let (mut generator, nesting) = (Generator::new(bytes), CONFIG.limits.nesting);
    let (schema, sent) = (generator.schema(), generator.value(generator::ARGUMENT_WORDS));
    let Ok((parameters, _)) = Parameters::compile(schema.clone()) else { return };
    let Ok(decoded) = schema::decode(sent.into(), nesting, &mut Vec::new()) else { return };
    let sent = decoded.view().to_value();
    for text in [sent.to_string(), format!("```json\n{sent:#}\n```"), Value::from(sent.to_string()).to_string()] {
        assert_eq!(schema::decode(JsonText::of(&text), nesting, &mut Vec::new()).ok().as_ref(), Some(&decoded));
    }
    let mut repairs = Vec::new();
    parameters.mask(&mut sent.clone());
    match parameters.accept(decoded.view(), Bounds::generous(nesting), &mut repairs) {
        Ok(accepted) => assert!(accepted.view().to_value() == sent || !repairs.is_empty(), "{sent} for {schema}"),
        Err(Rejection::NoRoom) => {}
        Err(Rejection::Invalid(refusal)) => assert_ne!(refusal.details["violations"], json!([]), "{sent} for {schema}"),
    }
}

/// Checks that every provider gets a valid schema of an object, or no tool.
fn converters(bytes: &[u8]) {
    let schema = Generator::new(bytes).schema();
    let Ok((parameters, _)) = Parameters::compile(schema.clone()) else { return };
    for tool in tools(&Skill::new("tool", "A tool.", parameters, Run::NoCode)) {
        let pointers = "/function/parameters /parameters /input_schema /parametersJsonSchema /toolSpec/inputSchema/json /inputSchema";
        let converted = pointers.split(' ').find_map(|pointer| tool.pointer(pointer)).unwrap();
        assert_eq!(converted["type"], "object", "{schema}");
        if let Err(error) = jsonschema::draft202012::options().offline().build(converted) {
            panic!("{error} in {converted} from {schema}");
        }
    }
}

/// The skill's loose and strict definitions for every provider that can have it.
fn tools(skill: &Skill) -> Vec<Value> {
    let mut tools = Vec::new();
    for &provider in Provider::VARIANTS {
        if let Ok(definition) = Definition::new(provider, skill, CONFIG.limits.description_chars) {
            let forms = [definition.text(None), definition.text(Some(&mut StrictBudget::of(provider)))];
            tools.extend(forms.map(|text| serde_json::from_str::<Value>(text).unwrap()));
        }
    }
    tools.dedup();
    tools
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn the_checks_hold_for_random_bytes(bytes: Vec<u8>) {
        [manifest, turn, arguments, converters].iter().for_each(|check| check(&bytes));
    }

    #[test]
    fn the_checks_hold_for_seeds_with_a_byte_changed(which: usize, place: usize, byte in 0..128_u8) {
        for (_, group) in GROUPS {
            let mut seeds = group.seeds();
            let mut input = seeds.swap_remove(which % seeds.len());
            let place = place % input.len();
            input[place] = byte;
            group.check(&input);
        }
    }
}

#[test]
fn every_seed_is_accepted_by_its_parser() {
    for (name, group) in GROUPS {
        for seed in group.seeds() {
            assert!(group.check(&seed).is_some(), "{name}: {}", seed.escape_ascii());
        }
    }
}
