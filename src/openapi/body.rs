//! Chooses the media type of an operation's body, and which arguments go into it.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::{
    arguments::{Arguments, with_description},
    file_types::FileTypes,
    placement::{Location, Placement, ValueSource},
    schema::{ObjectShape, Schemas},
    style::Style,
};
use crate::file_info::{UNKNOWN_MEDIA_TYPE, essence};

const MULTIPART: &str = "multipart/form-data";
const FORM: &str = "application/x-www-form-urlencoded";
/// With more choices than this, a multipart body may be any object.
const MAX_INLINED_CHOICES: usize = 32;
const NOTE_ON_OPTIONAL_BODY: &str = "Required if any other part of the body is given.";

/// The formats are in the order in which one is chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodyFormat {
    Json,
    Form,
    Multipart,
    Text,
    File,
}

#[derive(Debug)]
pub struct BodyPlan {
    pub format: BodyFormat,
    /// It is `None` for a file, whose own type and `file_types` decide.
    pub media_type: Option<String>,
    pub file_types: FileTypes,
    pub is_required: bool,
    /// The argument that is the whole body. Without one, the body is an object of `fields`.
    pub whole: Option<ValueSource>,
    /// How each property is written, and where its value comes from.
    pub fields: Vec<Placement>,
    /// Whether the arguments that the schema does not list go into the body.
    pub takes_others: bool,
}

/// One of the media types that an operation takes.
struct Media<'a> {
    media_type: &'a str,
    format: BodyFormat,
    schema: &'a Value,
    encoding: &'a Value,
}

/// Swagger's `body` or `formData` parameters, as the `requestBody` that OpenAPI 3 would have.
pub fn of_swagger(excerpt: &Value) -> Value {
    let parameters = excerpt["parameters"].as_array().into_iter().flatten();
    let consumes: Vec<_> = excerpt["consumes"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    if let Some(body) = parameters.clone().find(|it| it["in"] == "body") {
        let mut content = Map::from_iter(consumes.iter().map(|it| (it.to_string(), json!({"schema": body["schema"]}))));
        content.extend(content.is_empty().then(|| ("application/json".into(), json!({"schema": body["schema"]}))));
        return json!({"required": body["required"], "description": body["description"], "content": content});
    }
    let fields = parameters.filter(|it| it["in"] == "formData");
    let fields: Map<_, _> = fields.filter_map(|it| Some((it["name"].as_str()?.into(), it.clone()))).collect();
    let takes = |wanted: &str| consumes.iter().any(|it| essence(it) == wanted);
    let has_file = fields.values().any(|it| it["type"] == "file" || it["items"]["type"] == "file");
    let media_type = if has_file || takes(MULTIPART) && !takes(FORM) { MULTIPART } else { FORM };
    let media = json!({"schema": {"type": "object", "properties": fields}, "encoding": fields});
    let is_required = fields.values().any(|it| it["required"] == true);
    if fields.is_empty() { Value::Null } else { json!({"required": is_required, "content": {media_type: media}}) }
}

pub struct BodyReader<'a> {
    pub schemas: Schemas<'a>,
    pub is_swagger: bool,
}

