//! Drafts the collection for an OpenAPI document.

use std::{fs::File, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};
use url::Url;

use super::{
    ImportCommand,
    credentials::literal,
    draft::{Draft, name_from},
    read_within_limit,
    trial::Trial,
};
use crate::{
    config::Config,
    file_info::last_part,
    openapi::{CredentialForm, Documents, Location, common_server, parse, schemes_to_fill},
    skill::manifest::is_manifest_name,
};

/// The document stays where it is, so that the gateway follows its changes.
pub async fn of_url(
    url: &Url,
    command: &ImportCommand,
    headers: &Map<String, Value>,
    config: &Config,
) -> Result<Draft> {
    let start = |name: &str| {
        let mut draft = Draft::new(name)?;
        draft.from.insert("openapi".into(), draft.secrets.url(url.as_str()).into());
        anyhow::Ok(draft)
    };
    let mut first = start("import")?;
    first.from.extend(command.url.as_ref().map(|service| ("url".into(), first.secrets.url(service.as_str()).into())));
    first.add_headers(headers);
    let documents = Trial::start(&first, config)?.documents().await?;
    complete(start(&name_of(&documents, command))?, &documents, Some(url), command, headers)
}

/// Copies the document, and the files below its directory that it refers to. `path` is `None` for standard input.
pub fn of_file(
    document: Value,
    bytes: Vec<u8>,
    path: Option<&Path>,
    command: &ImportCommand,
    headers: &Map<String, Value>,
    config: &Config,
) -> Result<Draft> {
    let own_name = path
        .and_then(|path| path.file_name()?.to_str())
        .filter(|name| !is_manifest_name(name) && !name.starts_with('.'));
    let main =
        own_name.unwrap_or(if bytes.trim_ascii_start().starts_with(b"{") { "openapi.json" } else { "openapi.yaml" });
    let (mut documents, mut files) = (
        Documents::new(Documents::address_of(main), document).map_err(anyhow::Error::msg)?,
        vec![(main.into(), bytes)],
    );
    let dir = path.map(|path| path.canonicalize()).transpose()?.and_then(|path| Some(path.parent()?.to_owned()));
    while let Some(wanted) = documents.next_wanted() {
        let read = || {
            let (dir, file) = dir.as_ref().zip(Documents::file_at(&wanted)).context("there is no such file")?;
            let path = dir.join(&file).canonicalize()?;
            ensure!(
                path.starts_with(dir) && !file.split('/').any(|part| part == ".."),
                "it is outside the document's directory"
            );
            let bytes = read_within_limit(File::open(path)?, config)?;
            let document = parse(bytes.clone()).map_err(anyhow::Error::msg)?;
            Ok((document, (file, bytes)))
        };
        let (document, file) =
            read().map_or_else(|error| (Err(error.to_string()), None), |(document, file)| (Ok(document), Some(file)));
        files.extend(file);
        documents.add(wanted, document);
    }
    if let Some((file, _)) = files.iter().find(|(file, _)| last_part(file).is_some_and(is_manifest_name)) {
        bail!("the document refers to {file}, which a gateway would take for a manifest; rename that file");
    }
    let mut draft = Draft { files, ..Draft::new(&name_of(&documents, command))? };
    draft.from.insert("openapi".into(), literal(main).into());
    complete(draft, &documents, None, command, headers)
}

/// The manifest's `url`. It is `None` if the operations have servers of their own, which one address would replace.
fn choose_server(
    documents: &Documents,
    excerpts: &[(String, Value)],
    address: Option<&Url>,
    command: &ImportCommand,
    notes: &mut Vec<String>,
) -> Result<Option<Url>> {
    let own = common_server(documents, excerpts);
    let has_host = |(_, excerpt): &(_, Value)| excerpt["server"]["url"].as_str().is_some_and(|url| url.contains("://"));
    let Some(mut server) = command.url.clone().or(own.clone()) else {
        ensure!(
            excerpts.iter().any(has_host),
            "the document names no server with a host; pass the service's address as --url"
        );
        return Ok(None);
    };
    if let Some(own) = own.filter(|own| own.path() != "/" && server.path() == "/") {
        notes.push(format!("The document's own server ends in {}. If yours does too, add that to `url`.", own.path()));
    }
    match address {
        Some(address) if address.origin() == server.origin() && server.username().is_empty() => {
            _ = (server.set_username(address.username()), server.set_password(address.password()));
        }
        Some(address) if address.origin() != server.origin() && command.url.is_none() => {
            let origin = server.origin().ascii_serialization();
            ensure!(
                command.header.is_empty(),
                "the document would send your headers to {origin}; to allow that, pass its server as --url"
            );
            notes.push(format!(
                "The document names a server at another origin, {origin}. Check `url` before you grant any secret."
            ));
        }
        _ => {}
    }
    Ok(Some(server))
}

fn name_of(documents: &Documents, command: &ImportCommand) -> String {
    command.name.clone().unwrap_or_else(|| name_from(documents.main()["info"]["title"].as_str().unwrap_or_default()))
}

/// `address` is that of a remote document.
fn complete(
    mut draft: Draft,
    documents: &Documents,
    address: Option<&Url>,
    command: &ImportCommand,
    headers: &Map<String, Value>,
) -> Result<Draft> {
    let excerpts = documents.excerpts().map_err(|problem| anyhow!("the OpenAPI document cannot be used: {problem}"))?;
    if let Some(server) = choose_server(documents, &excerpts, address, command, &mut draft.notes)? {
        draft.from.insert("url".into(), draft.secrets.url(server.as_str().trim_end_matches('/')).into());
    }
    draft.add_headers(headers);

    let mut security = Map::new();
    let required = schemes_to_fill(excerpts.iter().map(|(_, excerpt)| excerpt));
    if required.is_empty() && headers.is_empty() && !documents.security_schemes().is_empty() {
        let note =
            "The document has security schemes, and requires none. If the service needs one, add it to `security`.";
        draft.notes.push(note.into());
    }
    for scheme in required {
        if scheme.location == Location::Header && headers.keys().any(|name| name.eq_ignore_ascii_case(&scheme.name)) {
            continue;
        }
        let what = match &scheme.form {
            CredentialForm::Basic => "USER:PASSWORD".into(),
            CredentialForm::After(word) => format!("the token that follows `{word}`"),
            CredentialForm::Bare => {
                format!("the whole value of the {} `{}`", <&str>::from(scheme.location), scheme.name)
            }
        };
        draft.notes.push(format!("The secret for the scheme `{}` is {what}.", scheme.scheme));
        security.insert(scheme.scheme.clone(), draft.secrets.declare(&scheme.scheme, None).into());
    }
    draft.from.extend((!security.is_empty()).then(|| ("security".into(), security.into())));
    draft.expose_operations(&excerpts);
    Ok(draft)
}
