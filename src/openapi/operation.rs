//! Reads an excerpt as a tool, and as the plan of its request.

use serde_json::{Value, json};

use super::{
    arguments::{Arguments, with_description},
    body::{self, BodyPlan, BodyReader},
    placement::{Location, Placement, ValueSource},
    schema::Schemas,
    security::{self, Credential},
    servers,
    service::Service,
    style::Style,
};
use crate::text::{clip, is_in};

/// The headers that no argument may set. They belong to the gateway, or carry credentials.
const RESERVED_HEADERS: &str = "accept accept-encoding authorization connection content-length content-type cookie expect \
    host proxy-authorization skillgate-sender te traceparent tracestate transfer-encoding upgrade";

pub struct DescribedOperation {
    pub description: String,
    pub tags: Vec<String>,
    pub parameters: Value,
    pub operation: Operation,
}

#[derive(Debug)]
pub struct Operation {
    pub method: String,
    /// The document's server for it, which may be relative. It is `None` if the manifest has a `url`.
    pub server: Option<String>,
    /// It has `{name}` in the place of each path parameter, and may end in a query.
    pub path: String,
    pub parameters: Vec<Placement>,
    pub body: Option<BodyPlan>,
    pub credentials: Vec<Credential>,
    /// The `Accept` header, unless any JSON will do.
    pub accept: Option<String>,
}

impl Operation {
    pub fn is_read(method: &str) -> bool {
        is_in("GET HEAD", method)
    }

    /// Fails with the reason why the operation cannot be served.
    pub fn read(excerpt: &Value, service: &Service) -> Result<DescribedOperation, String> {
        if let Some(problem) = excerpt["problem"].as_str() {
            return Err(problem.into());
        }
        let (method, schemas) = (excerpt["method"].as_str().unwrap_or_default(), Schemas::of(excerpt));
        // Some documents tell two operations of one path apart by a fragment, which is never sent.
        let path = excerpt["path"].as_str().unwrap_or_default().split('#').next().unwrap_or_default();
        let (is_read, is_swagger) = (Self::is_read(method), excerpt["version"] == "2.0");
        let mut operation = Self {
            method: method.into(),
            server: service.url.is_none().then(|| servers::server_of(excerpt, service)).transpose()?,
            path: format!("/{}", path.strip_prefix('/').unwrap_or(path)),
            parameters: Vec::new(),
            body: None,
            credentials: security::credentials(excerpt, &service.security),
            accept: accept_header(excerpt),
        };

        let mut arguments = Arguments::new(&service.arguments, is_read);
        let undeclared = undeclared_in_path(path, excerpt);
        let listed = excerpt["parameters"].as_array().into_iter().flatten().chain(&undeclared);
        let mut listed: Vec<_> = listed.filter_map(|it| Some((Location::named(it["in"].as_str()?)?, it))).collect();
        listed.sort_by_key(|(location, _)| *location);
        for (location, parameter) in listed {
            let name = parameter["name"].as_str().filter(|it| !it.is_empty()).ok_or("a parameter has no name")?;
            // A header's name has no case, so the manifest's `arguments` fix it in any spelling.
            let mut fixed = service.arguments.keys().filter(|_| location == Location::Header);
            let name = fixed.find(|it| it.eq_ignore_ascii_case(name)).map_or(name, String::as_str);
            if !operation.offers(name, location, service)? {
                continue;
            }
            let content = parameter["content"].as_object().and_then(|content| content.iter().next());
            let schema = content.map(|(_, media)| &media["schema"]).or(parameter.get("schema")).unwrap_or(parameter);
            let style = match content {
                Some((media_type, _)) if media_type.contains("json") => Style::JSON,
                _ if is_swagger => Style::of_swagger(parameter),
                _ => Style::of(parameter, matches!(location, Location::Query | Location::Cookie))?,
            };
            let is_required = location == Location::Path || parameter["required"] == true;
            let source = match location == Location::Header && is_idempotency_header(name) {
                true => ValueSource::IdempotencyKey,
                false => {
                    let schema = with_description(schemas.convert(schema), &parameter["description"]);
                    arguments.add(name, location.into(), schema, is_required)
                }
            };
            let allows_reserved = location == Location::Query && parameter["allowReserved"] == true;
            operation.parameters.push(Placement {
                is_required,
                allows_reserved,
                ..Placement::new(name, location, style, source)
            });
        }

        // Version 3.0 ignores the body of a DELETE too. Leaving that out could turn "delete these" into "delete all".
        if !(is_read && excerpt["version"] == "3.0") {
            let of_swagger = is_swagger.then(|| body::of_swagger(excerpt));
            let body = of_swagger.as_ref().unwrap_or(&excerpt["requestBody"]);
            operation.body = BodyReader { schemas, is_swagger }.read(body, &mut arguments)?;
        }
        let tags = excerpt["tags"].as_array().into_iter().flatten().filter_map(|tag| tag.as_str().map(String::from));
        let parameters = schemas.with_defs(arguments.into_schema());
        Ok(DescribedOperation { description: description(excerpt), tags: tags.collect(), parameters, operation })
    }

