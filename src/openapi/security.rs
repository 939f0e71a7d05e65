//! Decides which of the manifest's credentials an operation gets, and where they go.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::placement::Location;

#[derive(Debug, Clone)]
pub struct Credential {
    /// The scheme's name, under which the manifest's `security` has the value.
    pub scheme: String,
    pub location: Location,
    pub name: String,
    pub form: CredentialForm,
}

#[derive(Debug, Clone, PartialEq)]
pub enum CredentialForm {
    Bare,
    /// The value is `user:password`.
    Basic,
    /// The value follows this word, such as `Bearer`.
    After(String),
}

impl Credential {
    /// It is `None` for a scheme that no request can carry, such as mutual TLS.
    pub fn of(name: &str, scheme: &Value) -> Option<Self> {
        let word = scheme["scheme"].as_str().unwrap_or_default();
        let authorization = |form| (Location::Header, "Authorization", form);
        let (location, field, form) = match (scheme["type"].as_str()?, word.to_lowercase().as_str()) {
            ("apiKey", _) => {
                let location = Location::named(scheme["in"].as_str()?).filter(|it| *it != Location::Path)?;
                (location, scheme["name"].as_str()?, CredentialForm::Bare)
            }
            ("basic", _) | ("http", "basic") => authorization(CredentialForm::Basic),
            ("oauth2" | "openIdConnect", _) | ("http", "bearer") => {
                authorization(CredentialForm::After("Bearer".into()))
            }
            ("http", _) if !word.is_empty() => authorization(CredentialForm::After(word.into())),
            _ => return None,
        };
        Some(Self { scheme: name.into(), location, name: field.into(), form })
    }
}

/// Each set of schemes that together satisfy the operation. It is `None` if the document says nothing of that.
fn alternatives(excerpt: &Value) -> Option<Vec<Vec<Credential>>> {
    let credential = |name: &String| Credential::of(name, &excerpt["securitySchemes"][name]);
    let alternative = |schemes: &Value| schemes.as_object()?.keys().map(credential).collect::<Option<Vec<_>>>();
    Some(excerpt["security"].as_array()?.iter().filter_map(alternative).filter(|it| !it.is_empty()).collect())
}

/// The first alternative that the manifest has every value for. If the document names none, it gets them all.
pub fn credentials(excerpt: &Value, values: &Map<String, Value>) -> Vec<Credential> {
    let Some(alternatives) = alternatives(excerpt) else {
        return values.keys().filter_map(|name| Credential::of(name, &excerpt["securitySchemes"][name])).collect();
    };
    alternatives.into_iter().find(|it| it.iter().all(|one| values.contains_key(&one.scheme))).unwrap_or_default()
}

/// As few schemes as will satisfy every operation. Of equal ones it takes a token in a header.
pub fn schemes_to_fill<'a>(excerpts: impl Iterator<Item = &'a Value>) -> Vec<Credential> {
    let (mut unmet, mut chosen) = (Vec::from_iter(excerpts.filter_map(alternatives)), Vec::<Credential>::new());
    let names = |alternative: &[Credential]| BTreeSet::from_iter(alternative.iter().map(|it| it.scheme.clone()));
    loop {
        let have = names(&chosen);
        unmet.retain(|choices| !choices.is_empty() && !choices.iter().any(|it| names(it).is_subset(&have)));
        let rank = |candidate: &&Vec<Credential>| {
            let meets = unmet.iter().filter(|choices| choices.iter().any(|it| names(it) == names(candidate))).count();
            let is_token =
                |it: &Credential| it.name.eq_ignore_ascii_case("authorization") && it.form != CredentialForm::Basic;
            let in_header = |it: &Credential| it.location == Location::Header && it.form != CredentialForm::Basic;
            (usize::MAX - meets, candidate.len(), !candidate.iter().all(is_token), !candidate.iter().all(in_header))
        };
        let Some(best) = unmet.first().and_then(|choices| choices.iter().min_by_key(rank)) else { return chosen };
        chosen.extend(best.iter().filter(|it| !have.contains(&it.scheme)).cloned());
    }
}
