//! libpq's parameters: which of them the gateway honours, and their values from the URL or else from variables.

use std::{collections::HashMap, env};

use anyhow::{Result, bail, ensure};

use super::url;
use crate::text::{is_in, nearest};

/// How far the gateway honours a parameter.
enum Support {
    /// Every value has the effect that it has in libpq.
    Full,
    /// Only the values that describe what the gateway does anyway are accepted. The first text lists them, separated by
    /// spaces, and the second says why no other can work.
    Only(&'static str, &'static str),
}

use Support::{Full, Only};

const NO_KEEPALIVES: &str = "the gateway finds dead connections by itself, within `database.timeout`";
const PASSWORDS_ONLY: &str = "the gateway signs in only with a password or a client certificate";
const NO_REVOCATION: &str = "the gateway cannot check lists of revoked certificates";
const TLS_VERSIONS: &str = "the gateway offers TLS 1.2 and 1.3; limit the versions on the server";
const PROTOCOL: &str = "the gateway speaks version 3.0 of the protocol";

/// Every parameter of libpq 18, with its environment variable if it has one.
const PARAMETERS: &[(&str, &str, Support)] = &[
    ("host", "PGHOST", Full),
    ("hostaddr", "PGHOSTADDR", Full),
    ("port", "PGPORT", Full),
    ("dbname", "PGDATABASE", Full),
    ("user", "PGUSER", Full),
    ("password", "PGPASSWORD", Full),
    ("passfile", "PGPASSFILE", Full),
    ("connect_timeout", "PGCONNECT_TIMEOUT", Full),
    ("options", "PGOPTIONS", Full),
    ("application_name", "PGAPPNAME", Full),
    ("fallback_application_name", "", Full),
    ("sslmode", "PGSSLMODE", Full),
    ("sslrootcert", "PGSSLROOTCERT", Full),
    ("sslcert", "PGSSLCERT", Full),
    ("sslkey", "PGSSLKEY", Full),
    // This only matters for an encrypted key, which is refused when it is read.
    ("sslpassword", "", Full),
    // These only matter once a server asks for GSSAPI, and the connection then fails.
    ("krbsrvname", "PGKRBSRVNAME", Full),
    ("gsslib", "PGGSSLIB", Full),
    ("gssdelegation", "PGGSSDELEGATION", Full),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS", Only("disable random", "libpq knows no other order")),
    ("target_session_attrs", "PGTARGETSESSIONATTRS", Only("any read-write primary", "the gateway has to write")),
    ("client_encoding", "PGCLIENTENCODING", Only("utf8 utf-8 unicode auto", "the gateway's text is UTF-8")),
    ("replication", "", Only("0 false off no", "the gateway needs an ordinary session")),
    ("service", "PGSERVICE", Only("", "the gateway reads no service file; put its parameters in the URL")),
    ("keepalives", "", Only("0 1", NO_KEEPALIVES)),
    ("keepalives_idle", "", Only("0", NO_KEEPALIVES)),
    ("keepalives_interval", "", Only("0", NO_KEEPALIVES)),
    ("keepalives_count", "", Only("0", NO_KEEPALIVES)),
    ("tcp_user_timeout", "", Only("0", NO_KEEPALIVES)),
    (
        "channel_binding",
        "PGCHANNELBINDING",
        Only("disable prefer", "the gateway has no channel binding; authenticate the server with sslmode=verify-full"),
    ),
    ("require_auth", "PGREQUIREAUTH", Only("", "the gateway signs in as the server asks; use sslmode=verify-full")),
    ("requirepeer", "PGREQUIREPEER", Only("", "the gateway cannot check who owns a socket")),
    ("gssencmode", "PGGSSENCMODE", Only("disable prefer", "the gateway encrypts only with TLS")),
    ("sslcertmode", "PGSSLCERTMODE", Only("allow", "the gateway sends its certificate if the server asks for one")),
    ("sslcompression", "PGSSLCOMPRESSION", Only("0", "the gateway does not compress TLS")),
    ("sslnegotiation", "PGSSLNEGOTIATION", Only("postgres", "the gateway asks the server before it starts TLS")),
    ("sslsni", "PGSSLSNI", Only("1", "the gateway always sends the host's name")),
    ("sslcrl", "PGSSLCRL", Only("", NO_REVOCATION)),
    ("sslcrldir", "PGSSLCRLDIR", Only("", NO_REVOCATION)),
    ("sslkeylogfile", "", Only("", "the gateway writes out no TLS keys")),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", Only("tlsv1 tlsv1.1 tlsv1.2", TLS_VERSIONS)),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", Only("tlsv1.3", TLS_VERSIONS)),
    ("min_protocol_version", "PGMINPROTOCOLVERSION", Only("3.0", PROTOCOL)),
    ("max_protocol_version", "PGMAXPROTOCOLVERSION", Only("3.0 3.2 latest", PROTOCOL)),
    ("scram_client_key", "", Only("", PASSWORDS_ONLY)),
    ("scram_server_key", "", Only("", PASSWORDS_ONLY)),
    ("oauth_issuer", "", Only("", PASSWORDS_ONLY)),
    ("oauth_client_id", "", Only("", PASSWORDS_ONLY)),
    ("oauth_client_secret", "", Only("", PASSWORDS_ONLY)),
    ("oauth_scope", "", Only("", PASSWORDS_ONLY)),
];

