//! Translates libpq's `sslmode` and certificate files into ways to connect.

use std::{env, fs, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tokio_rustls::rustls::ClientConfig;

use super::{authorities::Authorities, parameters::LibpqParameters};

/// One way to connect to a server.
pub enum Attempt {
    /// sqlx connects by itself, in plain text or with TLS that accepts any certificate.
    Direct(PgConnectOptions),
    /// The server's certificate is checked, so the connection goes through a [tunnel](super::tunnel).
    Verified(PgConnectOptions, Arc<ClientConfig>),
}

impl Attempt {
    pub fn plain(options: &PgConnectOptions) -> Self {
        Self::Direct(options.clone().ssl_mode(PgSslMode::Disable))
    }
}

/// The ways to connect over TCP, in the order in which to try them. The files are read anew each time.
pub fn attempts(parameters: &LibpqParameters, options: &PgConnectOptions) -> Result<Vec<Attempt>> {
    let wants_system = parameters.get("sslrootcert") == Some("system");
    let mode = parameters.get("sslmode").unwrap_or(if wants_system { "verify-full" } else { "prefer" });
    ensure!(!wants_system || mode == "verify-full", "`sslrootcert=system` needs `sslmode=verify-full`");
    let plain = Attempt::plain(options);
    if mode == "disable" {
        return Ok(vec![plain]);
    }

    let named = if wants_system { None } else { read(parameters, "sslrootcert", "root.crt")? };
    let authorities = match named {
        Some(pem) => Some(Authorities::from_pem(&pem)?),
        None => (mode == "verify-full").then(Authorities::of_the_system).transpose()?,
    };
    let client = client_certificate(parameters)?;
    // libpq checks the server's certificate in every mode, once it has an authority to check it against.
    let secure = match (authorities, client) {
        (Some(authorities), client) => {
            if let Some(list) = default_file("root.crl") {
                bail!("the gateway cannot check the revoked certificates in {}", list.display());
            }
            let checks_name = mode == "verify-full";
            Attempt::Verified(options.clone(), authorities.client_config(checks_name, client)?.into())
        }
        (None, _) if mode == "verify-ca" => {
            bail!("`sslmode=verify-ca` needs the authority's certificate in `sslrootcert`")
        }
        (None, None) => Attempt::Direct(options.clone().ssl_mode(PgSslMode::Require)),
        (None, Some((certificate, key))) => {
            let options = options.clone().ssl_client_cert_from_pem(certificate).ssl_client_key_from_pem(key);
            Attempt::Direct(options.ssl_mode(PgSslMode::Require))
        }
    };
    Ok(match mode {
        "allow" => vec![plain, secure],
        "prefer" => vec![secure, plain],
        "require" | "verify-ca" | "verify-full" => vec![secure],
        _ => bail!("`sslmode` (or PGSSLMODE) must be disable, allow, prefer, require, verify-ca or verify-full"),
    })
}

/// The gateway's own certificate and its key, both as PEM.
fn client_certificate(parameters: &LibpqParameters) -> Result<Option<(String, String)>> {
    let Some(certificate) = read(parameters, "sslcert", "postgresql.crt")? else { return Ok(None) };
    let key = read(parameters, "sslkey", "postgresql.key")?.context("the client certificate needs an `sslkey`")?;
    ensure!(
        !key.contains("ENCRYPTED PRIVATE KEY") && !key.contains(",ENCRYPTED"),
        "`sslkey` is encrypted, and the gateway cannot use `sslpassword`; decrypt it with `openssl pkey`"
    );
    Ok(Some((certificate, key)))
}

/// Reads the file that the parameter names, or else libpq's default file if that exists.
fn read(parameters: &LibpqParameters, name: &str, default: &str) -> Result<Option<String>> {
    let Some(file) = parameters.get(name).map(PathBuf::from).or_else(|| default_file(default)) else { return Ok(None) };
    ensure!(!file.to_string_lossy().contains("-----BEGIN"), "`{name}` must be the name of a file, not its content");
    let content = fs::read(&file).with_context(|| format!("cannot read `{name}` from {}", file.display()))?;
    Ok(Some(String::from_utf8_lossy(&content).trim_start_matches('\u{FEFF}').into()))
}

fn default_file(name: &str) -> Option<PathBuf> {
    Some(env::home_dir()?.join(".postgresql").join(name)).filter(|file| file.exists())
}
