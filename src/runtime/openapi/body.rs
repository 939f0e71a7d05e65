//! Gathers an operation's body from the arguments, and writes it as its media type calls for.

use std::{borrow::Cow, collections::HashSet};

use reqwest::header::{CONTENT_TYPE, HeaderMap};

use crate::{
    config::Limits,
    file_info::FileInfo,
    json::{JsonKind, JsonText, JsonView},
    openapi::{BodyFormat, BodyPlan, Placement, Style, ValueSource},
    runtime::http::{
        body::Body,
        body_encoding::{BodyEncoding, EncodeError, add_part, check_form_size},
        error::BuildError,
        file_values::FileValues,
        multipart::Multipart,
        url_template::encode,
    },
    text::clip,
};

pub struct BodyWriter<'a> {
    pub plan: &'a BodyPlan,
    pub files: &'a FileValues<'a>,
    pub limits: &'a Limits,
    /// The manifest's `arguments`.
    pub fixed: JsonView<'a>,
}

impl BodyWriter<'_> {
    /// The body's value, or `None` if the request is to have no body.
    pub fn gather<'v>(
        &self,
        parameters: &[Placement],
        arguments: JsonView<'v>,
        value_of: &dyn Fn(&ValueSource, &str) -> Option<JsonView<'v>>,
    ) -> Result<Option<JsonText>, BuildError> {
        let plan = self.plan;
        let whole = plan.whole.as_ref().map(|source| value_of(source, "body"));
        let is_gathered = |field: &&Placement| whole.is_none() || field.source == ValueSource::Manifest;
        let listed = plan.fields.iter().filter(is_gathered);
        let mut fields: Vec<_> =
            listed.filter_map(|it| Some((Cow::from(&it.name), value_of(&it.source, &it.name)?))).collect();
        let unlisted: Vec<_> = match whole {
            Some(Some(body)) if body.is_object() && self.files.get(body).is_none() => body.entries().collect(),
            Some(other) => return Ok(other.map(JsonText::from)),
            None => {
                let taken: HashSet<_> =
                    parameters.iter().chain(&plan.fields).filter_map(|it| it.source.argument()).collect();
                arguments.entries().filter(|(name, _)| plan.takes_others && !taken.contains(&**name)).collect()
            }
        };
        let is_taken = |name: &str| self.fixed.get(name).is_some() || fields.iter().any(|(listed, _)| listed == name);
        if let Some((name, _)) = unlisted.iter().find(|(name, _)| is_taken(name)) {
            return Err(BuildError::Argument(format!("the body's `{}` cannot be set in this way", clip(name, 60))));
        }
        fields.extend(unlisted);
        if fields.is_empty() && !plan.is_required && whole.is_none() {
            return Ok(None);
        }
        let mut required = plan.fields.iter().filter(|it| it.is_required).filter_map(|it| it.source.argument());
        match required.find(|argument| arguments.get(argument).is_none()) {
            Some(missing) => {
                Err(BuildError::Argument(format!("`{missing}` is required with the other parts of the body")))
            }
            None => Ok(Some(JsonText::object(fields))),
        }
    }

    pub fn write(&self, value: JsonText, headers: &mut HeaderMap) -> Result<Body, BuildError> {
        let plan = self.plan;
        let is_multipart = plan.format == BodyFormat::Multipart;
        let is_object = value.view().is_object() && self.files.get(value.view()).is_none();
        if is_object && (is_multipart || plan.whole.is_none() && self.files.appear_in(value.json())) {
            let multipart = self.multipart(value.view())?;
            headers.insert(CONTENT_TYPE, multipart.content_type(plan.media_type.as_deref().filter(|_| is_multipart)));
            return Ok(multipart.finish());
        }
        let file_type = self.files.get(value.view()).and_then(|file| plan.file_types.in_place_of(&file.media_type));
        headers.extend(plan.media_type.as_deref().or(file_type).and_then(|it| Some((CONTENT_TYPE, it.parse().ok()?))));
        let encoding = match plan.format {
            BodyFormat::Form if is_object => return self.form(value.view()).map(Body::of_bytes),
            BodyFormat::Json => BodyEncoding::Json,
            BodyFormat::Multipart => BodyEncoding::Multipart,
            BodyFormat::Form | BodyFormat::Text | BodyFormat::File => BodyEncoding::Text,
        };
        encoding.encode(value, headers, self.files, self.limits).map_err(|error| match error {
            EncodeError::Shape(needed) => BuildError::Argument(needed.into()),
            EncodeError::Other(error) => error,
        })
    }

    /// How a property is written, once it is clear that its fields will be of a bearable size.
    fn placement(&self, name: &str, value: JsonView) -> Result<(Style, Option<&Placement>), BuildError> {
        let field = self.plan.fields.iter().find(|it| it.name == name);
        let style = field.map_or(Style::BY_TYPE, |it| it.style);
        check_form_size(style.name_bytes(name, value), self.limits)?;
        Ok((style, field))
    }

    fn form(&self, object: JsonView) -> Result<String, BuildError> {
        self.files.refuse_in(object.json(), "a URL-encoded form")?;
        let mut form = String::new();
        for (name, value) in object.entries() {
            for (name, value) in self.placement(&name, value)?.0.fields(&name, value, &encode) {
                form.extend([if form.is_empty() { "" } else { "&" }, &name, "=", &value]);
            }
            check_form_size(form.len(), self.limits)?;
        }
        Ok(form)
    }

    fn multipart(&self, object: JsonView) -> Result<Multipart, BuildError> {
        let mut multipart = Multipart::new();
        for (name, value) in object.entries() {
            let (style, field) = self.placement(&name, value)?;
            let part_type = field.and_then(|it| it.part_type.as_deref());
            if self.files.appear_in(value.json()) || style == Style::BY_TYPE && part_type.is_none() {
                let items = value.items().chain((value.kind() != JsonKind::Array).then_some(value));
                for item in items.filter(|item| !item.is_null()) {
                    let relabelled = self.files.get(item).and_then(|file| {
                        let media_type = field?.file_types.in_place_of(&file.media_type)?.into();
                        Some(FileInfo { media_type, ..file.clone() })
                    });
                    match relabelled {
                        Some(file) => multipart.add_file(&name, &file),
                        None => add_part(&mut multipart, &name, item, self.files, self.limits)?,
                    }
                }
                continue;
            }
            for (name, text) in style.fields(&name, value, &str::to_owned) {
                multipart.add_text(&name, part_type, &text);
                check_form_size(multipart.bytes_in_memory(), self.limits)?;
            }
        }
        Ok(multipart)
    }
}