impl<'a> BodyReader<'a> {
    /// Adds the arguments of a `requestBody`, and returns how to send them.
    pub fn read(&self, body: &'a Value, arguments: &mut Arguments) -> Result<Option<BodyPlan>, String> {
        let mut offered: Vec<_> = body["content"].as_object().into_iter().flatten().map(|it| self.media(it)).collect();
        offered.sort_by_key(|media| {
            // Some documents give every type of patch the one schema, although a JSON Patch can only be a list.
            let is_misfit = media.media_type.contains("json-patch") && !self.schemas.has_type(media.schema, "array");
            (media.format, is_misfit, essence(media.media_type) != "application/json")
        });
        let Some(media) = offered.first() else { return Ok(None) };
        let (format, shape) = (media.format, self.schemas.object_shape(media.schema));
        let file_types = FileTypes::new(offered.iter().map(|media| media.media_type));
        let media_type = match format {
            BodyFormat::File => None,
            _ if !media.media_type.contains('*') => Some(media.media_type),
            BodyFormat::Json => Some("application/json"),
            BodyFormat::Multipart => Some(MULTIPART),
            BodyFormat::Form | BodyFormat::Text => Some("text/plain"),
        };
        let (media_type, is_required) = (media_type.map(String::from), body["required"] == true);
        let mut plan = BodyPlan {
            format,
            media_type,
            file_types,
            is_required,
            whole: None,
            fields: Vec::new(),
            takes_others: false,
        };

        let stated_type = self.schemas.keyword(media.schema, "type");
        let is_object = stated_type.is_null() || self.schemas.has_type(media.schema, "object");
        let is_flat = format < BodyFormat::Text && is_object && !shape.has_variants && !shape.properties.is_empty();
        if !is_flat {
            let mut fixed = BTreeSet::new();
            let schema = with_description(self.whole_schema(media, arguments, &mut fixed), &body["description"]);
            plan.whole = Some(arguments.add("body", "body", schema, is_required));
            let encoded =
                media.encoding.as_object().into_iter().flat_map(Map::keys).filter(|it| !fixed.contains(it.as_str()));
            let sources = encoded.map(|name| (name.as_str(), ValueSource::Argument("body".into())));
            for (name, source) in sources.chain(fixed.iter().map(|name| (*name, ValueSource::Manifest))) {
                plan.fields.push(self.field(name, source, false, media)?);
            }
            return Ok(Some(plan));
        }
        for (name, schemas) in &shape.properties {
            let is_needed = shape.required.contains(name);
            let mut schema = self.property_schema(name, schemas, media);
            if is_needed && !is_required {
                schema = with_description(schema, &NOTE_ON_OPTIONAL_BODY.into());
            }
            let source = arguments.add(name, "body", schema, is_needed && is_required);
            plan.fields.push(self.field(name, source, is_needed, media)?);
        }
        if let Some(multipart) = offered[1..].iter().find(|other| other.format == BodyFormat::Multipart) {
            plan.fields.extend(self.files_beside(&shape, multipart, arguments)?);
        }
        plan.takes_others = shape.others.is_some();
        arguments.others = shape.others.map_or(false.into(), |others| self.schemas.convert(others));
        Ok(Some(plan))
    }