    /// The names in the manifest's `arguments` that this operation takes.
    pub fn fixed_names(&self) -> impl Iterator<Item = &str> {
        let placed = self.parameters.iter().chain(self.body.iter().flat_map(|body| &body.fields));
        let whole = self.body.iter().filter(|body| body.whole == Some(ValueSource::Manifest)).map(|_| "body");
        placed.filter(|it| it.source == ValueSource::Manifest).map(|it| it.name.as_str()).chain(whole)
    }

    /// Whether a parameter has a place in the request that neither the gateway nor the manifest's credentials take.
    fn offers(&self, name: &str, location: Location, service: &Service) -> Result<bool, String> {
        let is_same = |other: &str| other == name || location == Location::Header && other.eq_ignore_ascii_case(name);
        if self.credentials.iter().any(|it| it.location == location && is_same(&it.name)) {
            return Ok(false);
        }
        match location {
            Location::Path => Ok(self.path.contains(&format!("{{{name}}}"))),
            Location::Header if name.parse::<axum::http::HeaderName>().is_err() => {
                Err(format!("`{}` cannot be the name of a header", clip(name, 60)))
            }
            Location::Header => {
                Ok(!is_in(RESERVED_HEADERS, &name.to_lowercase()) && !service.headers.keys().any(|it| is_same(it)))
            }
            _ => Ok(true),
        }
    }
}

fn is_idempotency_header(name: &str) -> bool {
    is_in("idempotency-key x-idempotency-key", &name.to_lowercase())
}

/// A parameter for each `{name}` of the path that the document forgot to declare.
fn undeclared_in_path(path: &str, excerpt: &Value) -> Vec<Value> {
    let declared = excerpt["parameters"].as_array().into_iter().flatten().filter(|it| it["in"] == "path");
    let names = path.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    let names: std::collections::BTreeSet<_> =
        names.filter(|name| !declared.clone().any(|it| it["name"] == *name)).collect();
    names.into_iter().map(|name| json!({"name": name, "in": "path", "schema": {"type": "string"}})).collect()
}

/// Asks for the operation's own kind of JSON, or else for the types that it has.
fn accept_header(excerpt: &Value) -> Option<String> {
    let listed = excerpt["produces"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let mut types: Vec<_> =
        listed.filter(|it| it.parse::<mime::Mime>().is_ok() && it.is_ascii() && *it != "*/*").collect();
    types.dedup();
    if let Some(json) =
        types.iter().find(|it| **it == "application/json").or(types.iter().find(|it| it.contains("json")))
    {
        types = vec![json];
    }
    (!types.is_empty()).then(|| format!("{}, */*;q=0.8", types.join(", ")))
}

fn description(excerpt: &Value) -> String {
    let text = |key: &str| excerpt[key].as_str().unwrap_or_default().trim();
    let (summary, more) = (text("summary"), text("description"));
    let said = match (summary, more) {
        ("", "") => format!("{} {}", text("method"), text("path")),
        _ if more.starts_with(summary) => more.into(),
        (_, "") => summary.into(),
        _ => format!("{summary}{} {more}", if summary.ends_with(char::is_alphanumeric) { "." } else { "" }),
    };
    if excerpt["deprecated"] == true { format!("Deprecated. {said}") } else { said }
}
