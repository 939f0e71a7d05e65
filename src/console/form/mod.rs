//! The "Try it" form of a skill: builds its controls from the skill's parameters, and reads the arguments back.
//!
//! The parameter `NAME` has the field `arg.NAME`, and `as.NAME` says how that is sent. A sensitive value is never sent
//! back to the browser as plain text. It is encrypted into the hidden field `kept.FIELD`, so that it need not be typed
//! again. The field of a file parameter holds ids, and `upload` fills it in from the files that were chosen.

mod parameters;

use serde_json::{Map, Value, json};

use self::parameters::{Parameter, SendAs};
use super::{fields::FormFields, request::PageRequest};
use crate::{
    envelope::{Code, Failure},
    json::{self, JsonText},
    schema::{self, FileCount, Types},
    skill::Skill,
    template::text_of,
};

/// The single field that a skill with no declared parameters gets. It holds all the arguments as JSON.
const ALL_ARGUMENTS_FIELD: &str = "arguments";

/// The most JSON values in a form's fields. The page works on several copies of them as trees.
const MAX_VALUES: usize = 20_000;

/// The purpose under which a kept value is encrypted, so that it decrypts for no other caller, skill or field.
fn kept_purpose(request: &PageRequest, skill: &Skill, field: &str) -> String {
    json!(["kept", request.caller.name, skill.name, field]).to_string()
}

/// Restores each sensitive value from `kept.FIELD`, unless the field was typed again. The checkbox `omit.FIELD` leaves
/// a field out. If one has expired, the others are restored all the same.
pub fn restore_kept_values(request: &PageRequest, skill: &Skill, sent: &mut FormFields) -> Result<(), Failure> {
    let is_omitted = |field: &str| sent.given(&format!("omit.{field}")).is_some();
    let (mut fields, mut outcome) = (Vec::new(), Ok(()));
    for (name, value) in sent.0.iter().filter(|(name, _)| !is_omitted(name)) {
        fields.push((name.clone(), value.clone()));
        if let Some(field) = name.strip_prefix("kept.").filter(|it| sent.given(it).is_none() && !is_omitted(it)) {
            match request.seal.decrypt(&kept_purpose(request, skill, field), value) {
                Some(text) => fields.push((field.into(), text)),
                None => {
                    outcome =
                        Err(Failure::invalid("The sensitive value that this form kept has expired. Type it again."));
                }
            }
        }
    }
    sent.0 = fields;
    outcome
}

fn values_in(text: &str) -> usize {
    JsonText::read(text.as_bytes(), json::MAX_NESTING).map_or(0, |it| it.view().tree_size().values)
}

/// Describes one control for each top-level parameter, filled in as it was sent. A sensitive value is encrypted.
pub fn controls(request: &PageRequest, skill: &Skill, sent: &FormFields) -> Vec<Value> {
    let parameters = parameters::of(skill);
    if parameters.is_empty() {
        let control =
            json!({"label": ALL_ARGUMENTS_FIELD, "kind": "textarea", "type": "a JSON object", "default": "{}"});
        return vec![filled_in(request, skill, sent, ALL_ARGUMENTS_FIELD, control, |whole| vec![whole])];
    }
    let control = |parameter: &Parameter| {
        let (name, is_list) = (parameter.name, parameter.files == Some(FileCount::List));
        let mut control = empty_control(parameter);
        control["send_as"] = sent.text(&format!("as.{name}")).into();
        let as_arguments = |value: Value| {
            let in_list = is_list.then(|| json!({name: [value]}));
            [json!({name: value})].into_iter().chain(in_list).collect()
        };
        filled_in(request, skill, sent, &format!("arg.{name}"), control, as_arguments)
    };
    parameters.iter().map(control).collect()
}

