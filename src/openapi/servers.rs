//! Finds the address that an operation's path is added to, where the manifest has no `url`.

use std::collections::HashSet;

use serde_json::{Map, Value};
use url::Url;

use super::{
    documents::Documents,
    placement::split_at_placeholder,
    service::{DocumentSource, Service},
};
use crate::text::clip;

const ASK_FOR_URL: &str = "write the service's address as `url` beside `openapi`";

/// The operation's server, which may be relative to the document's own address.
///
/// A remote document must not choose where requests go, and no document where credentials go. So those stay within the
/// origin of a remote document, or of a file's first server.
pub fn server_of(excerpt: &Value, service: &Service) -> Result<String, String> {
    let server = written_server(excerpt, &excerpt["server"], &service.variables)?;
    let origin = |address: &str| Url::parse(address).ok().filter(is_http).map(|url| url.origin());
    let shown = clip(&server, 200);
    match &service.document {
        // A call knows only the address in the manifest, from which this server would lead elsewhere.
        DocumentSource::Url(_) if excerpt["hasServerMoved"] == true => {
            Err(format!("its server `{shown}` is relative to a document that has moved; {ASK_FOR_URL}"))
        }
        DocumentSource::Url(document) => {
            // An address that comes from a setting is known only at a call, which checks it then.
            let known = Url::parse(document).ok().filter(|_| !document.contains("{{"));
            known.map(|document| server_beside(&document, &server)).transpose().map(|_| server)
        }
        DocumentSource::File(_) if origin(&server).is_none() => {
            Err(format!("its server `{shown}` is not an http:// or https:// address; {ASK_FOR_URL}"))
        }
        DocumentSource::File(_) => {
            let first = written_server(excerpt, &excerpt["rootServer"], &service.variables)?;
            match service.adds_to_requests() && origin(&first) != origin(&server) {
                true => Err(format!(
                    "credentials would go to `{shown}`, which is not the document's first server; {ASK_FOR_URL}"
                )),
                false => Ok(server),
            }
        }
    }
}

/// Resolves the server of a remote document, and refuses one at another origin.
pub fn server_beside(document: &Url, server: &str) -> Result<Url, String> {
    let url = document.join(server).ok().filter(|url| url.origin() == document.origin());
    url.ok_or_else(|| format!("its server `{}` is not at the document's origin; {ASK_FOR_URL}", clip(server, 200)))
}

/// The server of all the operations, for a person to review. It is `None` if they have several, or one with no host.
pub fn common_server(documents: &Documents, excerpts: &[(String, Value)]) -> Option<Url> {
    let readable = excerpts.iter().map(|(_, excerpt)| excerpt).filter(|excerpt| excerpt["problem"].is_null());
    let servers: Result<HashSet<_>, _> = readable.map(|it| written_server(it, &it["server"], &Map::new())).collect();
    let [only] = &Vec::from_iter(servers.ok()?)[..] else { return None };
    documents.root().document.join(only).ok().filter(is_http)
}

fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// A server's URL with its variables filled in. Swagger has its parts in the `document` instead.
fn written_server(document: &Value, server: &Value, values: &Map<String, Value>) -> Result<String, String> {
    let Some(template) = server["url"].as_str() else {
        let path = document["basePath"].as_str().unwrap_or_default().trim_start_matches('/');
        let schemes = document["schemes"].as_array().map_or(&[][..], Vec::as_slice);
        let scheme =
            if schemes.contains(&"http".into()) && !schemes.contains(&"https".into()) { "http" } else { "https" };
        return Ok(document["host"].as_str().map_or(format!("/{path}"), |host| format!("{scheme}://{host}/{path}")));
    };
    let (mut address, mut rest) = (String::new(), template.trim());
    while let Some((before, name, after)) = split_at_placeholder(rest) {
        let value = match values.get(name).unwrap_or(&server["variables"][name]["default"]) {
            Value::String(text) => text.clone(),
            Value::Null => {
                return Err(format!(
                    "the server variable `{}` has no value; give it one in `variables`",
                    clip(name, 60)
                ));
            }
            other => other.to_string(),
        };
        address.extend([before, &value]);
        rest = after;
    }
    Ok(address + rest)
}
