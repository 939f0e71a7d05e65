//! Cuts a document into one self-contained excerpt for each operation.
//!
//! An excerpt has all that decides the tool and its request, and nothing of the responses but their media types. Its
//! references are all `#/schemas/NAME`. Excerpts are stored as pins, so their form must stay readable.

use std::collections::{HashMap, HashSet, VecDeque};

use serde_json::{Map, Value, json};

use super::documents::{Documents, Node};
use crate::{
    hash,
    schema::tree::{self, SubschemaLayout},
    text::is_in,
};

pub(super) const SCHEMAS_PREFIX: &str = "#/schemas/";
const METHODS: &str = "get put post delete options head patch trace";
/// The most operations that a document may have.
const MAX_OPERATIONS: usize = 20_000;
/// What all the excerpts together may add to the size of their document. In some, every operation leads to every schema.
const MAX_EXPANSION_BYTES: usize = 8 << 20;
/// The room for one excerpt's referenced schemas. Each is tried in turn, until the excerpts fit.
const ROOMS: [usize; 5] = [256 << 10, 64 << 10, 16 << 10, 4 << 10, 1];

struct ListedOperation<'a> {
    path: &'a str,
    method: &'a str,
    /// The path item and the operation, or why they cannot be read.
    nodes: Result<(PathItem<'a>, Node<'a>), String>,
}

/// What a path item's `$ref` names, and the fields beside that, which win. With no `$ref` the two are the same.
type PathItem<'a> = [Node<'a>; 2];

impl Documents {
    /// The name and the excerpt of each operation. The excerpt of one that cannot be read has only a `problem`.
    pub fn excerpts(&self) -> Result<Vec<(String, Value)>, String> {
        let operations = self.operations();
        if operations.is_empty() {
            return Err("it has no operations under `paths`".into());
        } else if operations.len() > MAX_OPERATIONS {
            return Err(format!("it has more than {MAX_OPERATIONS} operations"));
        }
        let mut stated = operations.iter().flat_map(|it| &it.nodes).map(|(_, it)| it.value).chain([self.main()]);
        let requires_security = stated.any(|it| it["security"][0].is_object());
        let cut_all = |room: usize| {
            let mut bytes_left = MAX_EXPANSION_BYTES + self.size();
            let cut = |listed: &ListedOperation| {
                let (names, taken, pending) = Default::default();
                let cutter = Cutter { documents: self, requires_security, room, names, taken, pending };
                let cut = listed.nodes.clone().and_then(|(item, operation)| cutter.cut(listed, item, operation));
                let excerpt = cut.unwrap_or_else(|problem| json!({"problem": problem}));
                bytes_left = bytes_left.checked_sub(excerpt.to_string().len())?;
                Some(excerpt)
            };
            operations.iter().map(cut).collect::<Option<Vec<_>>>()
        };
        let too_large = || {
            format!("its operations repeat more than {} MiB of what they share; split it", MAX_EXPANSION_BYTES >> 20)
        };
        Ok(names(&operations).into_iter().zip(ROOMS.into_iter().find_map(cut_all).ok_or_else(too_large)?).collect())
    }

    fn operations(&self) -> Vec<ListedOperation<'_>> {
        let (root, mut operations) = (self.root(), Vec::new());
        for (path, item) in root.value["paths"].as_object().into_iter().flatten() {
            match self.follow(root.at(item)) {
                _ if path.starts_with("x-") => {}
                Err(problem) => operations.push(ListedOperation { path, method: "path", nodes: Err(problem) }),
                Ok(target) => {
                    let (item, mut seen) = ([target, root.at(item)], HashSet::new());
                    for node in item.into_iter().rev() {
                        for (method, operation) in node.value.as_object().into_iter().flatten() {
                            if is_in(METHODS, &method.to_lowercase()) && seen.insert(method) {
                                let nodes = self.follow(node.at(operation)).map(|operation| (item, operation));
                                operations.push(ListedOperation { path, method, nodes });
                            }
                        }
                    }
                }
            }
        }
        operations
    }

    /// Each security scheme by its name, with only what says how to send it.
    pub fn security_schemes(&self) -> Map<String, Value> {
        let root = self.root();
        let schemes = root.value.get("securityDefinitions").unwrap_or(&root.value["components"]["securitySchemes"]);
        let scheme = |(name, scheme): (&String, _)| {
            Some((name.clone(), pick(self.follow(root.at(scheme)).ok()?.value, "type in name scheme").into()))
        };
        schemes.as_object().into_iter().flatten().filter_map(scheme).collect()
    }
}