fn empty_control(parameter: &Parameter) -> Value {
    let options = parameter.options();
    let kind = match options {
        _ if parameter.files.is_some() => "text",
        Some(_) => "select",
        None if parameter.types.overlaps(Types::STRING | Types::ARRAY | Types::OBJECT) => "textarea",
        None => "text",
    };
    // A browser cannot tell an empty option from none, so `as.NAME` offers null and the empty string.
    let options = options.iter().flatten().filter(|option| !option.is_null() && *option != "");
    json!({
        "label": parameter.name, "kind": kind, "required": parameter.is_required,
        "type": if parameter.types == Types::ANY { "text or JSON".into() } else { parameter.types.in_words() },
        "takes_files": parameter.files.is_some(), "is_list": parameter.files == Some(FileCount::List),
        "options": options.map(|option| parameter.spell(option)).collect::<Value>(),
        "other_ways": parameter.other_ways().iter().map(SendAs::to_string).collect::<Value>(),
        "description": parameter.keyword("description").and_then(Value::as_str).map(schema::without_note_for_model),
        "default": parameter.keyword("default").map(|value| text_of(JsonText::of(value).view())),
    })
}

/// Puts what was typed in `field` into its control. `as_arguments` gives the calls that a value could be part of, which
/// show whether it is sensitive.
fn filled_in(
    request: &PageRequest,
    skill: &Skill,
    sent: &FormFields,
    field: &str,
    mut control: Value,
    as_arguments: impl Fn(Value) -> Vec<Value>,
) -> Value {
    let typed = sent.text(field);
    let is_masked = |value: Value| {
        as_arguments(value).into_iter().any(|arguments| {
            let mut masked = arguments.clone();
            skill.mask(&mut masked);
            masked != arguments
        })
    };
    // A value that was kept stays encrypted even if an edit of the skill has made its field an ordinary one. One that
    // is too large to look into may hold anything.
    let is_sensitive = sent.given(&format!("kept.{field}")).is_some()
        || values_in(typed) > MAX_VALUES
        || is_masked(typed.into())
        || json::parse(typed.as_bytes(), json::MAX_NESTING).is_ok_and(is_masked);
    control["field"] = field.into();
    if !is_sensitive {
        control["value"] = typed.into();
    } else if field != ALL_ARGUMENTS_FIELD {
        control["kind"] = "password".into();
    }
    if is_sensitive && !typed.is_empty() {
        control["kept"] = request.seal.encrypt(&kept_purpose(request, skill, field), typed).into();
    }
    control
}

/// Builds a call's arguments from the form.
pub fn arguments(skill: &Skill, sent: &FormFields, nesting: usize) -> Result<Value, Failure> {
    if sent.0.iter().map(|(_, text)| values_in(text)).sum::<usize>() > MAX_VALUES {
        let message = format!("This form takes {MAX_VALUES} JSON values. Send a larger call to /invoke.");
        return Err(Failure::new(Code::TooLarge, message));
    } else if let Some(text) = sent.given(ALL_ARGUMENTS_FIELD) {
        return Ok(json::parse(text.as_bytes(), nesting).unwrap_or_else(|_| text.into()));
    }
    let mut arguments = Map::new();
    for parameter in parameters::of(skill) {
        let name = parameter.name;
        let send_as = sent.text(&format!("as.{name}")).parse().unwrap_or_default();
        let value = match (send_as, sent.given(&format!("arg.{name}"))) {
            // The menu stays as it was for the next call, where it must not replace a value that is typed then.
            (SendAs::Null | SendAs::Empty, Some(_)) => {
                let message =
                    format!("`{name}` has a value, but is to be sent as {send_as}. Clear it, or send it as typed.");
                return Err(Failure::invalid(message));
            }
            (SendAs::Null, None) => Value::Null,
            (SendAs::Empty, None) => "".into(),
            (_, None) => continue,
            (SendAs::Typed, Some(text)) => parameter.read(text, nesting),
            (SendAs::Text, Some(text)) => text.into(),
            (SendAs::Json, Some(text)) => json::parse(text.as_bytes(), nesting)
                .map_err(|error| Failure::invalid(format!("`{name}` is to be sent as JSON, but {error}.")))?,
        };
        arguments.insert(name.into(), value);
    }
    Ok(arguments.into())
}