/// sqlx reads these parameters' variables itself, and what it has read can be replaced but not taken away.
const NOT_CLEARED: &str = "user hostaddr application_name sslcert sslkey";

/// The parameters that have a value.
pub struct LibpqParameters(HashMap<&'static str, String>);

impl LibpqParameters {
    /// Takes each parameter from the URL or else from its variable, and refuses a value that the gateway cannot honour.
    pub fn read(url: &str) -> Result<Self> {
        let mut in_url = named_in(url)?;
        let mut values = HashMap::new();
        for (name, variable, support) in PARAMETERS {
            let inherited = env::var(variable).ok().filter(|value| !value.is_empty());
            let (value, source) = match (in_url.remove(name), inherited) {
                (Some(value), Some(_)) if *name == "options" || value.is_empty() && is_in(NOT_CLEARED, name) => {
                    bail!("the URL's `{name}` cannot replace {variable}; unset that variable")
                }
                (Some(value), _) => (value, format!("`{name}` in the URL")),
                (None, Some(value)) => (value, (*variable).to_owned()),
                (None, None) => continue,
            };
            match support {
                _ if value.is_empty() => ensure!(*name != "sslmode", "{source} is empty"),
                Only("", reason) => bail!("{source} is not supported: {reason}"),
                Only(accepted, reason) if !is_in(accepted, &value.to_lowercase()) => {
                    bail!("{source} can only be {}: {reason}", accepted.replace(' ', " or "))
                }
                _ => _ = values.insert(*name, value),
            }
        }
        if env::var("PGREQUIRESSL").is_ok_and(|value| value.starts_with('1')) {
            values.entry("sslmode").or_insert_with(|| "require".into());
        }
        Ok(Self(values))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The items of a parameter that has one for each host.
    pub fn list(&self, name: &str) -> Vec<&str> {
        self.get(name).into_iter().flat_map(|list| list.split(',')).collect()
    }
}

/// The parameters that the URL sets, under libpq's names. An unknown one is an error.
fn named_in(url: &str) -> Result<HashMap<&'static str, String>> {
    let names = || PARAMETERS.iter().map(|(name, ..)| *name);
    let mut values = HashMap::new();
    for (name, value) in url::parse(url)? {
        match (name.as_str(), names().find(|known| *known == name)) {
            (_, Some(known)) => values.insert(known, value),
            // libpq takes JDBC's spelling, and its own older one.
            ("ssl", _) if value == "true" => values.insert("sslmode", "require".into()),
            ("requiressl", _) => {
                values.insert("sslmode", if value.starts_with('1') { "require" } else { "prefer" }.into())
            }
            _ => {
                let query = url.split_once('?').unwrap_or_default().1;
                let may_be_secret = ["password=", "secret=", "@"].iter().any(|sign| query.contains(sign));
                let which = if may_be_secret { "a parameter".into() } else { format!("`{name}`") };
                let advice = nearest(&name, names(), 1).pop().map(|near| format!("; did you mean `{near}`?"));
                bail!("the URL has {which}, which libpq does not know{}", advice.unwrap_or_default())
            }
        };
    }
    Ok(values)
}