/// Each operation's `operationId`, or else its method and path. Operations that share a name all get more, since a guard
/// under the bare name would otherwise cover only one of them.
fn names(operations: &[ListedOperation]) -> Vec<String> {
    let from_path = |listed: &ListedOperation| {
        let words =
            listed.path.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '-').filter(|it| !it.is_empty());
        [listed.method.to_lowercase().as_str()].into_iter().chain(words).collect::<Vec<_>>().join("_")
    };
    let stated = |listed: &ListedOperation| match &listed.nodes.as_ref().ok()?.1.value["operationId"] {
        Value::String(id) => Some(id.trim().replace(char::is_control, "_")).filter(|id| !id.is_empty()),
        Value::Number(id) => Some(id.to_string()),
        _ => None,
    };
    let mut names: Vec<_> = operations.iter().map(|it| stated(it).unwrap_or_else(|| from_path(it))).collect();
    for is_last_resort in [false, true] {
        let suffix = |listed: &ListedOperation| match is_last_resort {
            false => stated(listed).map(|_| from_path(listed)),
            true => Some(hash::short(listed.path, 3)),
        };
        let mut counts = HashMap::<_, usize>::new();
        // A member's name has `_` for each colon.
        names.iter().for_each(|name| *counts.entry(name.replace(':', "_")).or_default() += 1);
        for (name, listed) in names.iter_mut().zip(operations).filter(|(name, _)| counts[&name.replace(':', "_")] > 1) {
            name.extend(suffix(listed).map(|suffix| format!("_{suffix}")));
        }
    }
    names
}

/// The fields of an object that `keys` lists.
fn pick(object: &Value, keys: &str) -> Map<String, Value> {
    keys.split(' ').filter_map(|key| Some((key.into(), object.get(key).filter(|it| !it.is_null())?.clone()))).collect()
}

/// Stands in for a schema that there is no room for. It takes any property, also where a body extends it.
fn shortened(schema: &Value) -> Value {
    let mut copy = pick(schema, "type readOnly nullable");
    if !pick(schema, "properties allOf $ref").is_empty() {
        copy.insert("additionalProperties".into(), true.into());
    }
    copy.into()
}

/// The name under `schemas` that a copied schema refers to.
pub(super) fn referenced(schema: &Value) -> Option<&str> {
    schema["$ref"].as_str()?.strip_prefix(SCHEMAS_PREFIX)
}

/// Copies one operation, and the schemas that it leads to.
struct Cutter<'a> {
    documents: &'a Documents,
    /// Whether anything requires a scheme, so that an operation which requires none is meant to be public.
    requires_security: bool,
    /// How many more bytes of referenced schemas there is room for.
    room: usize,
    /// The name under `schemas` of each schema that has been referred to, by where it is in memory.
    names: HashMap<*const Value, String>,
    taken: HashSet<String>,
    /// The referenced schemas that have yet to be copied, the nearest first.
    pending: VecDeque<(String, Node<'a>)>,
}

impl<'a> Cutter<'a> {
    fn cut(mut self, listed: &ListedOperation, item: PathItem<'a>, operation: Node<'a>) -> Result<Value, String> {
        let (documents, root) = (self.documents, self.documents.root().value);
        let heading =
            [("version", documents.version()), ("method", &listed.method.to_uppercase()), ("path", listed.path)];
        let mut excerpt = Map::from_iter(heading.map(|(key, text)| (key.into(), text.into())));
        if self.requires_security {
            excerpt.insert("security".into(), root["security"].as_array().cloned().unwrap_or_default().into());
        }
        excerpt.extend(pick(root, "host basePath schemes consumes produces"));
        excerpt.extend(item.iter().flat_map(|node| pick(node.value, "summary description")));
        excerpt.extend(pick(operation.value, "summary description tags deprecated schemes consumes produces security"));
        let nearest_server =
            [operation.value, item[1].value, item[0].value, root].into_iter().find_map(|it| it["servers"].get(0));
        let is_in_directory = |url: &str| !url.starts_with(['/', '{']) && !url.contains("://");
        if documents.has_moved() && nearest_server.and_then(|it| it["url"].as_str()).is_some_and(is_in_directory) {
            excerpt.insert("hasServerMoved".into(), true.into());
        }
        let servers = [("server", nearest_server), ("rootServer", root["servers"].get(0))];
        excerpt.extend(
            servers.into_iter().filter_map(|(key, server)| Some((key.into(), pick(server?, "url variables").into()))),
        );
        excerpt.insert("securitySchemes".into(), documents.security_schemes().into());
        if documents.version() != "2.0" {
            excerpt.insert("produces".into(), self.media_types_of_success(operation).into());
        }

        let mut parameters = Map::new();
        let beside_reference = item[1].value.get("$ref").map(|_| item[1]);
        for list in
            [Some(item[0]), beside_reference, Some(operation)].into_iter().flatten().map(|it| it.get("parameters"))
        {
            for written in list.value.as_array().into_iter().flatten() {
                let parameter = self.parameter(list.at(written))?;
                parameters.insert(format!("{} {}", parameter["in"], parameter["name"]), parameter);
            }
        }
        excerpt.insert("parameters".into(), parameters.into_values().collect());
        let body = documents.follow(operation.get("requestBody"))?;
        if body.value.is_object() {
            let mut copy = pick(body.value, "required description");
            copy.insert("content".into(), self.content(body.get("content"))?);
            excerpt.insert("requestBody".into(), copy.into());
        }

        let mut schemas = Map::new();
        while let Some((name, schema)) = self.pending.pop_front() {
            let copy = if self.room > 0 { self.schema(schema)? } else { shortened(schema.value) };
            self.bring_parents_forward(&copy);
            excerpt.extend((self.room == 0).then(|| ("isShortened".into(), true.into())));
            self.room = self.room.saturating_sub(copy.to_string().len());
            schemas.insert(name, copy);
        }
        excerpt.insert("schemas".into(), schemas.into());
        Ok(excerpt.into())
    }