    fn media(&self, (media_type, media): (&'a String, &'a Value)) -> Media<'a> {
        let (schema, name) = (self.schemas.without_null(&media["schema"]), essence(media_type));
        let is_json = name.ends_with("/json") || name.ends_with("+json");
        let is_text =
            name.starts_with("text/") || ["xml", "yaml", "json", "graphql"].iter().any(|it| name.contains(it));
        let is_structured =
            ["object", "array", "integer", "number", "boolean"].iter().any(|it| self.schemas.has_type(schema, it))
                || !self.schemas.choices(schema).is_empty()
                || self.schemas.keyword(schema, "properties").is_object();
        let is_raw = self.schemas.is_file(schema);
        let format = match name.as_str() {
            FORM => BodyFormat::Form,
            _ if name.starts_with("multipart/") => BodyFormat::Multipart,
            _ if is_raw => BodyFormat::File,
            _ if is_json || name.contains('*') && is_structured => BodyFormat::Json,
            _ if is_text || name != UNKNOWN_MEDIA_TYPE && self.schemas.has_type(schema, "string") => BodyFormat::Text,
            _ => BodyFormat::File,
        };
        Media { media_type, format, schema, encoding: &media["encoding"] }
    }

    /// Adds to `fixed` the body's properties that the manifest fills in.
    fn whole_schema(&self, media: &Media<'a>, arguments: &Arguments, fixed: &mut BTreeSet<&'a str>) -> Value {
        match media.format {
            BodyFormat::File => json!({"type": "file"}),
            BodyFormat::Text if !self.schemas.has_type(media.schema, "string") => {
                json!({"type": "string", "description": format!("The body, written as {}.", media.media_type)})
            }
            BodyFormat::Text => self.schemas.convert(media.schema),
            format => {
                let inlined = self.inlined(media.schema, media, arguments, fixed, 0);
                if format == BodyFormat::Multipart || !fixed.is_empty() {
                    inlined
                } else {
                    self.schemas.convert(media.schema)
                }
            }
        }
    }

    /// The schema of a body that is a choice of objects, with each choice's files as files, and without what is `fixed`.
    fn inlined(
        &self,
        schema: &'a Value,
        media: &Media<'a>,
        arguments: &Arguments,
        fixed: &mut BTreeSet<&'a str>,
        depth: usize,
    ) -> Value {
        let mut shape = self.schemas.object_shape(schema);
        fixed.extend(shape.properties.extract_if(.., |(name, _)| arguments.is_fixed(name)).map(|(name, _)| name));
        shape.required.retain(|name| !fixed.contains(name));
        let properties =
            shape.properties.iter().map(|(name, it)| (name.to_string(), self.property_schema(name, it, media)));
        let mut converted =
            json!({"type": "object", "properties": Map::from_iter(properties), "required": shape.required});
        let choices = self.schemas.choices(schema);
        if shape.has_variants && depth < 2 && (1..=MAX_INLINED_CHOICES).contains(&choices.len()) {
            converted["anyOf"] =
                choices.into_iter().map(|it| self.inlined(it, media, arguments, fixed, depth + 1)).collect();
        }
        converted
    }

    fn property_schema(&self, name: &str, schemas: &[&'a Value], media: &Media<'a>) -> Value {
        let file = schemas.iter().find_map(|it| self.file_schema(it, &media.encoding[name]));
        file.filter(|_| media.format == BodyFormat::Multipart).unwrap_or_else(|| match schemas {
            [] => json!({}),
            [only] => self.schemas.convert(only),
            several => json!({"allOf": Value::from_iter(several.iter().map(|it| self.schemas.convert(it)))}),
        })
    }

    /// The argument for a part that is a file, or a list of them.
    fn file_schema(&self, schema: &'a Value, encoding: &Value) -> Option<Value> {
        // In 3.1 a part is also a file if its schema says nothing, and its encoding names a type that is not text.
        let is_binary =
            encoding["contentType"].as_str().is_some_and(|it| !it.contains("json") && !it.contains("text/"));
        let is_file = |schema: &'a Value| {
            let says_nothing = schema.as_object().is_some_and(|it| it.keys().all(|key| key == "description"));
            self.schemas.is_file(schema) || says_nothing && is_binary
        };
        let choices = self.schemas.choices(schema);
        let file =
            [schema].into_iter().chain(choices).find_map(|choice| match self.schemas.has_type(choice, "array") {
                true => is_file(self.schemas.keyword(choice, "items"))
                    .then(|| json!({"type": "array", "items": {"type": "file"}})),
                false => is_file(choice).then(|| json!({"type": "file"})),
            });
        Some(with_description(file?, self.schemas.keyword(schema, "description")))
    }

    /// The files that the operation takes in a multipart body beside the same other properties. A call that has one of
    /// them is sent as that body.
    fn files_beside(
        &self,
        shape: &ObjectShape,
        multipart: &Media<'a>,
        arguments: &mut Arguments,
    ) -> Result<Vec<Placement>, String> {
        let parts = self.schemas.object_shape(multipart.schema).properties;
        let has = |list: &[(&str, _)], name: &str| list.iter().any(|(listed, _)| *listed == name);
        let mut files = Vec::new();
        if shape.properties.iter().all(|(name, _)| has(&parts, name)) {
            for (name, schemas) in parts.iter().filter(|(name, _)| !has(&shape.properties, name)) {
                if let Some(schema) = schemas.iter().find_map(|it| self.file_schema(it, &multipart.encoding[name])) {
                    files.push(self.field(name, arguments.add(name, "body", schema, false), false, multipart)?);
                }
            }
        }
        Ok(files)
    }

    fn field(&self, name: &str, source: ValueSource, is_required: bool, media: &Media) -> Result<Placement, String> {
        let encoding = &media.encoding[name];
        let part_type = encoding["contentType"]
            .as_str()
            .filter(|it| !it.contains(['*', ',']) && it.parse::<mime::Mime>().is_ok())
            .map(String::from);
        let has_style = ["style", "explode", "allowReserved"].iter().any(|it| encoding.get(it).is_some());
        let style = match media.format {
            _ if self.is_swagger && encoding["items"]["type"] != "file" => Style::of_swagger(encoding),
            BodyFormat::Form if has_style => Style::of(encoding, true)?,
            BodyFormat::Multipart if has_style && self.schemas.is_json_schema => Style::of(encoding, true)?,
            _ if part_type.as_ref().is_some_and(|it| it.contains("json")) => Style::JSON,
            _ => Style::BY_TYPE,
        };
        let file_types = FileTypes::new(encoding["contentType"].as_str().unwrap_or_default().split(','));
        Ok(Placement { is_required, part_type, file_types, ..Placement::new(name, Location::Body, style, source) })
    }
}