    /// The schemas that one extends have the rest of its properties, so they are copied before any that it only holds.
    fn bring_parents_forward(&mut self, copy: &Value) {
        for name in copy["allOf"].as_array().into_iter().flatten().chain([copy]).filter_map(referenced) {
            let position = self.pending.iter().position(|(pending, _)| pending == name);
            if let Some(parent) = position.and_then(|position| self.pending.remove(position)) {
                self.pending.push_front(parent);
            }
        }
    }

    /// A response that cannot be read does not keep the request from being sent.
    fn media_types_of_success(&self, operation: Node<'a>) -> Vec<String> {
        let responses = operation.value["responses"].as_object().into_iter().flatten();
        let successes = responses.filter(|(status, _)| status.starts_with('2'));
        let contents =
            successes.filter_map(|(_, it)| self.documents.follow(operation.at(it)).ok()?.value["content"].as_object());
        contents.flat_map(Map::keys).cloned().collect()
    }

    fn parameter(&mut self, written: Node<'a>) -> Result<Value, String> {
        let parameter = self.documents.follow(written)?;
        // Swagger has a parameter's schema among its other fields.
        let Value::Object(mut copy) = self.schema(parameter)? else {
            return Err("a parameter is not an object".into());
        };
        copy.extend(pick(written.value, "description"));
        if parameter.value.get("schema").is_some() {
            copy.insert("schema".into(), self.schema(parameter.get("schema"))?);
        }
        if parameter.value.get("content").is_some() {
            copy.insert("content".into(), self.content(parameter.get("content"))?);
        }
        Ok(copy.into())
    }

    fn content(&mut self, content: Node<'a>) -> Result<Value, String> {
        let mut copy = Map::new();
        for (media_type, media) in content.value.as_object().into_iter().flatten() {
            let mut fields = pick(media, "encoding");
            fields.insert("schema".into(), self.schema(content.at(&media["schema"]))?);
            copy.insert(media_type.clone(), fields.into());
        }
        Ok(copy.into())
    }

    /// Copies a schema without its extensions and its larger examples, and queues what it refers to.
    fn schema(&mut self, schema: Node<'a>) -> Result<Value, String> {
        let Value::Object(keywords) = schema.value else { return Ok(schema.value.clone()) };
        let mut copy = Map::new();
        for (keyword, value) in keywords {
            let value = match (keyword.as_str(), tree::subschema_layout(keyword), value) {
                ("$ref", _, Value::String(uri)) => self.reference(schema, uri)?.into(),
                ("$defs" | "definitions" | "examples" | "externalDocs" | "xml" | "schema" | "content", ..) => continue,
                ("example", _, Value::Object(_) | Value::Array(_)) => continue,
                (extension, ..)
                    if extension.starts_with("x-") && !is_in("x-nullable x-sensitive x-offset-optional", extension) =>
                {
                    continue;
                }
                (_, Some(_), Value::Array(list)) => {
                    list.iter().map(|it| self.schema(schema.at(it))).collect::<Result<_, _>>()?
                }
                (_, Some(SubschemaLayout::Named), Value::Object(named)) => {
                    let copy = |(name, it): (&String, _)| Ok((name.clone(), self.schema(schema.at(it))?));
                    named.iter().map(copy).collect::<Result<_, String>>()?
                }
                (_, Some(_), _) => self.schema(schema.at(value))?,
                (_, None, _) => value.clone(),
            };
            copy.insert(keyword.clone(), value);
        }
        Ok(copy.into())
    }

    fn reference(&mut self, from: Node<'a>, uri: &str) -> Result<String, String> {
        let target = self.documents.target(from, uri)?;
        let name = self.names.entry(target.value).or_insert_with(|| {
            let last = uri.rsplit(['/', '#']).find(|part| !part.is_empty()).unwrap_or_default();
            let mut name: String = last.chars().filter(|c| tree::is_key_character(*c)).collect();
            while name.is_empty() || !self.taken.insert(name.clone()) {
                name = format!("{name}_{}", self.taken.len());
            }
            self.pending.push_back((name.clone(), target));
            name
        });
        Ok(format!("{SCHEMAS_PREFIX}{name}"))
    }
}
